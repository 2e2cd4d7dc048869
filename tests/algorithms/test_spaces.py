import numpy as np
import pytest
from gymnasium import spaces

from wayfold import WayfoldError
from wayfold.algorithms.spaces import Layout


def test_nested_spaces_become_one_row_counted_from_zero():
    inner = spaces.Tuple([spaces.MultiDiscrete([2, 4], start=[0, -1]), spaces.MultiBinary(1)])
    space = spaces.Dict(a=spaces.Discrete(3, start=5), b=inner, c=spaces.Box(-9, 9, (2,)))
    layout = Layout.of(space)
    assert layout.sizes.tolist() == [3, 2, 4, 2, 0, 0]
    row = layout.row({"c": [0.5, -2], "a": 7, "b": (np.array([1, -1]), [1])})
    assert row.tolist() == [2, 1, 0, 1, 0.5, -2]


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (spaces.Box(0, 255, (8, 8, 3), np.uint8), "image"),
        (spaces.Box(0, 1, (84, 84)), "image"),
        (spaces.Box(0, 1, (5_000,)), "5,000 numbers"),
        (spaces.Discrete(10**9), "limit is 4,096"),
        (spaces.Text(5), "Text spaces are not supported"),
    ],
)
def test_unusable_spaces_are_refused(space, cause):
    with pytest.raises(WayfoldError, match=cause):
        Layout.of(space)


@pytest.mark.parametrize(
    ("value", "cause"),
    [
        ([0, np.nan], "NaN"),
        ([0, 3], "not in"),
        ([0.5, 0], "not in"),
        ([0], "not in"),
        ("ab", "not in"),
    ],
)
def test_values_outside_the_space_are_refused(value, cause):
    with pytest.raises(WayfoldError, match=cause):
        Layout.of(spaces.MultiDiscrete([3, 3])).row(value)
