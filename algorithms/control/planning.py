"""What systematic exploration is used for: finding the tasks, a warm start for DQN, and planning.

The exploration is first extended to every task that the experts or a trained encoder tell apart.
Planning then solves the tabular model, checks the plan, and explores further if need be.
"""

from collections.abc import Callable, Mapping, Sequence
from functools import partial

import numpy as np

from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ..automata.state_merging import infer_machines
from ..automata.task_machine import TaskMachine
from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from ..encoder.encoder import Encoder
from ..episodes import Rollout
from .exploration import ActionSequence
from .plan_check import PlanCheck, RolloutRewards
from .policies import TablePolicy
from .systematic_exploration import SystematicExplorer
from .tabular_model import TabularModel
from .transition_log import RESET, OutcomeModel, TransitionLog

JudgeRollouts = Callable[[Sequence[Rollout]], Mapping[str, SimilarityBatch]]
"""Takes new rollouts, and returns each expert's batch of those and all earlier ones."""


def explore_tasks(
    explorer: SystematicExplorer, judge: JudgeRollouts
) -> tuple[NamedBatches, bool] | None:
    """Alternate between inferring the experts' task machines and exploring under those.

    Returns batches that show every task at every observation, and whether the tasks depend on the
    action. Returns None if the explorer gives up, or an expert skips steps or contradicts itself.
    """
    new, is_complete = explorer.rollouts[:], False
    while (new or not is_complete) and not explorer.is_given_up:
        is_complete = not new  # Asked once more, an expert that probes may find another task.
        batches = [*judge(new).items()]
        if any((batch.groups == UNJUDGED).any() for _, batch in batches):
            return None
        for uses_actions in (False, True):
            symbols = [explorer.log.symbols(uses_actions=uses_actions)] * len(batches)
            inferred, inconsistent = infer_machines(batches, symbols, with_actions=uses_actions)
            if not inconsistent:
                break
        else:
            return None
        machines = [machine for machine, _ in inferred]
        report_exploration(explorer, f"{sum(machine.task_count for machine in machines)} tasks")
        new = explorer.explore(machines)
    return None if explorer.is_given_up else (batches, uses_actions)


def covering_sequences(explorer: SystematicExplorer, encoder: Encoder) -> list[ActionSequence]:
    """Return episodes that try every move, and enter every observation under every task.

    They are DQN's warm start. The list is empty if the explorer gives up.
    """
    while not explorer.is_given_up and explorer.explore([tabulate(encoder, explorer.log)[0]]):
        pass
    if explorer.is_given_up:
        return []
    pairs = zip(explorer.rollouts, explorer.log.traces, strict=True)
    return [ActionSequence(rollout.seed, [a for a, _ in trace[1:]]) for rollout, trace in pairs]


def tabulate(encoder: Encoder, log: TransitionLog) -> tuple[TaskMachine, np.ndarray]:
    """Return the encoder as a task machine over the log's symbols, and its states' embeddings.

    The states are found breadth first from START, whose embedding is zero.
    """
    rows = np.array(log.observations)
    if encoder.uses_actions:
        actions, ids = np.array([*log.entry_ids]).T
        rows = encoder.inputs.rows(rows[ids], np.maximum(actions, 0)[:, None], actions != RESET)
    embeddings, state_of, table = [np.zeros(encoder.dimension, np.float32)], {}, []
    for embedding in embeddings:
        successors = encoder.step_unsnapped(rows, np.tile(embedding, (len(rows), 1)))
        tasks = encoder.classify(successors).tolist()
        for task, successor in zip(tasks, successors, strict=True):
            if task not in state_of:
                state_of[task] = len(embeddings)
                embeddings.append(encoder.snap(successor))
        table.append([state_of[task] for task in tasks])
    return TaskMachine(np.array(table), encoder.uses_actions), np.array(embeddings)


def report_exploration(explorer: SystematicExplorer, detail: str) -> None:
    report_progress("Exploration steps", explorer.steps, explorer.max_steps, detail)


MAX_CHECKS = 5
MAX_ADOPTED_STEPS = 10_000
"""How many steps of the plan's own episodes join the log after each check that it fails."""
MAX_LOSS_TO_TIME_LIMIT = 0.1


def make_plan(
    explorer: SystematicExplorer,
    encoder: Encoder,
    block: int | None,
    get_rewards: RolloutRewards,
    gamma: float,
    play: Callable[[TablePolicy], list[Rollout]],
    held_out: Sequence[Rollout] = (),
) -> tuple[TablePolicy, list[np.ndarray]]:
    """Return a plan that has passed its check, and the rewards of the episodes that it last played.

    `block` is the encoder's block whose tasks set the reward, if that is known. `play` returns a
    policy's episodes on fresh seeds. `held_out` rollouts, which are not logged, add to the check.
    """
    known: list[np.ndarray] = []
    discount, log = gamma, explorer.log
    for checks_left in reversed(range(MAX_CHECKS)):
        blocks, machine, embeddings = _explore_rewards(explorer, encoder, block, get_rewards, known)
        rewards = np.concatenate(known)
        model = TabularModel(log, machine, rewards, explorer.action_count)
        solution = model.solve(discount)
        binned = encoder.inputs.observation.encode(np.array(log.observations))
        block_columns = np.concatenate([np.r_[encoder.block_columns[b]] for b in blocks])
        columns = block_columns + binned.shape[1]
        actions = solution.actions[1:]  # No action is taken in START.
        policy = TablePolicy(binned, embeddings[1:], columns, actions, explorer.first_action)

        report_exploration(explorer, "checking the plan")
        played = play(policy)
        check = PlanCheck(explorer, machine, solution, rewards, get_rewards)
        check.run(played, played_rewards := get_rewards(played), held_out)
        suffers = check.suffers_from_hidden_state()
        if checks_left and (suffers or check.contradicts_model()):
            last = np.searchsorted(np.cumsum([each.steps for each in played]), MAX_ADOPTED_STEPS)
            if explorer.adopt([*check.probes, *played[: last + 1]]):
                held_out = ()
                continue
        if suffers:
            raise _untrusted_plan(
                "a move's reward or where it leads depends on more than the observation and the "
                "task, such as a hidden position, a timer or a stage that no expert tells apart",
                "Add that to the observation or to a judge's tasks",
            )
        if np.ptp(rewards) == 0 and not (rewards[0] and any(log.terminated)):
            raise _untrusted_plan(
                f"all {len(rewards):,} explored steps gave the same amount, so no reward was found",
                "Check the rewards and `reward_of=`",
            )

        horizon = check.horizon
        loss = partial(model.loss_to_time_limit, starts=check.starts, horizon=horizon, gamma=gamma)
        if loss(solution) <= MAX_LOSS_TO_TIME_LIMIT:
            break
        # A stronger discount may stand in for the time limit.
        candidates = (model.solve(max(1 - factor / horizon, 0.1)) for factor in (1, 2, 4, 8))
        if not checks_left or loss(solution := min(candidates, key=loss)) > MAX_LOSS_TO_TIME_LIMIT:
            raise _untrusted_plan(
                f"episodes end after {horizon:,} steps, and the best action depends on the time "
                "that is left",
                "Add the time to the observation with gymnasium.wrappers.TimeAwareObservation",
            )
        discount = solution.gamma
    return policy, played_rewards


def _explore_rewards(
    explorer: SystematicExplorer,
    encoder: Encoder,
    block: int | None,
    get_rewards: RolloutRewards,
    known: list[np.ndarray],
) -> tuple[list[int], TaskMachine, np.ndarray]:
    """Explore until every move's reward is known, appending each new rollout's to `known`.

    Returns the blocks that account for the rewards, their machine, and its states' embeddings.
    """
    while True:
        if unrewarded := explorer.rollouts[len(known) :]:
            known += get_rewards(unrewarded)
        rewards = np.concatenate(known)
        for blocks in _candidate_blocks(encoder, block, rewards):
            part = Encoder(encoder.inputs, [encoder.blocks[index] for index in blocks])
            machine, embeddings = tabulate(part, explorer.log)
            transitions = explorer.log.transitions(machine)
            reward_model = OutcomeModel(transitions, rewards)
            if reward_model.is_set_by_next_state:
                break
        report_exploration(explorer, "finding the rewards")
        endings = OutcomeModel(transitions, transitions.terminated)
        per_task = not (reward_model.is_set_by_next_state and endings.is_set_by_next_state)
        new = explorer.explore([machine], per_task=per_task, noisy=reward_model.is_random)
        if not new and np.ptp(rewards) == 0:
            new = explorer.explore([machine], per_task=True)
        if not new:
            return blocks, machine, embeddings


def _candidate_blocks(encoder: Encoder, block: int | None, rewards: np.ndarray) -> list[list[int]]:
    """List each block alone, which is far less to explore, and then all of them together."""
    if block is not None:
        return [[block]]
    every = list(range(len(encoder.blocks)))
    return [*([index] for index in every if len(every) > 1 and np.ptp(rewards) > 0), every]


def _untrusted_plan(cause: str, remedy: str) -> WayfoldError:
    return WayfoldError(
        f"A plan cannot be trusted here: {cause}. {remedy}, or use `policy='dqn'`. The encoder is "
        "kept in the run's folder, for `encoder=`."
    )
