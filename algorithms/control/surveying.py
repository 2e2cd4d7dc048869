"""What a survey is for: the experts' machines, a plan, and a tour that starts DQN off."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...progress import report_progress
from ..encoder.encoder import Encoder
from ..experts.batch import UNJUDGED, SimilarityBatch
from ..experts.episode import Walk
from ..pooling.teams import History, read_machines
from .atlas import RESET, Machine
from .outcomes import Outcomes
from .planning import best_actions
from .routes import Route
from .survey import Survey
from .table_policy import TablePolicy

JudgeAll = Callable[[Sequence[Walk]], Mapping[str, SimilarityBatch]]
"""New walks -> each expert's batch of those and all before."""
Pay = Callable[[Sequence[Walk]], list[np.ndarray]]


def survey_tasks(survey: Survey, judge: JudgeAll) -> tuple[History, bool] | None:
    """Batches that show every task at every place, and whether the tasks depend on the action.

    None if the survey is given up, or if an expert skips steps or contradicts itself.
    """
    new, is_settled = survey.walks[:], False
    while (new or not is_settled) and not survey.is_given_up:
        is_settled = not new  # Asked once more, an expert that probes may find another task.
        history = [*judge(new).items()]
        if any((batch.groups == UNJUDGED).any() for _, batch in history):
            return None
        for by_action in (False, True):
            symbols = survey.atlas.symbols(by_action=by_action)
            readings, flawed = read_machines(history, [symbols] * len(history))
            if not flawed:
                break
        else:
            return None
        tasks = sum(len(reading.table) - 1 for reading in readings)
        report_progress("Survey steps", survey.steps, survey.max_steps, f"{tasks} tasks")
        new = survey.explore([Machine(reading.table.tolist(), by_action) for reading in readings])
    return None if survey.is_given_up else (history, by_action)


def tour(survey: Survey, encoder: Encoder) -> list[Route]:
    """Walks that try every move, and enter every place under every task. None if given up."""
    while not survey.is_given_up and survey.explore([_machine(encoder, survey)[0]]):
        pass
    trails = [] if survey.is_given_up else zip(survey.walks, survey.atlas.trails, strict=True)
    return [Route(walk.seed, [action for action, _ in trail[1:]]) for walk, trail in trails]


def plan(
    survey: Survey, encoder: Encoder, block: int | None, pay: Pay, gamma: float
) -> TablePolicy:
    """Survey on until the pay is known too. `block` holds the paying tasks, if that is known."""
    paid: list[np.ndarray] = []
    new = survey.walks[:]
    while new:
        paid += pay(new)
        rewards = np.concatenate(paid)
        for blocks in _candidates(encoder, block, rewards):
            machine, embeddings = _machine(
                Encoder(encoder.inputs, [encoder.blocks[at] for at in blocks]), survey
            )
            outcomes = Outcomes(survey.atlas.moves(machine), rewards)
            if outcomes.follow_arrival:
                break
        report_progress("Survey steps", survey.steps, survey.max_steps, "finding the pay")
        endings = Outcomes(outcomes.moves, outcomes.moves.terminated)
        is_plain = outcomes.follow_arrival and endings.follow_arrival
        new = survey.explore([machine], thorough=not is_plain, noisy=outcomes.are_random)
        if not new and np.ptp(rewards) == 0:
            new = survey.explore([machine], thorough=True)

    actions = best_actions(survey.atlas, machine, rewards, survey.action_count, gamma)
    places = encoder.inputs.observation.features(np.array(survey.atlas.rows))
    columns = np.concatenate([np.r_[encoder.slices[at][1]] for at in blocks]) + places.shape[1]
    return TablePolicy(places, embeddings[1:], columns, actions[1:], survey.first_action)


def _candidates(encoder: Encoder, block: int | None, rewards: np.ndarray) -> list[list[int]]:
    """One block alone is far less to survey than all together, if it accounts for the pay."""
    if block is not None:
        return [[block]]
    every = list(range(len(encoder.blocks)))
    return [*([at] for at in every if len(every) > 1 and np.ptp(rewards) > 0), every]


def _machine(encoder: Encoder, survey: Survey) -> tuple[Machine, np.ndarray]:
    """The encoder as a table over the survey's symbols, and each of its states' embeddings."""
    rows = np.array(survey.atlas.rows)
    if encoder.uses_actions:
        actions, places = np.array([*survey.atlas.entries]).T
        rows = encoder.inputs.rows(rows[places], np.maximum(actions, 0)[:, None], actions != RESET)
    embeddings, state_of, table = [np.zeros(encoder.dimension, np.float32)], {}, []
    for embedding in embeddings:
        following = encoder.unsnapped(rows, np.tile(embedding, (len(rows), 1)))
        tasks = encoder.classify(following).tolist()
        for task, found in zip(tasks, following, strict=True):
            if task not in state_of:
                state_of[task] = len(embeddings)
                embeddings.append(encoder.snapped(found))
        table.append([state_of[task] for task in tasks])
    return Machine(table, encoder.uses_actions), np.array(embeddings)
