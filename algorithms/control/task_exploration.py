"""Systematic exploration under every task, which the experts or a trained encoder tell apart."""

from collections.abc import Callable, Mapping, Sequence

import numpy as np

from ...core.progress import report_progress
from ..automata.state_merging import infer_machines
from ..automata.task_machine import TaskMachine
from ..batches import UNJUDGED, NamedBatches, SimilarityBatch
from ..encoder.encoder import Encoder
from ..episodes import Rollout
from .archive import ActionSequence
from .systematic_exploration import SystematicExplorer
from .transition_log import RESET, TransitionLog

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
