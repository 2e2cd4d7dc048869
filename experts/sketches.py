"""A few numbers in place of each image and text, for the expert that observes rewards.

That expert has no neural network, and its searches take time for every column.
"""

from collections.abc import Sequence

import numpy as np

from ..algorithms.episodes import Rollout
from ..algorithms.spaces import Layout, TextPart

COMPONENTS = 6
_FITTED_ROWS = 2_000


class Sketcher:
    """Projects pixels and words on their principal components, which the first episodes decide."""

    def __init__(self, layouts: tuple[Layout, Layout]) -> None:
        self._layouts = layouts
        parts = layouts[0].parts
        self._is_text = np.array([isinstance(it, TextPart) for it in parts for _ in it.sizes], bool)
        self._components: np.ndarray | None = None
        self._sketches: dict[int, tuple[Rollout, Rollout]] = {}

    def sketched(self, rollouts: Sequence[Rollout]) -> list[Rollout]:
        """Return the rollouts with sketches for rows. Those of the last call are not made again."""
        if self._components is None:
            from sklearn.utils.extmath import randomized_svd

            rows = np.concatenate([rollout.rows(self._layouts)[0] for rollout in rollouts])
            features = self._pixels_and_words(rows[:: len(rows) // _FITTED_ROWS + 1])
            centred = features - features.mean(axis=0)
            components = randomized_svd(centred, COMPONENTS, random_state=0)[2]
            # Sums of whole numbers do not depend on their order, so equal frames stay equal.
            self._components = (64 * components / np.abs(components).max()).round().T.astype(float)
        known = self._sketches
        self._sketches = {
            id(it): known.get(id(it)) or (it, self._sketched_rollout(it)) for it in rollouts
        }
        return [self._sketches[id(rollout)][1] for rollout in rollouts]

    def sketch(self, rows: np.ndarray) -> np.ndarray:
        """Map rows to their plain numbers, followed by the components."""
        assert self._components is not None
        plain = self._layouts[0].numbers(rows)[:, ~self._is_text]
        projected = self._pixels_and_words(rows) @ self._components / 1000
        return np.hstack([plain, projected], dtype=np.float32)

    def _sketched_rollout(self, rollout: Rollout) -> Rollout:
        return rollout.with_observation_rows(
            self.sketch(rollout.rows(self._layouts)[0]), self._layouts
        )

    def _pixels_and_words(self, rows: np.ndarray) -> np.ndarray:
        layout = self._layouts[0]
        pixels = (
            [frames.reshape(len(rows), -1) for frames in layout.frames(rows)]
            if layout.images
            else []
        )
        return np.hstack([255 * layout.numbers(rows)[:, self._is_text], *pixels], dtype=np.float32)
