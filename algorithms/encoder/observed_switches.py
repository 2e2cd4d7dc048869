"""An encoder's tasks, and the observations that switch them, in a form that people can read."""

from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np

from ..batches import SimilarityBatch, concatenate_batches
from ..spaces import row_keys
from .encoder import Encoder

MAX_LISTED = 64
_NARROW = 0.6
"""A column tells something about a switch if it spans less than this share of its whole range."""
_RESET = -1


@dataclass(frozen=True)
class Switch:
    source: int | None
    """None for the reset."""
    target: int
    steps: int
    """How often it was seen."""
    distinct: int
    observations: list[list[float]]
    """The commonest of the distinct ones, each as the space's own numbers, flattened."""
    actions: list[list[float]] | None
    """The action before each of those, if the encoder reads it."""
    ranges: list[tuple[int, float, float]]
    """The column, lowest and highest value, for each column that narrows the switch down."""

    @property
    def label(self) -> str:
        if self.distinct > 4:
            spans = [f"[{at}] {_span(low, high)}" for at, low, high in self.ranges[:3]]
            return ", ".join(spans) or f"{self.distinct:,} observations"
        texts = [_numbers(seen) for seen in self.observations]
        if self.actions:
            texts = [
                f"{_numbers(done)} → {seen}" for done, seen in zip(self.actions, texts, strict=True)
            ]
        return " or ".join(texts)


@dataclass(frozen=True)
class ObservedSwitches:
    """That of one block. Any observation that no switch names leaves the task as it is."""

    experts: list[str]
    tasks: int
    switches: list[Switch]


def observe_switches(
    encoder: Encoder, block: int, batches: Sequence[SimilarityBatch]
) -> ObservedSwitches:
    """Only what the batches hold, since a network may answer anything to a step it never saw."""
    experts, count = [*encoder.blocks[block].experts], encoder.blocks[block].task_count
    if not batches:
        return ObservedSwitches(experts, count, [])
    batch = concatenate_batches(batches)
    tasks = encoder.single_block(block).batch_tasks(batch)
    previous = batch.previous(tasks, _RESET)
    observations = batch.observations + encoder.inputs.observation.layout.starts.astype("f4")
    channel = encoder.inputs.action
    actions = batch.actions + channel.layout.starts.astype("f4") if channel else None
    whole_range = np.ptp(observations, axis=0)

    switching = np.flatnonzero(tasks != previous)
    kinds = (previous[switching] + 1) * count + tasks[switching]
    order = np.argsort(kinds, kind="stable")
    switches = []
    for rows in np.split(switching[order], np.flatnonzero(np.diff(kinds[order])) + 1):
        source, seen = int(previous[rows[0]]), observations[rows]
        done = None if actions is None or source == _RESET else actions[rows]
        keys = row_keys(seen if done is None else np.hstack([seen, done]))
        _, first, counts = np.unique(keys, return_index=True, return_counts=True)
        listed = first[np.argsort(-counts, kind="stable")[:MAX_LISTED]]
        low, high = _plain(np.array([seen.min(axis=0), seen.max(axis=0)]))
        narrow = np.flatnonzero(np.ptp(seen, axis=0) < _NARROW * whole_range).tolist()
        switches.append(
            Switch(
                None if source == _RESET else source,
                int(tasks[rows[0]]),
                len(rows),
                len(first),
                _plain(seen[listed]),
                None if done is None else _plain(done[listed]),
                [(at, low[at], high[at]) for at in narrow],
            )
        )
    return ObservedSwitches(experts, count, switches)


def _plain(rows: np.ndarray) -> list[list[float]]:
    """Without the digits that widening a float32 would add."""
    return [[int(x) if x.is_integer() else float(str(x)) for x in row] for row in rows]


def _numbers(row: list[float]) -> str:
    text = ", ".join(f"{number:.4g}" for number in row[:8]) + (", …" if len(row) > 8 else "")
    return text if len(row) == 1 else f"({text})"


def _span(low: float, high: float) -> str:
    return f"= {low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
