"""Which imperfect experts share a machine: whatever describes all their batches most briefly."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..encoder.agreement import LEAST_SKILL, Agreement, agreement
from ..experts.batch import SimilarityBatch
from .evidence import Evidence
from .search import blank_machine, description_cost, may_be_product, search
from .symbols import symbol_count

MAX_SEARCHES_ALONE = 8
_LEAST_EARLY_SKILL = 0.2
"""Lower than what the report asks for, since a machine that is still growing predicts less."""


def share_machines(
    names: Sequence[str], batches: Sequence[SimilarityBatch], symbols: Sequence[np.ndarray]
) -> Iterator[tuple[list[str], np.ndarray, Evidence]]:
    """Each machine with its experts and their evidence. `names` has one entry for each batch."""

    def evidence_of(experts: Sequence[str]) -> Evidence:
        theirs = [at for at, name in enumerate(names) if name in experts]
        return Evidence.of([batches[at] for at in theirs], [symbols[at] for at in theirs])

    own = {name: evidence_of([name]) for name in dict.fromkeys(names)}
    newest = dict(zip(names, batches, strict=True))

    def agrees(name: str, table: np.ndarray) -> Agreement:
        groups = newest[name].groups
        return agreement(own[name].states(table)[-len(groups) :], groups)

    blank = blank_machine(symbol_count(symbols))
    tables = [search(evidence_of(names), blank)]
    simple = [] if may_be_product(tables[0]) else tables[:]
    for name in own:
        is_served = any(agrees(name, table).skill >= LEAST_SKILL for table in simple)
        if not is_served and len(tables) <= MAX_SEARCHES_ALONE:
            simple.append(table := search(own[name], blank))
            tables.append(table)

    gains = np.array(
        [[one.fit(table) - one.fit(blank) for table in tables] for one in own.values()]
    )
    chosen = _briefest(gains, np.array([description_cost(table) for table in tables]))
    for at in chosen:
        experts = [
            name
            for name, row in zip(own, gains, strict=True)
            if at == chosen[row[chosen].argmax()]
            and agrees(name, tables[at]).skill >= _LEAST_EARLY_SKILL
        ]
        if experts:
            evidence = evidence_of(experts)
            is_final = at == 0 and len(experts) == len(own)
            yield experts, tables[at] if is_final else search(evidence, tables[at]), evidence


def _briefest(gains: np.ndarray, costs: np.ndarray) -> list[int]:
    """Drop machines while that pays. `gains` is (experts, machines), and each takes its best."""

    def worth(kept: list[int]) -> float:
        return gains[:, kept].max(axis=1, initial=0).sum() - costs[kept].sum()

    chosen = list(range(len(costs)))
    while chosen:
        fewer = max(([at for at in chosen if at != dropped] for dropped in chosen), key=worth)
        if worth(fewer) < worth(chosen):
            break
        chosen = fewer
    return chosen
