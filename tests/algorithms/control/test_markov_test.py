import numpy as np

from wayfold.algorithms.control.plan_check import depends_on_history, history_features
from wayfold.algorithms.control.transition_log import Moves


def rejects(chance, seed):
    """Walks that repeat one move until it works, which makes later tries depend on earlier ones."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(150):
        place = time = 0
        while place < 8:
            arrival = place + int(rng.random() < chance(time))
            rows.append((0, place, 0, arrival, 0, time))
            place, time = arrival, time + 1
    *columns, times = np.array(rows).T
    moves = Moves(*columns)
    features = [*history_features(moves, np.zeros(len(times)), times)]
    return depends_on_history(moves.places, moves.arrivals > moves.places, features)


def test_chance_alone_raises_no_alarm():
    assert not any(rejects(lambda _: 0.5, seed) for seed in range(50))


def test_a_chance_that_follows_the_clock_is_found():
    assert all(rejects(lambda time: 0.9 if time % 3 else 0.2, seed) for seed in range(5))
