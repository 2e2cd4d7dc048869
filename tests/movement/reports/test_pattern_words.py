import numpy as np

from wayfold.movement.reports.pattern_words import describe_patterns


def test_known_features_become_plain_words():
    visits = np.array([[np.log(seconds), 0, 0, 0] for seconds in range(1, 101)])
    means = np.array([[np.log(300), 2, 0.1, 0], [np.log(4), 0, -1, 0.9]])
    assert describe_patterns(
        means, visits, ["log_dwell", "pauses", "heading_x", "heading_y"], None
    ) == [
        "long stay (about 5 min), several pauses, no one direction",
        "quick pass (about 4 s), no pause, heading north-west",
    ]


def test_a_users_own_features_are_called_high_or_low():
    visits = np.array([[-1.0, 10], [1, 30]])
    words = describe_patterns(np.array([[-0.5, 40]]), visits, ["spend", "items"], None)
    assert words == ["very high items, low spend"]
