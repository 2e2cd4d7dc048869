"""The analyst's own floor plans, to go under the maps."""

from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import numpy as np
import shapely
from numpy.typing import NDArray
from PIL import Image, ImageOps

from ..errors import WayfoldError
from ..tracks.delimited import check_file
from ..tracks.recipe import Recipe
from ..tracks.settings import DrawingSettings
from ..tracks.window import Box, given_window

MOST_PIXELS = 1400  # on a side. No map is drawn larger.
FORMATS = ("PNG", "JPEG", "WEBP", "TIFF", "BMP", "GIF")


class Backdrop(NamedTuple):
    images: dict[str | None, NDArray[np.uint8]]  # by floor. None: every other floor.
    bounds: Box  # in metres


def read_backdrop(
    settings: DrawingSettings, recipe: Recipe | None, cells: Sequence[object]
) -> Backdrop | None:
    if not settings.floor_plan and not settings.plan_bounds:
        return None
    if not settings.floor_plan or not settings.plan_bounds:
        raise WayfoldError(
            "Give --floor-plan IMAGE together with --plan-bounds W S E N: "
            "where the image's edges are, in the tracks' coordinates."
        )
    if recipe is None or not recipe.has_map:
        raise WayfoldError(
            "These visits do not say where their cells are, so they have no maps. "
            "Drop --floor-plan, or summarise with --cell or --zones into Parquet."
        )
    bounds = given_window(settings.plan_bounds, recipe.crs, "--plan-bounds")
    if not shapely.box(*bounds).intersects(shapely.box(*recipe.window)):
        raise WayfoldError("--plan-bounds is far from the tracks. Give it in their coordinates.")
    floors = {str(cell).rpartition("@")[2] for cell in cells if "@" in str(cell)}
    images: dict[str | None, NDArray] = {}
    for given in settings.floor_plan:
        named, _, path = given.partition("=")
        floor = named if path and not Path(given).exists() else None
        if floor in images or (floor is not None and floor not in floors):
            raise WayfoldError(
                f"--floor-plan {given} is for no further floor. Give each as FLOOR=IMAGE. "
                f"The floors are: {', '.join(sorted(floors)) or 'none'}."
            )
        images[floor] = _read_image(Path(given if floor is None else path))
    return Backdrop(images, bounds)


def _read_image(path: Path) -> NDArray[np.uint8]:
    check_file(path)
    try:
        with Image.open(path, formats=FORMATS) as image:
            upright = ImageOps.exif_transpose(image).convert("RGBA")
    except (OSError, ValueError, Image.DecompressionBombError) as error:
        cause = str(error).rstrip(".")
        raise WayfoldError(f"Cannot read {path}: {cause}. Save it as a PNG or JPEG.") from None
    upright.thumbnail((MOST_PIXELS, MOST_PIXELS))
    return np.asarray(upright)
