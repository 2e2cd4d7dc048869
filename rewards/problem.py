"""Refusing to resume a job after the code of its environment or of an expert has changed."""

import json
import re
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field
from functools import partial
from pathlib import Path
from typing import Any, Generic, TypeVar

import numpy as np
from gymnasium import spaces

from ..algorithms.batches import SimilarityBatch
from ..algorithms.control.exploration import RewardFetcher
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.encoder.inputs import layout_for
from ..algorithms.spaces import Layout
from ..core.errors import WayfoldError
from ..core.progress import log
from ..distributed.cluster import Cluster
from ..distributed.expert_pool import start_expert_pool
from ..envs.factory import EnvSource
from ..envs.wrappers import DeferredReward, TaskAwareObservation, fetch_rewards
from ..experts.expert import Expert
from ..experts.reward import RewardQuery
from ..experts.worker import expert_fingerprint
from ..storage.agents import read_encoder
from ..storage.batches import Spaces, read_batches
from ..storage.run import RunFolder
from ..storage.run_contents import METRICS, result_of
from .options import GivenExpert, ProblemOptions, name_of

# From the user's ``expert=`` options to live experts and stored batches, each with a name.


HELD_OUT_EVERY = 6


@dataclass
class ExpertSet:
    live: dict[str, Expert | str] = field(default_factory=dict)
    stored: list[tuple[str, SimilarityBatch]] = field(default_factory=list)
    """The folders' batches to train on."""
    held_out: dict[str, SimilarityBatch] = field(default_factory=dict)
    """Some episodes of each folder's largest batch, unless it has too few to spare."""

    def add(self, expert: GivenExpert, spaces: Spaces) -> None:
        name = name_of(expert)
        if is_folder(expert):
            self._add_folder(name, spaces)
            return
        if not isinstance(expert, Expert):
            check_module_name(expert := name)
        self.live[self._free(name)] = expert

    def payer(self, expert: GivenExpert, spaces: Spaces) -> str:
        """The name of the live expert of ``reward_of=``, who joins if not there yet."""
        if is_folder(expert):
            raise WayfoldError(
                f"{name_of(expert)} is a folder of batches, and those hold no rewards. Train with "
                "`policy='none'`, hand that run to the expert, and on the expert's side run "
                "`wayfold train `env=ENV` `encoder=RUN` `reward_of='module:name'` `out=AGENT``."
            )
        for name, one in self.live.items():
            if one is expert or expert in (name, name.partition("@")[0]):
                return name
        self.add(expert, spaces)
        return [*self.live][-1]

    def _free(self, name: str) -> str:
        taken = {*self.live, *dict(self.stored)}
        return f"{name} ({len(taken) + 1})" if name in taken else name

    def _add_folder(self, folder: str, spaces: Spaces) -> None:
        by_writer: dict[str | None, list[SimilarityBatch]] = {}
        for writer, batch in read_batches(Path(folder), spaces):
            by_writer.setdefault(writer, []).append(batch)
        if not by_writer:
            raise WayfoldError(f"{folder} holds no .parquet file. Fill it with `wayfold judge`.")
        for writer, batches in by_writer.items():
            name = self._free(f"{folder} ({writer})" if writer and len(by_writer) > 1 else folder)
            at = max(range(len(batches)), key=lambda at: (len(batches[at].groups), at))
            held = np.arange(1, len(batches[at].lengths) + 1) % HELD_OUT_EVERY == 0
            if held.sum() > 1:
                self.held_out[name], batches[at] = map(batches[at].select_episodes, (held, ~held))
            self.stored += [(name, batch) for batch in batches]


def is_folder(expert: GivenExpert) -> bool:
    return not isinstance(expert, Expert) and Path(name_of(expert)).is_dir()


def check_module_name(expert: str) -> None:
    if not re.fullmatch(r"[^:@/\\]+(?<!\.py):\w+(@.+)?", expert):
        raise WayfoldError(
            f"The expert {expert} is not of the form module:name, and is no folder of batches. "
            "For `alice` in my_experts.py, write my_experts:alice."
        )


# What `train`, `compare` and `sweep` share: an environment, its experts, and their settings.

EXAMPLE_EXPERTS = ["wayfold.envs.experts:numbering", "wayfold.envs.experts:naming"]


JobSettings = TypeVar("JobSettings", bound=ProblemOptions)


@dataclass(frozen=True)
class Problem(Generic[JobSettings]):
    """A job's input, checked as far as can be before Ray starts or a file is written."""

    settings: JobSettings
    source: EnvSource
    spaces: tuple[spaces.Space[Any], spaces.Space[Any]]
    """Of the observations and the actions."""
    roster: ExpertSet
    reused: Encoder | None
    payer: str | None
    """The name of the expert of ``reward_of=``."""
    learns: bool
    """False if an encoder is reused and no expert was named. Example experts then only test it."""

    @property
    def layouts(self) -> tuple[Layout, Layout]:
        return layout_for(self.spaces[0]), layout_for(self.spaces[1])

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
        return encoder if block is None else encoder.single_block(block)

    def view(self, encoder: Encoder) -> TaskAwareObservation:
        """A copy of the environment as a policy sees it."""
        env = self.source.make()
        return TaskAwareObservation(
            DeferredReward(env) if self.payer else env, encoder, binned=True
        )

    def settling(
        self, pay: Callable[[str, list[RewardQuery]], list[np.ndarray]]
    ) -> RewardFetcher | None:
        """How such views get their rewards, if an expert pays."""
        return partial(fetch_rewards, partial(pay, self.payer)) if self.payer else None

    def require_discrete_actions(self) -> None:
        if not isinstance(self.spaces[1], spaces.Discrete):
            kind = "continuous " if isinstance(self.spaces[1], spaces.Box) else ""
            raise WayfoldError(
                f"A policy needs Discrete actions, and {self.source.name} has {kind}actions in "
                f"{self.spaces[1]}. Learn the encoder alone with `wayfold train `policy='none'``, "
                "then give the wrapper wayfold.TaskAwareObservation(env, agent.encoder) to an "
                "algorithm such as SAC or PPO."
            )


def resolve_problem(settings: JobSettings) -> Problem[JobSettings]:
    source = settings.env_source()
    with source.make() as sample:
        found, inner = (sample.observation_space, sample.action_space), sample.unwrapped
        is_ours = type(inner).__module__.startswith("wayfold.envs.")
        examples = getattr(inner, "example_experts", EXAMPLE_EXPERTS) if is_ours else []

    reused = None if settings.encoder is None else read_encoder(settings.encoder)
    if reused:
        reused.check_spaces(*found)
    given, reward_of = settings.expert, settings.reward_of
    roster = ExpertSet()
    for one in given or ([] if reward_of else examples):
        roster.add(one, found)
    payer = roster.payer(reward_of, found) if reward_of else None
    if not (reused or roster.live or roster.stored):
        raise WayfoldError(
            f"{source.name} needs an expert to tell its tasks apart. Add `expert='module:name'`, or "
            f'`expert={EXAMPLE_EXPERTS[0]}` if it reports info["task"], or reuse an `encoder=`.'
        )
    return Problem(
        settings, source, found, roster, reused, payer, bool(given or payer or not reused)
    )


_STAGE = "code"


def refuse_changed_code(problem: Problem[Any], run: RunFolder, cluster: Cluster) -> None:
    """Call it before `run.begin`, so that a refusal leaves the folder as it was."""
    if not (run.checkpointer.files() or result_of(run.path)) or not (recorded := _recorded(run)):
        return
    _compare(recorded, _fingerprints(problem, {}))
    named = {name: one for name, one in problem.roster.live.items() if isinstance(one, str)}
    try:
        with start_expert_pool(named, problem.source, [0], cluster, needed=[]) as panel:
            found = panel.fingerprints
    except WayfoldError as error:
        # If the job still needs that expert, it will stop when it starts it.
        log.warning("The experts' code could not be checked for changes. %s", error)
    else:
        _compare(recorded, _fingerprints(problem, found))


def record_code(problem: Problem[Any], run: RunFolder, started: Mapping[str, str]) -> None:
    """Log the fingerprints, with those that the `started` experts gave, or hold a job to them."""
    found = _fingerprints(problem, started)
    if recorded := _recorded(run):
        _compare(recorded, found)
    else:
        run.log({"stage": _STAGE, "fingerprints": found})


def _fingerprints(problem: Problem[Any], started: Mapping[str, str]) -> dict[str, str]:
    """By what a message calls each. Only its own process can read a named expert's code."""
    objects = {name: one for name, one in problem.roster.live.items() if isinstance(one, Expert)}
    experts = {**started, **{name: expert_fingerprint(one) for name, one in objects.items()}}
    named = {f"the expert {name}": found for name, found in experts.items()}
    return {"the environment": problem.source.fingerprint, **named}


def _recorded(run: RunFolder) -> dict[str, str]:
    # `run.logged` would fail on the torn row that a power cut can leave after the last checkpoint.
    opening = json.dumps({"stage": _STAGE}).removesuffix("}").encode()
    rows = (run.path / METRICS).read_bytes().splitlines()
    return next((json.loads(row)["fingerprints"] for row in rows if row.startswith(opening)), {})


def _compare(recorded: Mapping[str, str], found: Mapping[str, str]) -> None:
    if changed := [name for name in found if recorded.get(name, found[name]) != found[name]]:
        raise WayfoldError(
            f"Cannot resume: the code of {' and of '.join(changed)} has changed since the job "
            "began. Undo the change, or start afresh with `overwrite=True` in place of `resume=True`."
        )
