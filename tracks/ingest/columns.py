"""Which column plays which role, and the unit that its name states."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, replace
from typing import Literal

from ...core.errors import WayfoldError
from ..options import ReadOptions

PositionKind = Literal["coordinates", "zones", "either"]
NO_CELLS_MESSAGE = "Give one of `cell=METRES`, `zones=GEOJSON` and `grid=VISITS`."

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86400.0}

_SPELLINGS = {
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
_TRACK = "(track|trajectory|traj|trip|path|journey|session)(id|no|number|name)?"
_MOVER = (
    "id|uid|mmsi|individuallocalidentifier|(user|person|pedestrian|ped|visitor|customer|shopper"
    "|subject|agent|object|device|tag|cart|vehicle|taxi|animal|individual)(id|no|number)?"
)
_LABEL = "(id|no|nr|number|name|code|key|hash|uuid|guid)"
_PERSON = (
    "uid|individuallocalidentifier"
    f"|(person|user|visitor|customer|patient|shopper|participant|subject|individual){_LABEL}?"
    "|(pedestrian|ped|client|member|guest|employee|staff|worker|student|resident|driver|rider"
    f"|passenger|travell?er|tourist|respondent|subscriber|account|player|animal){_LABEL}"
)
_PHONE = f"(phone|smartphone|handset|imei|imsi|msisdn|maid|idfa|advertising){_LABEL}?"
_DEVICE = f"(device|(client|device|hashed)?mac(address)?){_LABEL}?"
_OF_STAY = "(stay|visit|session|stop|dwell|event|zone|room|local|utc)?"
_AT = "(at|on|ts|frame|(date)?time(stamp)?)?(local|utc)?"
_START = (
    f"{_OF_STAY}(enter(ed)?|entry|arrival|arrived?|start(ed)?|begin|began|seen|first(seen)?"
    f"|check(ed)?in|admit(ted)?|admission|connect(ed)?){_AT}|(t|time|timestamp|datetime|frame)(in|start|begin|from|entry)"
    "|(in|from)time|from"
)
_END = (
    f"{_OF_STAY}(end(ed)?|stop(ped)?|finish(ed)?|exit(ed)?|leave|leaving|depart(ure|ed)?|lastseen"
    f"|check(ed)?out|discharged?|disconnect(ed)?|until){_AT}|(left|last|out|to)(at|time|timestamp|frame)"
    "|(t|time|timestamp|datetime|frame)(out|end|stop|to|exit|left)|to"
)
_TAG = f"mmsi|taglocalidentifier|(tag|badge|card|tracker|logger|vehicle|taxi|cab|car){_LABEL}?"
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
_NAMES = {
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
        f"{_OF_STAY}(duration|dur)(time)?|(total)?(dwell(ing)?|stay|residence|stop)(time|length)?"
        "|(session|visit)length|timespent|timeinzone|(length|duration)ofstay",
        "sec(ond)?s|min(ute)?s",
    ],
    "x": ["(pos|position|loc|location|coord)?x|x(pos|position|coord|coordinate)|easting"],
    "y": ["(pos|position|loc|location|coord)?y|y(pos|position|coord|coordinate)|northing"],
    "lat": ["(location|gps|position|decimal)?lat(itude)?"],
    "lon": ["(location|gps|position|decimal)?(lon|lng|long|longitude)"],
    "floor": ["(floor|storey)(id|no|number|name|level)?", "level"],
    "zone": [
        "zone(name|label)?",
        "zone(id|no|number)",
        "(area|room|region|location|place|department|section|beacon)(name|id)?",
    ],
}


@dataclass(frozen=True)
class Columns:
    track: str | None
    time: str
    date: str | None  # a column of its own, beside the time of day
    east: str
    north: str
    floor: str | None
    geographic: bool
    by_zone: bool = False  # `east` and `north` are then both the column of zones
    person: str | None = None
    person_is_tag: bool = False  # which stands for a person only if tags are not reused
    recordings: tuple[str, ...] = ()  # in each of whose values the ids may start again
    end: str | None = None  # of a row that is a stay
    duration: str | None = None

    @property
    def counts_frames(self) -> bool:
        return bool(re.search("^frame|frame$", _split(self.time)[0]))


def split_length(name: str) -> tuple[str, str | None]:
    """A length's plain name and its unit. In `x_min`, min is no unit."""
    plain, unit = _split(name)
    return (plain + unit, None) if unit in SECONDS and unit else (plain, unit)


def unit_in(name: str) -> str | None:
    """The unit in a name such as `x/cm`, `x [cm]` or `time_ms`."""
    return _split(name)[1]


def is_header(row: Sequence[str], settings: ReadOptions) -> bool:
    given = {settings.x_column, settings.y_column, settings.lat_column, settings.lon_column}
    known = [role for role in ("x", "y", "lat", "lon") if candidates(row, role)]
    names_zones = settings.zone_column in row or candidates(row, "zone")
    has_times = settings.time_column in row or candidates(row, "time")
    return len(known) + len(given.intersection(row)) >= 2 or bool(names_zones and has_times)


def find_columns(
    names: Sequence[str], settings: ReadOptions, source: str, wanted: PositionKind = "coordinates"
) -> Columns:
    listing = _listing(names)

    def choose(role: str) -> str | None:
        if given := named_column(names, settings, role, source):
            return given
        found = _id_candidates(names) if role == "id" else candidates(names, role)
        if len(found) > 1:
            raise WayfoldError(
                f"In {source}, the {role} could be {' or '.join(found)}. "
                f"Choose with --{role}-column."
            )
        return found[0] if found else None

    pairs = [("x", "y"), ("lon", "lat")]
    flagged = [pair for pair in pairs if any(getattr(settings, f"{role}_column") for role in pair)]
    tried = [] if settings.zone_column else flagged or pairs
    found = {pair: (choose(pair[0]), choose(pair[1])) for pair in tried}
    complete = [(pair, east, north) for pair, (east, north) in found.items() if east and north]
    if wanted == "zones" and complete:
        raise WayfoldError(NO_CELLS_MESSAGE)
    # Half a position is a misnamed column, and no export of zones.
    if wanted != "coordinates" and not any(map(any, found.values())) and (zone := choose("zone")):
        complete = [(("zone", "zone"), zone, zone)]
        names = [name for name in names if name != zone]
    elif settings.zone_column:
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
            f"In {source}, the position could be {choices}. Choose with `x_column=` or `lat_column=`."
        )
    pair, east, north = complete[0]
    if (time := choose("time")) is None:
        raise WayfoldError(f"{source} has no times. {listing} Name them with `time_column=`.")
    geographic, by_zone, track = pair[0] == "lon", pair[0] == "zone", choose("id")
    person = choose("person") if settings.person_column else _person(names, track, geographic)
    is_tag = bool(person and not settings.person_column and _matching([person], _TAG))
    if settings.person_column and not track:
        track = person
    floor = choose("floor")
    found_columns = Columns(
        track, time, None, east, north, floor, geographic, by_zone, person, is_tag
    )
    return with_time(found_columns, names, time)


def with_time(columns: Columns, names: Sequence[str], time: str) -> Columns:
    """With that column as the time, and with the date that goes with it."""
    dates = [day_beside(names, time), *candidates(names, "date"), day_beside(names, columns.time)]
    return replace(columns, time=time, date=next((it for it in dates if it and it != time), None))


def day_beside(names: Sequence[str], time: str) -> str | None:
    """Such as `start_day` beside `start_min`, or `end_date` beside `end_time`."""
    stem = re.sub(f"{_AT}$", "", _split(time)[0], count=1)
    return next(iter(_matching(names, f"{stem}(day|date)(no|number)?")), None) if stem else None


def named_column(names: Sequence[str], settings: ReadOptions, role: str, source: str) -> str | None:
    """The column that the role's flag names, if the flag is given."""
    if not (given := getattr(settings, f"{role}_column")):
        return None
    if not (found := [name for name in names if name.casefold() == given.strip().casefold()]):
        raise WayfoldError(f"{source} has no column {given} for --{role}-column. {_listing(names)}")
    return found[0]


def is_named_after(name: str, kind: str) -> bool:
    """Whether a column, or an id such as `cart-7`, is named after one of the `_KINDS`."""
    return bool(_matching([name], rf"({_KINDS[kind]})({_LABEL}|\d+)?"))


def recording_candidates(names: Sequence[str], track: str | None = None) -> list[str]:
    """The widest first. Trips may also be numbered for each cart or device."""
    has_trips = bool(track and _matching([track], _TRACK))
    kinds = ["day", "recording", "sensor", *["cart", "carrier"] * has_trips]
    return [name for kind in kinds for name in names if is_named_after(name, kind)]


def is_device(name: str) -> bool:
    """Whether a column could name a receiver, or a label, as well as what a person carries."""
    return bool(_matching([name], f"{_DEVICE}|{_TAG}"))


def _listing(names: Sequence[str]) -> str:
    return f"Its columns are: {', '.join(names)[:500]}."


def _person(names: Sequence[str], track: str | None, geographic: bool) -> str | None:
    """The column that best tells people apart. It may be that of the ids."""
    patterns = [_PERSON, _PHONE]
    if track and not _matching([track], f"{_DEVICE}|{_TAG}") and not is_named_after(track, "cart"):
        patterns += [_DEVICE, _TAG]
    elif geographic:  # indoors, a device may well be on a cart
        patterns += [_DEVICE]
    found = next((found for pattern in patterns if (found := _matching(names, pattern))), [])
    # Two people may share a name.
    return min(found, key=lambda name: (name != track, "id" not in _split(name)[0]), default=None)


def _id_candidates(names: Sequence[str]) -> list[str]:
    # A person makes many tracks, so beside a track's id a person's is no rival.
    if _matching(names, _TRACK):
        return _matching(names, f"{_TRACK}|id")
    other_ids = [
        name
        for name in names
        if (re.search(r"[\W_](?i:id)$|[a-z]I[Dd]$", name) or _matching([name], _PERSON))
        and not _matching([name], "(event|row|record|point|fix|frame|floor|zone|map|site)id")
    ]
    movers = _matching(names, _MOVER)
    if len(movers) > 1 and not _matching(movers, "id"):
        # A person may have several devices, and a cart several people.
        movers = [name for name in movers if not _matching([name], _PERSON)] or movers
    other_ids = [name for name in other_ids if not recording_candidates([name])] or other_ids
    carried = _matching(names, f"{_PHONE}|{_DEVICE}|{_TAG}|({_KINDS['cart']}){_LABEL}?")
    return movers or _matching(names, "taglocalidentifier") or other_ids or carried[:1]


def candidates(names: Sequence[str], role: str) -> list[str]:
    return next((found for pattern in _NAMES[role] if (found := _matching(names, pattern))), [])


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, _split(name)[0])]


def _split(name: str) -> tuple[str, str | None]:
    """A name's letters and digits in lower case, and its unit apart."""
    words = re.findall(r"[^\W_]+|°", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    for unit in {*METRES, *SECONDS, *_SPELLINGS} if len(words) > 1 else ():
        if re.fullmatch(f"{unit}|{_SPELLINGS.get(unit, unit)}", words[-1]):
            return "".join(words[: -2 if words[1:-1][-1:] == ["in"] else -1]), unit
    return "".join(words), None
