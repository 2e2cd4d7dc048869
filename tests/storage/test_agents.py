import gymnasium as gym
import numpy as np
import pytest

import wayfold
from wayfold.algorithms.control.policies import QPolicy
from wayfold.storage.agents import write_encoder, write_policy
from wayfold.storage.options import RunOptions
from wayfold.storage.run_folder import new_run


def saved(folder, encoder, policy=None):
    with new_run("train", RunOptions(out=folder)) as run:
        write_encoder(run.path, encoder)
        if policy:
            write_policy(run.path, policy)
        return run.finish({}, "")


def test_a_saved_agent_acts_as_before(tmp_path, grid_encoder, random_episode):
    rng = np.random.default_rng(0)
    layers = [(rng.normal(size=shape), rng.normal(size=shape[0])) for shape in [(30, 26), (5, 30)]]
    before = wayfold.Agent(grid_encoder, QPolicy(layers, first_action=-2))
    after = wayfold.load(saved(tmp_path, before.encoder, before.policy))
    observations = random_episode(gym.make("wayfold/Grid-v0", max_episode_steps=500))[0]
    actions = [before.act(observation) for observation in observations]
    assert len(set(actions)) > 1
    assert [after.act(observation) for observation in observations] == actions
    np.testing.assert_array_equal(after.embed(observations), before.embed(observations))


def test_a_run_stored_in_format_1_still_plays(repository):
    """Never regenerate this run: it stands for those that users keep."""
    agent = wayfold.load(repository / "tests" / "storage" / "format_1")
    env = gym.make("wayfold/SparseGrid-v0", size=(5, 1), targets=[(0, 0), (4, 0)])
    (observation, _), total = env.reset(seed=0), 0
    for _ in range(100):
        observation, reward, *_ = env.step(agent.act(observation))
        total += reward
    assert total == 25


def test_a_run_without_a_policy_embeds_but_does_not_act(tmp_path, grid_encoder):
    agent = wayfold.load(saved(tmp_path, grid_encoder))
    assert len(set(agent.tasks([(0, 1), (1, 1)]))) == 2
    with pytest.raises(wayfold.WayfoldError, match="no policy"):
        agent.act((0, 1))


def test_a_cut_file_is_explained(tmp_path, grid_encoder):
    file = saved(tmp_path, grid_encoder).path / "encoder.safetensors"
    file.write_bytes(file.read_bytes()[:-10])
    with pytest.raises(wayfold.WayfoldError, match="missing or damaged"):
        wayfold.load(tmp_path)


def test_an_unfinished_run_is_explained(tmp_path):
    with pytest.raises(wayfold.WayfoldError, match="not a finished run"):
        wayfold.load(tmp_path)
