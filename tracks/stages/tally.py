"""The tally of how many fixes and seconds were read, and why some were dropped."""

from collections import Counter
from collections.abc import Mapping, Sequence

from pydantic import Field

from ...core.options import Options
from ...core.progress import log

CAUSES = {
    "no_position": "empty or unreadable position",
    "no_time": "empty or unreadable time",
    "no_id": "empty id",
    "no_lock": "at (0, 0): the receiver had no lock",
    "not_on_earth": "impossible latitude or longitude",
    "no_end": "a stay with no readable end, or with one before its start",
    "clock_reset": "dated by a clock that had been reset",
    "overlapped": "a stay that other rows cover wholly",
    "gap": "in gaps that end a track",
    "between_stays": "between the rows",
    "outside_window": "outside the window",
    "same_time": "merged with a fix of the same time",
    "impossible_speed": "a jump at impossible speed",
    "lone_fix": "a track, or a piece of one, of a single fix",
    "excluded": "a tag that `exclude=` names",
    "outside_period": "outside the period",
    "parked": "parked",
    "after_end_zone": "on the way back from an end zone",
    "between_places": "on the way from one stay to the next",
    "malformed": "a message that is no JSON object",
    "no_keys": "a message without the keys of a fix",
    "not_a_location": "an OwnTracks message that is no location",
    "late": "repeated, or later than the lag",
    "clock_ahead": "dated far ahead of the others",
}
"""The words for each cause of dropping a fix. The keys are part of the stored tally."""
REQUESTED = ("excluded", "outside_period", "parked", "after_end_zone", "between_places")
"""The causes that never give a warning."""
WARNING_SHARE = 0.2  # Losing more of the fixes to one cause gives a warning.
_WINDOW_HINT = (
    "The window is the area that is mapped. Unless `window=` or a saved grid sets it, it leaves "
    "out what lies far from the other fixes."
)


class Tally(Options):
    """What became of the fixes: each is in a visit, or was dropped for one cause.

    The field names are part of the visits file and of `result.json`.
    """

    fixes: int
    """The number of rows that were read."""
    dropped: dict[str, int]
    """The number of dropped fixes, by cause."""
    splits: int
    """How often a track was cut, at a gap, a jump, an excursion or a trip's end."""
    joins: int = Field(default=0, exclude_if=lambda joins: not joins)
    """How often a track was joined to an earlier one."""
    parked_seconds: float = Field(default=0, exclude_if=lambda seconds: not seconds)
    seconds: float | None = Field(default=None, exclude_if=lambda seconds: seconds is None)
    """The total duration of the tracks, or None if it was not recorded."""
    dropped_seconds: dict[str, float] = Field(default={}, exclude_if=lambda causes: not causes)
    """The part of `seconds` that is in no visit, by cause."""

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        """Add up several tallies. The sum has seconds only if each of them does."""
        timed = [] if any(tally.seconds is None for tally in tallies) else tallies
        causes = sorted({cause for tally in timed for cause in tally.dropped_seconds})
        lost = {cause: sum(t.dropped_seconds.get(cause, 0) for t in timed) for cause in causes}
        return cls(
            fixes=sum(tally.fixes for tally in tallies),
            dropped=sum((Counter(tally.dropped) for tally in tallies), Counter[str]()),
            splits=sum(tally.splits for tally in tallies),
            joins=sum(tally.joins for tally in tallies),
            parked_seconds=sum(tally.parked_seconds for tally in tallies),
            seconds=sum(tally.seconds or 0 for tally in timed) if timed else None,
            dropped_seconds=lost,
        )

    def since(self, earlier: "Tally") -> "Tally":
        """Return the counts that a stream has added since an earlier tally of it."""
        names = "fixes", "splits", "joins"
        counts = {name: getattr(self, name) - getattr(earlier, name) for name in names}
        return Tally(**counts, dropped=Counter(self.dropped) - Counter(earlier.dropped))

    def log_losses(self) -> None:
        """Log the fixes and the seconds that are in no visit."""
        log_tally(self.fixes, self.dropped, self.splits)
        if self.joins:
            log.info(f"Joins of a track to one that the tracker had lost: {self.joins:,}.")
        if self.seconds is not None:
            losses = self.dropped_seconds.items()
            listed = "; ".join(f"{seconds:,.0f} s ({CAUSES[cause]})" for cause, seconds in losses)
            rest = f". The visits leave out {listed}" if listed else ", all of it in visits"
            log.info(f"The tracks cover {self.seconds:,.0f} s{rest}.")
        if self.parked_seconds:
            log.info(f"Tags were parked for {self.parked_seconds / 3600:,.1f} hours in all.")


def list_causes(dropped: Mapping[str, int]) -> str:
    """Return the counts of dropped fixes as one phrase, for an error message."""
    return "; ".join(f"{count:,} {CAUSES[cause]}" for cause, count in dropped.items() if count)


def log_tally(fixes: int, dropped: Mapping[str, int], splits: int = 0) -> None:
    """Log a line for each cause, as a warning if it took a large share of the `fixes`."""
    for cause, count in dropped.items():
        is_warning = count > WARNING_SHARE * fixes and cause not in REQUESTED
        emit = log.warning if is_warning else log.info
        hint = f" {_WINDOW_HINT}" if cause == "outside_window" else ""
        emit(f"Left out {count:,} of the fixes: {CAUSES[cause]}.{hint}")
    if splits:
        log.info(f"Splits at a gap, a jump, an excursion or a trip's end: {splits:,}.")
