"""Values drawn on the cells of a grid or on zones, one panel for each floor.

The user's own floor plans, if any are given, go under the cells.
"""

import textwrap
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import shapely
from matplotlib.artist import Artist
from matplotlib.axes import Axes
from matplotlib.backend_bases import RendererBase
from matplotlib.collections import PathCollection
from matplotlib.colors import Colormap, Normalize
from matplotlib.figure import Figure
from matplotlib.path import Path as Outline
from matplotlib.text import Text
from matplotlib.transforms import Bbox
from numpy.typing import NDArray
from PIL import Image, ImageOps
from shapely.plotting import patch_from_polygon

from ...algorithms.cells import parse_cell
from ...core.errors import WayfoldError
from ...core.pages import new_figure
from ...tracks.geometry.cells import Grid
from ...tracks.geometry.window import Box, window_in_metres
from ...tracks.readers.base import check_file
from ...tracks.stops import group_names
from ...tracks.visit_spec import VisitSpec
from ..options import DrawingOptions

MAX_FLOORS = 4
MAX_NAMES = 80  # of zones. With more on a floor, none is written.
MAX_LETTERS = 24  # of a name
_SHIFTS = [(x, y) for x in (0, 1, -1, 2, -2) for y in (0, -1, 1)]  # that a name may move, in lines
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
    in_pixels: bool = False  # and so with y downward

    @classmethod
    def of(
        cls,
        labels: Sequence[object],
        visits: NDArray,
        spec: VisitSpec,
        plans: FloorPlans | None = None,
        groups: Sequence[str] = (),
    ) -> Self | None:
        """Map the cells named `labels`, but for those with no `visits`. None if none is left.

        A zone that is in one of `groups` is drawn for the group's label.
        """
        places, drawable = spec.places, []
        if isinstance(places, Grid):
            for cell, parsed in enumerate(map(parse_cell, labels)):
                if parsed:
                    x, y, floor = parsed
                    drawable.append((cell, shapely.box(x, y, x + 1, y + 1), floor, ""))
        else:
            cells_of: dict[str, list[tuple[int, str]]] = {}
            for cell, label in enumerate(map(str, labels)):
                name, _, floor = label.rpartition("@")
                cells_of.setdefault(label, []).append((cell, ""))
                cells_of.setdefault(name, []).append((cell, floor))
            grouped = group_names([zone.name for zone in places.zones], groups)
            for zone, name, shape in [*zip(places.zones, grouped, places.shapes, strict=True)][
                ::-1
            ]:
                for cell, floor in cells_of.get(name, ()):
                    if not floor or zone.floor in (None, floor):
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
        return cls(*drawn, side, view, plans, spec.in_pixels)

    def heat_map(
        self,
        values: NDArray,
        scale: Normalize,
        colours: str | Colormap = "YlOrRd",
        *,
        small: bool = False,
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
        if small and not any(floors):  # Automatic layout is slow, and only titles would need it.
            figure.set_layout_engine(None)
            figure.subplots_adjust(0.03, 0.03, 0.97, 0.97)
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
            bottom, top = (high[1], low[1]) if self.in_pixels else (low[1], high[1])
            if (plan := plans.get(floor, plans.get(None))) is not None:
                axes.imshow(plan, extent=(low[0], high[0], bottom, top), zorder=0)
            axes.set(xlim=(low[0], high[0]), ylim=(bottom, top), aspect="equal")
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
            unit = "pixels" if self.in_pixels else "m"
            axes.set(xlabel=f"column x, each {self.side:g} {unit} wide", ylabel="row y")
            return
        x, y = (
            ("pixels right", "pixels down") if self.in_pixels else ("metres east", "metres north")
        )
        axes.set(xlabel=x, ylabel=y)
        if len(on_floor) <= MAX_NAMES:
            widths = [self.outlines[i].get_extents().width for i in on_floor]
            names = [self.names[i] for i in on_floor]
            axes.add_artist(ZoneLabels(names, self.centres[on_floor], widths))


class ZoneLabels(Artist):
    """The names of zones, placed as the figure is drawn, since only then are their sizes known.

    A name that is wider than its zone is wrapped or turned. One that would cover an earlier name
    moves a little or, failing that, is left out.
    """

    zorder = 4

    def __init__(self, names: Sequence[str], centres: NDArray, widths: Sequence[float]) -> None:
        super().__init__()
        self._zones = list(zip(names, centres, widths, strict=True))
        self.boxes: list[Bbox] = []
        """Where the names were last drawn, in pixels."""
        self.set_in_layout(False)

    def draw(self, renderer: RendererBase) -> None:
        assert self.axes
        to_pixels, frame, self.boxes = self.axes.transData.transform, self.axes.bbox, []
        backing = {"facecolor": "white", "alpha": 0.7, "linewidth": 0, "pad": 0.5}
        text = Text(fontsize=7, ha="center", va="center", bbox=backing, parse_math=False)
        text.set_figure(self.axes.figure)
        line = 9 * self.axes.figure.dpi / 72  # 9 points, in pixels
        for name, centre, width in self._zones:
            at = to_pixels(centre)
            room = to_pixels(np.add(centre, (width, 0)))[0] - at[0]
            short = name if len(name) <= MAX_LETTERS else name[: MAX_LETTERS - 1] + "…"
            text.set(text=short, rotation=0, position=at)
            if text.get_window_extent(renderer).width > room:
                text.set_text(textwrap.fill(short, 9, break_long_words=False))
            box = text.get_window_extent(renderer)
            if box.width > room + 2 and not _is_free(box, self.boxes, frame):
                text.set(text=short, rotation=90)
                box = text.get_window_extent(renderer)
            for shift in line * np.array(_SHIFTS):
                if _is_free(moved := box.translated(*shift), self.boxes, frame):
                    text.set_position(at + shift)
                    text.draw(renderer)
                    self.boxes.append(moved.padded(line / 10))
                    break


def _is_free(box: Bbox, taken: Sequence[Bbox], frame: Bbox) -> bool:
    is_inside = frame.contains(box.x0, box.y0) and frame.contains(box.x1, box.y1)
    return is_inside and not box.count_overlaps(taken)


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
