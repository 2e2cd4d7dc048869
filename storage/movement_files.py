"""A `fit` run's model, in one safetensors file."""

from os import PathLike
from pathlib import Path
from typing import NamedTuple

import pyarrow as pa

from ..algorithms.phmm.habits import Habits, no_habits
from ..algorithms.phmm.model import MovementModel
from ..algorithms.phmm.posterior import Posterior
from ..algorithms.phmm.scaling import Scaling
from ..errors import WayfoldError
from ..tracks.recipe import Recipe
from .files import check_format
from .run_folder import read_result
from .tensors import reading_tensors, write_tensors

FORMAT = 1
HABITS_FORMAT = 1  # of a part that a model may lack
MODEL = "model.safetensors"


class SavedFit(NamedTuple):
    model: MovementModel
    cell_type: pa.DataType
    recipe: Recipe | None


def write_fit(folder: Path, fit: SavedFit) -> None:
    model = fit.model
    description: dict[str, object] = {
        "cells": model.cells,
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
        raise WayfoldError(f"{run} is a `{command}` run. Give the --out folder of `wayfold fit`.")
    with reading_tensors(Path(run) / MODEL, FORMAT) as (about, arrays):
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
        )
        recipe = about["grid"] and Recipe.model_validate(about["grid"])
        return SavedFit(model, pa.type_for_alias(about["cell_type"]), recipe)
