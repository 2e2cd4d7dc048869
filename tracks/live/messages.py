"""Reads a fix from a message: a JSON object whose keys are named like the columns of a file.

Keys within keys are joined by dots, as in `position.x`, and a list's items are numbered from 0. No
error or warning shows a value, since any value could be a coordinate.
"""

import json
import re
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import suppress
from datetime import datetime, tzinfo
from functools import lru_cache, reduce
from itertools import islice
from operator import getitem, itemgetter
from typing import Any, NamedTuple
from unicodedata import normalize
from zoneinfo import ZoneInfo

from pydantic_core import from_json

from ...algorithms.cells import cell_key, pattern_regex
from ...core.errors import WayfoldError
from ...core.progress import log
from ..ingest.columns import (
    SECONDS,
    Columns,
    find_columns,
    given_column,
    is_device,
    metres_per_unit,
    unit_in,
)
from ..ingest.sources import ELSEWHERE
from ..ingest.time_zones import resolve_time_zone
from ..ingest.times import EPOCH_UNITS, frame_rate_of
from ..options import KeyOptions, ReadOptions
from ..visit_spec import VisitSpec

MAX_KEYS, MAX_DEPTH = 200, 6  # of one message, that are searched for the columns
MAX_LAYOUTS = 256  # sets of keys that are remembered
MAX_LABEL = 200  # characters of an id, a floor or a zone
LATEST_TIME = 1e11  # seconds since 1970
ONLY_TRACK = "stream"
"""The id of messages that have neither one of their own nor a topic."""
OWNTRACKS_OTHERS = ("lwt", "card", "cmd", "status", "configuration", "waypoints", "encrypted")
"""The types of OwnTracks' messages that may have no time."""
_NESTED, _TEXT = {dict, list, tuple}, (bytes, str)

KeyPath = tuple[str | int, ...]
Getter = Callable[[Any], Any]


TrackKey = tuple[str, str, str]
"""What tells the live tracks apart: the id, then the person and the recording, or empty texts."""


class Fix(NamedTuple):
    track: TrackKey
    time: float  # seconds
    east: float  # metres or degrees
    north: float
    floor: str
    """Or the cell, if the messages name their zones."""


class Unusable(Exception):
    """A message is no fix. The argument is a key of `tally.CAUSES`."""


class MessageLayout(NamedTuple):
    """Where messages with one set of keys have each role."""

    time: Getter
    east: Getter
    north: Getter
    track: Getter | None
    person: Getter | None
    recording: Getter | None
    floor: Getter | None
    seconds: float | None
    """Seconds per unit of time, or None to infer the unit from each time's magnitude."""
    metres: float
    """Metres per unit of length."""


class MessageReader:
    """Turns messages into fixes for one grid, and counts in `dropped` those that are none."""

    def __init__(self, options: KeyOptions, spec: VisitSpec, dropped: Counter[str]) -> None:
        self._options = ReadOptions(**options.model_dump(include={*KeyOptions.model_fields}))
        self._by_zone, self._geographic, self._dropped = spec.by_zone, bool(spec.crs), dropped
        self._time_zone = _time_zone(options.time_zone or spec.time_zone or "UTC")
        self._excluded = tuple(pattern_regex(name.strip().lower()) for name in options.exclude)
        self._layouts: dict[tuple, MessageLayout] = {}
        self._unreadable: set[tuple[KeyPath, ...]] = set()
        self._has_ids = False
        self.n_messages = 0
        self.problem = ""
        """Why the first message that had no usable keys could not be read."""

    def read(self, messages: Iterable[Any]) -> Iterator[Fix]:
        """Yield the fixes of mappings, JSON texts and MQTT messages. A text may have a list."""
        for given in messages:
            topic = None
            if hasattr(given, "payload"):
                topic, given = given.topic, given.payload
            if isinstance(given, _TEXT):
                if not given or given.isspace():
                    continue
                given = _parsed(given)
            for message in given if isinstance(given, list) else (given,):
                self.n_messages += 1
                try:
                    yield self._fix(message, topic)
                except Unusable as fault:
                    self._dropped[fault.args[0]] += 1

    def _fix(self, message: Any, topic: str | None) -> Fix:
        if type(message) is not dict and not isinstance(message, Mapping):
            raise Unusable("malformed")
        if "_type" in message and ("tst" in message or message["_type"] in OWNTRACKS_OTHERS):
            message = self._from_owntracks(message, topic)
        if not (layout := self._layouts.get(shape := _shape(message))):
            if len(self._layouts) >= MAX_LAYOUTS:
                self._layouts.clear()
            layout = self._layouts[shape] = self._find_layout(message)
        return self._fix_by(layout, message, topic)

    def _fix_by(self, layout: MessageLayout, message: Any, topic: str | None) -> Fix:
        track = self._track_of(layout, message, topic)
        time = self._seconds(layout.time(message), layout.seconds)
        floor = _label(layout.floor(message)) if layout.floor else ""
        if self._by_zone:
            zone = normalize("NFC", _label(layout.east(message))) or ELSEWHERE
            return Fix(track, time, 0.0, 0.0, f"{zone}@{floor}" if floor else zone)
        east, north = self._position(layout.east(message), layout.north(message), layout.metres)
        return Fix(track, time, east, north, floor)

    def _track_of(self, layout: MessageLayout, message: Any, topic: str | None) -> TrackKey:
        if layout.track:
            name = _label(layout.track(message))
        else:
            name = "" if self._has_ids else topic or ONLY_TRACK
        if not name:
            raise Unusable("no_id")
        recording = _label(layout.recording(message)) if layout.recording else ""
        full_name = f"{recording}:{name}" if recording else name
        if self._excluded and _is_excluded((name, full_name), self._excluded):
            raise Unusable("excluded")
        return full_name, _label(layout.person(message)) if layout.person else "", recording

    def _position(self, east: Any, north: Any, metres: float) -> tuple[float, float]:
        if type(east) is not float or type(north) is not float:
            east, north = _number(east), _number(north)
        east, north = east * metres, north * metres
        if not (abs(east) < 1e15 and abs(north) < 1e15):
            raise Unusable("no_position")
        if self._geographic and east == north == 0:
            raise Unusable("no_lock")
        if self._geographic and (abs(north) > 90 or not -180 <= east <= 360):
            raise Unusable("not_on_earth")
        return east, north

    def _seconds(self, value: Any, unit: float | None) -> float:
        seconds = value if type(value) is float else _number(value)
        if seconds != seconds:  # It is no number.
            try:
                moment = value if isinstance(value, datetime) else datetime.fromisoformat(value)
                seconds = moment.replace(tzinfo=moment.tzinfo or self._time_zone).timestamp()
            except (TypeError, ValueError, OverflowError):
                raise Unusable("no_time") from None
        elif unit:
            seconds *= unit
        elif seconds >= LATEST_TIME:
            seconds *= next(SECONDS[name] for least, name in EPOCH_UNITS if seconds >= least)
        if not abs(seconds) < LATEST_TIME:
            raise Unusable("no_time")
        return round(1000 * seconds) / 1000

    def _from_owntracks(self, message: Mapping, topic: str | None) -> Mapping:
        """Return an OwnTracks location with usual keys. Its topic names the user and the phone."""
        if message["_type"] != "location":
            raise Unusable("not_a_location")
        topic = _label(message.get("topic")) or topic
        name = topic.removeprefix("owntracks/") if topic else message.get("tid")
        # Its other keys would mislead: `t` is what triggered the message, and `_id` is random.
        kept = {key: message.get(key) for key in ("lat", "lon", "tst", "tid")}
        return kept | {"topic": topic, "track_id": name, "time": message["tst"]}

    def _find_layout(self, message: Mapping) -> MessageLayout:
        paths = tuple(islice(_paths(message), MAX_KEYS))
        if paths in self._unreadable:
            raise Unusable("no_keys")
        try:
            return self._layout_of(paths)
        except WayfoldError as error:
            if len(self._unreadable) >= MAX_LAYOUTS:
                self._unreadable.clear()
            self._unreadable.add(paths)
            if not self.problem:
                self.problem = str(error)
                log.warning(f"{error} Such messages are skipped.")
            raise Unusable("no_keys") from None

    def _layout_of(self, paths: tuple[KeyPath, ...]) -> MessageLayout:
        options, source = self._options, "A message"
        path_of = _named(paths, options)
        names = list(path_of)
        columns = find_columns(names, options, source, "either")
        self._check_kind(columns)
        # A device that is not the track may be the receiver, which changes from fix to fix.
        is_person = options.person_column or not is_device(columns.person or "")
        person = columns.person if is_person and columns.person != columns.track else None
        recording = given_column(names, options, "recording", source)
        rate = frame_rate_of(columns, options, source)
        time_unit = options.time_unit or unit_in(columns.time)
        is_length = not (columns.geographic or columns.by_zone)
        metres = metres_per_unit(columns.east, options.unit, "a message") if is_length else 1.0
        self._has_ids |= columns.track is not None

        def optional(name: str | None) -> Getter | None:
            return _getter(path_of[name]) if name else None

        return MessageLayout(
            time=_getter(path_of[columns.time]),
            east=_getter(path_of[columns.east]),
            north=_getter(path_of[columns.north]),
            track=optional(columns.track),
            person=optional(person),
            recording=optional(recording),
            floor=optional(columns.floor),
            seconds=1 / rate if rate else SECONDS.get(time_unit or ""),
            metres=metres,
        )

    def _check_kind(self, columns: Columns) -> None:
        kinds = {(True, False): "zones", (False, True): "degrees", (False, False): "metres"}
        given = kinds[columns.by_zone, columns.geographic]
        if given != (saved := kinds[self._by_zone, self._geographic]):
            flag = {"zones": "zone", "degrees": "lat", "metres": "x"}[saved]
            raise WayfoldError(
                f"A message has its position in {given}, and the saved grid is for {saved}. "
                f"Check the grid, or name the keys with flags such as `{flag}_column=`."
            )


def _time_zone(name: str) -> tzinfo | None:
    """Return the zone with this name, or with an offset such as +02:00."""
    if re.fullmatch(r"[-+]\d\d:\d\d", name):
        return datetime.strptime(name, "%z").tzinfo
    return ZoneInfo(resolve_time_zone(name))


def _parsed(text: bytes | str) -> Any:
    try:
        return from_json(text)
    except (ValueError, TypeError):
        with suppress(ValueError, RecursionError):  # This one skips a byte-order mark.
            return json.loads(text.encode() if isinstance(text, str) else text)


def _shape(message: Mapping, depth: int = MAX_DEPTH) -> tuple:
    """Return the keys and those within them, several times faster than `_paths` does."""
    if _NESTED.isdisjoint(map(type, message.values())) or not depth:
        return tuple(message)
    return tuple(
        (key, _shape(value if type(value) is dict else dict(enumerate(value)), depth - 1))
        if type(value) in _NESTED
        else key
        for key, value in message.items()
    )


def _paths(value: Any, path: KeyPath = ()) -> Iterator[KeyPath]:
    """Yield the path to each scalar within `value`."""
    if path and type(value) not in _NESTED:
        yield path
    elif len(path) < MAX_DEPTH:
        for key, inner in value.items() if isinstance(value, Mapping) else enumerate(value):
            yield from _paths(inner, (*path, key))


def _named(paths: Iterable[KeyPath], options: ReadOptions) -> dict[str, KeyPath]:
    """Name each path by its last key, or by all its keys if an option does or the last repeats."""
    given = {str(value).strip().casefold() for value in options.model_dump().values()}
    whole = {".".join(map(str, path)): path for path in paths}
    uses = Counter(path[-1] for path in whole.values())

    def name_of(name: str, path: KeyPath) -> str:
        is_enough = isinstance(path[-1], str) and uses[path[-1]] == 1
        return str(path[-1]) if is_enough and name.casefold() not in given else name

    return {name_of(name, path): path for name, path in whole.items()}


def _getter(path: KeyPath) -> Getter:
    return itemgetter(*path) if len(path) == 1 else lambda message: reduce(getitem, path, message)


def _number(value: Any) -> float:
    """Return a number, or one that is written as text, or else NaN."""
    try:
        return float("nan" if isinstance(value, bool) else value)
    except (TypeError, ValueError, OverflowError):
        return float("nan")


def _label(value: Any) -> str:
    """Return an id or a name as text, in which 7.0 is 7. It is empty if there is none."""
    if type(value) is int:
        return str(value)[:MAX_LABEL]
    if type(value) is not str:
        value = "" if value is None or value != value else cell_key(value)
    if len(label := value.strip()) > MAX_LABEL:
        raise Unusable("malformed")
    return label if label.isascii() else label.encode(errors="replace").decode()


@lru_cache(maxsize=10_000)
def _is_excluded(names: tuple[str, ...], patterns: tuple[str, ...]) -> bool:
    return any(re.fullmatch(pattern, name.lower()) for name in names for pattern in patterns)
