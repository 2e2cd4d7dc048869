import numpy as np

from wayfold.algorithms.automata.alphabet import clock_columns


def test_a_counter_and_a_battery_are_the_only_clocks_among_a_thousand_columns():
    rng, times = np.random.default_rng(0), np.tile(np.arange(100), 20)
    moves = rng.random((20, 100)) < 0.4
    place, battery = moves.cumsum(axis=1).ravel() % 5, -moves.cumsum(axis=1).ravel()
    noise = np.hstack([rng.random((2_000, 500)), rng.integers(12, size=(2_000, 500))])
    rows = np.column_stack([place, times, battery, noise])
    assert clock_columns(rows, times == 0).tolist() == [1, 2]
