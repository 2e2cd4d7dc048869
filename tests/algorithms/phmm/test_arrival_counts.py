import numpy as np
import pytest

from wayfold.algorithms.phmm.arrival_counts import ArrivalCounter, nearest_interval


def test_the_interval_is_the_likeliest_counts_nearest_to_the_level():
    probs = np.array([0.04, 0.2, 0.5, 0.18, 0.08])
    assert [nearest_interval(probs, level) for level in (0.5, 0.9, 0.95)] == [
        (2, 2),
        (1, 3),
        (1, 4),
    ]


@pytest.mark.parametrize("group", [1, 3])
def test_newcomers_are_counted_and_the_interval_holds(group):
    """Each arrives after an exponential time. Those who come in groups are not independent."""
    rng, within, mean = np.random.default_rng(0), 60, 50
    entries = rng.exponential(10 * group, 3000 // group).cumsum()
    entries, arrivals = np.repeat(
        [entries, entries + rng.exponential(mean, len(entries))], group, 1
    )
    counter, rows = ArrivalCounter(within), []
    for now in np.arange(0, entries[-1] - within, 20):
        for trip in np.flatnonzero((entries <= now) & (arrivals > now - 20)):
            counter.entered(trip, entries[trip])
            if arrivals[trip] <= now:
                counter.arrived(trip, 0, arrivals[trip])
        present = np.full(((entries <= now) & (arrivals > now)).sum(), -np.expm1(-within / mean))
        true = ((arrivals > now) & (arrivals <= now + within)).sum()
        rows.append((*counter.forecast(now, present), true, present.sum()))
    expected, low, high, true, of_present = np.transpose(rows)
    assert of_present.mean() < 0.7 * true.mean()
    assert expected.mean() == pytest.approx(true.mean(), rel=0.05)
    assert 0.85 < np.mean((low <= true) & (true <= high)) < 0.95
