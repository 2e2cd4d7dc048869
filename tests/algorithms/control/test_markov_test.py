import numpy as np

from wayfold.algorithms.control.plan_check import depends_on_history, history_features
from wayfold.algorithms.control.transition_log import Transitions


def rejects(chance, seed):
    """Episodes that repeat one move until it works, so that later tries depend on earlier ones."""
    rng, rows = np.random.default_rng(seed), []
    for _ in range(150):
        position = time = 0
        while position < 8:
            next_position = position + int(rng.random() < chance(time))
            rows.append((0, position, 0, next_position, 0, time))
            position, time = next_position, time + 1
    *columns, times = np.array(rows).T
    steps = Transitions(*columns)
    features = [*history_features(steps, np.zeros(len(times)), times)]
    return depends_on_history(
        steps.observation_ids, steps.next_ids > steps.observation_ids, features
    )


def test_chance_alone_raises_no_alarm():
    assert not any(rejects(lambda _: 0.5, seed) for seed in range(50))


def test_a_chance_that_follows_the_clock_is_found():
    assert all(rejects(lambda time: 0.9 if time % 3 else 0.2, seed) for seed in range(5))
