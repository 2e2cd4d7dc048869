import gymnasium as gym
import numpy as np
import pytest
import torch

from wayfold.algorithms.control.exploration import NUM_ENVS
from wayfold.algorithms.control.options import DqnOptions
from wayfold.core.seeds import repeatable_torch
from wayfold.distributed.dqn import Dqn
from wayfold.distributed.dqn_training import DqnTraining

pytestmark = pytest.mark.usefixtures("local_ray")


class Cue(gym.Env):
    """Shows a cue, then two blanks. The last action gives 1 if it repeats the cue."""

    observation_space = gym.spaces.Box(-1, 1, (2,))
    action_space = gym.spaces.Discrete(2, start=7)
    task = 0

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.cue, self.time = self.np_random.integers(2), 0
        return np.float32([2 * self.cue - 1, 0]), {}

    def step(self, action):
        self.time += 1
        ended = self.time == 3
        return (
            np.float32([0, self.time / 3]),
            float(ended and action == 7 + self.cue),
            ended,
            False,
            {},
        )


class Quit(Cue):
    """Action 8 gives 1. Action 7 ends the episode with 0.5. Otherwise time runs out in 2 steps."""

    def reset(self, *, seed=None, options=None):
        self.time = 0
        return np.ones(2, np.float32), {}

    def step(self, action):
        self.time += 1
        return np.ones(2, np.float32), 0.5 if action == 7 else 1.0, action == 7, self.time == 2, {}


@pytest.mark.parametrize("penalty", [0, 0.5])
def test_values_bootstrap_past_a_time_limit_but_not_past_an_ending(penalty):
    """Going on is worth 2 and quitting 0.5. The penalty divides that gap by 1 - penalty."""
    with repeatable_torch(0):
        options = DqnOptions(gamma=0.5, width=16, regret_penalty=penalty)
        dqn = Dqn(
            [Quit() for _ in range(NUM_ENVS)], options, np.random.default_rng(0), recurrent=False
        )
        for _ in range(12):
            dqn.train()
    values = dqn.module.forward_target({"obs": torch.ones(1, 2)})["qf_preds"]
    assert values[0].tolist() == pytest.approx([2 - 1.5 / (1 - penalty), 2], abs=0.05)


def test_the_numpy_policy_equals_rllibs():
    with repeatable_torch(0):
        rng = np.random.default_rng(0)
        dqn = Dqn([Cue() for _ in range(NUM_ENVS)], DqnOptions(), rng, recurrent=False)
        dqn.train()
    inputs = np.float32(rng.normal(0, 9, size=(500, 2)))
    expected, _ = dqn.greedy(inputs, np.zeros((500, 0)))
    assert set(expected) == {0, 1}
    np.testing.assert_array_equal(dqn.q_policy().act(inputs), expected)


@pytest.mark.parametrize(("recurrent", "expected"), [(True, 1), (False, 0.5)])
def test_only_the_recurrent_network_remembers(recurrent, expected):
    outcome = DqnTraining(Cue, DqnOptions(), 0, recurrent=recurrent, budget=4_096).run()
    assert outcome.steps == 4_096
    assert outcome.test.mean == pytest.approx(expected, abs=0.1)
