"""How tracks are read, cleaned and summarised. Whatever is left unset is found from the data."""

from dataclasses import dataclass
from datetime import date
from functools import partial
from os import PathLike
from pathlib import Path
from typing import Annotated, Any, Literal

import numpy as np
from pydantic import (
    BeforeValidator,
    Field,
    NonNegativeFloat,
    PlainSerializer,
    PlainValidator,
    PositiveFloat,
)

from ..algorithms.cells import cell_names
from ..core.options import Flag, Options, PathName

Features = Literal["none", "rough", "coarse", "paper"]
TimeUnit = Literal["s", "ms", "us", "ns", "min", "h", "days"]
Bounds = tuple[float, float, float, float]
Names = Annotated[tuple[str, ...], BeforeValidator(cell_names)]
"""One name, or several."""
Moment = Annotated[str, BeforeValidator(lambda it: it.isoformat() if isinstance(it, date) else it)]
Axes = Literal["xy", "lonlat", "latlon"]


@dataclass(frozen=True, eq=False)
class ZoneTable:
    """A data frame of zones. Unlike the frame itself, it has a truth value."""

    frame: Any


def _as_zones(given: Any) -> str | ZoneTable | None:
    if isinstance(given, str | PathLike):
        return str(Path(given)) if given else None
    return given if given is None or isinstance(given, ZoneTable) else ZoneTable(given)


def _as_homography(given: Any) -> Any:
    if given is None or isinstance(given, str | PathLike):
        return given and str(Path(given))
    return np.asarray(given).tolist()


ZoneSource = Annotated[
    str | ZoneTable | None,
    PlainValidator(_as_zones),
    PlainSerializer(lambda zones: zones if isinstance(zones, str) else ""),
]
"""A file or a data frame. A run's settings record a file's name, and nothing of a frame."""
Homography = Annotated[str | list[list[float]] | None, BeforeValidator(_as_homography)]

_reading = partial(Flag, panel="Reading tracks (only where the file does not say)")
_choosing = partial(Flag, panel="Choosing tracks")
_cleaning = partial(Flag, panel="Cleaning (measured on the data by default)")
_visits = partial(Flag, panel="Visits")
_trips = partial(Flag, panel="Trips from reused tags")
_stops = partial(Flag, panel="Stops")
_ColumnName = Annotated[str | None, BeforeValidator(lambda it: str(it) if type(it) is int else it)]
_Column = Annotated[_ColumnName, _reading("NAME")]


class KeyOptions(Options):
    """The options of reading that apply to a live message, as well as to a file."""

    id_column: _Column = None
    """The column of track ids."""
    person_column: _Column = None
    """The column that says whose each track is."""
    recording_column: _Column = None
    """A column such as the video's name. Ids start again for each of its values."""
    time_column: _Column = None
    """The column of times or frames."""
    x_column: _Column = None
    """The column of x. In a file with no header, columns go by number, from 1."""
    y_column: _Column = None
    """The column of y."""
    lat_column: _Column = None
    """The column of latitudes."""
    lon_column: _Column = None
    """The column of longitudes."""
    floor_column: _Column = None
    """The column of floors."""
    time_unit: Annotated[TimeUnit | None, _reading("UNIT")] = None
    """The unit of times that are plain numbers: s, ms, us, ns, min, h or days."""
    frame_rate: Annotated[PositiveFloat | None, _reading("FPS")] = None
    """Frames a second, for files that count frames."""
    unit: Annotated[Literal["m", "cm", "mm", "km", "ft", "px"] | None, _reading("UNIT")] = None
    """The unit of x and y: m, cm, mm, km or ft. With px, cells are in pixels too."""
    zone_column: _Column = None
    """The column of zone names, to use in place of coordinates."""
    exclude: Annotated[Names, _choosing("ID")] = ()
    """Ids to leave out, or patterns such as 'staff*'."""
    time_zone: Annotated[str | None, _choosing("NAME")] = None
    """The zone of all the times that name none, such as Europe/Helsinki."""


class ReadOptions(KeyOptions):
    ids: Annotated[Literal["shared", "restart"] | None, _reading()] = None
    """Whether an id means the same in all the files and recordings, or starts again in each."""
    position_column: _Column = None
    """The column of whole positions, such as POINT (11.5 48.1) or 11.5,48.1."""
    axes: Annotated[Axes | None, _reading()] = None
    """Whether x and y, or the two numbers of a position, are lengths or degrees in this order."""
    box: Annotated[Literal["corner", "centre", "corners"] | None, _reading()] = None
    """x, y and the next two columns are a box: a corner or centre and a size, or two corners."""
    homography: Annotated[Homography, _reading("FILE")] = None
    """From pixels to metres: a 3 by 3 matrix, or four or more points in pixels and in metres."""
    day_column: _Column = None
    """The column of days, if each row's time counts from the start of its day."""
    end_column: Annotated[_ColumnName, _reading("NAME|none")] = None
    """The column that says when each row's stay ends. With none, rows are ordinary fixes."""
    duration_column: Annotated[_ColumnName, _reading("NAME|none")] = None
    """The column that says how long each row's stay lasts. With none, rows are ordinary fixes."""
    duration_unit: Annotated[TimeUnit | None, _reading("UNIT")] = None
    """The unit of durations: s, ms, us, ns, min, h or days."""
    date_order: Annotated[Literal["dmy", "mdy"] | None, _reading()] = None
    """Whether 01/02/2024 is in February (dmy) or January (mdy)."""
    since: Annotated[Moment | None, _choosing("TIME")] = None
    """Leave out the fixes before this day or time, such as 2024-03-04 or 2024-03-04T08:00."""
    before: Annotated[Moment | None, _choosing("TIME")] = None
    """Leave out the fixes from this day or time on."""


class CleaningOptions(ReadOptions):
    window: Annotated[Bounds | None, _cleaning("W S E N")] = None
    """Drop the fixes outside these west, south, east and north edges, in metres or degrees."""
    noise: Annotated[NonNegativeFloat | None, _cleaning("METRES")] = None
    """The standard deviation of the sensor's error on each axis. 0 turns smoothing off."""
    max_speed: Annotated[PositiveFloat | None, _cleaning("M/S")] = None
    """A faster move, in metres a second, is a fault of the sensor."""
    max_gap: Annotated[PositiveFloat | None, _cleaning("SECONDS")] = None
    """A longer gap is a stay if the track resumes where it paused, and else splits the track."""


class JoinOptions(Options):
    join: Annotated[bool, Flag()] = False
    """Join a new id to one that a camera's tracker has just lost, if they leave little doubt."""


class SummaryOptions(JoinOptions, CleaningOptions):
    cell: Annotated[PositiveFloat | None, _visits("METRES")] = None
    """Use square cells with this side, in metres."""
    zones: Annotated[ZoneSource, _visits("GEOJSON|CSV")] = None
    """Use the named polygons or rectangles in this file or data frame. The smallest wins."""
    places: Annotated[bool, _visits()] = False
    """For GPS: use the places where people stay, found from the data. Only stays are visits."""
    place_radius: Annotated[PositiveFloat | None, _visits("METRES")] = None
    """The radius of such a place. Default: 100."""
    place_stay: Annotated[PositiveFloat | None, _visits("SECONDS")] = None
    """A halt of more than this many seconds is a stay at such a place. Default: 300."""
    grid: Annotated[PathName | None, _visits("VISITS|RUN")] = None
    """Use the cells, window, cleaning and features that this visits file or run has saved."""
    features: Annotated[Features | None, _visits()] = None
    """What each visit keeps beside its cell. `wayfold audit` compares them. Default: rough."""
    daypart: Annotated[int | None, _visits("HOURS")] = Field(default=None, ge=1, le=24)
    """Keep when each visit began, in blocks of this many hours, and whether at a weekend."""
    keep_ids: Annotated[bool, _visits()] = False
    """Keep the tracks' own ids, which are otherwise replaced."""
    keep_people: Annotated[bool, _visits()] = False
    """Add a `person` number to the visits, which links the trips of one person."""
    split_idle: Annotated[PositiveFloat | None, _trips("SECONDS")] = None
    """A tag that stands for this many seconds is parked. That time is dropped, and ends a trip."""
    keep_stops: Annotated[bool, _trips()] = False
    """Count long stops as dwell, even where the tags look like parked carts."""
    idle_radius: Annotated[PositiveFloat | None, _trips("METRES")] = None
    """A tag stands while it keeps this near to its mean position. Default: measured."""
    end_zone: Annotated[Names, _trips("CELL")] = ()
    """A trip ends on leaving these cells, which may be patterns such as 'till*'."""

    @property
    def n_kinds_of_cells(self) -> int:
        """How many options say what the cells are. There may be one at most."""
        return sum(map(bool, (self.cell, self.zones, self.places, self.grid)))


class TripOptions(CleaningOptions):
    stay: Annotated[PositiveFloat, Flag("SECONDS")] = 120
    """A halt of more than this many seconds is a destination."""
    stay_radius: Annotated[PositiveFloat | None, Flag("METRES")] = None
    """A halt lasts while the track keeps this near to its mean. Default: from the site's size."""


class SharingOptions(Options):
    min_tracks: Annotated[int, Flag("K")] = Field(default=5, ge=1)
    """Hide whatever fewer people than this support. 1 hides nothing."""


class StopOptions(Options):
    skip: Annotated[Names, _stops("CELL|none")] = ()
    """Pass over these cells, such as elsewhere. A report chooses its corridors by default."""
    min_stay: Annotated[NonNegativeFloat | None, _stops("SECONDS")] = None
    """Pass over the visits that last no longer. A report chooses this from the data by default."""
    group: Annotated[Names, _stops("[NAME=]PATTERN")] = ()
    """Treat the cells that match as one, as in 'till*' or 'tills=till*'."""
    flicker: Annotated[NonNegativeFloat, _stops("SECONDS")] = 30
    """Leaving a zone for its surroundings and returning within this time may be one stay."""
