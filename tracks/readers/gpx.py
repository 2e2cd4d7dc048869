"""GPX files: one track for each <trk>. Routes and waypoints are plans, and are left out."""

import re
from array import array
from datetime import UTC, datetime
from math import nan
from pathlib import Path
from xml.parsers import expat

import pyarrow as pa

from ...core.errors import WayfoldError

MAX_BYTES = 200_000_000  # the whole text is held in memory

_TRACK = ["gpx", "trk"]
_POINT = [*_TRACK, "trkseg", "trkpt"]
_TIME = [*_POINT, "time"]


def read_gpx(path: Path, name: str) -> pa.Table:
    if path.stat().st_size > MAX_BYTES:
        raise WayfoldError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it, or convert to CSV.")
    points, parser = _Points(), expat.ParserCreate()
    parser.StartElementHandler, parser.EndElementHandler = points.start, points.end
    parser.CharacterDataHandler, parser.EntityDeclHandler = points.text, _refuse_entity
    try:
        # Only numbers and times are read, so the encoding of names does not matter.
        parser.Parse(path.read_text(encoding="utf-8-sig", errors="replace").lstrip(), True)
    except expat.ExpatError as error:
        raise WayfoldError(f"{path} is not GPX in UTF-8: {error}. Export it again.") from None
    if not points.track:
        raise WayfoldError(f"{path} has no track points. Export a recorded track, not a route.")
    names = [f"{name}:{at + 1}" for at in range(points.tracks)] if points.tracks > 1 else [name]
    numbers = {it: pa.array(getattr(points, it), from_pandas=True) for it in ("time", "lat", "lon")}
    # The tracks of one file are one device's log, such as a track for each day.
    person = {"person": pa.repeat(name, len(points.track))} if points.tracks > 1 else {}
    return pa.table({"track_id": pa.array(names).take(pa.array(points.track)), **person, **numbers})


class _Points:
    """Collects the track points as the parser meets them. A missing value is NaN."""

    def __init__(self) -> None:
        self.tracks, self.track = 0, array("q")
        self.time, self.lat, self.lon = array("d"), array("d"), array("d")
        self._open, self._text = list[str](), list[str]()

    def start(self, tag: str, attributes: dict[str, str]) -> None:
        self._open.append(_without_prefix(tag))
        if self._open == _TRACK:
            self.tracks += 1
        elif self._open == _POINT:
            plain = {_without_prefix(key): value for key, value in attributes.items()}
            self.track.append(self.tracks - 1)
            self.time.append(nan)
            self.lat.append(_number(plain.get("lat", "")))
            self.lon.append(_number(plain.get("lon", "")))

    def text(self, text: str) -> None:
        if self._open == _TIME:
            self._text.append(text)

    def end(self, tag: str) -> None:
        if self._open == _TIME:
            self.time[-1] = _seconds("".join(self._text))
            self._text.clear()
        self._open.pop()


def _refuse_entity(name: str, *_: object) -> None:
    """Entities can expand a small file without limit, and GPX has no use for them."""
    raise expat.ExpatError(f"it declares the entity {name}")


def _without_prefix(name: str) -> str:
    return name.rpartition(":")[2]


def _number(text: str) -> float:
    try:
        return float(text)
    except ValueError:
        return nan


def _seconds(text: str) -> float:
    """GPX's times are in UTC. Some devices leave out leading zeros."""
    try:
        moment = datetime.fromisoformat(re.sub(r"(?<=[-T :])(?=\d(?!\d))", "0", text.strip()))
    except ValueError:
        return nan
    return moment.replace(tzinfo=moment.tzinfo or UTC).timestamp()
