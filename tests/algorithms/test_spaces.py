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
        (spaces.Box(0, 255, (1080, 1920, 3), np.uint8), "ResizeObservation"),
        (spaces.Box(0, 255, (32, 32, 20), np.uint8), "16 channels"),
        (spaces.Box(0, np.inf, (84, 84)), "no finite bounds"),
        (spaces.Box(0, 1, (5_000,)), "5,000 numbers"),
        (spaces.Discrete(10**9), "limit is 4,096"),
        (spaces.Sequence(spaces.Discrete(2)), "Sequence spaces are not supported"),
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


PICTURE = np.random.default_rng(0).integers(256, size=(20, 24, 3), dtype=np.uint8)


@pytest.mark.parametrize(
    ("space", "image"),
    [
        (spaces.Box(0, 255, (20, 24, 3), np.uint8), PICTURE),
        (spaces.Box(0, 255, (3, 20, 24), np.uint8), PICTURE.transpose(2, 0, 1)),
        (spaces.Box(0, 1, (20, 24, 3)), PICTURE / 255),
        (spaces.Box(-1, 1, (3, 20, 24)), PICTURE.transpose(2, 0, 1) / 127.5 - 1),
        (spaces.Box(0, 255, (3, 20, 24, 1), np.uint8), PICTURE.transpose(2, 0, 1)[..., None]),
    ],
    ids=["bytes", "channels first", "floats", "floats, channels first", "stacked frames"],
)
def test_an_image_gives_the_same_bytes_however_it_comes(space, image):
    layout = Layout.of(spaces.Dict(image=space, speed=spaces.Box(-9, 9, (2,))))
    rows = layout.rows([{"image": image, "speed": [0.1, -2]}])
    assert (rows.dtype, rows.shape) == (np.uint8, (1, 8 + PICTURE.size))
    np.testing.assert_array_equal(layout.frames(rows)[0][0], PICTURE)
    np.testing.assert_array_equal(layout.numbers(rows), np.float32([[0.1, -2]]))


def test_a_large_image_is_shrunk_by_averaging():
    large = PICTURE.repeat(6, axis=0).repeat(6, axis=1) // 2 + np.uint8([[[0]], [[2]]] * 60)
    layout = Layout.of(spaces.Box(0, 255, large.shape, np.uint8))
    np.testing.assert_array_equal(layout.frames(layout.row(large))[0][::3, ::3], PICTURE // 2 + 1)


def test_texts_differ_by_their_words_and_the_order_of_those():
    texts = ["red ball, then key", "Red ball then KEY", "key, then red ball"]
    first, same, other = Layout.of(spaces.Text(40)).rows(texts).tolist()
    assert first == same != other


def test_the_columns_of_a_dict_are_named_by_their_keys():
    arm = spaces.Dict(joints=spaces.Box(-1, 1, (2,)), tools=spaces.Tuple([spaces.Discrete(2)]))
    names = Layout.of(spaces.Dict(arm=arm, stop=spaces.Discrete(8))).names
    assert names == ["arm.joints[0]", "arm.joints[1]", "arm.tools[0]", "stop"]
    assert Layout.of(spaces.Tuple([spaces.Discrete(2)] * 2)).names == []
