"""How many fixes and seconds were read, and why some were dropped."""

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
}
ASKED_FOR = ("excluded", "outside_period", "parked", "after_end_zone")
WORRYING = 0.2  # the share of fixes lost to one cause


def list_causes(dropped: Mapping[str, int]) -> str:
    return "; ".join(f"{count:,} {CAUSES[cause]}" for cause, count in dropped.items() if count)


def log_tally(fixes: int, dropped: Mapping[str, int], splits: int = 0) -> None:
    for cause, count in dropped.items():
        say = log.warning if count > WORRYING * fixes and cause not in ASKED_FOR else log.info
        say(f"Left out {count:,} of the fixes: {CAUSES[cause]}.")
    if splits:
        log.info(f"Splits at a gap, a jump, an excursion or a trip's end: {splits:,}.")


class Tally(Options):
    """Every fix that was read is used, or dropped for one cause."""

    fixes: int
    dropped: dict[str, int]
    splits: int
    """How often a track was cut, at a gap, a jump, an excursion or a trip's end."""
    parked_seconds: float = Field(default=0, exclude_if=lambda seconds: not seconds)
    seconds: float | None = Field(default=None, exclude_if=lambda seconds: seconds is None)
    """From the beginning to the end of each track. Each is in a visit, or dropped for one cause."""
    dropped_seconds: dict[str, float] = Field(default={}, exclude_if=lambda causes: not causes)

    @classmethod
    def total(cls, tallies: Sequence["Tally"]) -> "Tally":
        timed = [] if any(tally.seconds is None for tally in tallies) else tallies
        causes = sorted({cause for tally in timed for cause in tally.dropped_seconds})
        return cls(
            fixes=sum(tally.fixes for tally in tallies),
            dropped=sum((Counter(tally.dropped) for tally in tallies), Counter[str]()),
            splits=sum(tally.splits for tally in tallies),
            parked_seconds=sum(tally.parked_seconds for tally in tallies),
            seconds=sum(tally.seconds or 0 for tally in timed) if timed else None,
            dropped_seconds={
                cause: sum(tally.dropped_seconds.get(cause, 0) for tally in timed)
                for cause in causes
            },
        )

    def tell(self, visits: int, cells: int, tracks: int) -> None:
        """Log what summarising made of the fixes."""
        log.info(
            f"{self.fixes:,} fixes gave {visits:,} visits to {cells:,} cells, in {tracks:,} tracks."
        )
        log_tally(self.fixes, self.dropped, self.splits)
        if self.seconds is not None:
            left_out = [
                f"{it:,.0f} s ({CAUSES[cause]})" for cause, it in self.dropped_seconds.items()
            ]
            log.info(
                f"The tracks cover {self.seconds:,.0f} s. "
                f"In no visit: {'; '.join(left_out) or 'none'}."
            )
        if self.parked_seconds:
            log.info(f"Tags were parked for {self.parked_seconds / 3600:,.1f} hours in all.")
