"""How many tracks will arrive at a place soon, counting those that have not come in yet.

The tracks that are present each have a probability. Newcomers are a negative binomial count: the
recent rate of entries, times the share of entries that were seen to arrive within the same window.

Tracks are not quite independent, and a small count has no interval of exactly 90%. So each forecast
is scored once its window has passed, and the level of the next moves to keep the true share of hits
at 90%. That is adaptive conformal inference (Gibbs and Candès, 2021).
"""

from collections import deque
from collections.abc import Hashable
from math import inf
from typing import NamedTuple

import numpy as np
from numpy.typing import NDArray
from scipy.stats import nbinom

from .arrivals import ArrivalCount, poisson_binomial

CONFIDENCE = 0.9
LEVELS = 0.5, 0.999  # between which the level moves
LEARNING_RATE = 0.05  # of the level, for each window
CERTAIN = 0.99  # A forecast that gives one count this probability says nothing of the level.
RECENT_ENTRIES = 30  # that give their rate, or those of the last two windows if they are more
MEMORY = 1000  # entries, over which the share that arrives is averaged
SETTLING = 15.0  # seconds after a window, by which its arrivals have been reported


class OpenForecast(NamedTuple):
    time: float
    low: int
    high: int
    weight: float  # in the level: the share of a window since the previous forecast, or 0


class ArrivalCounter:
    """Forecasts the arrivals of the next `within` seconds, and learns from those that it is told.

    A *trip* is any key for a track. The same entry or arrival may be reported many times.
    """

    def __init__(self, within: float) -> None:
        self._within, self._level = within, CONFIDENCE
        self._entries: dict[Hashable, float] = {}
        self._arrivals: dict[tuple[Hashable, int], float] = {}
        self._open: deque[OpenForecast] = deque()
        self._counted_since = self._latest = inf  # the time after which all entries are known
        self._n_entries = self._n_newcomers = 0.0  # in the windows that were scored

    def entered(self, trip: Hashable, time: float) -> None:
        """Note when a trip began."""
        if time > self._counted_since:
            self._entries[trip] = time

    def arrived(self, trip: Hashable, step: int, time: float) -> None:
        """Note when a trip's visit to the place began."""
        self._arrivals[trip, step] = time

    def forecast(self, now: float, probabilities: NDArray) -> ArrivalCount:
        """Return the count for the window from `now`, given each present track's probability."""
        if now < self._latest:  # This is the first forecast, or the clock was set back.
            self._open, self._entries, self._counted_since, self._latest = deque(), {}, now, now
        while self._open and self._open[0].time + self._within + SETTLING <= now:
            self._score(self._open.popleft())
        self._forget(now)

        mean, n_recent = self._newcomers(now)
        probs = poisson_binomial(probabilities).clip(min=0)
        if mean > 0:
            counts = np.arange(int(2 * mean + 10 * np.sqrt(mean) + 10))
            probs = np.convolve(probs, nbinom.pmf(counts, n_recent, n_recent / (n_recent + mean)))
        low, high = nearest_interval(probs, self._level)
        weight = min((now - self._latest) / self._within, 1.0) * (probs.max() < CERTAIN)
        self._open.append(OpenForecast(now, low, high, weight))
        self._latest = now
        return ArrivalCount(float(probabilities.sum() + mean), low, high)

    def _newcomers(self, now: float) -> tuple[float, int]:
        """Return how many who are yet to come in will arrive, and how many entries say so."""
        if not (self._entries and self._n_entries):
            return 0.0, 0
        rate = len(self._entries) / max(now - self._counted_since, self._within)
        return rate * self._within * self._n_newcomers / self._n_entries, len(self._entries)

    def _score(self, forecast: OpenForecast) -> None:
        start, end = forecast.time, forecast.time + self._within
        arrived = {trip for (trip, _), time in self._arrivals.items() if start < time <= end}
        entered = {trip for trip, time in self._entries.items() if start < time <= end}
        is_miss = not forecast.low <= len(arrived) <= forecast.high
        change = LEARNING_RATE * forecast.weight * (is_miss - (1 - CONFIDENCE))
        self._level = float(np.clip(self._level + change, *LEVELS))
        kept = np.exp(-len(entered) / (MEMORY * (len(self._open) + 1)))  # The windows overlap.
        self._n_entries = kept * self._n_entries + len(entered)
        self._n_newcomers = kept * self._n_newcomers + len(entered & arrived)

    def _forget(self, now: float) -> None:
        horizon = now - max(2 * self._within, self._within + SETTLING)
        self._arrivals = {key: time for key, time in self._arrivals.items() if time > horizon}
        if len(times := sorted(self._entries.values())) > RECENT_ENTRIES:
            since = max(min(times[-RECENT_ENTRIES - 1], horizon), self._counted_since)
            self._entries = {trip: time for trip, time in self._entries.items() if time > since}
            self._counted_since = since


def nearest_interval(probs: NDArray, level: float) -> tuple[int, int]:
    """Return the likeliest counts of a unimodal distribution, whose total is nearest to `level`."""
    order = np.argsort(-probs, kind="stable")
    chosen = order[: np.abs(np.cumsum(probs[order]) - level).argmin() + 1]
    return int(chosen.min()), int(chosen.max())
