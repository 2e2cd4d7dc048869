"""Settings of `wayfold sweep`: the `[sweep]` table, and the trials that it spells out."""

import math
from collections.abc import Iterator, Mapping
from typing import Any, Literal

import numpy as np
from pydantic import Field, field_validator, model_validator

from ..algorithms.encoder.options import TrainerName
from ..core.errors import WayfoldError
from ..core.options import Options
from .train import TrainOptions

DEFAULT_SPACE: dict[str, list[Any]] = {
    "learner.margin": [0.25, 1.0, 4.0],
    "learner.dimension": [4, 8, 16, 32],
}
MAX_TRIALS = 1_000
_SHARED = ("learner.batch_steps", "learner.held_out_steps", "learner.max_rounds")


class SearchOptions(Options):
    space: dict[str, list[Any]] = Field(default={})
    """The values to try for each setting. Unset, three margins and four dimensions."""
    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    """How many points of the space to draw at random. Unset, all of them."""
    score: Literal["agreement", "return"] = "agreement"
    """With the experts on held-out batches, or the return of a DQN on the trial's encoder."""
    first_rung: int = Field(default=2, ge=1, le=1_000)
    """Rounds before a trial can be stopped. Each later rung is three times as far."""
    cpus: float = Field(default=1, gt=0)
    """Reserved for each trial. More of them mean fewer trials at once on a node."""

    @field_validator("space", mode="before")
    @classmethod
    def _by_dotted_name(cls, space: Any) -> Any:
        return dict(_leaves(space)) if isinstance(space, Mapping) else space


class SweepOptions(TrainOptions):
    trainer: TrainerName = "triplet"
    """How the encoder learns. The margin does not matter to `match`."""
    policy: Literal["dqn", "plan", "none"] = "none"
    """What is then learned on the best encoder. Scoring by return makes it `dqn`."""
    sweep: SearchOptions = SearchOptions()

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """The default space leaves alone what is set elsewhere, or would change nothing."""
        search, learner = given.get("sweep", {}), given.get("learner", {})
        if not (isinstance(search, Mapping) and isinstance(learner, Mapping)):
            return given
        fixed = {f"learner.{name}" for name in learner}
        fixed |= {"learner.margin"} if given.get("trainer") == "match" else set()
        space = {name: values for name, values in DEFAULT_SPACE.items() if name not in fixed}
        policy = {"policy": "dqn"} if search.get("score") == "return" else {}
        return {**policy, **given, "sweep": {"space": space, **search}}

    def points(self) -> list[dict[str, Any]]:
        """Each trial's values. The order is shuffled, since ASHA is kindest to the first trials."""
        space = self.sweep.space
        if not space or not all(space.values()):
            raise WayfoldError(
                "There is nothing to sweep. List values in the --config file, as in "
                "[sweep.space] learner.width = [32, 64]."
            )
        for name, values in space.items():
            for value in values:
                self.at({name: value})
            self._check_sweepable(name)
        size = math.prod(map(len, space.values()))
        count = min(self.sweep.trials or size, size)
        if count > MAX_TRIALS or size >= 2**63:
            raise WayfoldError(
                f"The space has {size:,} points, and a sweep at most {MAX_TRIALS:,} trials. List "
                "fewer values, or set sweep.trials."
            )
        drawn = np.random.default_rng(self.seed).choice(size, count, replace=False)
        places = np.unravel_index(drawn, [*map(len, space.values())])
        return [
            {name: values[at] for (name, values), at in zip(space.items(), place, strict=True)}
            for place in zip(*places, strict=True)
        ]

    def at(self, point: Mapping[str, Any]) -> "SweepOptions":
        values = self.model_dump()
        for name, value in point.items():
            table, _, leaf = name.rpartition(".")
            inner = values.get(table)
            if isinstance(inner, dict):
                inner[leaf] = value
            else:
                values[name] = value
        return self.resolve(values, {})

    def _check_sweepable(self, name: str) -> None:
        if name.startswith("dqn.") and self.sweep.score != "return":
            raise WayfoldError(f'{name} changes no agreement. Set sweep.score = "return".')
        if name in _SHARED or not (name == "trainer" or name.startswith(("learner.", "dqn."))):
            raise WayfoldError(
                f"All trials share one {name}, so it cannot be swept. Take it out of sweep.space."
            )


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _distinct(prefix + name, value)


def _distinct(name: str, given: Any) -> list[Any]:
    listed = given if isinstance(given, list | tuple | range | np.ndarray) else [given]
    if len(listed) > MAX_TRIALS or any(one is None for one in listed):
        raise WayfoldError(f"List at most {MAX_TRIALS:,} values for {name}, and None not at all.")
    values = [one.item() if isinstance(one, np.generic) else one for one in listed]
    return [one for at, one in enumerate(values) if values.index(one) == at]
