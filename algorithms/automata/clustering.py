"""Clustering experts by the task machine that they share. Each cluster trains one encoder block.

A consistent expert's machine is inferred exactly, by state merging. An imperfect expert merges
tasks, skips some or makes mistakes. It joins a consistent expert's cluster if that machine explains
it. The rest are *pooled*: a search finds machines for them, and each machine's tasks replace the
groups in their batches.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace

import numpy as np

from ..batches import UNJUDGED, NamedBatches, SimilarityBatch, concatenate_batches, split_by_batch
from .agreement import agreement
from .consistency import count_symbols, exact_symbols, region_symbols, repeat_often, skips_by_task
from .state_merging import infer_machines
from .task_machine import TaskMachine

MAX_EXACT_SYMBOLS = 500
"""With more, each symbol is too rare to show a switch among mistakes, so regions are used."""
MAX_POOLED_GROUPS = 24
"""An expert with more groups in one batch is left out of the search."""


@dataclass(frozen=True)
class ExpertCluster:
    """Experts that share one task machine, with the batches that train its block."""

    experts: list[str]
    batches: list[SimilarityBatch]
    """The batches to train on. If `is_pooled`, one batch whose groups are the machine's tasks."""
    latest: list[SimilarityBatch]
    """Each expert's newest batch, in the same form. These score an encoder."""
    is_pooled: bool = False
    needs_actions: bool = False

    @classmethod
    def as_judged(cls, batches: NamedBatches, *, needs_actions: bool = False) -> "ExpertCluster":
        """Return one cluster of all these experts, with their groups unchanged."""
        newest, every = dict(batches), [batch for _, batch in batches]
        return cls([*newest], every, [*newest.values()], needs_actions=needs_actions)


def cluster_experts(
    batches: NamedBatches, with_actions: bool | None, suspect_mistakes: bool
) -> list[ExpertCluster]:
    """Return the clusters. An expert that no machine explains is in none, unless all are so.

    If `with_actions` is None, the action is used where that makes more experts consistent.
    Contradictions show only where steps repeat. Elsewhere the experts count as one consistent
    cluster, unless `suspect_mistakes`, which the caller sets once training on them has failed.
    """
    unnamed, use_actions = [batch for _, batch in batches], bool(with_actions)
    symbols = exact_symbols(unnamed, with_actions=use_actions)
    if not repeat_often(symbols):
        pooled = _pool_experts(batches, None, use_actions) if suspect_mistakes else []
        return pooled or [ExpertCluster.as_judged(batches)]

    inferred, imperfect = infer_machines(batches, symbols, with_actions=use_actions)
    if imperfect and with_actions is None:
        action_symbols = exact_symbols(unnamed, with_actions=True)
        if repeat_often(action_symbols):
            retried = infer_machines(batches, action_symbols, with_actions=True)
            if len(retried[1]) < len(imperfect):
                use_actions, symbols, (inferred, imperfect) = True, action_symbols, retried

    clusters = []
    newest = {name: (batch, own) for (name, batch), own in zip(batches, symbols, strict=True)}
    for machine, indices in inferred:
        cluster = ExpertCluster.as_judged([batches[i] for i in indices], needs_actions=use_actions)
        cluster.experts.extend(name for name in imperfect if _explains(machine, *newest[name]))
        imperfect = [name for name in imperfect if name not in cluster.experts]
        clusters.append(cluster)
    if imperfect:
        indices = [index for index, (name, _) in enumerate(batches) if name in imperfect]
        are_few = count_symbols(symbols) <= MAX_EXACT_SYMBOLS
        exact = [symbols[i] for i in indices] if are_few else None
        clusters += _pool_experts([batches[i] for i in indices], exact, use_actions)
    return clusters or [ExpertCluster.as_judged(batches)]


def _explains(machine: TaskMachine, batch: SimilarityBatch, symbols: np.ndarray) -> bool:
    from .likelihood import Evidence  # This loads numba, which consistent experts do not need.

    return agreement(Evidence.of([batch], [symbols]).states(machine), batch.groups).is_explained


def _pool_experts(
    batches: NamedBatches, exact: Sequence[np.ndarray] | None, with_actions: bool
) -> list[ExpertCluster]:
    """Cluster imperfect experts by a search. Without `exact` symbols, regions are used."""
    from .likelihood import smoothed_states
    from .search import find_shared_machines

    too_fine = {name for name, batch in batches if batch.group_count > MAX_POOLED_GROUPS}
    if not (indices := [i for i, (name, _) in enumerate(batches) if name not in too_fine]):
        return []
    names, searched = [batches[i][0] for i in indices], [batches[i][1] for i in indices]
    if exact:
        symbols = [exact[i] for i in indices]
    else:
        symbols = region_symbols(searched, with_actions=with_actions)
    named = list(zip(names, map(_with_skips_as_group, searched, symbols), strict=True))

    clusters = []
    for experts, machine, evidence in find_shared_machines(named, symbols, with_actions):
        own = [(name, batch) for name, batch in batches if name in experts]
        states = evidence.states(machine) if exact else smoothed_states(evidence, machine)
        tasks = split_by_batch(states, [batch for _, batch in own])
        pairs = zip(own, tasks, strict=True)
        relabelled = [(name, replace(batch, groups=groups)) for (name, batch), groups in pairs]
        whole = concatenate_batches([batch for _, batch in relabelled])
        latest = concatenate_batches([*dict(relabelled).values()])
        pool = ExpertCluster(experts, [whole], [latest], is_pooled=True, needs_actions=with_actions)
        clusters.append(pool)
    return clusters


def _with_skips_as_group(batch: SimilarityBatch, symbols: np.ndarray) -> SimilarityBatch:
    """Make a group of the steps skipped by task, since "not one of my tasks" is a label too."""
    groups = np.where(batch.groups == UNJUDGED, batch.group_count, batch.groups)
    return replace(batch, groups=groups) if skips_by_task(batch, symbols) else batch
