import gymnasium as gym
import numpy as np
import pytest
from gymnasium.utils.env_checker import check_env

from wayfold.envs.office import Office, office_reward


@pytest.mark.parametrize(("task", "steps"), [(1, 15), (2, 29), (3, 29), (4, 30)])
def test_each_task_takes_the_published_number_of_steps(task, steps):
    assert [Office(task=task).optimal_return(horizon) for horizon in (steps - 1, steps)] == [0, 1]


def test_the_reward_function_equals_the_environments():
    env = Office(task=1)
    observations = [env.reset()[0]]
    for action in [3, 0, 0, 3, 0, 0, 1, 0, 0, 1, 1, 2, 1, 2, 2]:
        observation, reward, ended, *_ = env.step(action)
        observations.append(observation)
        assert office_reward(1, observations) == reward == ended
    assert reward == 1
    assert office_reward(1, [*observations, (3, 6), (4, 4)]) == 0


def test_a_plant_ends_the_episode_and_a_wall_costs_the_step():
    env = Office()
    env.reset()
    steps = [env.step(action) for action in [2, 1, 0, 1, 1]]
    assert [tuple(step[0]) for step in steps] == [(2, 0), (2, 0), (2, 1), (3, 1), (4, 1)]
    assert [step[2] for step in steps] == [False] * 4 + [True]


@pytest.mark.filterwarnings("ignore:.*infinity")
@pytest.mark.parametrize("name", ["Grid", "Office3", "Arena"])
def test_noise_and_distractors(name, random_episode):
    env = gym.make(f"wayfold/{name}-v0", slip=0.1, jitter=0.1, distractors=6)
    check_env(env.unwrapped, skip_render_check=True)
    observations = np.array(random_episode(env)[0])
    assert observations.shape[1] == 8
    assert len(np.unique(observations[:, 0])) == len(observations)
