"""Sorting experts into teams, one for each task machine."""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..batches import UNJUDGED, NamedBatches, SimilarityBatch, concatenate_batches
from .agreement import agreement
from .consistency import (
    exact_symbols,
    region_symbols,
    repeat_often,
    skips_by_task,
    step_conflicts,
    symbol_count,
)
from .state_merging import merge_states, moves_of
from .task_machine import TaskMachine

MAX_EXACT_SYMBOLS = 500
"""With more, each one is too rare to show a switch among mistakes."""
MAX_SEARCHED_GROUPS = 24


@dataclass(frozen=True)
class ExpertCluster:
    experts: list[str]
    batches: list[SimilarityBatch]
    """To train on: the experts' own, or their steps grouped by the machine that explains them."""
    latest: list[SimilarityBatch]
    """The same for each expert's newest batch."""
    is_pooled: bool = False
    needs_actions: bool = False

    @classmethod
    def as_judged(cls, history: NamedBatches, *, needs_actions: bool = False) -> "ExpertCluster":
        newest = dict(history)
        batches = [batch for _, batch in history]
        return cls([*newest], batches, [*newest.values()], needs_actions=needs_actions)


def cluster_experts(
    history: NamedBatches, *, with_actions: bool | None, doubted: bool
) -> list[ExpertCluster]:
    """An expert that no machine predicts is in no team, unless that holds for all of them.

    Contradictions show only where steps repeat. Elsewhere, the experts count as one flawless team
    until training on them has failed, and they are `doubted`.
    """
    batches = [batch for _, batch in history]
    symbols = exact_symbols(batches, with_actions=bool(with_actions))
    if not repeat_often(symbols):
        return (
            _pool(history, None, bool(with_actions))
            if doubted
            else [ExpertCluster.as_judged(history)]
        )
    readings, rest = infer_machines(history, symbols)
    if rest and with_actions is None:
        acted = exact_symbols(batches, with_actions=True)
        if repeat_often(acted) and len((found := infer_machines(history, acted))[1]) < len(rest):
            with_actions, symbols, (readings, rest) = True, acted, found

    teams = []
    for reading in readings:
        team = ExpertCluster.as_judged(
            [history[at] for at in reading[1]], needs_actions=bool(with_actions)
        )
        for name in [name for name in rest if _explains(reading[0].table, name, history, symbols)]:
            team.experts.append(name)
            rest.remove(name)
        teams.append(team)
    if rest:
        theirs = [at for at, (name, _) in enumerate(history) if name in rest]
        few = [symbols[at] for at in theirs] if symbol_count(symbols) <= MAX_EXACT_SYMBOLS else None
        teams += _pool([history[at] for at in theirs], few, bool(with_actions), alone=not teams)
    return teams


def infer_machines(
    history: NamedBatches, symbols: Sequence[np.ndarray], *, with_actions: bool = False
) -> tuple[list[tuple[TaskMachine, list[int]]], list[str]]:
    """The distinct machines of the flawless experts, and the names of the others."""
    count = symbol_count(symbols)
    moves = [moves_of(batch, some) for (_, batch), some in zip(history, symbols, strict=True)]

    def read(batches: list[int]) -> tuple[TaskMachine, list[int]] | None:
        table = merge_states([moves[at] for at in batches], count)
        return None if table is None else (TaskMachine(table, with_actions), sorted(batches))

    def read_own(own: list[int]) -> tuple[TaskMachine, list[int]] | None:
        """An expert that probes its reward finds tasks as it goes, which outdates its batches."""
        if not all(read([at]) and not skips_by_task(history[at][1], symbols[at]) for at in own):
            return None
        reading = read(own)
        while not reading:
            reading = read(own := own[1:])
        return reading

    readings: list[tuple[TaskMachine, list[int]]] = []
    rest = []
    for name in dict(history):
        if not (own := read_own([at for at, (sender, _) in enumerate(history) if sender == name])):
            rest.append(name)
            continue
        for number, other in enumerate(readings):
            if both := read(other[1] + own[1]):
                readings[number] = both
                break
        else:
            readings.append(own)
    return readings, rest


def may_hold_mistakes(batch: SimilarityBatch, *, with_actions: bool) -> bool:
    """Where steps repeat, a judge's mistakes would show as contradictions."""
    is_visible = repeat_often(exact_symbols([batch], with_actions=False))
    return not is_visible or step_conflicts(batch, with_actions=with_actions) > 0


def _explains(
    table: np.ndarray, name: str, history: NamedBatches, symbols: Sequence[np.ndarray]
) -> bool:
    from .likelihood import Evidence  # Loads numba, which flawless experts do without.

    at = max(at for at, (sender, _) in enumerate(history) if sender == name)
    batch = history[at][1]
    return agreement(Evidence.of([batch], [symbols[at]]).states(table), batch.groups).is_settled


def _pool(
    history: NamedBatches,
    symbols: Sequence[np.ndarray] | None,
    with_actions: bool,
    *,
    alone: bool = True,
) -> list[ExpertCluster]:
    """Teams of imperfect experts. Without exact `symbols`, regions stand in for them."""
    from .likelihood import smoothed_states
    from .search import share_machines

    unpooled = [ExpertCluster.as_judged(history)] if alone else []
    too_fine = {name for name, batch in history if batch.group_count > MAX_SEARCHED_GROUPS}
    if not (searched := [at for at, (name, _) in enumerate(history) if name not in too_fine]):
        return unpooled
    names, batches = [history[at][0] for at in searched], [history[at][1] for at in searched]
    is_exact = symbols is not None
    symbols = (
        [symbols[at] for at in searched]
        if symbols
        else region_symbols(batches, with_actions=with_actions)
    )
    # "Not one of my tasks" says as much as a group does.
    batches = [
        replace(batch, groups=np.where(batch.groups == UNJUDGED, batch.group_count, batch.groups))
        if skips_by_task(batch, some)
        else batch
        for batch, some in zip(batches, symbols, strict=True)
    ]
    teams = []
    for experts, table, evidence in share_machines(names, batches, symbols):
        theirs = [(name, batch) for name, batch in history if name in experts]
        states = evidence.states(table) if is_exact else smoothed_states(evidence, table)
        ends = np.cumsum([len(batch.groups) for _, batch in theirs])[:-1]
        regrouped = [
            (name, replace(batch, groups=some))
            for (name, batch), some in zip(theirs, np.split(states, ends), strict=True)
        ]
        latest = concatenate_batches([*dict(regrouped).values()])
        whole = concatenate_batches([batch for _, batch in regrouped])
        teams.append(
            ExpertCluster(experts, [whole], [latest], is_pooled=True, needs_actions=with_actions)
        )
    return teams or unpooled
