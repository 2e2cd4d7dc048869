"""Values drawn on the cells of a grid or on zones, one panel for each floor.

The user's own floor plans, if any are given, go under the cells.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely
from matplotlib.axes import Axes
from matplotlib.collections import PathCollection
from matplotlib.colors import Normalize
from matplotlib.figure import Figure
from matplotlib.path import Path as Outline
from numpy.typing import NDArray
from PIL import Image, ImageOps
from shapely.plotting import patch_from_polygon

from ...algorithms.cells import parse_cell
from ...core.errors import WayfoldError
from ...core.pages import new_figure
from ...tracks.geometry.cells import Grid
from ...tracks.geometry.window import Box, window_in_metres
from ...tracks.readers.base import check_file
from ...tracks.visit_spec import VisitSpec
from ..options import DrawingOptions

MAX_FLOORS = 4
MAX_NAMES = 50  # of zones. With more on a floor, none is written.
CELL_OPACITY = 0.65  # over a floor plan
MAX_PIXELS = 1400  # on a side. No map is drawn larger.
IMAGE_FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")


class FloorPlans(NamedTuple):
    """The user's images of the site, and where their edges lie."""

    images: dict[str | None, NDArray[np.uint8]]  # by floor. None: every other floor.
    bounds: Box  # in metres


@dataclass(frozen=True)
class CellMap:
    """The shapes of the cells that can be drawn, the largest first so that none hides another.

    Coordinates are metres for zones, and columns and rows for a grid.
    """

    cells: NDArray[np.int64]  # their indices in the `labels` that the map was made of
    outlines: list[Outline]
    centres: NDArray[np.float64]  # (cells, 2)
    floors: NDArray[np.str_]
    names: list[str]  # of zones. A grid's cells go by the axes.
    side: float | None  # of a grid's cells, in metres
    view: NDArray[np.float64]  # (2, 2) the lower and upper corner of the map
    plans: FloorPlans | None

    @classmethod
    def of(
        cls,
        labels: Sequence[object],
        visits: NDArray,
        spec: VisitSpec,
        plans: FloorPlans | None = None,
    ) -> Self | None:
        """Map the cells named `labels`, but for those with no `visits`. None if none is left."""
        places, drawable = spec.places, []
        if isinstance(places, Grid):
            for cell, parsed in enumerate(map(parse_cell, labels)):
                if parsed:
                    x, y, floor = parsed
                    drawable.append((cell, shapely.box(x, y, x + 1, y + 1), floor, ""))
        else:
            for zone, shape in zip(places.zones[::-1], places.shapes[::-1], strict=True):
                for cell, label in enumerate(map(str, labels)):
                    floor = label.removeprefix(f"{zone.name}@")
                    if label == zone.name or (floor != label and zone.floor in (None, floor)):
                        floor = "" if label == zone.name else floor
                        drawable.append((cell, shape, floor, zone.name))
        if not (drawable := [entry for entry in drawable if visits[entry[0]]]):
            return None
        cells, shapes, floors, names = zip(*drawable, strict=True)
        side = places.side if isinstance(places, Grid) else None
        visible = shapes if side else _uncovered(shapes, floors)
        centres = shapely.get_coordinates(shapely.point_on_surface(visible))
        outlines = [_outline(shape) for shape in shapes]
        view = np.reshape(shapely.total_bounds(shapes), (2, 2))
        if side:  # a few stray cells would shrink all the others to dots
            weights = visits[list(cells)]
            busy = np.quantile(centres, [0.01, 0.99], 0, weights=weights, method="inverted_cdf")
            margin = 3.5 + np.ptp(busy, axis=0) // 4
            view = view.clip(busy[0] - margin, busy[1] + margin)
        if plans:
            view = np.reshape(plans.bounds, (2, 2)) / (side or 1)
        drawn = np.array(cells), outlines, centres, np.array(floors), list(names)
        return cls(*drawn, side, view, plans)

    def heat_map(
        self, values: NDArray, scale: Normalize, colours: str = "YlOrRd", *, small: bool = False
    ) -> tuple[Figure, dict[str, Axes], PathCollection]:
        """Colour each cell by its entry in `values`, which go by label. NaN leaves an outline.

        Returns the figure, its axes by floor, and the shapes to give to a colour bar.
        """
        has_value = ~np.isnan(values[self.cells])
        floors, sizes = np.unique(self.floors[has_value], return_counts=True)
        floors = np.sort(floors[np.argsort(-sizes, kind="stable")[:MAX_FLOORS]])
        (low, high), plans = self.view, self.plans.images if self.plans else {}
        width = 2.6 if small else 8.5
        aspect = np.clip((high - low)[1] / (high - low)[0], 0.3, 0.85)
        figure = new_figure(width, 0.8 * width * aspect * len(floors) + (0.2 if small else 0.6))
        panels = dict(zip(floors, figure.subplots(len(floors), squeeze=False)[:, 0], strict=True))
        for floor, axes in panels.items():
            on_floor = np.flatnonzero(self.floors == floor)
            shapes = PathCollection(
                [self.outlines[i] for i in on_floor],
                array=values[self.cells[on_floor]],
                cmap=colours,
                norm=scale,
                alpha=CELL_OPACITY if self.plans else None,
                edgecolors="#c5ccd6",
                linewidths=0.4 if len(on_floor) < 1000 else 0,
            )
            shapes.set_transform(axes.transData)
            axes.add_collection(shapes, autolim=False)
            if (plan := plans.get(floor, plans.get(None))) is not None:
                axes.imshow(plan, extent=(low[0], high[0], low[1], high[1]), zorder=0)
            axes.set(xlim=(low[0], high[0]), ylim=(low[1], high[1]), aspect="equal")
            if floor:
                axes.set_title(f"floor {floor}", fontsize=9, parse_math=False)
            if small:
                axes.set_axis_off()
            else:
                self._label(axes, on_floor[has_value[on_floor]])
        return figure, panels, shapes

    def _label(self, axes: Axes, on_floor: NDArray) -> None:
        axes.ticklabel_format(useOffset=False, style="plain")
        if self.side:
            axes.locator_params(integer=True)
            axes.set(xlabel=f"column x, each {self.side:g} m wide", ylabel="row y")
            return
        axes.set(xlabel="metres east", ylabel="metres north")
        box = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 1}
        for i in on_floor if len(on_floor) <= MAX_NAMES else ():
            x, y = self.centres[i]
            name = self.names[i][:24]
            axes.text(x, y, name, fontsize=8, ha="center", va="top", bbox=box, parse_math=False)


def read_floor_plans(
    options: DrawingOptions, spec: VisitSpec | None, cells: Sequence[object]
) -> FloorPlans | None:
    """Read the images that the options name, and check them against the visits' map."""
    if not options.floor_plan and not options.plan_bounds:
        return None
    if not options.floor_plan or not options.plan_bounds:
        raise WayfoldError(
            "Give `floor_plan=IMAGE` together with `plan_bounds=(W, S, E, N)`: "
            "where the image's edges are, in the tracks' coordinates."
        )
    if spec is None or not spec.has_map:
        raise WayfoldError(
            "These visits do not say where their cells are, so they have no maps. "
            "Drop `floor_plan=`, or summarise with `cell=` or `zones=` into Parquet."
        )
    bounds = window_in_metres(options.plan_bounds, spec.crs, "`plan_bounds=`")
    if not shapely.box(*bounds).intersects(shapely.box(*spec.window)):
        raise WayfoldError("`plan_bounds=` is far from the tracks. Give it in their coordinates.")
    floors = {str(cell).rpartition("@")[2] for cell in cells if "@" in str(cell)}
    images: dict[str | None, NDArray] = {}
    for given in options.floor_plan:
        named, _, path = given.partition("=")
        floor = named if path and not Path(given).exists() else None
        if floor in images or (floor is not None and floor not in floors):
            raise WayfoldError(
                f"`floor_plan={given}` is for no further floor. Give each as FLOOR=IMAGE. "
                f"The floors are: {', '.join(sorted(floors)) or 'none'}."
            )
        images[floor] = _read_image(Path(given if floor is None else path))
    return FloorPlans(images, bounds)


def _read_image(path: Path) -> NDArray[np.uint8]:
    check_file(path)
    try:
        with Image.open(path, formats=IMAGE_FORMATS) as image:
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
        raise WayfoldError(f"Cannot read {path}: {cause}. Save it as a PNG or JPEG.") from None
    upright.thumbnail((MAX_PIXELS, MAX_PIXELS))
    return np.asarray(upright)


def _uncovered(shapes: Sequence[shapely.Geometry], floors: Sequence[str]) -> list[shapely.Geometry]:
    """Return what the later, smaller zones leave of each, so that their names do not collide."""
    tree, parts = shapely.STRtree(shapes), []
    for i, shape in enumerate(shapes):
        above = [shapes[j] for j in tree.query(shape) if j > i and floors[j] == floors[i]]
        part = shape.difference(shapely.union_all(above)) if above else shape
        parts.append(part if part.area else shape)
    return parts


def _outline(shape: shapely.Geometry) -> Outline:
    parts = [part for part in shapely.get_parts(shapely.get_parts(shape)) if part.area]
    return patch_from_polygon(shapely.MultiPolygon(parts).normalize()).get_path()
