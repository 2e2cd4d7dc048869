"""The input of `train`, `compare` and `sweep`: an environment, its experts and the options.

`resolve_problem` checks it as far as is possible before Ray starts or a file is written.
"""

import re
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, Generic, TypeVar

from gymnasium.spaces import Discrete

from ..algorithms.actions import ActionMap
from ..algorithms.batches import SimilarityBatch
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.encoder.preprocessor import needs_preprocessor
from ..algorithms.spaces import Layout
from ..core.errors import WayfoldError
from ..envs import REFERENCE_GRID
from ..envs.factory import EnvSource
from ..experts.client import StoredExpert
from ..experts.expert import Expert
from ..serving.invitations import ServedExpert, find_served_expert
from ..storage.agents import read_encoder
from ..storage.batches import read_batches
from ..storage.recorded_spaces import common_spaces, read_recorded_spaces
from .options import GivenExpert, ProblemOptions, name_of

EXAMPLE_EXPERTS = ["wayfold.envs.experts:numbering", "wayfold.envs.experts:naming"]
"""The experts of wayfold's own environments, unless an environment names others."""

JobOptionsT = TypeVar("JobOptionsT", bound=ProblemOptions)


@dataclass
class ExpertSet:
    """A job's experts, each under a name of its own."""

    live: dict[str, Expert | str | ServedExpert] = field(default_factory=dict)
    """Objects, `module:name`s and owners' servers. A Ray actor will stand for each."""
    stored: dict[str, StoredExpert] = field(default_factory=dict)
    """The experts whose batches were read from a folder."""

    def add(self, expert: GivenExpert, spaces: Spaces) -> None:
        name = name_of(expert)
        if _is_folder(expert):
            self._add_folder(name, spaces)
            return
        if isinstance(expert, str):
            if served := find_served_expert(expert, spaces):
                self.live[self._unused(name)] = served
                return
            check_module_name(expert)
        self.live[self._unused(name)] = expert

    def add_reward_expert(self, expert: GivenExpert, spaces: Spaces) -> str:
        """Add the expert of `reward_of=`, unless it is there already. Returns its name."""
        if _is_folder(expert):
            raise WayfoldError(
                f"{name_of(expert)} is a folder of batches, and those hold no rewards. Train with "
                "`policy='none'`, hand that run to the expert, and on the expert's side run "
                "wayfold train `env=ENV` `encoder=RUN` `reward_of='module:name'` `out=AGENT`."
            )
        served = isinstance(expert, str) and find_served_expert(expert, spaces)
        for name, known in self.live.items():
            if known is expert or known == served or expert in (name, name.partition("@")[0]):
                return name
        self.add(expert, spaces)
        return [*self.live][-1]

    def _unused(self, name: str) -> str:
        taken = {*self.live, *self.stored}
        return f"{name} ({len(taken) + 1})" if name in taken else name

    def _add_folder(self, folder: str, spaces: Spaces) -> None:
        by_writer: dict[str | None, list[SimilarityBatch]] = {}
        for writer, batch in read_batches(Path(folder), spaces):
            by_writer.setdefault(writer, []).append(batch)
        if not by_writer:
            raise WayfoldError(f"{folder} holds no .parquet file. Fill it with `wayfold judge`.")
        for writer, batches in by_writer.items():
            name = f"{folder} ({writer})" if writer and len(by_writer) > 1 else folder
            self.stored[self._unused(name)] = StoredExpert(batches)


@dataclass(frozen=True)
class Problem(Generic[JobOptionsT]):
    """A job's checked input. It holds private experts, so never send it to a Ray task or trial."""

    options: JobOptionsT
    source: EnvSource
    spaces: Spaces
    experts: ExpertSet
    reused: Encoder | None
    """The encoder of `encoder=`."""
    reward_expert: str | None
    """The name of the expert of `reward_of=`."""
    learns_encoder: bool
    """False if an encoder is reused and no expert was named. Example experts then only test it."""
    optimum: float | None
    """The best possible mean return, if it is known."""

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return layout_for(self.spaces[0]), layout_for(self.spaces[1])

    @property
    def policy(self) -> str:
        """The name of the policy learner, with the default filled in."""
        return vars(self.options)["policy"]

    @property
    def seed(self) -> list[int]:
        """The seed of all episodes. A reused encoder is not tested on those that trained it."""
        return [self.options.seed, int(self.reused is not None)]

    @property
    def input_identity(self) -> object:
        """What a resumed job must be given again, besides its options."""
        stored = self.experts.stored.items()
        training = [(name, batch) for name, expert in stored for batch in expert.training]
        held_out = {name: expert.held_out for name, expert in stored if expert.held_out}
        return self.layouts, training, held_out, self.reused

    @property
    def reused_without_preprocessor(self) -> Encoder | None:
        """The reused encoder, as it reads batches that have been preprocessed already."""
        return self.reused and self.reused.with_preprocessor(None)

    def reward_block(self, encoder: Encoder) -> int | None:
        """Return the index of the block that holds the reward expert's tasks, if there is one."""
        return None if self.reward_expert is None else encoder.block_of(self.reward_expert)

    @property
    def needs_preprocessor(self) -> bool:
        """Whether the observation has images, text, or keys that the encoder is not to read."""
        if self.reused:
            return self.reused.inputs.preprocessor is not None
        return needs_preprocessor(self.layouts[0], self.options.learner.keys)


def resolve_problem(options: JobOptionsT) -> Problem[JobOptionsT]:
    """Make the environment once, read any encoder and folders of batches, and name the experts."""
    source = options.env_source() if options.env else _source_for_folders(options)
    with source.make() as env:
        spaces, inner = (env.observation_space, env.action_space), env.unwrapped
        is_built_in = type(inner).__module__.startswith("wayfold.envs.")
        examples = getattr(inner, "example_experts", EXAMPLE_EXPERTS) if is_built_in else []

    reused = None if options.encoder is None else read_encoder(options.encoder)
    if reused:
        reused.check_spaces(*spaces)
    experts, reward_of = ExpertSet(), options.reward_of
    for expert in options.expert or ([] if reward_of else examples):
        experts.add(expert, spaces)
    reward_expert = experts.add_reward_expert(reward_of, spaces) if reward_of else None
    if not (reused or experts.live or experts.stored):
        experts.add(Expert.from_observed_rewards(), spaces)
    learns_encoder = bool(options.expert or reward_of or not reused)
    # The environment knows only the optimum of its own reward.
    optimum = options.optimum if options.optimum is not None or reward_of else source.optimum()
    options = options.model_copy(update={"policy": _policy_name(options, spaces)})
    found = Problem(
        options, source, spaces, experts, reused, reward_expert, learns_encoder, optimum
    )
    _check_preprocessing(found)
    return found


def _policy_name(options: Any, spaces: Spaces) -> str:
    """Return the policy that was asked for, or the default. Refuse one that cannot act here."""
    name, is_discrete = options.policy, isinstance(spaces[1], Discrete)
    if name in ("dqn", "plan") and not is_discrete:
        raise WayfoldError(
            f"`policy='{name}'` needs Discrete actions, and these are {spaces[1]!s:.200}. Use "
            "`policy='sac'` or `policy='ppo'`."
        )
    if name == "none" or is_discrete:
        return name or "dqn"
    is_continuous = ActionMap.of(spaces[1], is_joint=name == "sac").is_continuous
    return name or ("sac" if is_continuous else "ppo")


def _check_preprocessing(problem: Problem[Any]) -> None:
    if problem.needs_preprocessor and problem.options.policy == "plan":
        raise WayfoldError(
            "`policy='plan'` lists the observations, and so takes no images, text or learner.keys. "
            "Use `policy='dqn'`."
        )
    reward_expert = problem.experts.live.get(problem.reward_expert or "")
    if isinstance(reward_expert, ServedExpert) and not problem.layouts[0].is_numeric:
        raise WayfoldError(
            "A server cannot be asked for the rewards of images or text. Train with "
            "`policy='none'`, and let its owner train the policy on that `encoder=`."
        )


def _source_for_folders(options: ProblemOptions) -> EnvSource:
    """With no `env=`, return the spaces that the experts' folders record, if those are enough."""
    folders = [name_of(expert) for expert in options.expert if _is_folder(expert)]
    records = [record for folder in folders for record in read_recorded_spaces(Path(folder))]
    if records and getattr(options, "policy", None) == "none" and not options.reward_of:
        common = common_spaces(records)
        name = common.env or "logged episodes"
        return EnvSource.of_spaces(name, common.spaces, common.max_episode_steps)
    if any(record.env != REFERENCE_GRID for record in records):
        raise WayfoldError(
            "A policy needs an environment to play in, and a folder of batches holds none. Add "
            "`env=ENV`, or learn the encoder alone with wayfold train `policy='none'`."
        )
    return options.env_source()


def check_module_name(expert: str) -> None:
    if not re.fullmatch(r"[^:@/\\]+(?<!\.py):\w+(@.+)?", expert):
        raise WayfoldError(
            f"The expert {expert} is not of the form module:name, and is no folder of batches. "
            "For `alice` in my_experts.py, write my_experts:alice."
        )


def _is_folder(expert: GivenExpert) -> bool:
    return not isinstance(expert, Expert) and Path(expert).is_dir()
