"""Turning observations or actions into the symbols of a task machine, without any labels."""

from dataclasses import dataclass, field

import numpy as np
from scipy.cluster.vq import vq
from scipy.special import chdtri, xlogy

from ..outcomes import contingency_table, number_distinct
from ..spaces import row_keys

_MIN_MEAN_REPEATS = 3
_TEST_LEVELS = 6
_SIGNIFICANCE = 1e-4
_MIN_TICK_SHARE = 0.9
_MIN_DRAIN_SHARE, _MIN_MOVE_SHARE, _MIN_CLOCK_VALUES = 0.75, 0.1, 8


@dataclass(frozen=True)
class Alphabet:
    """Each distinct row is a symbol where rows repeat, and otherwise each K-means region is."""

    columns: np.ndarray
    """The columns that it reads."""
    centres: np.ndarray | None = None
    """(regions, columns), in units of `scales`."""
    scales: np.ndarray | float = 1.0
    _numbers: dict[bytes, int] = field(default_factory=dict)

    @classmethod
    def fit(cls, rows: np.ndarray, columns: np.ndarray, regions: int) -> "Alphabet":
        """Return an alphabet of these columns of the rows, with at most that many `regions`."""
        rows = rows[:, columns]
        distinct = len(np.unique(row_keys(rows)))
        if distinct <= regions or _MIN_MEAN_REPEATS * distinct <= len(rows):
            return cls(columns)
        from sklearn.cluster import KMeans

        scales = rows.std(axis=0) + 1e-30
        centres = KMeans(regions, n_init=1, random_state=0).fit(rows / scales).cluster_centers_
        return cls(columns, centres, scales)

    @property
    def is_exact(self) -> bool:
        return self.centres is None

    def symbol(self, row: np.ndarray) -> int:
        """Return the symbol of one row. An exact alphabet grows by a row that is new."""
        if self.centres is None:
            return self._numbers.setdefault(row[self.columns].tobytes(), len(self._numbers))
        return int(np.square(self.centres - row[self.columns] / self.scales).sum(axis=1).argmin())

    def symbols(self, rows: np.ndarray) -> np.ndarray:
        """Return the symbols of many rows: (steps,)."""
        if self.centres is not None:
            return vq(rows[:, self.columns] / self.scales, self.centres)[0].astype(np.int64)
        keys = row_keys(rows[:, self.columns])
        _, first, inverse = np.unique(keys, return_index=True, return_inverse=True)
        return np.array([self.symbol(row) for row in rows[first]])[inverse]


def changing_columns(rows: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """Return the columns that change within an episode, unlike those that a reset sets."""
    return np.flatnonzero((rows[1:] != rows[:-1])[~resets[1:]].any(axis=0))


def clock_columns(rows: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """Return the columns that rise, or fall, at nearly every step or at most moves.

    A step counter does the first. A battery that drains as the agent moves does the second. A move
    is a step that changes some other column, which has fewer values.
    """
    changes = np.diff(rows, axis=0)[~resets[1:]].T
    ticks = np.array([changes > 0, changes < 0])  # (2, columns, steps)
    is_clock = ticks.sum(axis=2).max(axis=0) > _MIN_TICK_SHARE * changes.shape[1]
    sizes, is_moved = np.array([len(np.unique(values)) for values in rows.T]), changes != 0
    movers = np.flatnonzero(~is_clock & (is_moved.sum(axis=1) > _MIN_MOVE_SHARE * changes.shape[1]))
    # Of columns that change at the same steps, as real numbers do, the coarsest stands for all.
    coarsest = {is_moved[column].tobytes(): column for column in movers[np.argsort(-sizes[movers])]}
    movers, fine = np.array([*coarsest.values()], int), np.flatnonzero(sizes > _MIN_CLOCK_VALUES)
    moves = is_moved[movers].T.astype(np.float32)
    drains = (ticks[:, fine] @ moves).max(axis=0) > _MIN_DRAIN_SHARE * moves.sum(axis=0)
    is_clock[fine] |= (drains & (sizes[fine, None] > sizes[movers])).any(axis=1)
    return np.flatnonzero(is_clock)


def persistent_columns(rows: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """Return the columns that depend on their previous value, as a position does and noise not."""
    persistent = []
    for column, values in enumerate(rows.T):
        edges = np.unique(values)[1:]
        if len(edges) > 2 * _TEST_LEVELS:
            edges = np.quantile(values, np.arange(1, _TEST_LEVELS) / _TEST_LEVELS)
        now = edges.searchsorted(values, side="right")
        if _are_dependent(np.where(resets, -1, np.roll(now, 1)), now):
            persistent.append(column)
    return np.array(persistent, dtype=np.int64)


def drifting_columns(rows: np.ndarray, actions: np.ndarray, resets: np.ndarray) -> np.ndarray:
    """Return the real-valued columns, such as a temperature, if actions move only the others.

    `actions` holds the symbol of the action that led to each row that is no reset.
    """
    directions = np.sign(np.diff(rows, axis=0)[~resets[1:]])
    is_moved = np.array([_are_dependent(actions, column.astype(int)) for column in directions.T])
    is_real = np.array([_MIN_MEAN_REPEATS * len(np.unique(it)) > len(rows) for it in rows.T])
    return np.flatnonzero(is_real & is_moved.any() & ~is_moved[is_real].any())


def _are_dependent(first: np.ndarray, second: np.ndarray) -> bool:
    """A G-test of independence, for two arrays of categories."""
    counts = contingency_table(number_distinct(first), number_distinct(second))
    expected = np.outer(counts.sum(axis=1), counts.sum(axis=0)) / len(first)
    freedom = max((counts.shape[0] - 1) * (counts.shape[1] - 1), 1)
    return bool(2 * xlogy(counts, counts / expected).sum() > chdtri(freedom, _SIGNIFICANCE))
