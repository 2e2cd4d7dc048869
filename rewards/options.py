"""The options of each rewards command. The first line of a class's docstring is its help."""

import math
from collections.abc import Iterator, Mapping
from os import PathLike, fspath
from pathlib import Path
from typing import Annotated, Any, Literal, TypeAlias

import numpy as np
import tomli_w
from pydantic import (
    BeforeValidator,
    Field,
    PlainSerializer,
    PlainValidator,
    field_validator,
    model_validator,
)

from ..algorithms.control.options import DqnOptions, PlanOptions, PpoOptions, SacOptions
from ..algorithms.encoder.options import LearnerOptions, TrainerName
from ..algorithms.episodes import MAX_EPISODE_STEPS
from ..core.errors import WayfoldError
from ..core.options import Argument, ClusterOptions, ConfigOptions, Flag, Options, PathName, Seed
from ..envs import REFERENCE_GRID
from ..envs.factory import EnvFactory, EnvSource, factory_name
from ..experts.expert import Expert
from ..storage.options import JobOptions, RunOptions

MAX_EXPERTS = 256
MAX_INVITATIONS = MAX_RUNNERS = 64
MAX_TRIALS = 1_000
DEFAULT_SPACE: dict[str, list[Any]] = {
    "learner.margin": [0.25, 1.0, 4.0],
    "learner.dimension": [4, 8, 16, 32],
}
_SHARED = ("learner.batch_steps", "learner.held_out_steps", "learner.max_rounds")
"""These decide the batches, which all trials of a sweep share."""

PolicyName = Literal["dqn", "ppo", "sac", "plan", "none"]
"""The keys of `policies.POLICY_LEARNERS`, which is too slow to import here."""


def name_of(expert: Expert | str) -> str:
    return expert.name if isinstance(expert, Expert) else expert


def _checked_expert(expert: object) -> Expert | str:
    if not isinstance(expert, Expert | str | PathLike):
        raise ValueError(
            f"An expert is an Expert, a module:name or a folder, not a {type(expert).__name__}. "
            "Make one with wayfold.Expert.from_task(judge) or Expert.from_reward(reward)"
        )
    return expert if isinstance(expert, Expert) else fspath(expert)


def _as_list(value: Any) -> Any:
    return value if isinstance(value, list | tuple) else [value]


def _env_name(env: str | EnvFactory) -> str:
    return env if isinstance(env, str) else factory_name(env)


# Python may pass objects for these. `config.toml` then records their names.
GivenExpert: TypeAlias = Annotated[
    Expert | str, PlainValidator(_checked_expert), PlainSerializer(name_of)
]
GivenEnv: TypeAlias = Annotated[
    str | EnvFactory, PlainValidator(lambda env: env), PlainSerializer(_env_name)
]


class EnvOptions(Options):
    """The options that say how to make the environment."""

    env: Annotated[GivenEnv | None, Flag("ENV", positional=True)] = REFERENCE_GRID
    """A Gymnasium id, module:id or module:factory or, in Python, a function that makes one."""
    seed: Seed = 0
    max_episode_steps: int | None = Field(default=None, ge=1, le=MAX_EPISODE_STEPS)
    """Where episodes are cut. Default: the environment's own limit, or 1,000 if it has none."""
    env_options: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment."""
    cluster: ClusterOptions = ClusterOptions()

    def env_source(self) -> EnvSource:
        limits = self.max_episode_steps, self.cluster.deadline
        return EnvSource.of(self.env or REFERENCE_GRID, self.env_options, *limits)

    @field_validator("env_options")
    @classmethod
    def _fits_config_toml(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            tomli_w.dumps(options)
        except TypeError:
            raise ValueError("they must fit in TOML, or else be set by a factory") from None
        return options


class OwnerOptions(ConfigOptions, EnvOptions):
    """The options that `judge` and `serve` share. Both run one expert on its owner's machine."""

    expert: Annotated[GivenExpert | None, Flag("EXPERT", positional=True)] = Field(
        None, exclude=True
    )
    """The expert's module:name or, in Python, an `Expert`. Unset, it works from the rewards."""


class JudgeOptions(OwnerOptions):
    """Add one expert's batch to a folder, without Ray. train takes that folder as an expert."""

    episodes: Annotated[PathName | None, Flag("LOG")] = None
    """Judge these logged episodes, with no simulator: Parquet, or a Minari data set's folder."""
    out: Annotated[PathName, Flag("FOLDER")] = Field(exclude=True)
    """The folder to which each call adds a batch."""
    steps: Annotated[int | None, Flag("N")] = Field(default=None, ge=1, le=1_000_000)
    """About how many steps to judge. Default: all of a log, and 60,000 in an environment."""
    explore_from: Annotated[PathName | None, Flag("RUN")] = None
    """A run whose encoder and policy steer the episodes toward tasks that chance seldom reaches."""


class ServeOptions(OwnerOptions):
    """Serve one expert from its owner's machine, without Ray. train takes the invitation."""

    listen: Annotated[str, Flag("HOST:PORT")]
    """The one address to listen on. Port 0 takes any that is free."""
    invite: Annotated[list[PathName], BeforeValidator(_as_list), Flag("FILE")] = Field(
        min_length=1, max_length=MAX_INVITATIONS
    )
    """The invitation to write once the server is ready. With one for each learner, each can be
    revoked alone."""
    advertise: Annotated[str | None, Flag("HOST[:PORT]")] = None
    """The address at which learners reach the server, if it is not that of `listen=`."""
    share_rewards: Annotated[bool, Flag()] = False
    """Let learners ask for rewards, as `reward_of=` does."""
    max_steps: Annotated[int | None, Flag("N")] = Field(default=None, ge=1)
    """The most steps whose groups or rewards may leave, over all learners and restarts."""
    min_step_seconds: Annotated[float, Flag("SECONDS")] = Field(default=50e-6, ge=0, le=60)
    """Replies are held back as if the owner's code took this long for each step, or a power of two
    times as long. That hides how long it does take."""
    seed: Annotated[Seed, Field(description="Mixed into each learner's seed, unless it is 0.")] = 0


class BackgroundServeOptions(ServeOptions):
    background: Annotated[bool, Flag()] = Field(False, exclude=True)
    """Return the running server at once, as a notebook needs."""


class RevokeOptions(Options):
    """Withdraw an invitation that serve wrote."""

    invitation: Annotated[PathName, Argument("FILE")]
    """The invitation's path on the owner's machine, as `serve` was given it."""


class ExportOptions(RunOptions):
    """Copy one expert's block of an encoder into a run of its own."""

    run: Annotated[PathName, Argument("RUN")] = Field(exclude=True)
    """The folder of a train, compare or sweep run."""
    expert: Annotated[str, Flag("NAME", positional=True)]
    """The expert's name, as that run's report gives it."""


class ProblemOptions(JobOptions, EnvOptions):
    """The options that `train`, `compare` and `sweep` share."""

    expert: Annotated[
        list[GivenExpert], BeforeValidator(_as_list), Flag("EXPERT", positional=True)
    ] = Field(default=[], max_length=MAX_EXPERTS)
    """Each is module:name, module:name@RESOURCE, a folder that judge wrote, an invitation that
    serve wrote or, in Python, an `Expert`. wayfold's own environments bring theirs, and any other
    gets one that works from its rewards."""
    trainer: Annotated[TrainerName, Flag()] = "match"
    """How the encoder learns."""
    encoder: Annotated[PathName | None, Flag("RUN")] = None
    """Reuse this run's encoder. Its blocks stay as they are, and new tasks add new blocks."""
    reward_of: Annotated[GivenExpert | None, Flag("EXPERT")] = None
    """Train the policy on this expert's reward, not on the environment's."""
    optimum: float | None = None
    """The best mean return, for the report. Default: the environment's `optimal_return`, if any."""
    runners: Annotated[int | None, Flag("N")] = Field(default=None, ge=0, le=MAX_RUNNERS)
    """How many Ray actors step the environment. Default: none, unless a step proves slow."""
    learner: LearnerOptions = LearnerOptions()
    dqn: DqnOptions = DqnOptions()
    ppo: PpoOptions = PpoOptions()
    sac: SacOptions = SacOptions()

    @model_validator(mode="before")
    @classmethod
    def _no_default_env_for_folders(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Leave `env` unset if all experts are folders, since those record their spaces."""
        experts = _as_list(given.get("expert", []))
        are_folders = [isinstance(one, str | PathLike) and Path(one).is_dir() for one in experts]
        return {"env": None, **given} if experts and all(are_folders) else given


class TrainOptions(ProblemOptions):
    """Learn an encoder from private experts, then a policy on it."""

    policy: Annotated[PolicyName | None, Flag()] = None
    """How the policy is learned. plan needs discrete observations, and none skips this step.
    Default: dqn for Discrete actions, sac for real numbers, and ppo for the rest."""
    plan: PlanOptions = PlanOptions()


class ArmOptions(Options):
    """The `[compare]` table."""

    seeds: int = Field(default=5, ge=1, le=100)
    """How many times each arm is trained. All share one encoder."""
    steps: int | None = Field(default=None, ge=1, le=100_000_000)
    """Every training's budget. Default: the steps that `train` takes on this environment."""


class CompareOptions(ProblemOptions):
    """Train a policy with and without the embedding, on equal budgets."""

    policy: Annotated[Literal["dqn", "ppo", "sac"] | None, Flag()] = None
    """The algorithm that every arm trains. Default: as for train."""
    compare: ArmOptions = ArmOptions()


class SearchOptions(Options):
    """The `[sweep]` table."""

    space: dict[str, list[Any]] = Field(default={})
    """The values to try for each setting. Unset, three margins and four dimensions."""
    trials: int | None = Field(default=None, ge=1, le=MAX_TRIALS)
    """How many points of the space to draw at random. Unset, all of them."""
    score: Literal["agreement", "return"] = "agreement"
    """What ranks the trials: held-out agreement with the experts, or the return of a DQN."""
    first_rung: int = Field(default=2, ge=1, le=1_000)
    """Rounds before a trial can be stopped. Each later rung is three times as far."""
    cpus: float = Field(default=1, gt=0)
    """The CPUs to reserve for each trial. More mean fewer trials at once on a node."""

    @field_validator("space", mode="before")
    @classmethod
    def _by_dotted_name(cls, space: Any) -> Any:
        return dict(_leaves(space)) if isinstance(space, Mapping) else space


class SweepOptions(TrainOptions):
    """Try margins, dimensions and the like with Tune, and keep the best encoder."""

    trainer: Annotated[TrainerName, Flag()] = "triplet"
    """How the encoder learns. The margin does not matter to `match`."""
    policy: Annotated[PolicyName | None, Flag()] = "none"
    """What is then learned on the best encoder. Scoring by return makes it `dqn`."""
    sweep: SearchOptions = SearchOptions()

    @model_validator(mode="before")
    @classmethod
    def _with_defaults(cls, given: dict[str, Any]) -> dict[str, Any]:
        """Fill in the default space, without options that are fixed or would change nothing."""
        search, learner = given.get("sweep", {}), given.get("learner", {})
        if not (isinstance(search, Mapping) and isinstance(learner, Mapping)):
            return given
        fixed = {f"learner.{name}" for name in learner}
        fixed |= {"learner.margin"} if given.get("trainer") == "match" else set()
        space = {name: values for name, values in DEFAULT_SPACE.items() if name not in fixed}
        policy = {"policy": "dqn"} if search.get("score") == "return" else {}
        return {**policy, **given, "sweep": {"space": space, **search}}

    def points(self) -> list[dict[str, Any]]:
        """Return each trial's values, shuffled, since ASHA stops the first trials least often."""
        space = self.sweep.space
        if not space or not all(space.values()):
            raise WayfoldError(
                "There is nothing to sweep. List values in the `config=` file, as in "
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
        indices = np.unravel_index(drawn, [*map(len, space.values())])
        return [
            {name: space[name][index] for name, index in zip(space, point, strict=True)}
            for point in zip(*indices, strict=True)
        ]

    def at(self, point: Mapping[str, Any]) -> "SweepOptions":
        """Return these options with a point's values in place, checked.

        The copy holds only the names of `Expert` objects and of an environment's factory, as
        `config.toml` does. The objects themselves are in the job's `Problem`.
        """
        values = self.model_dump()
        for name, value in point.items():
            table, _, leaf = name.rpartition(".")
            inner = values.get(table)
            if isinstance(inner, dict):
                inner[leaf] = value
            else:
                values[name] = value
        return self.resolve(values, {"out": self.out, "address": self.address})

    def _check_sweepable(self, name: str) -> None:
        if name.startswith("dqn.") and self.sweep.score != "return":
            raise WayfoldError(f'{name} changes no agreement. Set sweep.score = "return".')
        if name in _SHARED or not (name == "trainer" or name.startswith(("learner.", "dqn."))):
            raise WayfoldError(
                f"All trials share one {name}, so it cannot be swept. Take it out of sweep.space."
            )


def _leaves(table: Mapping[str, Any], prefix: str = "") -> Iterator[tuple[str, list[Any]]]:
    """Yield the dotted name and the values of each option in nested tables."""
    for name, value in table.items():
        if isinstance(value, Mapping):
            yield from _leaves(value, f"{prefix}{name}.")
        else:
            yield prefix + name, _distinct(prefix + name, value)


def _distinct(name: str, given: Any) -> list[Any]:
    listed = given if isinstance(given, list | tuple | range | np.ndarray) else [given]
    if len(listed) > MAX_TRIALS or any(value is None for value in listed):
        raise WayfoldError(f"List at most {MAX_TRIALS:,} values for {name}, and None not at all.")
    values = [value.item() if isinstance(value, np.generic) else value for value in listed]
    return [value for index, value in enumerate(values) if values.index(value) == index]
