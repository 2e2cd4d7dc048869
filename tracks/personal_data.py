"""What each output holds of the people who were tracked, in words for an audit."""

from .settings import Features

_FEATURES = {
    "none": "",
    "rough": ", with each visit's rough dwell and direction, and whether it paused",
    "coarse": ", with each visit's rounded dwell, pauses and direction",
    "paper": ", with each visit's exact dwell and distances, and its mean position in the cell",
}


def personal_data(features: Features, *, keep_ids: bool) -> dict[str, str]:
    ids = "Your own ids." if keep_ids else "Ids and row order tell neither the tag nor the time."
    return {
        "The visits file": f"Each track's whole route through the cells{_FEATURES[features]}. "
        f"{ids} No clock time.",
        "A fit's report": "Counts and usual stays of the cells and flows that at least "
        "--min-tracks tracks use. With --examples, pieces of real paths.",
        "A fit's model and patterns.parquet": "Counts for every cell and short run of cells, even "
        "those of a single track. Rare routes can be pieced together from them.",
        "An embed run on visits": "Every cell's name, how many trips end in each, and weights that "
        "may retain rare routes. Its report and GeoJSON hide cells that few tracks go to.",
        "An embed run on raw tracks": "Real paths and stops in its report and GeoJSON. Its model "
        "holds destinations, some of which may be one person's, such as a home.",
        "Tables from predict": "The input's ids, and where each track will probably go. From raw "
        "tracks, also the clock times, and positions near the true ones.",
        "This audit": "Totals and shares alone, and the names of your files in config.toml.",
    }
