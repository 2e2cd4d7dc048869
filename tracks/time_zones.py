"""What the time zone database says: the offset of an abbreviation, and when clocks change."""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from ..errors import WayfoldError

DAY = 86_400
PERIOD = 28 * DAY  # in which no zone changes its clocks twice

# Hours east of UTC. These are in use, although the database has another meaning or none for them.
_ALSO_MEANS = {
    "MEZ": [1],
    "MESZ": [2],
    "BST": [6],
    "AST": [3],
    "GST": [4],
    "ICT": [7],
    "SGT": [8],
    "BRT": [-3],
    "ART": [-3],
}


class Change(NamedTuple):
    """Of a zone's clocks. All are seconds."""

    moment: int  # since 1970 in UTC
    before: int  # east of UTC
    after: int


@cache
def _zone_names() -> list[str]:
    """Without abbreviations such as EST, which have no summer time."""
    return sorted(it for it in available_timezones() if "/" in it or it in ("UTC", "GMT"))


def zone_named(given: str) -> str:
    """The database's spelling of what was given to --time-zone."""
    names = {name.lower(): name for name in _zone_names()}
    if (typed := given.strip().lower().replace(" ", "_")) not in names:
        near = [it for it in names if it.endswith(f"/{typed}")] or get_close_matches(typed, names)
        example = names[near[0]] if near else "Europe/Helsinki or UTC"
        raise WayfoldError(f"--time-zone cannot be {given}. Give a name such as {example}.")
    return names[typed]


def offsets_of(abbreviation: str, year: int, zone: str | None) -> set[int]:
    """The seconds east of UTC that it can mean. `zone` settles the matter if it has one of them."""
    own = _clocks([zone], year) if zone else set()
    if named := {offset for name, offset in own if name == abbreviation}:
        return named
    offsets = {offset for name, offset in _all_clocks(year) if name == abbreviation}
    offsets |= {3600 * hours for hours in _ALSO_MEANS.get(abbreviation, [])}
    return offsets & {offset for _, offset in own} or offsets


def changes_near(moments: Iterable[float], zone: str | None) -> list[Change]:
    """The changes within some weeks of any of the moments, in that zone or else in any."""
    periods = {int(moment // PERIOD) for moment in moments if PERIOD < moment < 2**32}
    return sorted({change for period in periods for change in _changes_in(period, zone)})


@cache
def _changes_in(period: int, zone: str | None) -> set[Change]:
    changes, seconds = set(), range(period * PERIOD - DAY, (period + 1) * PERIOD + DAY)
    for name in [zone] if zone else _zone_names():
        before, after = _offset(name, seconds[0]), _offset(name, seconds[-1])
        if before != after:
            at = bisect_left(seconds, True, key=lambda it: _offset(name, it) == after)
            changes.add(Change(seconds[at], before, after))
    return changes


@cache
def _all_clocks(year: int) -> set[tuple[str, int]]:
    return _clocks(_zone_names(), year)


def _clocks(zones: list[str], year: int) -> set[tuple[str, int]]:
    """Their abbreviations and offsets, in winter and in summer."""
    moments = [datetime(year, month, 15, tzinfo=UTC).timestamp() for month in (1, 7, 12)]
    return {
        (str(datetime.fromtimestamp(moment, _zone(name)).tzname()).upper(), _offset(name, moment))
        for name in zones
        for moment in moments
    }


def _offset(zone: str, moment: float) -> int:
    offset = datetime.fromtimestamp(moment, _zone(zone)).utcoffset()
    return int(offset.total_seconds()) if offset else 0


_zone = cache(ZoneInfo)  # its own cache holds only eight
