from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env
from gymnasium.vector import SyncVectorEnv

from wayfold import TaskAwareObservation, TaskAwareVectorObservation, WayfoldError
from wayfold.envs.factory import EnvSource
from wayfold.rewards.compare import Arm, TrueTasks


def test_each_episode_is_the_observation_beside_its_embedding(grid_encoder, random_episode):
    plain = gym.make("wayfold/Grid-v0")
    wrapped = TaskAwareObservation(gym.make("wayfold/Grid-v0"), grid_encoder)
    for seed in range(3):
        observations = random_episode(plain, seed)[0]
        flat = [gym.spaces.flatten(plain.observation_space, one) for one in observations]
        expected = np.hstack([flat, grid_encoder.embed(observations)])
        np.testing.assert_array_equal(random_episode(wrapped, seed)[0], expected)


@pytest.mark.filterwarnings("ignore:.*different from the unwrapped version")
@pytest.mark.parametrize("binned", [False, True])
def test_it_follows_gymnasiums_rules(grid_encoder, binned):
    env = TaskAwareObservation(gym.make("wayfold/Grid-v0"), grid_encoder, binned=binned)
    check_env(env, skip_render_check=True)


def test_another_environment_is_refused(grid_encoder):
    with pytest.raises(WayfoldError, match="trained on another space"):
        TaskAwareObservation(gym.make("CartPole-v1"), grid_encoder)


@pytest.mark.parametrize(
    ("name", "knows_the_task"),
    [("state", False), ("recurrent", False), ("embedding", True), ("true_task", True)],
)
def test_an_arm_shows_the_task_only_if_it_should(grid_encoder, name, knows_the_task):
    arm = Arm(EnvSource.of("wayfold/SparseGrid-v0", {}), grid_encoder, name, TrueTasks(16), False)
    arm.reset(seed=0)
    shown, true = set(), set()
    for action in np.random.default_rng(0).integers(5, size=2_000):
        row, reward, _, _, info = arm.step(action)
        true.add(info["task"])
        if not reward:
            shown.add((row[-16:].tobytes(), arm.task))
    assert len(true) == 5
    assert len(shown) == (5 if knows_the_task else 1)


@pytest.mark.parametrize("keep_dict", [False, True])
@pytest.mark.parametrize("mode", gym.vector.AutoresetMode)
def test_the_vector_wrapper_equals_a_vector_of_wrappers(grid_encoder, mode, keep_dict):
    makers = [partial(gym.make, "wayfold/Grid-v0", max_episode_steps=steps) for steps in (30, 41)]
    options = {"encoder": grid_encoder, "keep_dict": keep_dict}
    one_call = TaskAwareVectorObservation(SyncVectorEnv(makers, autoreset_mode=mode), **options)
    wrapped = [lambda make=make: TaskAwareObservation(make(), **options) for make in makers]
    results = []
    for envs in one_call, SyncVectorEnv(wrapped, autoreset_mode=mode):
        shown = [envs.reset(seed=0)[0]]
        for actions in np.random.default_rng(0).integers(5, size=(300, 2)):
            observations, _, _, ended, infos = envs.step(actions)
            finals = [*infos["final_obs"][ended]] if "final_obs" in infos else []
            shown += [observations, infos["wayfold_task"], finals]
            if mode == mode.DISABLED and ended.any():
                shown.append(envs.reset(options={"reset_mask": ended})[0])
        assert envs.observation_space.contains(observations)
        results.append(shown)
    np.testing.assert_equal(*results)
