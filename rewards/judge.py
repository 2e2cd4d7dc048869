"""`judge`: an expert writes its batches to a folder, on its own machine and without Ray.

The learner cannot ask a folder for more, so one batch must show all that it can. It mixes a
systematic exploration, where the environment allows one, with episodes that seek out rare tasks.
"""

from pathlib import Path

import gymnasium as gym
from numpy.random import Generator, default_rng

from ..algorithms.batches import UNJUDGED, SimilarityBatch
from ..algorithms.control.agent import Agent
from ..algorithms.control.options import PlanOptions
from ..algorithms.control.planning import explore_tasks
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..algorithms.episodes import Rollout
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_progress, report_result
from ..envs.factory import Env
from ..experts.client import HELD_OUT_EVERY
from ..experts.worker import ExpertWorker, expert_fingerprint, import_expert
from ..storage.agents import read_agent
from ..storage.batches import MAX_STEPS, add_batch, changed_code, read_batches
from .options import JudgeOptions, name_of
from .problem import check_module_name

STEPS_PER_REPORT = 5_000


@command(JudgeOptions)
def judge(options: JudgeOptions) -> Path:
    """Have one expert judge new episodes, and add them as a batch to the folder `out`.

    Each call plays other episodes, also under the same seed, so that the batches add up. The
    folder holds no task names and no rewards.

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
    source, expert = options.env_source(), options.expert
    folder, name = Path(options.out), name_of(expert)
    if isinstance(expert, str):
        check_module_name(expert)
    if folder.exists() and not folder.is_dir():
        raise WayfoldError(f"{folder} is a file. Give `out=` a folder.")
    guide = read_agent(options.explore_from) if options.explore_from else None

    with source.make() as env:
        spaces = env.observation_space, env.action_space
        earlier = read_batches(folder, spaces) if folder.exists() else ()
        earlier_steps = [len(batch.groups) for _, batch in earlier]
        if sum(earlier_steps) + options.steps > MAX_STEPS:
            raise WayfoldError(
                f"{folder} would hold over {MAX_STEPS:,} steps. Choose another `out=`."
            )
        if guide:
            guide.encoder.check_spaces(*spaces)
        rng = default_rng([options.seed, len(earlier_steps), *name.encode()])
        try:
            worker = ExpertWorker.with_simulator(import_expert(expert), env, rng)
            code = {"its code": expert_fingerprint(expert)}
            code[f"the code of {source.name}"] = source.fingerprint
            if earlier_steps and (changed := changed_code(folder, name, code)):
                raise WayfoldError(
                    f"{changed[0]} has changed since it wrote to {folder}, and old and new batches "
                    "would be mixed. Choose another `out=`, or move the old batches out."
                )
            batch = _make_batch(worker, guide, env, source.max_episode_steps, options.steps, rng)
        except WayfoldError as error:
            raise WayfoldError(f"Expert {name}: {error}") from None

    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = add_batch(folder, batch, name, worker.source.layouts, code)
    except OSError as error:
        raise WayfoldError(f"Cannot write to {folder}: {error.strerror}. Change `out=`.") from None
    judged = int((batch.groups != UNJUDGED).sum())
    report_result(f"Wrote {path}: {judged:,} judged steps in {batch.group_count} groups.")
    if (batch.groups == batch.groups[0]).all():
        log.warning("The batch has a single group or none. Check the expert, or raise `steps=`.")
    return folder


def _make_batch(
    worker: ExpertWorker, guide: Agent | None, env: Env, horizon: int, steps: int, rng: Generator
) -> SimilarityBatch:
    """Judge the guide's episodes, up to `steps / 2` of systematic exploration, and sampled ones."""
    sampled, systematic = worker.follow(guide) if guide else [], []
    if steps > 1 and isinstance(env.action_space, gym.spaces.Discrete):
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
