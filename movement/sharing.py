"""What every movement job does with its gate: protect a personal run, and say what it hides."""

from typing import Any

import numpy as np

from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.progress import log
from ..storage.run import RunFolder
from ..tracks.geometry.window import Box
from ..tracks.visit_spec import VisitSpec


def apply_gate(
    run: RunFolder, gate: Gate, min_tracks: int, *, shows_paths: bool = False
) -> dict[str, Any]:
    """Call it before anything is stored. Gives the keys that it adds to `result.json`."""
    if is_personal := gate.is_personal or shows_paths:
        run.make_personal()
    tell_if_personal(gate, min_tracks, "run")
    return {
        "people": gate.people,
        "min_tracks": min_tracks,
        "hides": gate.hides,
        "personal": is_personal,
    }


def tell_if_personal(gate: Gate, min_tracks: int, output: str) -> None:
    if gate.is_personal:
        log.info(
            f"The people are fewer than {2 * min_tracks}, too few to hide any one of them. So this "
            f"{output} hides nothing, is personal, and can be read by you alone."
        )


def nothing_to_share(what: str, gate: Gate) -> WayfoldError:
    return WayfoldError(
        f"No {what} is used by {gate.fewest} people, so nothing could be shared. Add tracks, use "
        "larger cells, or add `min_tracks=1` for a run that you keep to yourself."
    )


def shared_recipe(recipe: VisitSpec | None, *, hides_cells: bool) -> VisitSpec | None:
    """A window that was measured on the fixes would tell the outermost hidden cells."""
    if not (recipe and hides_cells) or recipe.by_zone or recipe.is_window_given:
        return recipe
    return recipe.model_copy(update={"window": rounded_outward(recipe.window)})


def rounded_outward(window: Box) -> Box:
    """To steps of between a quarter and a half of its longer side."""
    low, high = np.reshape(window, (2, 2))
    step = 2 ** np.ceil(np.log2((high - low).max() / 4))
    west, south, east, north = (np.r_[np.floor(low / step), np.ceil(high / step)] * step).tolist()
    return west, south, east, north
