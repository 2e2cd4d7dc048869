"""The task switches that one block makes on real batches, in a form that people can read.

Reports draw these, and `machine.json` stores them. Unlike a `TaskMachine`, they cannot be run: they
list only what was seen, since a network may answer anything to a step that it never met.
"""

from collections.abc import Sequence
from dataclasses import dataclass, field

import numpy as np

from ..batches import SimilarityBatch, concatenate_batches
from ..spaces import row_keys
from .encoder import Encoder

MAX_LISTED, MAX_SHOWN_SWITCHES = 64, 12
_MAX_NAMED = 4
"""A label names at most this many alternatives."""
_NARROW_SHARE = 0.6
"""A column describes a switch if it spans less than this share of its whole range there."""
_RESET = -1


@dataclass(frozen=True)
class Switch:
    """All the steps that led from one task to another. The field names are a file format."""

    source: int | None
    """None for the reset."""
    target: int
    steps: int
    """How often the switch was seen."""
    distinct: int
    """On how many different inputs it was seen."""
    observations: list[list[float]]
    """The commonest of those inputs' observations, each as the space's own numbers, flattened.

    It is empty for images, which the report shows instead."""
    actions: list[list[float]] | None
    """The action before each of those observations, if the encoder reads it."""
    ranges: list[tuple[int, float, float]]
    """The column, lowest and highest value, for each column that narrows the switch down."""
    conditions: list[list[tuple[int, float]]] = field(default_factory=list)
    """If the inputs are many, but a few columns decide the switch: each alternative, as the value
    of each of those columns."""

    @property
    def label(self) -> str:
        """A short text for the switch's arrow: a few observations, or the ranges of many."""
        return self.describe(())

    def describe(self, names: Sequence[str]) -> str:
        """Return the label, with the names of the observation's columns if it has any."""
        if not self.observations:
            return f"{self.distinct:,} different frame{'s' * (self.distinct > 1)}"
        if self.distinct > _MAX_NAMED:
            exact = [[(column, x, x) for column, x in each] for each in self.conditions]
            texts = [_format_ranges(ranges, names) for ranges in exact or [self.ranges[:3]]]
            text = " or ".join(texts) or f"{self.distinct:,} observations"
            if self.actions and all(action == self.actions[0] for action in self.actions):
                return f"{_format_row(self.actions[0])} → {text}"
            return text
        texts = [_format_row(observation, names) for observation in self.observations]
        if self.actions:
            pairs = zip(self.actions, texts, strict=True)
            texts = [f"{_format_row(action)} → {text}" for action, text in pairs]
        return " or ".join(texts)


@dataclass(frozen=True)
class ObservedSwitches:
    """One block's switches. An observation that none of them lists left the task as it was."""

    experts: list[str]
    tasks: int
    switches: list[Switch]


@dataclass(frozen=True)
class SwitchFrames:
    source: int
    target: int
    frames: np.ndarray
    """(2, height, width, channels): the frame before the switch, and the one that made it."""


def observe_switches(
    encoder: Encoder, block: int, batches: Sequence[SimilarityBatch]
) -> ObservedSwitches:
    """Run the block with this index over the batches, and collect the switches that it makes."""
    experts, task_count = [*encoder.blocks[block].experts], encoder.blocks[block].task_count
    if not batches:
        return ObservedSwitches(experts, task_count, [])
    batch = concatenate_batches(batches)
    tasks = encoder.single_block(block).batch_tasks(batch)
    previous = batch.previous(tasks, _RESET)
    layout = encoder.inputs.layout
    all_observations = layout.numbers(batch.observations) + layout.starts.astype("f4")
    codec = encoder.inputs.action
    all_actions = batch.actions + codec.layout.starts.astype("f4") if codec else None
    narrow_spans = _NARROW_SHARE * np.ptp(all_observations, axis=0)

    switching = np.flatnonzero(tasks != previous)
    kinds = (previous[switching] + 1) * task_count + tasks[switching]
    order = np.argsort(kinds, kind="stable")
    switches = []
    for steps in np.split(switching[order], np.flatnonzero(np.diff(kinds[order])) + 1):
        source = None if previous[steps[0]] == _RESET else int(previous[steps[0]])
        target, observations = int(tasks[steps[0]]), all_observations[steps]
        if layout.images:
            distinct = len(np.unique(row_keys(batch.observations[steps])))
            switches.append(Switch(source, target, len(steps), distinct, [], None, []))
            continue
        actions = None if all_actions is None or source is None else all_actions[steps]
        keys = row_keys(observations if actions is None else np.hstack([observations, actions]))
        _, first, counts = np.unique(keys, return_index=True, return_counts=True)
        listed = first[np.argsort(-counts, kind="stable")[:MAX_LISTED]]
        low, high = _to_lists(np.array([observations.min(axis=0), observations.max(axis=0)]))
        narrow = np.flatnonzero(np.ptp(observations, axis=0) < narrow_spans).tolist()
        conditions = []
        if len(first) > _MAX_NAMED:
            is_rival = (previous == previous[steps[0]]) & (tasks != target)
            if all_actions is not None and actions is not None and (actions == actions[0]).all():
                is_rival &= (all_actions == actions[0]).all(axis=1)  # The label names the action.
            conditions = _conditions(observations[first], all_observations[is_rival])
        switch = Switch(
            source=source,
            target=target,
            steps=len(steps),
            distinct=len(first),
            observations=_to_lists(observations[listed]),
            actions=None if actions is None else _to_lists(actions[listed]),
            ranges=[(column, low[column], high[column]) for column in narrow],
            conditions=conditions,
        )
        switches.append(switch)
    return ObservedSwitches(experts, task_count, switches)


def switching_frames(encoder: Encoder, batch: SimilarityBatch) -> list[SwitchFrames]:
    """Return an example of each kind of switch in the batch, in the observation's first image."""
    if not encoder.inputs.layout.images:
        return []
    tasks, frames = encoder.batch_tasks(batch), encoder.inputs.layout.frames(batch.observations)[0]
    previous = batch.previous(tasks, _RESET)
    steps = np.flatnonzero((tasks != previous) & (previous != _RESET))
    first = np.unique(np.column_stack([previous, tasks])[steps], axis=0, return_index=True)[1]
    return [
        SwitchFrames(int(previous[step]), int(tasks[step]), frames[step - 1 : step + 1].copy())
        for step in steps[first[:MAX_SHOWN_SWITCHES]]
    ]


def _conditions(switching: np.ndarray, others: np.ndarray) -> list[list[tuple[int, float]]]:
    """Return the values of a few columns that tell the `switching` rows from the others, if any do.

    It greedily adds the column that rules out most of the others. So it passes over a clock.
    """
    columns: list[int] = []
    few_valued = [c for c, values in enumerate(switching.T) if len(np.unique(values)) <= _MAX_NAMED]
    while len(others):
        best, left = None, others
        for column in few_valued:
            values = np.unique(switching[:, (tried := [*columns, column])], axis=0)
            matches = (others[:, None, tried] == values).all(axis=2).any(axis=1)
            if len(values) <= _MAX_NAMED and matches.sum() < len(left):
                best, left = column, others[matches]
        if best is None or len(columns) == _MAX_NAMED:
            return []
        columns, others = sorted([*columns, best]), left
    rows = _to_lists(np.unique(switching[:, columns], axis=0)) if columns else []
    return [[*zip(columns, row, strict=True)] for row in rows]


def _to_lists(rows: np.ndarray) -> list[list[float]]:
    """Convert float32 rows to Python numbers, without the digits that widening would add."""
    return [[int(x) if x.is_integer() else float(str(x)) for x in row] for row in rows]


def _format_row(row: list[float], names: Sequence[str] = ()) -> str:
    texts = [f"{names[i]}={x:.4g}" if names else f"{x:.4g}" for i, x in enumerate(row[:8])]
    text = ", ".join(texts) + (", …" if len(row) > 8 else "")
    return text if len(row) == 1 else f"({text})"


def _format_ranges(ranges: Sequence[tuple[int, float, float]], names: Sequence[str]) -> str:
    return ", ".join(
        f"{names[column] if names else f'[{column}]'} {_format_range(low, high)}"
        for column, low, high in ranges
    )


def _format_range(low: float, high: float) -> str:
    return f"= {low:.3g}" if low == high else f"{low:.3g} to {high:.3g}"
