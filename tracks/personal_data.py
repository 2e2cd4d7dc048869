"""What each output holds of the people who were tracked, in words for an audit."""

from .settings import Features, SummarySettings

_FEATURES = {
    "none": "",
    "rough": ", with each visit's rough dwell and direction, and whether it paused",
    "coarse": ", with each visit's rounded dwell, pauses and direction",
    "paper": ", with each visit's exact dwell and distances, and its mean position in the cell",
}


def personal_data(features: Features, settings: SummarySettings) -> dict[str, str]:
    ids = (
        "Your own ids."
        if settings.keep_ids
        else "Ids and row order tell neither the tag nor the time."
    )
    links = " A number that links each person's trips." if settings.keep_people else ""
    return {
        "The visits file": f"Each track's whole route through the cells{_FEATURES[features]}. "
        f"{ids}{links} No clock time.",
        "A fit or diff run, and a table from flows": "Counts for the cells and routes that "
        "at least --min-tracks people use. With --examples, a fit also draws pieces of real paths.",
        "An embed run": "The destinations that at least --min-tracks people share, and weights "
        "that were learnt from the trips to them.",
        "A run on under twice that many people": "Everything, so only you can read it.",
        "Tables from predict": "The input's ids, and where each track will probably go. From raw "
        "tracks, also the clock times, and positions near the true ones.",
        "This audit": "Totals and shares alone, and the names of your files in config.toml.",
    }
