"""The format of `model.safetensors`, the model of a `fit` run.

The file's JSON description has these keys:

- `cells`: the names of the cells, in the order of their numbers.
- `border`: whether `border_of(cells)` follow them. Format 1 lacks it.
- `cell_type`: the Arrow type of the `cell` column that was fitted.
- `features`: the names of the features.
- `grid`: the `VisitSpec` that made the visits, or null.
- `habits`: the format of the habits' arrays. It is absent if there are none.
- `stop_rule`: the `StopRule` that reduces visits to the model's stops, or null.
- `journey_stop_rule`: the one that says which of those are stops for the journey types.

The tables below give the stored name of each field's array. The classes give the shapes.
"""

from dataclasses import dataclass
from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.cells import Cell, border_of
from ..algorithms.phmm.habits import Habits, no_habits
from ..algorithms.phmm.journeys import JourneyTypes
from ..algorithms.phmm.patterns import PatternRule
from ..algorithms.phmm.posterior import Posterior
from ..algorithms.phmm.returning import ReturnNetworks
from ..algorithms.phmm.sequences import Scaling
from ..core.errors import WayfoldError
from ..storage.files import check_format
from ..storage.run_contents import read_result
from ..storage.tensors import read_description, reading_tensors, write_tensors
from ..tracks.stops import StopRule
from ..tracks.visit_spec import VisitSpec

MODEL_FILE = "model.safetensors"
FORMAT = 3
"""Format 2 has no stop rules, patterns, journey types or networks for people who return.

Format 1 also has no `border` and no withheld count.
"""
HABITS_FORMAT = 1

SCALING_ARRAYS = {"knee": "knee", "mean": "mean", "deviation": "deviation", "blur": "blur"}
POSTERIOR_ARRAYS = {
    "history_keys": "history_keys",
    "candidate_starts": "option_starts",
    "candidate_outcome": "option_outcome",
    "candidate_move": "option_move",
    "popularity": "popularity",
    "coefficients": "coefficients",
    "overall": "overall",
    "move_weights": "move_weights",
    "state_concentration": "state_concentration",
    "state_starts": "state_starts",
    "state_table": "state_table",
    "outcome_concentration": "outcome_concentration",
    "outcome_starts": "outcome_starts",
    "outcome_table": "outcome_table",
}
HABITS_ARRAYS = {
    "context_keys": "habits/arrival_keys",
    "event_keys": "habits/event_keys",
    "event_starts": "habits/event_starts",
    "log_dwell": "habits/log_dwell",
    "pooled_probs": "habits/shared",
    "event_probs": "habits/chances",
    "switch_prob": "habits/switching",
    "weight": "habits/weight",
}
PATTERN_ARRAYS = {"votes": "patterns/votes", "pattern": "patterns/pattern"}
JOURNEY_ARRAYS = {"keys": "journeys/keys", "means": "journeys/means"}
RETURN_ARRAYS = {"hidden": "returns/hidden", "output": "returns/output"}


class Labeller(NamedTuple):
    """What gives new visits their patterns and journey types."""

    patterns: PatternRule
    journeys: JourneyTypes
    stop_rule: StopRule


@dataclass(frozen=True, eq=False)
class FittedPhmm:
    """Everything that the model file holds."""

    cells: tuple[Cell, ...]
    border: tuple[Cell, ...]  # the grid cells near `cells`, which have no counts
    cell_type: pa.DataType
    features: tuple[str, ...]
    spec: VisitSpec | None
    scaling: Scaling
    posterior: Posterior
    habits: Habits
    stop_rule: StopRule | None  # None if the model reads every visit as it is
    labeller: Labeller | None  # None before format 3
    returns: ReturnNetworks | None  # None unless it was fitted to people who return


def write_fit(folder: Path, model: FittedPhmm) -> None:
    description: dict[str, object] = {
        "cells": model.cells,
        "border": bool(model.border),
        "cell_type": str(model.cell_type),
        "features": model.features,
        "grid": model.spec and model.spec.model_dump(),
        "stop_rule": model.stop_rule and model.stop_rule.model_dump(),
    }
    arrays = _stored(_transposed(model.posterior), POSTERIOR_ARRAYS)
    arrays |= _stored(model.scaling, SCALING_ARRAYS)
    if len(model.habits.switch_prob):
        description["habits"] = HABITS_FORMAT
        arrays |= _stored(model.habits, HABITS_ARRAYS)
    if labeller := model.labeller:
        description["journey_stop_rule"] = labeller.stop_rule.model_dump()
        arrays |= _stored(labeller.patterns, PATTERN_ARRAYS)
        arrays |= _stored(labeller.journeys, JOURNEY_ARRAYS)
    if model.returns:
        arrays |= _stored(model.returns, RETURN_ARRAYS)
    write_tensors(folder / MODEL_FILE, FORMAT, description, arrays)


def read_fit(run: str | PathLike[str]) -> FittedPhmm:
    if (command := read_result(run).get("command")) != "fit":
        raise WayfoldError(f"{run} is a `{command}` run. Give the `out=` folder of `wayfold fit`.")
    path = Path(run) / MODEL_FILE
    found = read_description(path).get("format")
    with reading_tensors(path, found if found in (1, 2) else FORMAT) as (description, arrays):
        habits, labeller, returns = no_habits(), None, None
        if "habits" in description:
            check_format(path, description["habits"], HABITS_FORMAT)
            habits = Habits(**_fields(arrays, HABITS_ARRAYS))
        if found == FORMAT:
            labeller = Labeller(
                PatternRule(**_fields(arrays, PATTERN_ARRAYS)),
                JourneyTypes(**_fields(arrays, JOURNEY_ARRAYS)),
                StopRule.model_validate(description["journey_stop_rule"]),
            )
        if RETURN_ARRAYS["hidden"] in arrays:
            returns = ReturnNetworks(**_fields(arrays, RETURN_ARRAYS))
        stop_rule = description.get("stop_rule")
        return FittedPhmm(
            cells=tuple(description["cells"]),
            border=tuple(border_of(description["cells"])) if description.get("border") else (),
            cell_type=pa.type_for_alias(description["cell_type"]),
            features=tuple(description["features"]),
            spec=description["grid"] and VisitSpec.model_validate(description["grid"]),
            scaling=Scaling(**_fields(arrays, SCALING_ARRAYS)),
            posterior=_transposed(Posterior(**_fields(arrays, POSTERIOR_ARRAYS))),
            habits=habits,
            stop_rule=stop_rule and StopRule.model_validate(stop_rule),
            labeller=labeller,
            returns=returns,
        )


def _transposed(posterior: Posterior) -> Posterior:
    """The file has each state's moves in a row. Forecasts are faster with each move's states."""
    return posterior._replace(move_weights=posterior.move_weights.mT.copy())


def _stored(part: object, names: dict[str, str]) -> dict[str, NDArray]:
    return {stored: getattr(part, field) for field, stored in names.items()}


def _fields(arrays: dict[str, NDArray], names: dict[str, str]) -> dict[str, NDArray]:
    return {field: arrays[stored] for field, stored in names.items()}
