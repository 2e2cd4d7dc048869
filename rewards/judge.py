"""`judge`: an expert writes its batches to a folder, on its own machine and without Ray.

The learner cannot ask a folder for more, so one batch must show all that it can. In an environment,
it mixes a systematic exploration, where one is possible, with episodes that seek out rare tasks. Of
a log, it takes the episodes as they are.
"""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import gymnasium as gym
import numpy as np
from numpy.random import Generator, default_rng

from ..algorithms.batches import UNJUDGED, SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.control.options import PlanOptions
from ..algorithms.control.planning import explore_tasks
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..algorithms.encoder.inputs import Spaces, layout_for
from ..algorithms.episodes import Rollout
from ..algorithms.spaces import Layout
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_progress, report_result
from ..envs.factory import Env, EnvSource
from ..experts.client import HELD_OUT_EVERY
from ..experts.episode_sources import LoggedEpisodes, rollouts_to_batch
from ..experts.expert import Expert
from ..experts.worker import ExpertWorker, expert_fingerprint, import_expert
from ..storage.agents import read_agent
from ..storage.batches import (
    MAX_STEPS,
    add_batch,
    changed_code,
    check_room,
    most_steps,
    read_batches,
)
from ..storage.episode_logs import EpisodeLog, read_episode_log
from ..storage.recorded_spaces import RecordedSpaces, common_spaces, read_recorded_spaces
from .options import JudgeOptions, name_of
from .problem import check_module_name

DEFAULT_STEPS = 60_000
STEPS_PER_REPORT = 5_000


@command(JudgeOptions)
def judge(options: JudgeOptions) -> Path:
    """Have one expert judge new or logged episodes, and add them as a batch to the folder `out`.

    In an environment, each call plays other episodes, also under the same seed, so that the batches
    add up. The folder holds no task names and no rewards.

    Returns
    -------
    Path
        The folder, which `train` takes as an expert.

    Examples
    --------
    >>> expert = wayfold.Expert.from_task(lambda episode: [info["task"] for info in episode.infos])
    >>> folder = wayfold.judge("wayfold/Grid-v0", expert, steps=1_000, out="alice")
    >>> len(list(folder.glob("*.parquet")))
    1
    """
    expert, folder = options.expert or Expert.from_observed_rewards(), Path(options.out)
    if isinstance(expert, str):
        check_module_name(expert)
    if folder.exists() and not folder.is_dir():
        raise WayfoldError(f"{folder} is a file. Give `out=` a folder.")
    if options.episodes:
        _judge_log(Path(options.episodes), expert, folder, options)
    else:
        _judge_in_env(expert, folder, options)
    return folder


def _judge_in_env(expert: Expert | str, folder: Path, options: JudgeOptions) -> None:
    source, name, steps = options.env_source(), name_of(expert), options.steps
    guide = read_agent(options.explore_from) if options.explore_from else None
    with source.make() as env:
        spaces = env.observation_space, env.action_space
        steps = steps or min(DEFAULT_STEPS, most_steps(layout_for(spaces[0])) // 4)
        earlier = _earlier_batches(folder, spaces, steps)
        if guide:
            guide.encoder.check_spaces(*spaces)
        rng = default_rng([options.seed, len(earlier), *name.encode()])
        with _naming_expert_in_errors(expert):
            worker = ExpertWorker.with_simulator(import_expert(expert), env, rng)
            code = _unchanged_code(folder, expert, source)
            batch = _make_batch(worker, guide, env, source.max_episode_steps, steps, rng)
    _write(folder, batch, name, code, RecordedSpaces(spaces, source.max_episode_steps, source.name))


def _judge_log(path: Path, expert: Expert | str, folder: Path, options: JudgeOptions) -> None:
    if options.explore_from:
        raise WayfoldError("Logged episodes cannot be steered. Leave out `explore_from=`.")
    logged, recorded = _read_log(path, folder, options)
    if not (options.expert or logged.has_rewards):
        raise WayfoldError(f"{path} has no column reward. Add it, or name an `expert=`.")

    source, name = LoggedEpisodes(logged.rollouts, *recorded.spaces), name_of(expert)
    rollouts = [*source.episodes(options.steps or MAX_STEPS, explore=False)]
    steps = sum(rollout.steps + 1 for rollout in rollouts)
    earlier = _earlier_batches(folder, recorded.spaces, steps)
    rng = default_rng([options.seed, len(earlier), *name.encode()])
    with _naming_expert_in_errors(expert):
        worker = ExpertWorker(import_expert(expert), source, rng)
        code = _unchanged_code(folder, expert, None)
        # A copy would put the episodes that `train` holds out among those that it trains on.
        if any(writer == name and _holds(old, rollouts, source.layouts) for writer, old in earlier):
            report_result(f"{folder} holds these episodes already, so nothing was added.")
            return
        log.info("Judging %s steps of %s logged episodes.", f"{steps:,}", f"{len(rollouts):,}")
        batch = worker.judge(rollouts)
        if worker.machine:  # Asked again, it finishes probing its reward.
            batch = worker.judge(rollouts)
    _write(folder, batch, name, code, recorded)


def _read_log(path: Path, folder: Path, options: JudgeOptions) -> tuple[EpisodeLog, RecordedSpaces]:
    """Read the log in the spaces of `env=`, or else in those that the folder's batches declare.

    Inferred spaces are widened to hold the folder's earlier batches too.
    """
    in_folder = read_recorded_spaces(folder) if folder.exists() else []
    declared = next((record for record in in_folder if not record.are_inferred), None)
    spaces, env_name = declared.spaces if declared else None, None
    if "env" in options.model_fields_set:
        with (source := options.env_source()).make() as env:
            spaces, env_name = (env.observation_space, env.action_space), source.name
    logged = read_episode_log(path, spaces)
    longest = max(rollout.steps for rollout in logged.rollouts)
    recorded = RecordedSpaces(logged.spaces, longest, env_name, logged.are_spaces_inferred)
    if recorded.are_inferred:
        recorded = common_spaces([recorded, *in_folder])
        log.info("The observations are taken for %s, and the actions for %s.", *recorded.spaces)
    return logged, recorded


def _holds(batch: SimilarityBatch, rollouts: list[Rollout], layouts: tuple[Layout, Layout]) -> bool:
    """Return whether the batch has these very episodes."""
    if batch.lengths.tolist() != [rollout.steps + 1 for rollout in rollouts]:
        return False
    again = rollouts_to_batch(rollouts, layouts)
    return np.array_equal(batch.rows(with_actions=True), again.rows(with_actions=True))


def _earlier_batches(
    folder: Path, spaces: Spaces, new_steps: int
) -> list[tuple[str | None, SimilarityBatch]]:
    """Return the folder's batches, after checking that they fit the spaces and leave room."""
    earlier = [*read_batches(folder, spaces)] if folder.exists() else []
    check_room(folder, spaces, new_steps)
    return earlier


@contextmanager
def _naming_expert_in_errors(expert: Expert | str) -> Iterator[None]:
    try:
        yield
    except WayfoldError as error:
        raise WayfoldError(f"Expert {name_of(expert)}: {error}") from None


def _unchanged_code(folder: Path, expert: Expert | str, source: EnvSource | None) -> dict[str, str]:
    """Return the fingerprints for a new batch, unless the expert's earlier batches have others."""
    code = {"its code": expert_fingerprint(expert)}
    if source:
        code[f"the code of {source.name}"] = source.fingerprint
    if folder.exists() and (changed := changed_code(folder, name_of(expert), code)):
        raise WayfoldError(
            f"{changed[0]} has changed since it wrote to {folder}, and old and new batches "
            "would be mixed. Choose another `out=`, or move the old batches out."
        )
    return code


def _write(
    folder: Path, batch: SimilarityBatch, name: str, code: dict[str, str], recorded: RecordedSpaces
) -> None:
    layouts = layout_for(recorded.spaces[0]), layout_for(recorded.spaces[1])
    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = add_batch(folder, batch, name, layouts, code, recorded.to_json())
    except OSError as error:
        raise WayfoldError(f"Cannot write to {folder}: {error.strerror}. Change `out=`.") from None
    judged = int((batch.groups != UNJUDGED).sum())
    report_result(f"Wrote {path}: {judged:,} judged steps in {batch.group_count} groups.")
    if (batch.groups == batch.groups[0]).all():
        log.warning("The batch has a single group or none. Check the expert, or judge more steps.")


def _make_batch(
    worker: ExpertWorker, guide: Agent | None, env: Env, horizon: int, steps: int, rng: Generator
) -> SimilarityBatch:
    """Judge the guide's episodes, up to `steps / 2` of systematic exploration, and sampled ones."""
    sampled, systematic = worker.follow(guide) if guide else [], []
    is_enumerable = (
        isinstance(env.action_space, gym.spaces.Discrete) and worker.source.layouts[0].is_numeric
    )
    if steps > 1 and is_enumerable:
        budget = PlanOptions(max_steps=steps // 2)
        explorer = SystematicExplorer(env, horizon, budget, rng, may_give_up=True)
        explorer.explore_until_repeats()
        explore_tasks(explorer, lambda _: {worker.expert.name: worker.judge(explorer.rollouts)})
        systematic = explorer.rollouts
    while (done := sum(rollout.steps + 1 for rollout in sampled + systematic)) < steps:
        report_progress("Steps judged", done, steps)
        sampled += worker.collect(min(STEPS_PER_REPORT, steps - done), explore=True)
    return worker.judge(_interleave(systematic, sampled))


def _interleave(systematic: list[Rollout], sampled: list[Rollout]) -> list[Rollout]:
    """Order the episodes so that `train` holds out only sampled ones, while there are any.

    A systematic exploration takes most steps just once, so the encoder needs all of its episodes.
    """
    ordered, waiting = [], systematic[::-1]
    for rollout in sampled:
        ordered.append(rollout)
        while waiting and (len(ordered) + 1) % HELD_OUT_EVERY:
            ordered.append(waiting.pop())
    return ordered + waiting
