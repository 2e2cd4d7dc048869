"""`wayfold judge`: one expert's batches into a folder, on its own machine and without Ray."""

from pathlib import Path
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithms.batches import UNJUDGED
from ..algorithms.control.options import PlanOptions
from ..algorithms.control.systematic_exploration import SystematicExplorer
from ..algorithms.control.task_exploration import explore_tasks
from ..algorithms.episodes import Rollout
from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_progress, report_result
from ..experts.worker import ExpertWorker, expert_fingerprint, find_expert
from ..storage.agents import read_agent
from ..storage.batches import MAX_STEPS, add_batch, changed_code, read_batches
from .options import JudgeOptions, name_of
from .problem import HELD_OUT_EVERY, check_module_name

STEPS_PER_REPORT = 5_000


@command(JudgeOptions)
def judge(options: JudgeOptions) -> Path:
    """Add one batch to the folder `out`, and give that folder. `train` takes it as an expert.

    Each call walks anew, also under the same seed, so that rounds add up.
    """
    source, expert = options.env_source(), options.expert
    folder, name = Path(options.out), name_of(expert)
    if isinstance(expert, str):
        check_module_name(expert)
    if folder.exists() and not folder.is_dir():
        raise WayfoldError(f"{folder} is a file. Give `out=` a folder.")
    guide = read_agent(options.explore_from) if options.explore_from else None

    with source.make() as world:
        spaces = world.observation_space, world.action_space
        earlier = (
            [len(one.groups) for _, one in read_batches(folder, spaces)] if folder.exists() else []
        )
        if sum(earlier) + options.steps > MAX_STEPS:
            raise WayfoldError(
                f"{folder} would hold over {MAX_STEPS:,} steps. Choose another `out=`."
            )
        if guide:
            guide.encoder.check_spaces(*spaces)
        rng = np.random.default_rng([options.seed, len(earlier), *name.encode()])
        try:
            desk = ExpertWorker.with_simulator(find_expert(expert), world, rng)
            code = {"its code": expert_fingerprint(expert)}
            code[f"the code of {source.name}"] = source.fingerprint
            if earlier and (changed := changed_code(folder, name, code)):
                raise WayfoldError(
                    f"{changed[0]} has changed since it wrote to {folder}, and old and new batches "
                    "would be mixed. Choose another `out=`, or move the old batches out."
                )
            walks = desk.follow(guide) if guide else []
            surveyed = _survey(desk, world, source.max_episode_steps, options.steps // 2, rng)
            while (done := sum(walk.steps + 1 for walk in walks + surveyed)) < options.steps:
                report_progress("Steps judged", done, options.steps)
                walks += desk.collect(min(STEPS_PER_REPORT, options.steps - done), explore=True)
            batch = desk.judge(_never_held_out(surveyed, among=walks))
        except WayfoldError as error:
            raise WayfoldError(f"Expert {name}: {error}") from None

    try:
        folder.mkdir(parents=True, exist_ok=True)
        path = add_batch(folder, batch, name, desk.layouts, code)
    except OSError as error:
        raise WayfoldError(f"Cannot write to {folder}: {error.strerror}. Change `out=`.") from None
    judged = int((batch.groups != UNJUDGED).sum())
    report_result(f"Wrote {path}: {judged:,} judged steps in {batch.group_count} groups.")
    if (batch.groups == batch.groups[0]).all():
        log.warning("The batch has a single group or none. Check the expert, or raise `steps=`.")
    return folder


def _survey(
    desk: ExpertWorker, world: gym.Env[Any, Any], horizon: int, steps: int, rng: np.random.Generator
) -> list[Rollout]:
    """Walks to every place under every task, where the world is small and sure enough."""
    if not (steps and isinstance(world.action_space, gym.spaces.Discrete)):
        return []
    survey = SystematicExplorer(world, horizon, PlanOptions(max_steps=steps), rng, may_give_up=True)
    survey.explore_until_repeats()
    explore_tasks(survey, lambda _: {desk.expert.name: desk.judge(survey.rollouts)})
    return survey.rollouts


def _never_held_out(needed: list[Rollout], *, among: list[Rollout]) -> list[Rollout]:
    """A survey takes most steps just once, so its walks go where `train` learns from them."""
    walks, waiting = [], needed[::-1]
    for other in among:
        walks.append(other)
        while waiting and (len(walks) + 1) % HELD_OUT_EVERY:
            walks.append(waiting.pop())
    return walks + waiting
