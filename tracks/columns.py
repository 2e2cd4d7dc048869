"""Which column plays which role, and the unit that its name states."""

import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal

from ..errors import WayfoldError
from .settings import ReadSettings

Wanted = Literal["coordinates", "zones", "either"]
NO_CELLS = "Give one of --cell METRES, --zones GEOJSON and --grid VISITS."

METRES = {"m": 1.0, "cm": 0.01, "mm": 0.001, "km": 1000.0, "ft": 0.3048}
SECONDS = {"s": 1.0, "ms": 1e-3, "us": 1e-6, "ns": 1e-9, "min": 60.0, "h": 3600.0, "days": 86400.0}

_SPELLINGS = {
    "m": "met(?:re|er)s?",
    "s": "sec(?:ond)?s?",
    "ms": "milli(?:second)?s",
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
_CART = f"(cart|trolley|basket){_LABEL}?"
_TAG = f"mmsi|taglocalidentifier|(tag|badge|card|tracker|logger|vehicle|taxi|cab|car){_LABEL}?"
# For each role, patterns in order of preference: a later one counts only if no earlier one matches.
_NAMES = {
    "time": [
        "(base|gps|local|utc|unix|epoch)?(date)?time(stamp)?|t|ts|epoch|(track|record)edat",
        "frame(id|no|nr|number)?",
        "date",
        "(enter(ed)?|entry|arrival|arrived|start|seen|first(seen)?)(at|time|timestamp)?",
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

    @property
    def counts_frames(self) -> bool:
        return _split(self.time)[0].startswith("frame")


def split_length(name: str) -> tuple[str, str | None]:
    """A length's plain name and its unit. In `x_min`, min is no unit."""
    plain, unit = _split(name)
    return (plain + unit, None) if unit in SECONDS and unit else (plain, unit)


def unit_in(name: str) -> str | None:
    """The unit in a name such as `x/cm`, `x [cm]` or `time_ms`."""
    return _split(name)[1]


def is_header(row: Sequence[str], settings: ReadSettings) -> bool:
    given = {settings.x_column, settings.y_column, settings.lat_column, settings.lon_column}
    known = [role for role in ("x", "y", "lat", "lon") if _candidates(row, role)]
    names_zones = settings.zone_column in row or _candidates(row, "zone")
    has_times = settings.time_column in row or _candidates(row, "time")
    return len(known) + len(given.intersection(row)) >= 2 or bool(names_zones and has_times)


def find_columns(
    names: Sequence[str], settings: ReadSettings, source: str, wanted: Wanted = "coordinates"
) -> Columns:
    listing = f"Its columns are: {', '.join(names)[:500]}."

    def choose(role: str) -> str | None:
        if given := getattr(settings, f"{role}_column"):
            found = [name for name in names if name.casefold() == given.strip().casefold()]
            if not found:
                raise WayfoldError(f"{source} has no column {given} for --{role}-column. {listing}")
            return found[0]
        found = _id_candidates(names) if role == "id" else _candidates(names, role)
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
        raise WayfoldError(NO_CELLS)
    # Half a position is a misnamed column, and no export of zones.
    if wanted != "coordinates" and not any(map(any, found.values())) and (zone := choose("zone")):
        complete = [(("zone", "zone"), zone, zone)]
        names = [name for name in names if name != zone]
    elif settings.zone_column:
        raise WayfoldError(
            "This needs coordinates. Drop --zone-column and give tracks with them, "
            "or first `wayfold summarise` the zones without --cell."
        )
    if not complete:
        raise WayfoldError(
            f"{source} has no x and y, and no lat and lon. {listing} "
            "Name them with --x-column and --y-column, or --lat-column and --lon-column. "
            "To summarise an export that only names zones, give --zone-column and no --cell."
        )
    if len(complete) > 1:
        choices = " or ".join(f"{east} and {north}" for _, east, north in complete)
        raise WayfoldError(
            f"In {source}, the position could be {choices}. Choose with --x-column or --lat-column."
        )
    pair, east, north = complete[0]
    if (time := choose("time")) is None:
        raise WayfoldError(f"{source} has no times. {listing} Name them with --time-column.")
    date = next((name for name in _matching(names, "(local|utc)?date") if name != time), None)
    geographic, by_zone, track = pair[0] == "lon", pair[0] == "zone", choose("id")
    person = choose("person") if settings.person_column else _person(names, track, geographic)
    is_tag = bool(person and not settings.person_column and _matching([person], _TAG))
    if settings.person_column and not track:
        track = person
    floor = choose("floor")
    return Columns(track, time, date, east, north, floor, geographic, by_zone, person, is_tag)


def _person(names: Sequence[str], track: str | None, geographic: bool) -> str | None:
    """The column that best tells people apart. It may be that of the ids."""
    patterns = [_PERSON, _PHONE]
    if track and not _matching([track], f"{_DEVICE}|{_TAG}|{_CART}"):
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
    carried = _matching(names, f"{_PHONE}|{_DEVICE}|{_TAG}|{_CART}")
    return movers or _matching(names, "taglocalidentifier") or other_ids or carried[:1]


def _candidates(names: Sequence[str], role: str) -> list[str]:
    return next((found for pattern in _NAMES[role] if (found := _matching(names, pattern))), [])


def _matching(names: Sequence[str], pattern: str) -> list[str]:
    return [name for name in names if re.fullmatch(pattern, _split(name)[0])]


def _split(name: str) -> tuple[str, str | None]:
    """A name's letters and digits in lower case, and its unit apart."""
    words = re.findall(r"[^\W_]+|°", re.sub(r"(?<=[a-z])(?=[A-Z])", " ", name).casefold())
    for unit in {*METRES, *SECONDS, *_SPELLINGS} if len(words) > 1 else ():
        if re.fullmatch(f"{unit}|{_SPELLINGS.get(unit, unit)}", words[-1]):
            return "".join(words[:-1]), unit
    return "".join(words), None
