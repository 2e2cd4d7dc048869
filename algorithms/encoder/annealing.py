"""Appendix A's schedule for the share of hardest triplets."""

from collections import deque


class Annealing:
    """Raises `p_hard` once a whole window of batches has kept positives nearer than negatives."""

    def __init__(self, p_hard: float, *, window: int = 50, rise: float = 0.05) -> None:
        self.p_hard = p_hard
        self._rise = rise
        self._means: deque[tuple[float, float]] = deque(maxlen=window)

    def observe(self, positive: float, negative: float) -> None:
        """Take one batch's mean distances to the hardest positive and the hardest negative.

        Means over random pairs pass long before hard triplets help, which then undo the learning.
        """
        self._means.append((positive, negative))
        positives, negatives = zip(*self._means, strict=True)
        if len(self._means) == self._means.maxlen and max(positives) < min(negatives):
            self.p_hard = min(1.0, self.p_hard + self._rise)
            self._means.clear()

    def state(self) -> tuple[float, list[tuple[float, float]]]:
        return self.p_hard, [*self._means]

    def restore(self, state: tuple[float, list[tuple[float, float]]]) -> None:
        self.p_hard, self._means = state[0], deque(state[1], self._means.maxlen)
