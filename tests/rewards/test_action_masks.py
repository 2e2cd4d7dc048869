from functools import partial

import gymnasium as gym
import numpy as np
import pytest

import wayfold
from wayfold.envs.experts import numbering, observed

pytestmark = pytest.mark.usefixtures("local_ray")
QUICK = {
    "learner": {"batch_steps": 300, "held_out_steps": 300},
    "dqn": {"max_steps": 2_048, "evaluation_episodes": 3, "test_episodes": 3},
}


class Gate(gym.Env):
    """Fetch the key from cell 0, then pass the gate after cell 2. A masked action is an error."""

    observation_space, action_space = gym.spaces.Discrete(5), gym.spaces.Discrete(2, start=3)

    def __init__(self, in_info):
        self.in_info = in_info
        if not in_info:
            self.action_masks = self.mask

    def mask(self):
        return [self.cell > 0, self.cell != 2 or self.has_key]

    def reset(self, *, seed=None, options=None):
        self.cell, self.has_key, self.time = 2, False, 0
        return self.cell, self.info()

    def step(self, action):
        assert self.mask()[action - 3]
        self.cell, self.time = self.cell + 2 * int(action) - 7, self.time + 1
        self.has_key |= self.cell == 0
        is_out = self.cell == 4
        return self.cell, is_out * (1.0 + self.has_key), is_out, self.time == 30, self.info()

    def info(self):
        return {"task": self.has_key} | (
            {"action_mask": np.int8(self.mask())} if self.in_info else {}
        )


@pytest.mark.parametrize(("policy", "in_info"), [("dqn", True), ("plan", False)])
def test_no_masked_action_is_ever_taken(policy, in_info, tmp_path):
    run = wayfold.train(
        partial(Gate, in_info), numbering, policy=policy, config=QUICK, out=tmp_path
    )
    assert (run.task_accuracy, run.mean_return, run.faults) == (1, 2, [])
    agent, env = wayfold.load(run), Gate(in_info)
    cells = [env.reset()[0]]
    for _ in range(6):
        cells.append(env.step(agent.act(cells[-1], env.mask()))[0])
    assert cells == [2, 1, 0, 1, 2, 3, 4]


@pytest.mark.parametrize("expert", [numbering, observed, numbering.exploring_with(lambda cell: 4)])
def test_nor_by_an_expert(expert, tmp_path):
    assert [*wayfold.judge(partial(Gate, True), expert, steps=500, out=tmp_path).iterdir()]
