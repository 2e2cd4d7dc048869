"""Applying the gate of `algorithms/privacy/gate.py` to the output of a movement command.

Only `restrict_if_personal` needs a run folder. The rest also serves a table, or a model in memory.
"""

from collections.abc import Iterable
from typing import Any

from ..algorithms.privacy.gate import Gate
from ..core.errors import WayfoldError
from ..core.progress import log
from ..storage.run import RunFolder, RunResult
from ..tracks.geometry.window import rounded_outward
from ..tracks.visit_spec import VisitSpec


class GatedResult(RunResult):
    """The fields that say whether a run may be shared. They are None in runs that lack them."""

    people: int | None = None
    """A lower bound on the number of people in the input."""
    min_tracks: int | None = None
    """The option: how many people anything in a shared run needs."""
    hides: bool | None = None
    """Whether whatever fewer people support was left out."""
    personal: bool | None = None
    """Whether the run must not be shared, so that only its owner can read it."""


def restrict_if_personal(
    run: RunFolder, gate: Gate, *, shows_paths: bool = False
) -> dict[str, Any]:
    """Restrict a personal run to its owner, and return the fields of `GatedResult`.

    Call it before anything is stored. A run that `shows_paths` of real people is always personal.
    """
    if is_personal := gate.is_personal or shows_paths:
        run.make_personal()
    log_if_personal(gate, "run")
    of_gate = {"people": gate.people, "min_tracks": gate.min_tracks, "hides": gate.hides}
    return of_gate | {"personal": is_personal}


def log_if_personal(gate: Gate, output: str) -> None:
    """Say why nothing is hidden, if the people are too few. `output` is a noun, such as "run"."""
    if gate.is_personal:
        log.info(
            f"The people are fewer than {2 * gate.min_tracks}, too few to hide any one of them. "
            f"So this {output} hides nothing, is personal, and can be read by you alone."
        )


def nothing_to_share(what: str, gate: Gate) -> WayfoldError:
    """Return the error for when the gate allows no item. `what` is a noun, such as "cell"."""
    return WayfoldError(
        f"No {what} is used by {gate.min_people} people, so nothing could be shared. Add tracks, "
        "use larger cells, or add `min_tracks=1` for a run that you keep to yourself."
    )


def shared_spec(
    spec: VisitSpec | None, *, hides_cells: bool, cells: Iterable[object] = ()
) -> VisitSpec | None:
    """Return the spec as a shared run may hold it.

    A window that was measured on the fixes would reveal the outermost hidden cells, so it is
    rounded outward. One that the user gave is public. Of the places that were found in the
    tracks, only those among `cells`, which the run names, keep their outlines.
    """
    spec = spec and spec.with_found_places_among(cells)
    if not (spec and hides_cells) or spec.by_zone or spec.is_window_given:
        return spec
    return spec.model_copy(update={"window": rounded_outward(spec.window)})
