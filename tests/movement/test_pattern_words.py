import numpy as np

from wayfold.movement.pattern_words import describe_patterns

NAMES = ["log_dwell", "pauses", "heading_x", "heading_y"]
VISITS = np.array([[np.log(seconds), 0, 0, 0] for seconds in range(1, 101)])
MEANS = np.array([[np.log(300), 2, 0.1, 0], [np.log(4), 0, -1, 0.9]])
WAYS = np.array([[0, 0, 0.9, 0.1], [1, 0, 0, 0]])


def test_known_features_become_plain_words_with_the_way_out():
    assert describe_patterns(MEANS, WAYS, VISITS, NAMES, None) == [
        "long stay (about 5 min), several pauses, goes back",
        "quick pass (about 4 s), no pause, goes on",
    ]


def test_beside_a_users_own_features_the_direction_is_named():
    means, visits = (np.column_stack([it, np.zeros(len(it))]) for it in (MEANS, VISITS))
    assert describe_patterns(means, WAYS, visits, [*NAMES, "spend"], None) == [
        "long stay (about 5 min), several pauses, no one direction, usual spend, goes back",
        "quick pass (about 4 s), no pause, heading north-west, usual spend",
    ]


def test_a_users_own_features_are_called_high_or_low():
    visits = np.array([[-1.0, 10], [1, 30]])
    words = describe_patterns(np.array([[-0.5, 40]]), WAYS[1:], visits, ["spend", "items"], None)
    assert words == ["very high items, low spend"]
