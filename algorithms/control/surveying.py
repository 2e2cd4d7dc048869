"""What a survey is for: the experts' machines, a plan, and a tour that starts DQN off."""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ..automata.clustering import infer_machines
from ..automata.task_machine import TaskMachine
from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from ..encoder.encoder import Encoder
from ..episodes import Rollout
from .exploration import ActionSequence
from .plan_check import Pay, PlanCheck
from .planning import Model
from .policies import TablePolicy
from .systematic_exploration import SystematicExplorer
from .transition_log import RESET, Outcomes

JudgeAll = Callable[[Sequence[Rollout]], Mapping[str, SimilarityBatch]]
"""New walks -> each expert's batch of those and all before."""

MOST_CHECKS = 5
MOST_ADOPTED_STEPS = 10_000
"""Of the plan's own episodes, after each check that it fails."""
MOST_LOST_TO_TIME_LIMIT = 0.1


def explore_tasks(survey: SystematicExplorer, judge: JudgeAll) -> tuple[NamedBatches, bool] | None:
    """Batches that show every task at every place, and whether the tasks depend on the action.

    None if the survey is given up, or if an expert skips steps or contradicts itself.
    """
    new, is_settled = survey.rollouts[:], False
    while (new or not is_settled) and not survey.is_given_up:
        is_settled = not new  # Asked once more, an expert that probes may find another task.
        history = [*judge(new).items()]
        if any((batch.groups == UNJUDGED).any() for _, batch in history):
            return None
        for by_action in (False, True):
            symbols = survey.atlas.symbols(by_action=by_action)
            readings, flawed = infer_machines(
                history, [symbols] * len(history), with_actions=by_action
            )
            if not flawed:
                break
        else:
            return None
        tasks = sum(machine.task_count for machine, _ in readings)
        report_progress("Survey steps", survey.steps, survey.max_steps, f"{tasks} tasks")
        new = survey.explore([machine for machine, _ in readings])
    return None if survey.is_given_up else (history, by_action)


def covering_sequences(survey: SystematicExplorer, encoder: Encoder) -> list[ActionSequence]:
    """Walks that try every move, and enter every place under every task. None if given up."""
    while not survey.is_given_up and survey.explore([_machine(encoder, survey)[0]]):
        pass
    trails = [] if survey.is_given_up else zip(survey.rollouts, survey.atlas.trails, strict=True)
    return [
        ActionSequence(walk.seed, [action for action, _ in trail[1:]]) for walk, trail in trails
    ]


def make_plan(
    survey: SystematicExplorer,
    encoder: Encoder,
    block: int | None,
    pay: Pay,
    gamma: float,
    play: Callable[[TablePolicy], list[Rollout]],
    others: Sequence[Rollout] = (),
) -> tuple[TablePolicy, list[np.ndarray]]:
    """A plan that has passed its check, and the pay of the episodes that it last played.

    `block` holds the paying tasks, if that is known. `play` gives a policy's episodes on fresh
    seeds, and `others` are walks outside the survey, which help to check the model.
    """
    paid: list[np.ndarray] = []
    discount = gamma
    for rounds_left in reversed(range(MOST_CHECKS)):
        blocks, machine, embeddings = _survey_pay(survey, encoder, block, pay, paid)
        rewards = np.concatenate(paid)
        model = Model(survey.atlas, machine, rewards, survey.action_count)
        solution = model.solve(discount)
        places = encoder.inputs.observation.encode(np.array(survey.atlas.rows))
        columns = (
            np.concatenate([np.r_[encoder.block_columns[at]] for at in blocks]) + places.shape[1]
        )
        actions = solution.actions[1:]
        policy = TablePolicy(places, embeddings[1:], columns, actions, survey.first_action)

        report_progress("Survey steps", survey.steps, survey.max_steps, "checking the plan")
        played = play(policy)
        check = PlanCheck(survey, machine, solution, rewards, pay)
        check.run(played, earned := pay(played), others)
        is_misled = check.is_misled()
        if rounds_left and (is_misled or check.is_surprised()):
            few = np.searchsorted(np.cumsum([walk.steps for walk in played]), MOST_ADOPTED_STEPS)
            if survey.adopt([*check.probes, *played[: few + 1]]):
                others = ()
                continue
        if is_misled:
            raise _refusal(
                "what a move pays or where it leads depends on more than the observation and the "
                "task, such as a hidden position, a timer or a stage that no expert tells apart",
                "Add that to the observation or to a judge's tasks",
            )
        if np.ptp(rewards) == 0 and not (rewards[0] and any(survey.atlas.terminated)):
            raise _refusal(
                f"all {len(rewards):,} surveyed steps paid the same, so no reward was found",
                "Check the rewards and `reward_of=`",
            )
        loss = partial(
            model.loss_to_time_limit, starts=check.starts, horizon=check.horizon, gamma=gamma
        )
        if loss(solution) <= MOST_LOST_TO_TIME_LIMIT:
            break
        # A stronger discount stands in for the time limit, if any does.
        tried = (model.solve(max(1 - times / check.horizon, 0.1)) for times in (1, 2, 4, 8))
        if not rounds_left or loss(solution := min(tried, key=loss)) > MOST_LOST_TO_TIME_LIMIT:
            raise _refusal(
                f"episodes end after {check.horizon:,} steps, and the best action depends on the "
                "time that is left",
                "Add the time to the observation with gymnasium.wrappers.TimeAwareObservation",
            )
        discount = solution.gamma
    return policy, earned


def _refusal(cause: str, remedy: str) -> WayfoldError:
    return WayfoldError(
        f"A plan cannot be trusted here: {cause}. {remedy}, or use `policy='dqn'`. The encoder is "
        "kept in the run's folder, for `encoder=`."
    )


def _survey_pay(
    survey: SystematicExplorer,
    encoder: Encoder,
    block: int | None,
    pay: Pay,
    paid: list[np.ndarray],
) -> tuple[list[int], TaskMachine, np.ndarray]:
    """Survey on until the pay is known too, and add that of each new walk to `paid`.

    Gives the blocks that account for the pay, their machine, and its states' embeddings.
    """
    while True:
        if unpaid := survey.rollouts[len(paid) :]:
            paid += pay(unpaid)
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
        if not new:
            return blocks, machine, embeddings


def _candidates(encoder: Encoder, block: int | None, rewards: np.ndarray) -> list[list[int]]:
    """One block alone is far less to survey than all together, if it accounts for the pay."""
    if block is not None:
        return [[block]]
    every = list(range(len(encoder.blocks)))
    return [*([at] for at in every if len(every) > 1 and np.ptp(rewards) > 0), every]


def _machine(encoder: Encoder, survey: SystematicExplorer) -> tuple[TaskMachine, np.ndarray]:
    """The encoder as a table over the survey's symbols, and each of its states' embeddings."""
    rows = np.array(survey.atlas.rows)
    if encoder.uses_actions:
        actions, places = np.array([*survey.atlas.entries]).T
        rows = encoder.inputs.rows(rows[places], np.maximum(actions, 0)[:, None], actions != RESET)
    embeddings, state_of, table = [np.zeros(encoder.dimension, np.float32)], {}, []
    for embedding in embeddings:
        following = encoder.step_unsnapped(rows, np.tile(embedding, (len(rows), 1)))
        tasks = encoder.classify(following).tolist()
        for task, found in zip(tasks, following, strict=True):
            if task not in state_of:
                state_of[task] = len(embeddings)
                embeddings.append(encoder.snap(found))
        table.append([state_of[task] for task in tasks])
    return TaskMachine(np.array(table), encoder.uses_actions), np.array(embeddings)
