"""A `fit` run's model, in one safetensors file."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..algorithms.cells import border_of
from ..algorithms.phmm.habits import Habits, no_habits
from ..algorithms.phmm.posterior import Posterior
from ..algorithms.phmm.sequences import Scaling
from ..core.errors import WayfoldError
from ..storage.files import check_format
from ..storage.run_contents import read_result
from ..storage.tensors import read_description, reading_tensors, write_tensors
from ..tracks.visit_spec import VisitSpec
from .model import MovementModel

FORMAT = 2
"""Format 1 has no `border` and no withheld count, and is otherwise the same."""
HABITS_FORMAT = 1  # of a part that a model may lack
MODEL = "model.safetensors"


class SavedFit(NamedTuple):
    model: MovementModel
    cell_type: pa.DataType
    recipe: VisitSpec | None


def write_fit(folder: Path, fit: SavedFit) -> None:
    model = fit.model
    description: dict[str, object] = {
        "cells": model.cells,
        "border": bool(model._border),
        "cell_type": str(fit.cell_type),
        "features": model.features,
        "grid": fit.recipe and fit.recipe.model_dump(),
    }
    arrays = model._posterior._asdict() | model._scaling._asdict()
    if len(model._habits.switching):
        description["habits"] = HABITS_FORMAT
        arrays |= {f"habits/{name}": array for name, array in model._habits._asdict().items()}
    write_tensors(folder / MODEL, FORMAT, description, arrays)


def read_fit(run: str | PathLike[str]) -> SavedFit:
    if (command := read_result(run).get("command")) != "fit":
        raise WayfoldError(f"{run} is a `{command}` run. Give the `out=` folder of `wayfold fit`.")
    version = 1 if read_description(Path(run) / MODEL).get("format") == 1 else FORMAT
    with reading_tensors(Path(run) / MODEL, version) as (about, arrays):
        habits = no_habits()
        if "habits" in about:
            check_format(Path(run) / MODEL, about["habits"], HABITS_FORMAT)
            habits = Habits(*(arrays[f"habits/{name}"] for name in Habits._fields))
        model = MovementModel(
            tuple(about["cells"]),
            tuple(about["features"]),
            Scaling(*(arrays[name] for name in Scaling._fields)),
            Posterior(*(arrays[name] for name in Posterior._fields)),
            habits,
            tuple(border_of(about["cells"])) if about.get("border") else (),
        )
        recipe = about["grid"] and VisitSpec.model_validate(about["grid"])
        return SavedFit(model, pa.type_for_alias(about["cell_type"]), recipe)
