"""The flags of every command that reads raw tracks."""

import inspect
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Annotated, Any

from typer import Option

TableOverwrite = Annotated[
    bool, Option("--overwrite", help="Replace --out even if it is another kind of file.")
]
MinTracks = Annotated[
    int | None,
    Option(metavar="K", help="Hide what fewer people support. Default: 5."),
]


def _flags(panel: str, **flags: tuple[Any, str, str]) -> dict[str, Any]:
    return {
        name: Annotated[kind | None, Option(metavar=metavar, help=text, rich_help_panel=panel)]
        for name, (kind, metavar, text) in flags.items()
    }


READING = _flags(
    "Reading tracks (only where the file does not say)",
    id_column=(str, "NAME", "The column of track ids."),
    person_column=(str, "NAME", "The column that says whose each track is."),
    recording_column=(str, "NAME", "Ids start again for each of its values, such as each video."),
    ids=(str, "shared|restart", "Whether ids start again in each file or recording."),
    time_column=(str, "NAME", "The column of times or frames."),
    day_column=(str, "NAME", "The column of days, if times count from the start of each."),
    end_column=(str, "NAME|none", "When the stay of each row ends."),
    duration_column=(str, "NAME|none", "How long the stay of each row lasts."),
    duration_unit=(str, "UNIT", "Of durations: s, ms, us, ns, min, h or days."),
    x_column=(str, "NAME", "The column of x."),
    y_column=(str, "NAME", "The column of y."),
    lat_column=(str, "NAME", "The column of latitudes."),
    lon_column=(str, "NAME", "The column of longitudes."),
    floor_column=(str, "NAME", "The column of floors."),
    date_order=(str, "dmy|mdy", "How to read 01/02/2024."),
    time_unit=(str, "UNIT", "Of numeric times: s, ms, us, ns, min, h or days."),
    frame_rate=(float, "FPS", "For times that count frames."),
    unit=(str, "UNIT", "Of x and y: m, cm, mm, km or ft."),
    zone_column=(str, "NAME", "The column of zones, to use in place of coordinates."),
) | _flags(
    "Choosing tracks",
    exclude=(list[str], "ID", "Leave out this tag. Repeat it, or give 'staff*'."),
    since=(str, "TIME", "Leave out earlier fixes, as in 2024-03-04 or 2024-03-04T08:00."),
    before=(str, "TIME", "Leave out the fixes from then on."),
    time_zone=(str, "NAME", "Of all times that name none, as in Europe/Helsinki."),
)

DRAWING = _flags(
    "Maps",
    floor_plan=(list[str], "IMAGE", "Goes under the maps. FLOOR=IMAGE is for one floor."),
    plan_bounds=(tuple[float, float, float, float], "W S E N", "Where that image's edges are."),
)

CLEANING = _flags(
    "Cleaning (measured on the data by default)",
    window=(tuple[float, float, float, float], "W S E N", "Drop fixes outside."),
    noise=(float, "METRES", "The sensor's standard deviation. 0: no smoothing."),
    max_speed=(float, "M/S", "Anything faster is a fault."),
    max_gap=(float, "SECONDS", "A longer gap is a stay or a split."),
)

SUMMARISING = {
    **_flags(
        "Visits",
        cell=(float, "METRES", "Square cells of this side."),
        zones=(Path, "GEOJSON|CSV", "Named polygons or rectangles. The smallest wins an overlap."),
        grid=(Path, "VISITS|RUN", "The cells and cleaning saved in this file or run."),
        features=(str, "KIND", "none, rough (default), coarse or paper. See `wayfold audit`."),
    ),
    "keep_ids": Annotated[
        bool | None, Option("--keep-ids", help="Do not replace ids.", rich_help_panel="Visits")
    ],
    "keep_people": Annotated[
        bool | None,
        Option("--keep-people", help="Add a number for each person.", rich_help_panel="Visits"),
    ],
    **_flags(
        "Trips from reused tags",
        split_idle=(float, "SECONDS", "Standing this long ends a trip, and is dropped as parking."),
        idle_radius=(float, "METRES", "Of standing. Measured on the data by default."),
        end_zone=(list[str], "CELL", "A trip ends on leaving it. Repeat it, or give 'till*'."),
    ),
    "keep_stops": Annotated[
        bool | None,
        Option(
            "--keep-stops",
            help="Long stops are dwell, not parking.",
            rich_help_panel="Trips from reused tags",
        ),
    ],
    **CLEANING,
    **READING,
}


def with_flags(flags: Mapping[str, Any]) -> Callable[[Any], Any]:
    """Show Typer these flags in place of a command's `**options`."""

    def decorate(command: Any) -> Any:
        *own, _ = inspect.signature(command).parameters.values()
        shared = [
            inspect.Parameter(name, inspect.Parameter.KEYWORD_ONLY, default=None, annotation=kind)
            for name, kind in flags.items()
        ]
        command.__signature__ = inspect.Signature([*own, *shared])
        return command

    return decorate
