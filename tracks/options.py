"""How tracks are read and summarised. Whatever is left unset is found from the data."""

from datetime import date
from typing import Annotated, Literal, TypedDict

from pydantic import BeforeValidator, NonNegativeFloat, PositiveFloat

from ..algorithms.cells import Place, place_names
from ..core.options import Options

Features = Literal["none", "rough", "coarse", "paper"]
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "days"]
MIN_TRACKS = 5  # that a cell or a flow needs, to be shown in a report

Names = Annotated[tuple[str, ...], BeforeValidator(place_names)]
"""One name, or several."""
Moment = Annotated[str, BeforeValidator(lambda it: it.isoformat() if isinstance(it, date) else it)]


class ReadArguments(TypedDict, total=False):
    """Explained in `ReadOptions`."""

    id_column: str | None
    person_column: str | None
    recording_column: str | None
    ids: str | None
    time_column: str | None
    day_column: str | None
    end_column: str | None
    duration_column: str | None
    duration_unit: str | None
    x_column: str | None
    y_column: str | None
    lat_column: str | None
    lon_column: str | None
    floor_column: str | None
    date_order: str | None
    time_unit: str | None
    frame_rate: float | None
    unit: str | None
    zone_column: str | None
    exclude: Place | None
    since: str | date | None
    before: str | date | None
    time_zone: str | None


class ReadOptions(Options):
    id_column: str | None = None
    person_column: str | None = None
    """Says whose each track is."""
    recording_column: str | None = None
    """Ids start again for each of its values, such as each video."""
    ids: Literal["shared", "restart"] | None = None
    """Whether an id means the same in all the files and recordings, or starts again in each."""
    time_column: str | None = None
    day_column: str | None = None
    """The day from whose beginning each row's time counts."""
    end_column: str | None = None
    """When the stay of each row ends. `none`: the rows are ordinary fixes."""
    duration_column: str | None = None
    """How long the stay of each row lasts. `none`: the rows are ordinary fixes."""
    duration_unit: TimeUnit | None = None
    x_column: str | None = None
    y_column: str | None = None
    lat_column: str | None = None
    lon_column: str | None = None
    floor_column: str | None = None
    date_order: Literal["dmy", "mdy"] | None = None
    """Whether 01/02/2024 is in February (dmy) or January (mdy)."""
    time_unit: TimeUnit | None = None
    """Of times that are plain numbers."""
    frame_rate: PositiveFloat | None = None
    """Frames a second, for files that count frames."""
    unit: Literal["m", "cm", "mm", "km", "ft"] | None = None
    """Of x and y."""
    zone_column: str | None = None
    """Of an export that names zones. Its coordinates, if it has any, are then not read."""
    exclude: Names = ()
    """Ids to leave out, or patterns such as `staff*`."""
    since: Moment | None = None
    """Earlier fixes are left out. A day or a time, as ISO text."""
    before: Moment | None = None
    """Fixes from this moment on are left out."""
    time_zone: str | None = None
    """Of those two, and of the file's times, where they name none: such as Europe/Helsinki."""


class CleaningOptions(ReadOptions):
    window: tuple[float, float, float, float] | None = None
    """West, south, east and north, in metres or degrees. Fixes outside are dropped."""
    noise: NonNegativeFloat | None = None
    """The standard deviation of the sensor's error on each axis, in metres."""
    max_speed: PositiveFloat | None = None
    """In metres a second. Anything faster is a fault."""
    max_gap: PositiveFloat | None = None
    """In seconds. A longer gap is a stay if the track resumes where it paused, else a split."""


class SummaryOptions(CleaningOptions):
    cell: PositiveFloat | None = None
    """The side of a square cell, in metres."""
    zones: str | None = None
    """Named polygons as GeoJSON, or rectangles as CSV, in the tracks' coordinates."""
    grid: str | None = None
    """A visits file or a fit whose cells, window, cleaning and features are used again."""
    features: Features | None = None
    """Default: rough."""
    keep_ids: bool = False
    keep_people: bool = False
    """Add a `person` number to the visits, which links the trips of one person."""
    split_idle: PositiveFloat | None = None
    """A tag that stands for these seconds is parked. That time is dropped, and ends its trip."""
    keep_stops: bool = False
    """Long stops are dwell, even where the tags look like parked carts."""
    idle_radius: PositiveFloat | None = None
    """In metres. A tag stands while it keeps this near to its mean."""
    end_zone: Names = ()
    """A trip ends on leaving these cells, such as the tills."""


class DrawingOptions(Options):
    floor_plan: Names = ()
    """An image to go under the maps, or `FLOOR=IMAGE` for each floor."""
    plan_bounds: tuple[float, float, float, float] | None = None
    """The image's west, south, east and north edges, in the tracks' coordinates."""


class TripOptions(CleaningOptions):
    stay: PositiveFloat = 120
    """A halt of more than these seconds is a destination."""
    stay_radius: PositiveFloat | None = None
    """In metres. A halt lasts while the track keeps this near to its mean."""
