"""GPX files: one track for each <trk>. Routes and waypoints are plans, and are left out."""

from datetime import UTC
from pathlib import Path

import gpxpy
import pyarrow as pa
from gpxpy.gpx import GPXException

from ..errors import WayfoldError

MAX_BYTES = 200_000_000  # the parser holds the whole document, at many times its size


def read_gpx(path: Path, name: str) -> pa.Table:
    if path.stat().st_size > MAX_BYTES:
        raise WayfoldError(f"{path} is over {MAX_BYTES // 10**6} MB. Split it, or convert to CSV.")
    try:
        tracks = gpxpy.parse(path.read_text(encoding="utf-8-sig")).tracks
    except (GPXException, ValueError) as error:
        raise WayfoldError(f"{path} is not GPX in UTF-8: {error}. Export it again.") from None
    rows = [
        {
            "track_id": f"{name}:{number}" if len(tracks) > 1 else name,
            "time": point.time and point.time.replace(tzinfo=point.time.tzinfo or UTC).timestamp(),
            "lat": point.latitude,
            "lon": point.longitude,
        }
        for number, track in enumerate(tracks, start=1)
        for segment in track.segments
        for point in segment.points
    ]
    if not rows:
        raise WayfoldError(f"{path} has no track points. Export a recorded track, not a route.")
    numbers = [(column, pa.float64()) for column in ("time", "lat", "lon")]
    return pa.Table.from_pylist(rows, pa.schema([("track_id", pa.string()), *numbers]))
