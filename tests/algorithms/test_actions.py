import numpy as np
import pytest
from gymnasium import spaces

from wayfold import WayfoldError
from wayfold.algorithms.actions import ActionMap, read_mask

CHOICES = spaces.MultiDiscrete([2, 3], start=[5, -1])


def test_real_numbers_span_the_bounds_and_never_leave_them():
    space = spaces.Box(np.float32([[0.1, -3]]), np.float32([[0.3, 5]]))
    given = [*map(ActionMap.of(space).to_env, np.array([[-1, 0], [1, 9.0]]))]
    assert all(map(space.contains, given))
    np.testing.assert_allclose(given, [[[0.1, 1]], [[0.3, 5]]], rtol=1e-6)


def test_a_joint_action_is_allowed_if_each_of_its_choices_is():
    actions = ActionMap.of(CHOICES, is_joint=True)
    mask = actions.policy_mask(read_mask(([0, 1], [1, 0, 1]), actions))
    assert [actions.to_env(each).tolist() for each in np.flatnonzero(mask)] == [[6, -1], [6, 1]]


def test_only_a_masked_choice_is_replaced():
    actions, rng = ActionMap.of(CHOICES), np.random.default_rng(0)
    mask = read_mask([1, 1, 1, 0, 1], actions)
    assert {tuple(actions.allowed([1, 1], mask, rng)) for _ in range(30)} == {(1, 0), (1, 2)}


def test_a_mask_of_another_size_is_refused():
    with pytest.raises(WayfoldError, match="Give 5 booleans"):
        read_mask([1] * 6, ActionMap.of(CHOICES))


@pytest.mark.parametrize(
    ("space", "cause"),
    [
        (spaces.Box(-np.inf, np.inf, (2,)), "finite bounds"),
        (spaces.Dict(a=spaces.Discrete(2)), "policy='none'"),
        (spaces.Box(-1, 1, (500,)), "up to 128"),
        (spaces.MultiDiscrete([10] * 30), "combinations.*policy='ppo'"),
    ],
)
def test_spaces_past_the_limits_are_refused(space, cause):
    with pytest.raises(WayfoldError, match=cause):
        ActionMap.of(space, is_joint=True)
