"""Choosing the column for each role, such as the id or the time, from the columns' names.

An option such as `time_column=` always wins. Otherwise names are matched against the patterns
below, and a tie is an error that asks for the option. A name may also state a unit, as in `x_cm`.
"""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from functools import lru_cache
from typing import Literal

from ...core.errors import WayfoldError
from ..options import Axes, ReadOptions

PositionKind = Literal["coordinates", "zones", "either"]
"""What a command can use as a row's position: two coordinates, the name of a zone, or either."""
NO_CELLS_MESSAGE = (
    "Give one of `cell=METRES`, `zones=GEOJSON` and `grid=VISITS`, or `places=True`. A good first "
    "cell is about a tenth of the site's width, such as 5 for a store or 1000 for a city."
)

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86400.0}

_UNIT_SPELLINGS = {
    "m": "met(?:re|er)s?",
    "s": "sec(?:ond)?s?",
    "ms": "milli(?:second)?s|msecs?",
    "min": "mins|minutes?",
    "h": "hrs?|hours?",
    "ft": "feet",
    "px": "pixels?",
    "deg": "degrees|°|dd|wgs84",
    "utc": "gmt",
}
# Patterns for names as `_split_name` gives them: in lower case, without punctuation or unit.
_TRACK = "(track|trajectory|traj|trip|path|journey|session)(id|no|number|name)?"
_MOVING_OBJECT = (
    "id|uid|mmsi|individuallocalidentifier|(user|person|pedestrian|ped|visitor|customer|shopper"
    "|subject|agent|object|device|tag|cart|vehicle|taxi|animal|individual)(id|no|number)?"
)
_NOT_TRACK_ID = "(event|row|record|point|fix|frame|floor|zone|map|site)id"
_ID_WORD = "(id|no|nr|number|name|code|key|hash|uuid|guid)"
_PERSON = (
    "uid|individuallocalidentifier"
    f"|(person|user|visitor|customer|patient|shopper|participant|subject|individual){_ID_WORD}?"
    "|(pedestrian|ped|client|member|guest|employee|staff|worker|student|resident|driver|rider"
    f"|passenger|travell?er|tourist|respondent|subscriber|account|player|animal){_ID_WORD}"
)
_PHONE = f"(phone|smartphone|handset|imei|imsi|msisdn|maid|idfa|advertising){_ID_WORD}?"
_DEVICE = f"(device|(client|device|hashed)?mac(address)?){_ID_WORD}?"
_STAY = "(stay|visit|session|stop|dwell|event|zone|room|local|utc)?"
_TIME_WORD = "(at|on|ts|frame|(date)?time(stamp)?)?(local|utc)?"
_START = (
    f"{_STAY}(enter(ed)?|entry|arrival|arrived?|start(ed)?|begin|began|seen|first(seen)?"
    f"|check(ed)?in|admit(ted)?|admission|connect(ed)?){_TIME_WORD}"
    "|(t|time|timestamp|datetime|frame)(in|start|begin|from|entry)|(in|from)time|from"
)
_END = (
    f"{_STAY}(end(ed)?|stop(ped)?|finish(ed)?|exit(ed)?|leave|leaving|depart(ure|ed)?|lastseen"
    f"|check(ed)?out|discharged?|disconnect(ed)?|until){_TIME_WORD}"
    "|(left|last|out|to)(at|time|timestamp|frame)"
    "|(t|time|timestamp|datetime|frame)(out|end|stop|to|exit|left)|to"
)
_TAG = f"mmsi|taglocalidentifier|(tag|badge|card|tracker|logger|vehicle|taxi|cab|car){_ID_WORD}?"
_KINDS = {
    "trip": "trip|journey|session",
    "cart": "cart|trolley|basket|buggy|wheelchair|forklift|bike|scooter",
    "recording": "video|vid|scene|scenario|clip|sequence|seq|recording|run|trial|experiment|episode"
    "|take|match|game|half",
    "day": "day|date|weekday|dayofweek",
    "carrier": "device|tag|vehicle|taxi|driver",
    "sensor": "camera|cam|file|dataset|site|store",
}
# For each role, patterns in order of preference: a later one counts only if no earlier one matches.
_ROLE_PATTERNS = {
    "time": [
        "(base|gps|local|utc|unix|epoch)?(date)?time(stamp)?|t|ts|epoch|(track|record)edat",
        "frame(id|no|nr|number)?",
        "date",
        _START,
        "(start|entry|arrival)date",
    ],
    "start": [_START],
    "date": ["(local|utc)?date"],
    "end": [_END, "(end|exit|departure)date"],
    "duration": [
        f"{_STAY}(duration|dur)(time)?|(total)?(dwell(ing)?|stay|residence|stop)(time|length)?"
        "|(session|visit)length|timespent|timeinzone|(length|duration)ofstay",
        "sec(ond)?s|min(ute)?s",
    ],
    "x": ["(pos|position|loc|location|coord)?x|x(pos|position|coord|coordinate)|easting"],
    "y": ["(pos|position|loc|location|coord)?y|y(pos|position|coord|coordinate)|northing"],
    "lat": ["(location|gps|position|decimal)?lat(itude)?"],
    "lon": ["(location|gps|position|decimal)?(lon|lng|long|longitude)"],
    "position": [
        "(the|wkb|wkt)?geom(etry)?|wkt|(geo)?(point|pos|position|location|coord|coordinate)s?|xy"
        "|gps|(lat(itude)?|lon|lng|long|longitude){2}"
    ],
    "floor": ["(floor|storey)(id|no|number|name|level)?", "level"],
    "zone": [
        "zone(name|label)?",
        "zone(id|no|number)",
        "(area|room|region|location|place|department|section|beacon)(name|id)?",
    ],
}


@dataclass(frozen=True)
class Columns:
    """The name of the source's column for each role."""

    track: str | None
    time: str
    date: str | None  # a column of its own, beside the time of day
    east: str
    north: str
    floor: str | None
    geographic: bool  # whether `east` and `north` are longitude and latitude
    by_zone: bool = False  # whether `east` and `north` are both the column of zones
    person: str | None = None
    person_is_tag: bool = False  # A tag stands for a person only if tags are not reused.
    recordings: tuple[str, ...] = ()  # in each of whose values the ids may start again
    end: str | None = None  # of a row that is a stay
    duration: str | None = None
    axes: Axes | None = None  # of columns that were not named as latitude and longitude

    @property
    def counts_frames(self) -> bool:
        return bool(re.search("^frame|frame$", _split_name(self.time)[0]))

    def with_axes(self, axes: Axes) -> "Columns":
        """Return these columns with x and y taken as degrees, if `axes` says so."""
        east, north = (self.north, self.east) if axes == "latlon" else (self.east, self.north)
        return replace(self, east=east, north=north, geographic=axes != "xy", axes=axes)

    def with_time(self, time: str, names: Sequence[str]) -> "Columns":
        """Return these columns with another as the time, and with the date that goes with it."""
        own_day, earlier_day = matching_day(names, time), matching_day(names, self.time)
        dates = own_day, *candidates(names, "date"), earlier_day
        return replace(self, time=time, date=next((d for d in dates if d and d != time), None))


def find_columns(
    names: Sequence[str], options: ReadOptions, source: str, position_kind: PositionKind
) -> Columns:
    """Choose the columns of position, time, id, person and floor. `source` is for messages."""
    listing = _list_columns(names)

    def choose(role: str) -> str | None:
        if given := given_column(names, options, role, source):
            return given
        matches = _id_candidates(names) if role == "id" else candidates(names, role)
        if len(matches) > 1:
            raise WayfoldError(
                f"In {source}, the {role} could be {' or '.join(matches)}. "
                f"Choose with `{role}_column=`."
            )
        return matches[0] if matches else None

    pairs = [("x", "y"), ("lon", "lat")]
    requested = [pair for pair in pairs if any(getattr(options, f"{role}_column") for role in pair)]
    tried = [] if options.zone_column else requested or pairs
    chosen = {pair: (choose(pair[0]), choose(pair[1])) for pair in tried}
    complete = [(pair[0], east, north) for pair, (east, north) in chosen.items() if east and north]
    if position_kind == "zones" and complete:
        raise WayfoldError(NO_CELLS_MESSAGE)
    # One coordinate alone means that the other is misnamed, and not that this is a table of zones.
    may_be_zones = position_kind != "coordinates" and not any(map(any, chosen.values()))
    if may_be_zones and (zone := choose("zone")):
        complete = [("zone", zone, zone)]
        names = [name for name in names if name != zone]
    elif options.zone_column:
        raise WayfoldError(
            "This needs coordinates. Drop `zone_column=` and give tracks with them, "
            "or first `wayfold summarise` the zones without `cell=`."
        )
    if not complete:
        raise WayfoldError(
            f"{source} has no x and y, and no lat and lon. {listing} "
            "Name them with `x_column=` and `y_column=`, or `lat_column=` and `lon_column=`. "
            "To summarise an export that only names zones, give `zone_column=` and no `cell=`."
        )
    if len(complete) > 1:
        choices = " or ".join(f"{east} and {north}" for _, east, north in complete)
        raise WayfoldError(
            f"In {source}, the position could be {choices}. "
            "Choose with `x_column=` or `lat_column=`."
        )
    kind, east, north = complete[0]
    if (time := choose("time")) is None:
        raise WayfoldError(f"{source} has no times. {listing} Name them with `time_column=`.")
    geographic, by_zone, track = kind == "lon", kind == "zone", choose("id")
    person = choose("person") if options.person_column else _find_person(names, track, geographic)
    is_tag = bool(person and not options.person_column and _matches(person, _TAG))
    if options.person_column and not track:
        track = person
    floor = choose("floor")
    columns = Columns(track, time, None, east, north, floor, geographic, by_zone, person, is_tag)
    return columns.with_time(time, names)


def is_header(options: ReadOptions, row: Sequence[str]) -> bool:
    """Return whether a row of text names two coordinates, or a zone and a time."""
    given = {options.x_column, options.y_column, options.lat_column, options.lon_column}
    known = [role for role in ("x", "y", "lat", "lon") if candidates(row, role)]
    has_zones = options.zone_column in row or candidates(row, "zone")
    has_times = options.time_column in row or candidates(row, "time")
    has_positions = has_zones or options.position_column in row or candidates(row, "position")
    return len(known) + len(given.intersection(row)) >= 2 or bool(has_positions and has_times)


def given_column(names: Sequence[str], options: ReadOptions, role: str, source: str) -> str | None:
    """Return the column that the role's option names, or None if the option is not given."""
    if not (given := getattr(options, f"{role}_column")):
        return None
    if not (matches := [name for name in names if name.casefold() == given.strip().casefold()]):
        listing = _list_columns(names)
        raise WayfoldError(f"{source} has no column {given} for `{role}_column=`. {listing}")
    return matches[0]


def candidates(names: Sequence[str], role: str) -> list[str]:
    """Return the names that match the first of the role's patterns that any name matches."""
    return _first_matches(names, _ROLE_PATTERNS[role])


def matching_day(names: Sequence[str], time: str) -> str | None:
    """Return the day column of a time, such as `start_day` for `start_min`, if there is one."""
    stem = re.sub(f"{_TIME_WORD}$", "", _split_name(time)[0], count=1)
    return next(iter(_matching(names, f"{stem}(day|date)(no|number)?")), None) if stem else None


def recording_candidates(names: Sequence[str], track: str | None = None) -> list[str]:
    """Return the columns within whose values ids may start again, from the widest scope down.

    If `track` is a column of trips, those may also be numbered for each cart or device.
    """
    has_trips = bool(track and _matches(track, _TRACK))
    kinds = ["day", "recording", "sensor", *["cart", "carrier"] * has_trips]
    return [name for kind in kinds for name in names if is_named_after(name, kind)]


def is_named_after(name: str, kind: str) -> bool:
    """Return whether a column, or an id such as `cart-7`, is named after one of the `_KINDS`."""
    return _matches(name, rf"({_KINDS[kind]})({_ID_WORD}|\d+)?")


def is_device(name: str) -> bool:
    """Return whether a column names devices or tags, which a person may or may not be carrying."""
    return _matches(name, f"{_DEVICE}|{_TAG}")


def unit_in(name: str) -> str | None:
    """Return the unit in a name such as `x/cm`, `x [cm]` or `time_ms`."""
    return _split_name(name)[1]


def split_length_name(name: str) -> tuple[str, str | None]:
    """Return the normalised name of a length, and its unit. In `x_min`, min is not a unit."""
    stem, unit = _split_name(name)
    return (stem + unit, None) if unit in SECONDS and unit else (stem, unit)


def metres_per_unit(column: str, given_unit: str | None, source: str) -> float:
    """Return the factor that converts the column to metres."""
    unit = given_unit or unit_in(column) or "m"
    if given_unit == "px":
        return 1.0
    if unit == "px":
        raise WayfoldError(
            f"In {source}, {column} is in pixels, and not in a unit of length. Add `unit='px'` for "
            "cells in pixels, or `homography=FILE` for metres."
        )
    if unit not in METRES:
        raise WayfoldError(
            f"In {source}, {column} is not in a unit of length. Convert it to metres, "
            "or name degrees with `lat_column=` and `lon_column=`."
        )
    return METRES[unit]


def _list_columns(names: Sequence[str]) -> str:
    return f"Its columns are: {', '.join(names)[:500]}."


def _find_person(names: Sequence[str], track: str | None, geographic: bool) -> str | None:
    """Return the column that best tells people apart. It may be the column of track ids."""
    patterns = [_PERSON, _PHONE]
    if track and not is_device(track) and not is_named_after(track, "cart"):
        patterns += [_DEVICE, _TAG]
    elif geographic:  # indoors, a device may well be on a cart
        patterns += [_DEVICE]
    matches = _first_matches(names, patterns)
    # Prefer an id to a name, which two people may share.
    return min(matches, key=lambda n: (n != track, "id" not in _split_name(n)[0]), default=None)


def _id_candidates(names: Sequence[str]) -> list[str]:
    """Return the best columns for the track ids. More than one is a tie."""
    if _matching(names, _TRACK):  # A person makes many tracks, so a person's id does not compete.
        return _matching(names, f"{_TRACK}|id")
    ids = [n for n in names if re.search(r"[\W_](?i:id)$|[a-z]I[Dd]$", n) or _matches(n, _PERSON)]
    other_ids = [name for name in ids if not _matches(name, _NOT_TRACK_ID)]
    objects = _matching(names, _MOVING_OBJECT)
    if len(objects) > 1 and not _matching(objects, "id"):
        # A person may have several devices, and a cart several people.
        objects = [name for name in objects if not _matches(name, _PERSON)] or objects
    other_ids = [name for name in other_ids if not recording_candidates([name])] or other_ids
    carried = _matching(names, f"{_PHONE}|{_DEVICE}|{_TAG}|({_KINDS['cart']}){_ID_WORD}?")
    return objects or _matching(names, "taglocalidentifier") or other_ids or carried[:1]


def _first_matches(names: Sequence[str], patterns: Sequence[str]) -> list[str]:
    return next((matches for pattern in patterns if (matches := _matching(names, pattern))), [])


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    return [name for name in names if _matches(name, pattern)]


def _matches(name: str, pattern: str) -> bool:
    return bool(re.fullmatch(pattern, _split_name(name)[0]))


@lru_cache(maxsize=4096)  # the search for a CSV's header tests each value against many patterns
def _split_name(name: str) -> tuple[str, str | None]:
    """Return a name's letters and digits in lower case, without its unit, and the unit."""
    words = re.findall(r"[^\W_]+|°", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    for unit in {*METRES, *SECONDS, *_UNIT_SPELLINGS} if len(words) > 1 else ():
        if re.fullmatch(f"{unit}|{_UNIT_SPELLINGS.get(unit, unit)}", words[-1]):
            return "".join(words[: -2 if words[1:-1][-1:] == ["in"] else -1]), unit
    return "".join(words), None
