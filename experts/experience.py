"""The episodes in which an expert looks for a memory, with their rewards rounded to levels."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

from ..algorithms.episodes import Rollout
from ..algorithms.outcomes import reward_levels, without_time_discount
from ..algorithms.registers.candidates import register_rows
from ..algorithms.spaces import Layout
from .episode_sources import rollouts_to_batch

_MAX_SPARSE_SHARE = 0.2
_MAX_REGRESSION_STEPS, _MAX_COST_STEPS = 20_000, 4_000
_MIN_GAP_SHARE = 0.25
_MIN_ERROR_SHARE = 0.01
"""A smaller error than this share of the reward's variance leaves nothing for memory to explain."""


class Experience:
    """Concatenated rollouts. Each row has the reward and termination of the step that led to it."""

    def __init__(self, rollouts: Sequence[Rollout], layouts: tuple[Layout, Layout]) -> None:
        self.batch = rollouts_to_batch(rollouts, layouts)
        self.resets = self.batch.times == 0
        self.steps = np.flatnonzero(~self.resets)
        """The rows that a step led to."""
        # Rollouts that a learner sends to be judged may come without rewards.
        rewards = ([0.0, *(rollout.rewards or [0.0] * rollout.steps)] for rollout in rollouts)
        self.rewards = np.concatenate([*rewards])
        self.terminated = np.zeros(len(self.resets), bool)
        last_rows = np.cumsum(self.batch.lengths) - 1
        self.terminated[last_rows] = [rollout.terminated for rollout in rollouts]
        undiscounted = without_time_discount(self.rewards[self.steps], self.batch.times[self.steps])
        self.levels, self.is_noisy = reward_levels(undiscounted)
        """The level of each step's reward, and whether a level stands for several rewards."""
        if self.is_noisy and (bands := self._bands(undiscounted)) is not None:
            self.levels, self.is_noisy = reward_levels(bands)
        self.is_unusual = self.levels != np.bincount(self.levels, minlength=1).argmax()

    def _bands(self, rewards: np.ndarray) -> np.ndarray | None:
        """Number the bands of rewards between wide gaps, if only a running cost varies in them.

        Such a cost, as of fuel, follows from the present. Its levels would drown a sparse reward.
        """
        values = np.unique(rewards)
        gaps = np.flatnonzero(np.diff(values) > _MIN_GAP_SHARE * np.ptp(values))
        bands = values[gaps].searchsorted(rewards)
        is_usual = bands == np.bincount(bands).argmax()
        widest = max(np.ptp(rewards[bands == band]) for band in range(len(gaps) + 1))
        is_sparse = 0 < (~is_usual).mean() <= _MAX_SPARSE_SHARE
        if not is_sparse or widest > 2 * np.ptp(rewards[is_usual]):
            return None
        steps = self.steps[is_usual][-_MAX_COST_STEPS:]
        errors = self._held_out_errors(steps, self.rewards[steps])
        return bands if errors.mean() < _MIN_ERROR_SHARE else None

    @cached_property
    def register_rows(self) -> np.ndarray:
        return register_rows(self.batch)

    @property
    def usual_rewards(self) -> tuple[float, float] | None:
        """The range of the commonest level of reward, if the other levels are sparse."""
        if self.is_unusual.mean() > _MAX_SPARSE_SHARE:
            return None
        usual = self.rewards[self.steps][~self.is_unusual]
        return usual.min(), usual.max()

    @property
    def is_at_limit(self) -> np.ndarray:
        """Whether each step has the highest number of all, as the last before a time limit does."""
        return self.batch.times[self.steps] == self.batch.times.max()

    @property
    def endings(self) -> np.ndarray:
        """Whether each step terminated its episode for another reason than a time limit."""
        terminated, is_last = self.terminated[self.steps], self.is_at_limit
        if is_last.sum() < 2 or not terminated[is_last].all():
            return terminated
        # A reward that comes only with a termination is the same outcome on the last step.
        return terminated & ~(is_last & np.isin(self.levels, self.levels[~terminated]))

    def follows_from_the_present(self, *given: np.ndarray) -> bool:
        """Return whether a flexible regression predicts the rewards without any memory.

        It also reads the columns that are `given`, (steps,) each.
        """
        return bool(self._regression_errors(*given).mean() <= _MIN_ERROR_SHARE)

    def is_helped_by(self, tasks: np.ndarray, *given: np.ndarray) -> bool:
        """Return whether the tasks, (rows,), help that regression on held-out episodes.

        Regions discretise real numbers, so a memory can gain merely by recovering lost precision.
        """
        without = self._regression_errors(*given)
        savings = without - self._regression_errors(*given, tasks[self.steps - 1])
        standard_error = savings.std() / len(savings) ** 0.5
        return bool(savings.mean() > 0.05 * without.mean() + 2 * standard_error)

    def _regression_errors(self, *given: np.ndarray) -> np.ndarray:
        """Return the held-out errors of predicting the latest rewards."""
        steps = self.steps[-_MAX_REGRESSION_STEPS:]
        targets = self.rewards[steps] if self.is_noisy else self.levels[-len(steps) :]
        return self._held_out_errors(steps, targets, *(each[-len(steps) :] for each in given))

    def _held_out_errors(
        self, steps: np.ndarray, targets: np.ndarray, *given: np.ndarray
    ) -> np.ndarray:
        """Return gradient boosting's squared errors on every third episode, over the variance."""
        from sklearn.ensemble import HistGradientBoostingRegressor
        from threadpoolctl import threadpool_limits

        batch = self.batch
        columns = [batch.observations[steps - 1], batch.actions[steps], batch.observations[steps]]
        inputs = np.column_stack([*columns, *given])
        episodes = np.cumsum(self.resets)[steps]
        held_out = (episodes if np.ptp(episodes) > 1 else np.arange(len(steps))) % 3 == 0
        model = HistGradientBoostingRegressor(learning_rate=0.2, max_iter=60, early_stopping=False)
        with threadpool_limits(1):
            model.fit(inputs[~held_out], targets[~held_out])
            return (model.predict(inputs[held_out]) - targets[held_out]) ** 2 / (targets.var() or 1)
