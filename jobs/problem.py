"""What `train`, `compare` and `sweep` share: an environment, its experts, and their settings."""

from collections.abc import Callable, Mapping
from dataclasses import dataclass
from functools import partial
from os import PathLike, fspath
from typing import Any, Generic, TypeVar

import numpy as np
import tomli_w
from gymnasium import spaces
from pydantic import Field, field_validator

from ..algorithms.control.explorer import Settle
from ..algorithms.control.settings import DqnSettings
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.settings import LearnerSettings, TrainerName
from ..algorithms.experts.reward import Claim
from ..algorithms.layout import Layout
from ..distributed.settings import ClusterSettings
from ..envs import REFERENCE_GRID
from ..envs.episode_limit import MAX_EPISODE_STEPS
from ..envs.ledger import Ledger, settle
from ..envs.source import EnvFactory, EnvSource, factory_name
from ..envs.wrapper import TaskAwareObservation
from ..errors import WayfoldError
from ..settings import Config, Settings
from ..storage.agent_files import read_encoder
from .experts import Experts, OneExpert, Roster, name_of

EXAMPLE_EXPERTS = ["wayfold.envs.experts:numbering", "wayfold.envs.experts:naming"]
MAX_EXPERTS = 256


class WorldSettings(Settings):
    env: str = REFERENCE_GRID
    """A Gymnasium id, `module:id` or `module:factory`."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """One seed gives one result."""
    max_episode_steps: int | None = Field(default=None, ge=1, le=MAX_EPISODE_STEPS)
    """Where episodes are cut. Unset, at the environment's own limit, or at 1,000 if it has none."""
    env_options: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment."""
    cluster: ClusterSettings = ClusterSettings()

    def source(self, env: str | EnvFactory | None) -> EnvSource:
        """`env` is the caller's own argument, since the settings hold only a factory's name."""
        limits = self.max_episode_steps, self.cluster.deadline
        return EnvSource.of(env or self.env, self.env_options, *limits)

    @field_validator("env_options")
    @classmethod
    def _fits_config_toml(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            tomli_w.dumps(options)
        except TypeError:
            raise ValueError("they must fit in TOML, or else be set by a factory") from None
        return options


class ProblemSettings(WorldSettings):
    expert: list[str] = Field(default=[], max_length=MAX_EXPERTS)
    """Each is `module:name` or a folder of batches. wayfold's own environments bring theirs."""
    trainer: TrainerName = "match"
    """How the encoder learns."""
    encoder: str | None = None
    """A run whose blocks are kept as they are. Experts with other tasks add their own."""
    reward_of: str | None = None
    """The expert whose reward the policy earns. Unset, it earns the environment's."""
    optimum: float | None = None
    """The best mean return, for the report. Unset, the environment's `optimal_return`, if any."""
    learner: LearnerSettings = LearnerSettings()
    dqn: DqnSettings = DqnSettings()

    @field_validator("expert", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value


JobSettings = TypeVar("JobSettings", bound=ProblemSettings)


@dataclass(frozen=True)
class Problem(Generic[JobSettings]):
    """A job's input, checked as far as can be before Ray starts or a file is written."""

    settings: JobSettings
    source: EnvSource
    spaces: tuple[spaces.Space[Any], spaces.Space[Any]]
    """Of the observations and the actions."""
    roster: Roster
    reused: Encoder | None
    payer: str | None
    """The name of the expert of `--reward-of`."""
    learns: bool
    """False if an encoder is reused and no expert was named. Example experts then only test it."""

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return Layout.of(self.spaces[0]), Layout.of(self.spaces[1])

    @property
    def data(self) -> object:
        """What a resumed job must be given again, besides its settings."""
        return self.layouts, self.roster.stored, self.roster.held_out, self.reused

    def optimum(self) -> float | None:
        """The environment knows only that of its own reward."""
        is_known = self.settings.optimum is not None or self.payer
        return self.settings.optimum if is_known else self.source.optimum()

    def paying_block(self, encoder: Encoder) -> int | None:
        return None if self.payer is None else encoder.block_of(self.payer)

    def paid_part(self, encoder: Encoder) -> Encoder:
        """Other experts' tasks do not bear on the payer's reward, and only multiply the states."""
        block = self.paying_block(encoder)
        return encoder if block is None else encoder.only(block)

    def view(self, encoder: Encoder) -> TaskAwareObservation:
        """A copy of the environment as a policy sees it."""
        env = self.source.make()
        return TaskAwareObservation(Ledger(env) if self.payer else env, encoder, binned=True)

    def settling(self, pay: Callable[[str, list[Claim]], list[np.ndarray]]) -> Settle | None:
        """How such views get their rewards, if an expert pays."""
        return partial(settle, partial(pay, self.payer)) if self.payer else None

    def require_discrete_actions(self) -> None:
        if not isinstance(self.spaces[1], spaces.Discrete):
            kind = "continuous " if isinstance(self.spaces[1], spaces.Box) else ""
            raise WayfoldError(
                f"A policy needs Discrete actions, and {self.source.name} has {kind}actions in "
                f"{self.spaces[1]}. Learn the encoder alone with `wayfold train --policy none`, "
                "then give the wrapper wayfold.TaskAwareObservation(env, agent.encoder) to an "
                "algorithm such as SAC or PPO."
            )


def pose(
    kind: type[JobSettings],
    config: Config,
    env: str | EnvFactory | None,
    expert: Experts | None,
    encoder: str | PathLike[str] | None,
    flags: Mapping[str, Any],
    reward_of: OneExpert | None = None,
) -> Problem[JobSettings]:
    """Settings hold only names, so factories and `Expert` objects travel beside them."""
    given: list[Any] = [*expert] if isinstance(expert, list | tuple) else [expert] if expert else []
    named = {
        "env": env_name(env),
        "expert": [name_of(one) for one in given] or None,
        "encoder": None if encoder is None else fspath(encoder),
        "reward_of": None if reward_of is None else name_of(reward_of),
    }
    settings = kind.resolve(config, {**named, **flags})
    source = settings.source(env)
    with source.make() as sample:
        found, inner = (sample.observation_space, sample.action_space), sample.unwrapped
        is_ours = type(inner).__module__.startswith("wayfold.envs.")
        examples = getattr(inner, "example_experts", EXAMPLE_EXPERTS) if is_ours else []

    reused = None if settings.encoder is None else read_encoder(settings.encoder)
    if reused:
        reused.check_spaces(*found)
    given, reward_of = given or [*settings.expert], reward_of or settings.reward_of
    roster = Roster()
    for one in given or ([] if reward_of else examples):
        roster.add(one, found)
    payer = roster.payer(reward_of, found) if reward_of else None
    if not (reused or roster.live or roster.stored):
        raise WayfoldError(
            f"{source.name} needs an expert to tell its tasks apart. Add --expert module:name, or "
            f'--expert {EXAMPLE_EXPERTS[0]} if it reports info["task"], or reuse an --encoder.'
        )
    return Problem(
        settings, source, found, roster, reused, payer, bool(given or payer or not reused)
    )


def env_name(env: str | EnvFactory | None) -> str | None:
    return env if env is None or isinstance(env, str) else factory_name(env)
