"""Finding the task machines of imperfect experts, by minimum description length.

A machine's score is the log likelihood of the batches, less the cost of writing down its switches.
`hill_climb` grows one machine a switch at a time. `find_shared_machines` decides whether one
machine for all experts, or several, describes their batches most briefly.
"""

from collections.abc import Iterator, Sequence
from itertools import permutations

import numpy as np

from ..batches import NamedBatches
from .agreement import MIN_SKILL, agreement
from .consistency import count_symbols
from .likelihood import Evidence
from .task_machine import START, TaskMachine

MAX_STATES = 32
MAX_EVALUATED_STEPS = 6e9
"""One hill climb runs its candidates over this many steps in all, and then keeps the best."""
MAX_SINGLE_EXPERT_SEARCHES = 8
_MIN_MEMBER_SKILL = 0.2
"""Lower than the report's MIN_SKILL, since a machine that is still growing predicts less."""
_MAX_NEW_SWITCHES = 12
_MIN_Z_SCORE = 2.0
_MAX_SWITCHES_TO_GUARD = 16


def find_shared_machines(
    batches: NamedBatches, symbols: Sequence[np.ndarray], with_actions: bool
) -> Iterator[tuple[list[str], TaskMachine, Evidence]]:
    """Yield the experts, the machine and the evidence of each cluster.

    `symbols` has an array for each batch, and `with_actions` says whether they include actions.
    """

    def evidence_of(experts: Sequence[str]) -> Evidence:
        indices = [index for index, (name, _) in enumerate(batches) if name in experts]
        return Evidence.of([batches[i][1] for i in indices], [symbols[i] for i in indices])

    newest = dict(batches)
    by_expert = {name: evidence_of([name]) for name in newest}

    def skill(name: str, machine: TaskMachine) -> float:
        groups = newest[name].groups
        return agreement(by_expert[name].states(machine)[-len(groups) :], groups).skill

    # The candidates are one machine for all, and one for each expert that no simple one predicts.
    single_task = TaskMachine(np.ones((2, count_symbols(symbols)), np.int64), with_actions)
    machines = [hill_climb(evidence_of([*newest]), single_task)]
    simple = [] if _may_be_product(machines[0]) else machines[:]
    for name, evidence in by_expert.items():
        is_predicted = any(skill(name, machine) >= MIN_SKILL for machine in simple)
        if not is_predicted and len(machines) <= MAX_SINGLE_EXPERT_SEARCHES:
            machines.append(hill_climb(evidence, single_task))
            simple.append(machines[-1])

    compared = [single_task, *machines]
    likelihoods = np.array([[*map(own.log_likelihood, compared)] for own in by_expert.values()])
    gains = likelihoods[:, 1:] - likelihoods[:, :1]
    chosen = _select_machines(gains, np.array([*map(description_length, machines)]))
    for index in chosen:
        machine = machines[index]
        rows = zip(by_expert, gains, strict=True)
        favouring = [name for name, row in rows if index == chosen[row[chosen].argmax()]]
        experts = [name for name in favouring if skill(name, machine) >= _MIN_MEMBER_SKILL]
        if experts:
            evidence = evidence_of(experts)
            is_fitted = index == 0 and len(experts) == len(by_expert)
            yield experts, machine if is_fitted else hill_climb(evidence, machine), evidence


def hill_climb(evidence: Evidence, machine: TaskMachine) -> TaskMachine:
    """Improve `machine` until no edit gains. Each pass makes its best edit, and any that add."""
    evaluated_steps = 0

    def score(candidate: TaskMachine) -> float:
        nonlocal evaluated_steps
        evaluated_steps += len(evidence.symbols)
        return evidence.log_likelihood(candidate) - description_length(candidate.pruned())

    best_score = score(machine)
    while evaluated_steps < MAX_EVALUATED_STEPS:
        # The costlier kinds of edit are tried only when the cheaper ones gain nothing.
        for candidates in (_new_switches(evidence, machine), _revisions(machine), _guards(machine)):
            scored = [(score(candidate), candidate) for candidate in candidates]
            if better := [pair for pair in scored if pair[0] > best_score + 1e-6]:
                break
        else:
            break
        better.sort(key=lambda pair: -pair[0])
        original, (best_score, machine) = machine.table, better[0]
        # Where a whole region switches alike, its symbols need not wait for a pass each.
        for edited in (candidate.table for _, candidate in better[1:]):
            if edited.shape == original.shape == machine.table.shape:
                applies = (edited != original) & (machine.table == original)
                combined = machine.with_table(np.where(applies, edited, machine.table))
                if applies.any() and (combined_score := score(combined)) > best_score:
                    best_score, machine = combined_score, combined
        machine = machine.pruned()
    return machine


def description_length(machine: TaskMachine) -> float:
    """Return the cost of the machine in nats. Each switch names a symbol and a state."""
    return float(machine.switches().sum() * np.log(machine.table.size))


def _may_be_product(machine: TaskMachine) -> bool:
    """Return whether switches recur in many states, as in a product of unrelated machines."""
    switches = machine.switches()[START + 1 :]
    return bool(switches.sum() > 1.3 * switches.any(axis=0).sum())


def _select_machines(gains: np.ndarray, costs: np.ndarray) -> list[int]:
    """Drop machines, one at a time, while that shortens the description. Return the others.

    `gains` is (experts, machines), in log likelihood. Each expert uses its best machine.
    """

    def net_gain(kept: list[int]) -> float:
        return gains[:, kept].max(axis=1, initial=0).sum() - costs[kept].sum()

    chosen = list(range(len(costs)))
    while chosen:
        fewer = max(([i for i in chosen if i != dropped] for dropped in chosen), key=net_gain)
        if net_gain(fewer) < net_gain(chosen):
            break
        chosen = fewer
    return chosen


def _new_switches(evidence: Evidence, machine: TaskMachine) -> Iterator[TaskMachine]:
    """Yield machines with one more switch, where the groups change and the task does not."""
    z_scores = np.where(machine.switches(), 0, evidence.change_z_scores(machine))
    for transition in np.argsort(-z_scores, axis=None, kind="stable")[:_MAX_NEW_SWITCHES]:
        if z_scores.flat[transition] > _MIN_Z_SCORE:
            yield from _redirections(machine, *divmod(int(transition), z_scores.shape[1]))


def _revisions(machine: TaskMachine) -> Iterator[TaskMachine]:
    """Yield machines with a switch redirected, removed or copied, or with two states merged."""
    table, switches = machine.table, machine.switches()
    for symbol in np.flatnonzero(switches.any(axis=0)).tolist():
        for state in range(machine.state_count):
            if switches[state, symbol]:
                yield from _redirections(machine, state, symbol)
            else:
                for target in np.unique(table[switches[:, symbol], symbol]):
                    yield machine.with_transition(state, symbol, target)
    for state, into in permutations(range(1, machine.state_count), 2):
        # With the switches of both states, and with those of `into` alone.
        merged = table.copy()
        merged[into] = np.where(switches[into], table[into], table[state])
        yield machine.with_table(np.where(merged == state, into, merged))
        yield machine.with_table(np.where(table == state, into, table))


def _guards(machine: TaskMachine) -> Iterator[TaskMachine]:
    """Yield machines in which one switch waits until another symbol, its guard, has occurred.

    This finds a task that every expert merges with its neighbour.
    """
    switches, new = machine.switches(), machine.state_count
    if new > MAX_STATES or switches.sum() > _MAX_SWITCHES_TO_GUARD:
        return
    for state in range(1, new):
        extended = machine.with_new_state(np.where(switches[state], machine.table[state], new))
        for symbol in np.flatnonzero(switches[state]).tolist():
            waiting = extended.with_transition(state, symbol, state)
            for guard in np.flatnonzero(~switches[state]).tolist():
                yield waiting.with_transition(state, guard, new)


def _redirections(machine: TaskMachine, state: int, symbol: int) -> Iterator[TaskMachine]:
    """Send a transition to each other task, to a new one, and to a copy of its current target."""
    current, new = machine.table[state, symbol], machine.state_count
    for target in range(1, new):
        if target != current:
            yield machine.with_transition(state, symbol, target)
    if new <= MAX_STATES:
        copy = np.where(machine.table[current] == current, new, machine.table[current])
        for targets in np.unique([np.full_like(copy, new), copy], axis=0):
            yield machine.with_new_state(targets).with_transition(state, symbol, new)
