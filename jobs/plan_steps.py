"""`train --policy plan`: one survey of the environment serves all experts and the planner."""

import hashlib
import json
from collections.abc import Sequence
from contextlib import ExitStack, closing
from functools import partial
from typing import Any

import gymnasium as gym
import numpy as np

from ..algorithms.control.evaluation import Evaluation, evaluate
from ..algorithms.control.explorer import ENVS
from ..algorithms.control.routes import new_seed
from ..algorithms.control.survey import Survey
from ..algorithms.control.table_policy import TablePolicy
from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.episode import Walk
from ..algorithms.experts.reward import Claim
from ..distributed.panel import Panel
from ..envs.ledger import settle
from ..progress import log
from ..storage.agent_files import write_plan
from ..storage.run_folder import RunFolder
from ..storage.walk_files import read_walks, write_walks
from .agent_steps import Encoding, assess, encode
from .dqn_steps import view
from .figures import played_figures
from .problem import Problem


def encode_and_plan(
    problem: Problem[Any], run: RunFolder, panel: Panel, optimum: float | None
) -> tuple[Encoding, dict[str, Any]]:
    from ..algorithms.control.surveying import plan

    settings = problem.settings
    rng = np.random.default_rng([settings.seed, int(problem.reused is not None)])

    def pay(walks: Sequence[Walk]) -> list[np.ndarray]:
        if problem.payer is None:
            return [np.array(walk.rewards) for walk in walks]
        episodes = [walk.episode for walk in walks]
        return panel.pay(
            problem.payer, [Claim(one.observations, one.actions, 0) for one in episodes]
        )

    with problem.source.make() as env:
        survey = Survey(env, problem.source.max_episode_steps, settings.plan, rng)
        survey.recall(recalled := _earlier_walks(problem, panel, env))
        encoding = _encode_by_survey(problem, run, panel, survey) or encode(problem, run, panel)
        policy = plan(
            survey, encoding.encoder, problem.paying_block(encoding.encoder), pay, settings.plan
        )
    write_plan(run.path, policy)
    write_walks(run.path, survey.walks, problem.layouts, _world(problem))
    if survey.is_cut_short:
        encoding.figures["warnings"].append(
            "The survey ran out of steps with moves left to try, so the plan may miss a better "
            "way. Raise plan.max_steps, or use --policy dqn."
        )
        log.warning("%s", encoding.figures["warnings"][-1])
    episodes = 1 if survey.always_repeats else settings.plan.test_episodes
    test = _test(problem, panel, encoding.encoder, policy, [new_seed(rng) for _ in range(episodes)])
    run.log({"stage": "plan", "steps": survey.steps, "return": test.mean})
    return encoding, played_figures(test, optimum) | {
        "policy_steps": survey.steps,
        "recalled_steps": sum(walk.steps for walk in recalled),
        "places": len(survey.atlas.rows),
    }


def _encode_by_survey(
    problem: Problem[Any], run: RunFolder, panel: Panel, survey: Survey
) -> Encoding | None:
    """None where the experts must take walks of their own: imperfect ones need many more."""
    from ..algorithms.control.surveying import survey_tasks
    from ..algorithms.encoder.learning import learn_exactly

    settings, encoder, seen = problem.settings, problem.reused, []
    if problem.roster.stored or settings.trainer != "match":
        return None
    if problem.learns:
        if not (teams := survey_tasks(survey, partial(panel.judge, adding=True), settings.plan)):
            return None
        history, by_action = teams
        encoder = learn_exactly(
            history,
            problem.layouts,
            settings.learner.model_copy(update={"previous_action": True} if by_action else {}),
            seed=settings.seed,
            record=lambda row: run.log({"stage": "encoder", **row}),
            kept=encoder,
        )
        seen = [history[0][1]]
    if encoder is None:
        return None
    walks = survey.random_walks(settings.plan.held_out_steps) if panel.actors else []
    return assess(problem, run, encoder, seen, panel.judge(walks, adding=False))


def _world(problem: Problem[Any]) -> str:
    described = problem.source.name, problem.settings.env_options, problem.source.max_episode_steps
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def _earlier_walks(problem: Problem[Any], panel: Panel, env: gym.Env[Any, Any]) -> list[Walk]:
    """Stored walks have no `info` and no pay, so they serve only experts that hold a reward."""
    if not (problem.reused and problem.payer and all(panel.holds_reward().values())):
        return []
    walks = read_walks(problem.settings.encoder, _world(problem), *problem.spaces)
    if not walks:
        return []
    # The environment's code may have changed since, or hand out other types than its space's.
    stored = max(walks, key=lambda walk: walk.steps)
    again = Walk.begin(env, stored.seed)
    while not again.ended and again.steps < stored.steps:
        again.step(env, stored.episode.actions[again.steps])
    return walks if repr(again.episode.observations) == repr(stored.episode.observations) else []


def _test(
    problem: Problem[Any], panel: Panel, encoder: Encoder, policy: TablePolicy, seeds: list[int]
) -> Evaluation:
    with ExitStack() as stack:
        views = [stack.enter_context(closing(view(problem, encoder))) for _ in seeds[:ENVS]]
        paying = partial(settle, partial(panel.pay, problem.payer)) if problem.payer else None
        return evaluate(views, policy.greedy, 0, seeds, paying)
