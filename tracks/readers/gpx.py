"""The reader of GPX files. Each <trk> is a track. Routes and waypoints are plans, and are ignored.

The XML is parsed as a stream of events, with expat.
"""

import re
from array import array
from datetime import UTC, datetime
from math import nan
from pathlib import Path
from xml.parsers import expat

import pyarrow as pa

from ...core.errors import WayfoldError
from ..options import ReadOptions
from .base import ReadRequest, TrackReader, TrackTable

MAX_BYTES = 200_000_000  # the whole text is held in memory

_TRACK = ["gpx", "trk"]
_POINT = [*_TRACK, "trkseg", "trkpt"]
_TIME = [*_POINT, "time"]


class GpxReader(TrackReader):
    format_name = "GPX"
    has_unix_times = True

    def recognises(self, source: Path) -> bool:
        return source.suffix.lower() == ".gpx"

    def open(self, source: Path, request: ReadRequest) -> TrackTable:
        """The format fixes every column and unit, so the user's options for those are ignored."""
        table = _parse(source).to_table(request.name)
        return TrackTable(request.database.from_arrow(table), ReadOptions(time_unit="s"))


class _PointCollector:
    """Collects track points from the parser's events. A missing value is NaN."""

    def __init__(self) -> None:
        self.n_tracks, self.track = 0, array("q")
        self.time, self.lat, self.lon = array("d"), array("d"), array("d")
        self._open_tags, self._text = list[str](), list[str]()

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._open_tags.append(_without_prefix(tag))
        if self._open_tags == _TRACK:
            self.n_tracks += 1
        elif self._open_tags == _POINT:
            values = {_without_prefix(key): value for key, value in attributes.items()}
            self.track.append(self.n_tracks - 1)
            self.time.append(nan)
            self.lat.append(_parse_number(values.get("lat", "")))
            self.lon.append(_parse_number(values.get("lon", "")))

    def text(self, text: str) -> None:
        if self._open_tags == _TIME:
            self._text.append(text)

    def end(self, tag: str) -> None:
        if self._open_tags == _TIME:
            self.time[-1] = _parse_time("".join(self._text))
            self._text.clear()
        self._open_tags.pop()

    def to_table(self, name: str) -> pa.Table:
        """Return the points. A single track has the id `name`, and several `name:1` and so on."""
        ids = [f"{name}:{n + 1}" for n in range(self.n_tracks)] if self.n_tracks > 1 else [name]
        columns = {"track_id": pa.array(ids).take(pa.array(self.track))}
        if self.n_tracks > 1:  # a file is one device's log, perhaps with a track for each day
            columns["person"] = pa.repeat(name, len(self.track))
        for column in "time", "lat", "lon":
            columns[column] = pa.array(getattr(self, column), from_pandas=True)
        return pa.table(columns)


def _parse(path: Path) -> _PointCollector:
    if path.stat().st_size > MAX_BYTES:
        raise WayfoldError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it, or convert to CSV.")
    points, parser = _PointCollector(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = points.start, points.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = points.text, _refuse_entity
    try:
        # Only numbers and times are read, so the encoding of names does not matter.
        parser.Parse(path.read_text(encoding="utf-8-sig", errors="replace").lstrip(), True)
    except expat.ExpatError as error:
        raise WayfoldError(f"{path} is not GPX in UTF-8: {error}. Export it again.") from None
    if not points.track:
        raise WayfoldError(f"{path} has no track points. Export a recorded track, not a route.")
    return points


def _refuse_entity(name: str, *_: object) -> None:
    """Entities can expand a small file without limit, and GPX has no use for them."""
    raise expat.ExpatError(f"it declares the entity {name}")


def _without_prefix(name: str) -> str:
    return name.rpartition(":")[2]


def _parse_number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return nan


def _parse_time(text: str) -> float:
    """Return seconds since 1970. GPX's times are in UTC, and some devices omit leading zeros."""
    try:
        moment = datetime.fromisoformat(re.sub(r"(?<=[-T :])(?=\d(?!\d))", "0", text.strip()))
    except ValueError:
        return nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
