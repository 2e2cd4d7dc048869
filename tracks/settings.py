"""How tracks are read and summarised. Whatever is left unset is found from the data."""

from typing import Literal, TypedDict

from pydantic import NonNegativeFloat, PositiveFloat

from ..settings import Settings

Features = Literal["none", "rough", "coarse", "paper"]
MIN_TRACKS = 5  # that a cell or a flow needs, to be shown in a report


class ReadOptions(TypedDict, total=False):
    """Explained in `ReadSettings`."""

    id_column: str | None
    time_column: str | None
    x_column: str | None
    y_column: str | None
    lat_column: str | None
    lon_column: str | None
    floor_column: str | None
    date_order: str | None
    time_unit: str | None
    frame_rate: float | None
    unit: str | None


class ReadSettings(Settings):
    id_column: str | None = None
    time_column: str | None = None
    x_column: str | None = None
    y_column: str | None = None
    lat_column: str | None = None
    lon_column: str | None = None
    floor_column: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether 01/02/2024 is in February (dmy) or January (mdy)."""
    time_unit: Literal["s", "ms", "us", "ns", "min", "h", "days"] | None = None
    """Of times that are plain numbers."""
    frame_rate: PositiveFloat | None = None
    """Frames a second, for files that count frames."""
    unit: Literal["m", "cm", "mm", "km", "ft"] | None = None
    """Of x and y."""


class CleaningSettings(ReadSettings):
    window: tuple[float, float, float, float] | None = None
    """West, south, east and north, in metres or degrees. Fixes outside are dropped."""
    noise: NonNegativeFloat | None = None
    """The standard deviation of the sensor's error on each axis, in metres."""
    max_speed: PositiveFloat | None = None
    """In metres a second. Anything faster is a fault."""
    max_gap: PositiveFloat | None = None
    """In seconds. A longer gap is a stay if the track resumes where it paused, else a split."""


class SummarySettings(CleaningSettings):
    cell: PositiveFloat | None = None
    """The side of a square cell, in metres."""
    zones: str | None = None
    """A GeoJSON file of named polygons, in the tracks' coordinates."""
    grid: str | None = None
    """A visits file or a fit whose cells, window, cleaning and features are used again."""
    features: Features | None = None
    """Default: rough."""
    keep_ids: bool = False


class TripSettings(CleaningSettings):
    stay: PositiveFloat = 120
    """A halt of more than these seconds is a destination."""
    stay_radius: PositiveFloat | None = None
    """In metres. A halt lasts while the track keeps this near to its mean."""
