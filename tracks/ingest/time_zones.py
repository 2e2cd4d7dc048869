"""Look-ups in the IANA time zone database: names, abbreviations, and changes of the clocks."""

from bisect import bisect_left
from collections.abc import Iterable
from datetime import UTC, datetime
from difflib import get_close_matches
from functools import cache
from typing import NamedTuple
from zoneinfo import ZoneInfo, available_timezones

from ...core.errors import WayfoldError

DAY_SECONDS = 86_400
PERIOD = 28 * DAY_SECONDS  # in which no zone changes its clocks twice

# Hours east of UTC. These are in use, although the database has another meaning or none for them.
_EXTRA_OFFSETS = dict(MEZ=1, MESZ=2, BST=6, AST=3, GST=4, ICT=7, SGT=8, BRT=-3, ART=-3)  # noqa: C408

_zone_info = cache(ZoneInfo)  # its own cache holds only eight


class ClockChange(NamedTuple):
    """A change of a zone's offset from UTC, as for daylight saving. All fields are seconds."""

    moment: int  # since 1970 in UTC
    before: int  # east of UTC
    after: int


def resolve_time_zone(given: str) -> str:
    """Return the database's spelling of what was given as `time_zone=`."""
    names = {name.lower(): name for name in _zone_names()}
    if (key := given.strip().lower().replace(" ", "_")) not in names:
        near = [name for name in names if name.endswith(f"/{key}")] or get_close_matches(key, names)
        example = names[near[0]] if near else "Europe/Helsinki or UTC"
        raise WayfoldError(f"`time_zone=` cannot be {given}. Give a name such as {example}.")
    return names[key]


def abbreviation_offsets(abbreviation: str, year: int, zone: str | None) -> set[int]:
    """Return the seconds east of UTC that it can mean. If `zone` uses some of them, only those."""
    local = _abbreviations(year, zone) if zone else set()
    if offsets := {offset for name, offset in local if name == abbreviation}:
        return offsets
    offsets = {offset for name, offset in _abbreviations(year, None) if name == abbreviation}
    if abbreviation in _EXTRA_OFFSETS:
        offsets.add(3600 * _EXTRA_OFFSETS[abbreviation])
    return offsets & {offset for _, offset in local} or offsets


def clock_changes_near(moments: Iterable[float], zone: str | None) -> list[ClockChange]:
    """Return the changes within some weeks of any of the moments, in that zone or else in any."""
    periods = {int(moment // PERIOD) for moment in moments if PERIOD < moment < 2**32}
    return sorted({change for period in periods for change in _changes_in(period, zone)})


@cache
def _zone_names() -> list[str]:
    """Return the zones' names, without abbreviations such as EST, which have no summer time."""
    return sorted(name for name in available_timezones() if "/" in name or name in ("UTC", "GMT"))


@cache
def _changes_in(period: int, zone: str | None) -> set[ClockChange]:
    changes = set()
    seconds = range(period * PERIOD - DAY_SECONDS, (period + 1) * PERIOD + DAY_SECONDS)
    for name in [zone] if zone else _zone_names():
        before, after = _offset(name, seconds[0]), _offset(name, seconds[-1])
        if before != after:
            index = bisect_left(seconds, True, key=lambda second: _offset(name, second) == after)
            changes.add(ClockChange(seconds[index], before, after))
    return changes


@cache
def _abbreviations(year: int, zone: str | None) -> set[tuple[str, int]]:
    """Return the abbreviations and offsets, in winter and summer, of that zone or else of all."""
    moments = [datetime(year, month, 15, tzinfo=UTC).timestamp() for month in (1, 7, 12)]
    return {
        (str(datetime.fromtimestamp(t, _zone_info(name)).tzname()).upper(), _offset(name, t))
        for name in ([zone] if zone else _zone_names())
        for t in moments
    }


def _offset(zone: str, moment: float) -> int:
    offset = datetime.fromtimestamp(moment, _zone_info(zone)).utcoffset()
    return int(offset.total_seconds()) if offset else 0
