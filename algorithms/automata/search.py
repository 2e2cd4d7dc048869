"""Which imperfect experts share a machine: whatever describes all their batches most briefly."""

from collections.abc import Iterator, Sequence

import numpy as np

from ..batches import SimilarityBatch
from .agreement import LEAST_SKILL, Agreement, agreement
from .consistency import symbol_count
from .likelihood import Evidence
from .state_merging import START

# Growing the machine that describes imperfect batches most briefly, one switch at a time.

MAX_STATES = 32
MAX_WORK = 6e9
"""Steps that one search may run its candidates over. It then keeps the best so far."""
_SUSPECTS = 12
_MOST_GUARDED = 16
_LEAST_SUSPICION = 2.0


def blank_machine(symbol_count: int) -> np.ndarray:
    """One task, and no switch."""
    return np.ones((2, symbol_count), dtype=np.int64)


def description_cost(table: np.ndarray) -> float:
    """In nats: each switch names a symbol and a state."""
    return float(_switches(table).sum() * np.log(table.size))


def may_be_product(table: np.ndarray) -> bool:
    """Of unrelated machines. Each of their switches would be there once for each other state."""
    switches = _switches(table)[START + 1 :]
    return bool(switches.sum() > 1.3 * switches.any(axis=0).sum())


def search(evidence: Evidence, table: np.ndarray) -> np.ndarray:
    """Hill-climb from `table`. Each sweep makes its best change, and others that still gain."""
    work = 0.0

    def score(candidate: np.ndarray) -> float:
        nonlocal work
        work += len(evidence.symbols)
        return evidence.fit(candidate) - description_cost(_reachable(candidate))

    best = score(table)
    while work < MAX_WORK:
        # The dearer kinds of change wait until the cheaper ones gain nothing.
        for candidates in (_additions(evidence, table), _revisions(table), _guards(table)):
            scored = [(score(candidate), candidate) for candidate in candidates]
            gaining = sorted(
                (one for one in scored if one[0] > best + 1e-6), key=lambda one: -one[0]
            )
            if gaining:
                break
        else:
            break
        before, (best, table) = table, gaining[0]
        for gain, candidate in gaining[1:]:
            # Where a whole region switches alike, its symbols need not wait for a sweep each.
            if candidate.shape == before.shape == table.shape:
                both = np.where((candidate != before) & (table == before), candidate, table)
                if (both != table).any() and (gain := score(both)) > best:
                    best, table = gain, both
        table = _reachable(table)
    return table


def _additions(evidence: Evidence, table: np.ndarray) -> Iterator[np.ndarray]:
    """New switches, where the groups change and the machine does not."""
    suspicion = np.where(_switches(table), 0, evidence.suspects(table))
    for cell in np.argsort(-suspicion, axis=None, kind="stable")[:_SUSPECTS]:
        if suspicion.flat[cell] > _LEAST_SUSPICION:
            yield from _redirections(table, *divmod(int(cell), table.shape[1]))


def _revisions(table: np.ndarray) -> Iterator[np.ndarray]:
    """A switch leads elsewhere or goes, other states take up its symbol, or two states merge."""
    switches = _switches(table)
    for symbol in np.flatnonzero(switches.any(axis=0)).tolist():
        for state in range(len(table)):
            if switches[state, symbol]:
                yield from _redirections(table, state, symbol)
            else:
                for known in np.unique(table[switches[:, symbol], symbol]):
                    yield _with(table, state, symbol, known)
    for state in range(1, len(table)):
        for into in range(1, len(table)):
            if into != state:
                merged = table.copy()
                merged[into] = np.where(switches[into], table[into], table[state])
                yield np.where(merged == state, into, merged)
                yield np.where(table == state, into, table)


def _guards(table: np.ndarray) -> Iterator[np.ndarray]:
    """A switch waits for another symbol. So a task is found that every expert merges away."""
    switches, new = _switches(table), len(table)
    if new > MAX_STATES or switches.sum() > _MOST_GUARDED:
        return
    for state in range(1, new):
        armed = np.vstack([table, np.where(switches[state], table[state], new)])
        for symbol in np.flatnonzero(switches[state]).tolist():
            waiting = _with(armed, state, symbol, state)
            for guard in np.flatnonzero(~switches[state]).tolist():
                yield _with(waiting, state, guard, new)


def _redirections(table: np.ndarray, state: int, symbol: int) -> Iterator[np.ndarray]:
    """To each other state, to a new one, and to a twin of the one that it leads to now."""
    now, new = table[state, symbol], len(table)
    for other in range(1, new):
        if other != now:
            yield _with(table, state, symbol, other)
    if new <= MAX_STATES:
        for row in np.unique(
            [np.full_like(table[0], new), np.where(table[now] == now, new, table[now])], axis=0
        ):
            yield _with(np.vstack([table, row]), state, symbol, new)


def _with(table: np.ndarray, state: int, symbol: int, following: int) -> np.ndarray:
    changed = table.copy()
    changed[state, symbol] = following
    return changed


def _switches(table: np.ndarray) -> np.ndarray:
    """Where a state is left. For START, where it leads elsewhere than usual."""
    usual = np.arange(len(table))
    usual[START] = np.bincount(table[START]).argmax()
    return table != usual[:, None]


def _reachable(table: np.ndarray) -> np.ndarray:
    reached = np.arange(len(table)) == START
    while not reached[table[reached]].all():
        reached[table[reached]] = True
    return (np.cumsum(reached) - 1)[table[reached]]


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
