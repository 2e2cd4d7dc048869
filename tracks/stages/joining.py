"""Joins the tracks that a camera's tracker has cut: it lost someone, and gave them a new id.

Each track's start either continues the end of another, or is a newcomer. The evidence for the first
is how well position and velocity agree across the gap, under a constant-velocity model with heavy
tails. The evidence for the second is how often newcomers appear at that spot and velocity, as they
do at a door. That, the usual length of a gap and the share of ends that are continued are learnt
from the tracks themselves by expectation-maximisation. Loopy belief propagation (Williams and Lau,
2014) then gives each pair's probability, given that an end has at most one continuation.

Lengths are in seconds of the site's brisk speed, so that no constant depends on the unit.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import NamedTuple

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray
from scipy.ndimage import gaussian_filter1d

from ...core.errors import WayfoldError
from ..ingest.fixes import Fixes, FixStore
from ..ingest.spool import SCHEMA, Spool
from .calibration import Cleaning
from .cleaning import in_metres

LONGEST_GAP = 6.0  # seconds
PROCESS_NOISE = 0.12  # the variance that velocity gains in a second: twice this at the brisk speed
MIN_VARIANCE, TAIL_DEGREES = 0.01, 10  # of Student's t
# Velocities whose dot product is below -REVERSAL are mostly of one who leaves and one who comes in.
REVERSAL, REVERSAL_ODDS = 0.3, 0.003
MIN_NEWCOMER_RATE = 1e-5  # per second and unit of position and velocity, where none was seen
NEWCOMER_VARIANCES = 0.75, 0.12  # of position and velocity about a known newcomer
MIN_PERIOD = 180.0  # seconds: the rate of newcomers is taken over at least as long
GAP_BIN, GAP_BANDWIDTH = 0.1, 0.25  # seconds, for the kernel density estimate of gaps
PRIOR_GAPS = 5  # pseudo-counts of the uniform prior on gaps
EM_ITERATIONS, PROPAGATION_ITERATIONS = 8, 15
BLOCK, OVERLAP = 400, 100  # starts that are decided together, and more on each side as context


class Endpoints(NamedTuple):
    """The starts or the ends of some tracks. Each array is (tracks,)."""

    track: NDArray
    time: NDArray
    position: NDArray[np.complex128]
    velocity: NDArray[np.complex128]
    position_variance: NDArray
    velocity_variance: NDArray
    scope: NDArray
    """Only tracks with the same scope, such as a floor, are joined."""

    def select(self, index: NDArray | slice) -> "Endpoints":
        return Endpoints._make(column[index] for column in self)

    @classmethod
    def concatenate(cls, parts: Sequence["Endpoints"]) -> "Endpoints":
        return cls._make(map(np.concatenate, zip(*parts, strict=True)))


def velocity_seconds(cleaning: Cleaning) -> float:
    """Return how much of a track's end gives its velocity well enough, despite the noise."""
    needed = np.cbrt(12 * cleaning.interval * (cleaning.noise / (0.15 * cleaning.speed)) ** 2)
    return float(max(np.clip(needed, 0.4, 3), 1.5 * cleaning.interval))


def endpoints(fixes: Fixes, cleaning: Cleaning, *, at_end: bool) -> Endpoints:
    """Fit a line to the first or the last fixes of each track. The scope is the floor."""
    tracks, firsts, sizes = np.unique(fixes.track, return_index=True, return_counts=True)
    edges = firsts + (sizes - 1) * at_end
    seconds = fixes.time - fixes.time[edges].repeat(sizes)
    used = np.abs(seconds) <= velocity_seconds(cleaning)
    group, seconds = np.arange(len(tracks)).repeat(sizes)[used], seconds[used]
    points = (fixes.x[used] + 1j * fixes.y[used]) / cleaning.speed

    def total(values: NDArray) -> NDArray:
        return np.bincount(group, values.real) + 1j * np.bincount(group, values.imag)

    noise, count = (cleaning.noise / cleaning.speed) ** 2 + 1e-6, np.bincount(group)
    middle, mean = np.bincount(group, seconds) / count, total(points) / count
    offsets = seconds - middle[group]
    # Adding the noise gives a single fix the prior: no velocity, give or take the brisk speed.
    squares = np.bincount(group, offsets**2) + noise
    velocity = total(offsets * (points - mean[group])) / squares
    variances = noise / count + middle**2 * noise / squares, noise / squares
    time, floor = fixes.time[edges], fixes.floor[edges].astype(np.int64)
    return Endpoints(tracks, time, mean - middle * velocity, velocity, *variances, floor)


def choose_joins(ends: Endpoints, starts: Endpoints, cleaning: Cleaning) -> NDArray[np.int64]:
    """Return for each start the index of the end that it more likely continues than not, or -1."""
    longest, order = min(LONGEST_GAP, cleaning.max_gap), np.argsort(ends.time)
    low, high = np.searchsorted(ends.time[order], [starts.time - longest, starts.time])
    later = np.repeat(np.arange(len(low)), high - low)
    earlier = order[np.arange(len(later)) - np.searchsorted(later, later) + low[later]]
    likelihood = _likelihood(ends.select(earlier), starts.select(later))
    is_possible = likelihood > MIN_NEWCOMER_RATE / 100
    earlier, later, likelihood = earlier[is_possible], later[is_possible], likelihood[is_possible]
    chosen = np.full(len(starts.time), -1)
    if not len(later):
        return chosen

    gaps, kernel = starts.time[later] - ends.time[earlier], _kernel_matrix(starts)
    kernel /= max(np.ptp(starts.time), MIN_PERIOD)
    # Those who are there when the recording begins do not show where newcomers appear.
    kernel[:, starts.time <= starts.time.min() + 2 * cleaning.interval] = 0
    gap_density, newcomers = (
        np.full(len(gaps), 1 / longest),
        np.full(len(chosen), MIN_NEWCOMER_RATE),
    )
    prior_odds = 1.0
    for _ in range(EM_ITERATIONS):
        probs = _marginals(earlier, later, prior_odds * likelihood * gap_density / newcomers[later])
        prior_odds = probs.sum() / (len(ends.time) - probs.sum() + 0.5)
        gap_density = _gap_density(gaps, probs, longest)
        is_newcomer = (1 - np.bincount(later, probs, len(chosen))).clip(min=0)
        newcomers = MIN_NEWCOMER_RATE + kernel @ is_newcomer
    chosen[later[probs > 0.5]] = earlier[probs > 0.5]
    return chosen


def _likelihood(ends: Endpoints, starts: Endpoints) -> NDArray:
    """Return the density of each start's position and velocity, if it continues its end."""
    gap, speeds = starts.time - ends.time, np.abs([ends.velocity, starts.velocity])
    q = PROCESS_NOISE * (1 + np.mean(speeds**2, axis=0).clip(max=4))
    # Under white acceleration these residuals of velocity and position are independent.
    dv = starts.velocity - ends.velocity
    dx = starts.position - ends.position - gap * (starts.velocity + ends.velocity) / 2
    fit_variance = starts.velocity_variance + ends.velocity_variance
    dv_variance = MIN_VARIANCE + q * gap + fit_variance
    dx_variance = MIN_VARIANCE + q * gap**3 / 12 + fit_variance * gap**2 / 4
    dx_variance += starts.position_variance + ends.position_variance
    squares = np.abs(dv) ** 2 / dv_variance + np.abs(dx) ** 2 / dx_variance
    scale = (1 + 2 / TAIL_DEGREES) / (4 * np.pi**2 * dv_variance * dx_variance)
    density = scale * (1 + squares / TAIL_DEGREES) ** -(TAIL_DEGREES / 2 + 2)
    is_reversal = (starts.velocity * ends.velocity.conj()).real < -REVERSAL
    return density * (ends.scope == starts.scope) * np.where(is_reversal, REVERSAL_ODDS, 1)


def _kernel_matrix(starts: Endpoints) -> NDArray:
    """Return (starts, starts) a Gaussian kernel on position and velocity, with a diagonal of 0."""
    x_variance = NEWCOMER_VARIANCES[0] + 2 * np.median(starts.position_variance)
    v_variance = NEWCOMER_VARIANCES[1] + 2 * np.median(starts.velocity_variance)
    squares = np.abs(starts.position[:, None] - starts.position) ** 2 / x_variance
    squares += np.abs(starts.velocity[:, None] - starts.velocity) ** 2 / v_variance
    np.fill_diagonal(squares, np.inf)
    return np.exp(-squares / 2) / (4 * np.pi**2 * x_variance * v_variance)


def _gap_density(gaps: NDArray, probs: NDArray, longest: float) -> NDArray:
    """Return the density of each gap's length, by a kernel estimate from the other pairs."""
    bins = np.round(gaps / GAP_BIN).astype(int)
    counts = np.bincount(bins, probs, round(longest / GAP_BIN) + 1)
    smoothed = gaussian_filter1d(counts, GAP_BANDWIDTH / GAP_BIN, mode="constant") / GAP_BIN
    others = (smoothed[bins] - probs / (GAP_BANDWIDTH * np.sqrt(2 * np.pi))).clip(min=0)
    return (others + PRIOR_GAPS / longest) / (probs.sum() + PRIOR_GAPS)


def _marginals(earlier: NDArray, later: NDArray, odds: NDArray) -> NDArray:
    """Return each pair's probability, if no end or start is in two joins. `odds` are for one."""
    to_end = np.ones(len(odds))
    for _ in range(PROPAGATION_ITERATIONS):
        to_start = odds / (1 + np.bincount(earlier, odds * to_end)[earlier] - odds * to_end)
        to_end = 1 / (1 + np.bincount(later, to_start)[later] - to_start)
    return odds * to_end / (1 + np.bincount(earlier, odds * to_end)[earlier])


def check_joinable(*, by_zone: bool, has_stays: bool) -> None:
    if by_zone or has_stays:
        raise WayfoldError("Zones and stays have no speeds to join tracks by. Drop `join=True`.")


def join_tracks(store: FixStore, crs: str | None, cleaning: Cleaning) -> tuple[FixStore, int]:
    """Return a store in which joined tracks are one, with the first's id, and how many joins."""
    check_joinable(by_zone=store.by_zone, has_stays=store.has_stays)
    scopes, firsts, lasts = _scopes(store), [], []
    for fixes in store.batches():
        fixes = in_metres(fixes, crs)
        fixes = fixes._replace(time=fixes.time + store.began[fixes.track] / 1000)
        firsts.append(endpoints(fixes, cleaning, at_end=False))
        lasts.append(endpoints(fixes, cleaning, at_end=True))
    starts, ends = (
        points._replace(scope=points.scope + len(store.floors) * scopes)
        for points in map(Endpoints.concatenate, (firsts, lasts))
    )
    starts, ends = starts.select(np.argsort(starts.time)), ends.select(np.argsort(ends.time))

    first_of, is_continued = np.arange(len(store.tracks)), np.zeros(len(store.tracks), bool)
    for low in range(0, len(first_of), BLOCK):
        before = min(low, OVERLAP)
        block = starts.select(slice(low - before, low + BLOCK + OVERLAP))
        first, last = np.searchsorted(ends.time, [block.time[0] - LONGEST_GAP, block.time[-1]])
        near = ends.select(slice(first, last))
        chosen = choose_joins(near, block, cleaning)[before : before + BLOCK]
        for track, end in zip(block.track[before:], chosen, strict=False):
            if end >= 0 and not is_continued[earlier := near.track[end]]:
                first_of[track], is_continued[earlier] = first_of[earlier], True
    n_joins = int(is_continued.sum())
    return _relabelled(store, first_of) if n_joins else store, n_joins


def _scopes(store: FixStore) -> NDArray[np.int64]:
    """Return (tracks,) a number that differs between recordings, and between named people."""
    has_prefix = any(source.id_prefix for source in store.sources)
    prefixes = [name.rpartition(":")[0] if has_prefix else "" for name in store.tracks]
    files = np.array([n * source.is_own_recording for n, source in enumerate(store.sources, 1)])
    recordings = np.unique(prefixes, return_inverse=True)[1] * (len(files) + 1)
    recordings += files[store.source_of]
    columns = store.sources[0].columns
    if store.people is None or columns.person == columns.track:
        return recordings
    n_named = len(store.person_names)
    return recordings * (n_named + 1) + store.people.clip(max=n_named)


def _relabelled(store: FixStore, first_of: NDArray) -> FixStore:
    """Return a store in which each track's fixes belong to the track `first_of` it."""
    names, floors = pa.array(store.tracks), pa.array(store.floors)
    with Spool(store.spool.extras) as spool:
        for track, time, east, north, floor, *extras in store.spool.read():
            columns = [names.take(first_of[track]), time, east, north, floors.take(floor), *extras]
            spool.add(pa.record_batch(columns, names=[*SCHEMA.names, *spool.extras]))
    kept, (sizes, began, ended) = np.unique(first_of), spool.track_spans()
    return replace(
        store,
        spool=spool,
        tracks=names.take(kept).to_pylist(),
        sizes=sizes,
        began=began,
        ended=ended,
        source_of=store.source_of[kept],
        people=None if store.people is None else store.people[kept],
        _samples={},
    )
