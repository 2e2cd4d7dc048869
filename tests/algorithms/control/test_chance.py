import gymnasium as gym
import numpy as np
import pytest

from wayfold.algorithms.control.chance import are_moves_random, have_several_outcomes


def test_a_key_has_several_outcomes_only_if_its_own_steps_differ():
    # With seven steps there are 29 buckets, so key 30 shares one with key 1.
    keys, outcomes = np.uint32([30, 1, 1, 1, 2, 2, 3]), np.uint32([9, 5, 6, 5, 7, 7, 8])
    assert have_several_outcomes(keys, outcomes).tolist() == [0, 1, 1, 1, 0, 0, 0]


def moves(name):
    env, steps = gym.make(name), []
    env.action_space.seed(0)
    observation = env.reset(seed=0)[0]
    while len(steps) < 512:
        following, _, *ends, _ = env.step(action := env.action_space.sample())
        steps.append((observation, action, following))
        observation = env.reset()[0] if any(ends) else following
    return [*map(np.array, zip(*steps, strict=True))]


@pytest.mark.parametrize("name", ["CartPole-v1", "Acrobot-v1", "MountainCar-v0", "Pendulum-v1"])
def test_the_moves_of_a_physical_system_are_random_only_if_it_is_shaken(name):
    observations, actions, following = moves(name)
    assert not are_moves_random(observations, actions, following)
    shaken = np.random.default_rng(0).normal(following, following.std(axis=0))
    assert are_moves_random(observations, actions, shaken)
