"""Learning the encoder from one survey of the environment, which all live experts judge."""

import hashlib
import json
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from typing import Any

import numpy as np
from gymnasium.spaces import Discrete

from ..algorithms.control.survey import Survey
from ..algorithms.experts.batch import SimilarityBatch
from ..distributed.panel import Panel
from ..storage.run_folder import RunFolder
from ..storage.walk_files import read_walks
from .agent_steps import Encoding, assess, encode, hold_out
from .problem import Problem

LEAST_PREDICTED = 0.995


@contextmanager
def surveying(problem: Problem[Any], panel: Panel, *, brief: bool) -> Iterator[Survey]:
    """A survey that goes on from that of the reused run, where that is sound."""
    settings = problem.settings
    rng = np.random.default_rng([settings.seed, int(problem.reused is not None)])
    with problem.source.make() as env:
        survey = Survey(env, problem.source.max_episode_steps, settings.plan, rng, brief=brief)
        # Stored walks have no `info` and no pay, so they serve only experts that hold a reward.
        if problem.reused and problem.payer and all(panel.holds_reward().values()):
            world = world_name(problem), problem.source.fingerprint
            survey.recall(read_walks(settings.encoder, *world, *problem.spaces))
        survey.begin()
        yield survey


def encode_alone(problem: Problem[Any], run: RunFolder, panel: Panel) -> Encoding:
    """For `--policy none`."""
    if not isinstance(problem.spaces[1], Discrete):
        return encode(problem, run, panel)
    with surveying(problem, panel, brief=True) as survey:
        return encode_by_survey(problem, run, panel, survey, partial(hold_out, problem, panel))


def world_name(problem: Problem[Any]) -> str:
    described = problem.source.name, problem.settings.env_options, problem.source.max_episode_steps
    return hashlib.sha256(json.dumps(described, sort_keys=True, default=str).encode()).hexdigest()


def encode_by_survey(
    problem: Problem[Any],
    run: RunFolder,
    panel: Panel,
    survey: Survey,
    held_back: Callable[[], Mapping[str, SimilarityBatch]],
) -> Encoding:
    """Where one look at each step is too few, the experts take walks of their own instead."""
    from ..algorithms.control.surveying import survey_tasks
    from ..algorithms.encoder.agreement import batch_agreement
    from ..algorithms.encoder.learning import learn_exactly

    settings = problem.settings
    if problem.reused and not problem.learns:
        return assess(problem, run, problem.reused, [], held_back())
    is_live = settings.trainer == "match" and not problem.roster.stored
    if is_live and (found := survey_tasks(survey, partial(panel.judge, adding=True))):
        history, by_action = found
        if by_action and settings.learner.previous_action is False:
            return encode(problem, run, panel)
        acts = by_action or bool(settings.learner.previous_action)
        encoder = learn_exactly(
            history,
            problem.layouts,
            settings.learner.model_copy(update={"previous_action": acts}),
            seed=settings.seed,
            record=lambda row: run.log({"stage": "encoder", **row}),
            kept=problem.reused,
        )
        held_out = held_back() if encoder else {}
        telling = [batch for batch in held_out.values() if batch.group_count > 1]
        if encoder and all(
            batch_agreement(encoder, one).predicted >= LEAST_PREDICTED for one in telling
        ):
            return assess(problem, run, encoder, [history[0][1]], held_out)
    return encode(problem, run, panel)
