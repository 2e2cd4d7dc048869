"""`train` and `judge` with no expert but the environment's own rewards."""

import gymnasium as gym
import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from gymnasium import spaces

import wayfold
from wayfold.algorithms.automata.agreement import agreement

pytestmark = pytest.mark.usefixtures("local_ray")


class Echo(gym.Env):
    """Name the symbol that was shown `lag` steps ago."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(3)

    def __init__(self, lag=6):
        self.lag = lag

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.symbols, self.time = self.np_random.integers(3, size=31).tolist(), 0
        return self.symbols[0], {}

    def step(self, action):
        reward = self.time >= self.lag and action == self.symbols[self.time - self.lag]
        self.time += 1
        return self.symbols[self.time], float(reward), self.time == 30, False, {}


def play(agent, env):
    (observation, _), total, ended = env.reset(seed=10**10), 0, False
    agent.reset()
    while not ended:
        observation, reward, ended, _, _ = env.step(agent.act(observation))
        total += reward
    return total


def test_it_learns_a_long_memory_and_names_it(tmp_path):
    config = {"dqn": {"max_steps": 3_072, "evaluation_episodes": 4, "test_episodes": 4}}
    run = wayfold.train(Echo, config=config, out=tmp_path)
    assert run.blocks[0].remembers == ["the observation 6 steps ago"]
    assert "the observation 6 steps ago" in run.report.read_text()
    assert "does not show that the guess is right" in run.report.read_text()
    assert run.task_accuracy == 1
    assert play(wayfold.load(run), Echo()) == run.mean_return == 30 - 6


def test_it_says_so_if_the_reward_needs_no_memory(tmp_path):
    dqn = {"max_steps": 2_048, "evaluation_episodes": 4, "test_episodes": 4}
    run = wayfold.train(Echo, config={"env_options": {"lag": 0}, "dqn": dqn}, out=tmp_path)
    assert (run.needs_memory, run.tasks, run.warnings) == (False, 1, [])
    assert "no memory is needed" in run.summary()[0]
    assert play(wayfold.load(run), Echo(lag=0)) == 30


@pytest.mark.slow
def test_a_plan_refuses_a_memory_that_is_no_task_machine(tmp_path):
    with pytest.raises(wayfold.WayfoldError, match="`policy='dqn'`"):
        wayfold.train(Echo, policy="plan", out=tmp_path)


@pytest.mark.slow
def test_a_log_of_random_steps_teaches_the_tasks(tmp_path):
    env, rows = gym.make("wayfold/SparseGrid-v0"), []
    env.action_space.seed(0)
    for episode in range(500):
        (observation, info), action, reward = env.reset(seed=episode), None, None
        for step in range(101):
            row = {"episode": episode, "step": step, "observation": observation.tolist()}
            rows.append(row | {"action": action, "reward": reward, "task": info["task"]})
            observation, reward, _, _, info = env.step(action := int(env.action_space.sample()))
    log = pa.Table.from_pylist(rows)
    pq.write_table(log.drop_columns("task"), tmp_path / "log.parquet")

    folder = wayfold.judge(episodes=tmp_path / "log.parquet", out=tmp_path / "batches")
    agent = wayfold.load(wayfold.train(expert=folder, policy="none", out=tmp_path / "run"))
    episodes = np.array(log["observation"].to_pylist()).reshape(500, 101, 2)
    found = np.concatenate([agent.tasks(episode) for episode in episodes])
    assert agreement(found, log["task"].to_numpy()).accuracy > 0.99
    (batch,) = folder.glob("*.parquet")
    assert pq.read_schema(batch).names == ["episode", "step", "observation", "action", "group"]
