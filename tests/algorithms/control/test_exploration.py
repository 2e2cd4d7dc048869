import gymnasium as gym
import numpy as np
import pytest

from wayfold.algorithms.actions import ActionMap
from wayfold.algorithms.control.exploration import ParallelExplorer


class Room(gym.Env):
    """Action 1 leaves. Action 0 stays, and shows the time if the room has a `clock`."""

    observation_space, action_space, task = gym.spaces.Box(0, 1, (1,)), gym.spaces.Discrete(2), 0

    def __init__(self, clock):
        self.clock = clock

    def reset(self, *, seed=None):
        self.time = 0
        return np.zeros(1, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.float32([self.clock * self.time / 160]), 0, action == 1, self.time == 160, {}


@pytest.mark.parametrize(
    ("leaves_once", "clock", "share"), [(True, False, 0.1), (True, True, 1), (False, False, 1)]
)
def test_loops_are_mostly_cut_off_where_episodes_can_terminate(leaves_once, clock, share):
    envs = [Room(clock) for _ in range(16)]
    actions = ActionMap.of(Room.action_space)
    explorer = ParallelExplorer(envs, [0] * 16, actions, 0, np.random.default_rng(0))
    lengths = []
    for step in range(1_600):
        chosen = np.eye(16, dtype=int)[0] * (leaves_once and not step)
        before = np.array([env.time + 1 for env in envs[1:]])
        steps = explorer.step(lambda rows, memories, masks, chosen=chosen: (chosen, memories))
        lengths += before[steps.ended[1:]].tolist()
    assert np.mean(np.equal(lengths, 160)) == pytest.approx(share, abs=0.05)
