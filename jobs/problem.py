"""What `train` and `compare` share: an environment, its experts, and their settings."""

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from os import PathLike, fspath
from typing import Any, Generic, TypeAlias, TypeVar

import tomli_w
from gymnasium import spaces
from pydantic import Field, field_validator

from ..algorithms.control.settings import DqnSettings
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.settings import LearnerSettings, TrainerName
from ..algorithms.experts.expert import Expert
from ..algorithms.layout import Layout
from ..envs import REFERENCE_GRID
from ..envs.source import MAX_EPISODE_STEPS, EnvFactory, EnvSource, factory_name
from ..errors import WayfoldError
from ..settings import Config, Settings
from ..storage.agent_files import read_encoder

Experts: TypeAlias = Expert | str | Sequence[Expert | str]

EXAMPLE_EXPERTS = ["wayfold.envs.experts:numbering", "wayfold.envs.experts:naming"]
MAX_EXPERTS = 256


class ProblemSettings(Settings):
    env: str = REFERENCE_GRID
    """A Gymnasium id, `module:id` or `module:factory`."""
    expert: list[str] = Field(default=[], max_length=MAX_EXPERTS)
    """Each is `module:name`. wayfold's own environments bring theirs."""
    trainer: TrainerName = "match"
    """How the encoder learns."""
    encoder: str | None = None
    """A run whose encoder is used as it is."""
    seed: int = Field(default=0, ge=0, lt=2**63)
    """One seed gives one result."""
    max_episode_steps: int | None = Field(default=None, ge=1, le=MAX_EPISODE_STEPS)
    """Where episodes are cut. Unset, at the environment's own limit, else at 1,000 steps."""
    optimum: float | None = None
    """The best mean return, for the report. Unset, the environment's `optimal_return`, if any."""
    env_options: dict[str, Any] = Field(default={})
    """Keyword arguments for the environment."""
    learner: LearnerSettings = LearnerSettings()
    dqn: DqnSettings = DqnSettings()

    @field_validator("expert", mode="before")
    @classmethod
    def _one_or_several(cls, value: Any) -> Any:
        return [value] if isinstance(value, str) else value

    @field_validator("env_options")
    @classmethod
    def _fits_config_toml(cls, options: dict[str, Any]) -> dict[str, Any]:
        try:
            tomli_w.dumps(options)
        except TypeError:
            raise ValueError("they must fit in TOML, or else be set by a factory") from None
        return options


JobSettings = TypeVar("JobSettings", bound=ProblemSettings)


@dataclass(frozen=True)
class Problem(Generic[JobSettings]):
    """A job's input, checked as far as can be before Ray starts or a file is written."""

    settings: JobSettings
    source: EnvSource
    spaces: tuple[spaces.Space[Any], spaces.Space[Any]]
    """Of the observations and the actions."""
    experts: dict[str, Expert | str]
    reused: Encoder | None

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return Layout.of(self.spaces[0]), Layout.of(self.spaces[1])

    def optimum(self) -> float | None:
        return self.source.optimum() if self.settings.optimum is None else self.settings.optimum

    def require_discrete_actions(self) -> None:
        if not isinstance(self.spaces[1], spaces.Discrete):
            kind = "continuous " if isinstance(self.spaces[1], spaces.Box) else ""
            raise WayfoldError(
                f"DQN needs Discrete actions, and {self.source.name} has {kind}actions in "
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
) -> Problem[JobSettings]:
    """Settings hold only names, so factories and `Expert` objects travel beside them."""
    given = list(expert) if isinstance(expert, list | tuple) else [expert] if expert else []
    named = {
        "env": env if env is None or isinstance(env, str) else factory_name(env),
        "expert": [_name_of(one) for one in given] or None,
        "encoder": None if encoder is None else fspath(encoder),
    }
    settings = kind.resolve(config, {**named, **flags})
    source = EnvSource.of(env or settings.env, settings.env_options, settings.max_episode_steps)
    with source.make() as sample:
        found = sample.observation_space, sample.action_space
        is_ours = type(sample.unwrapped).__module__.startswith("wayfold.envs.")

    given = given or [*settings.expert] or ([*EXAMPLE_EXPERTS] if is_ours else [])
    reused = None if settings.encoder is None else read_encoder(settings.encoder)
    if reused:
        reused.check_spaces(*found)
    elif not given:
        raise WayfoldError(
            f"{source.name} needs an expert to tell its tasks apart. Add --expert module:name, or "
            f'--expert {EXAMPLE_EXPERTS[0]} if it reports info["task"], or reuse an --encoder.'
        )
    return Problem(settings, source, found, _by_name(given), reused)


def _name_of(expert: object) -> str:
    if not isinstance(expert, Expert | str):
        raise WayfoldError(
            f"An expert is an Expert or a module:name, not a {type(expert).__name__}. "
            "Make one with wayfold.Expert.from_task(judge)."
        )
    return expert if isinstance(expert, str) else expert.name


def _by_name(experts: Sequence[Any]) -> dict[str, Expert | str]:
    found: dict[str, Expert | str] = {}
    for number, expert in enumerate(experts, 1):
        if isinstance(expert, str) and not re.fullmatch(r"[^:@/\\]+(?<!\.py):\w+(@.+)?", expert):
            raise WayfoldError(
                f"The expert {expert} is not of the form module:name. For `alice` in "
                "my_experts.py, write my_experts:alice."
            )
        name = _name_of(expert)
        found[f"{name} ({number})" if name in found else name] = expert
    return found
