import gymnasium as gym
import numpy as np
import pytest
import torch

from wayfold.algorithms.control.exploration import NUM_ENVS
from wayfold.algorithms.control.options import DqnOptions, PpoOptions, SacOptions
from wayfold.core.seeds import repeatable_torch
from wayfold.distributed.dqn import Dqn, RecurrentDqn
from wayfold.distributed.policy_training import PolicyTraining
from wayfold.distributed.ppo import Ppo
from wayfold.distributed.sac import Sac
from wayfold.envs.factory import CheckedEnv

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
        dqn = Dqn([Quit() for _ in range(NUM_ENVS)], options, np.random.default_rng(0))
        for _ in range(12):
            dqn.train()
    values = dqn.module.forward_target({"obs": torch.ones(1, 2)})["qf_preds"]
    assert values[0].tolist() == pytest.approx([2 - 1.5 / (1 - penalty), 2], abs=0.05)


class Gamble(Quit):
    """Action 7 gives 0.7. Action 8 gives 1 or 0, as the episode's seed decides."""

    def reset(self, *, seed=None, options=None):
        gym.Env.reset(self, seed=seed)
        return super().reset()

    def step(self, action):
        reward = 0.7 if action == 7 else float(self.np_random.random() < 0.5)
        return np.ones(2, np.float32), reward, True, False, {}


def test_replaying_a_seed_does_not_skew_the_value_of_a_gamble():
    with repeatable_torch(0):
        options = DqnOptions(width=16, regret_penalty=0)
        dqn = Dqn([Gamble() for _ in range(NUM_ENVS)], options, np.random.default_rng(0))
        for _ in range(12):
            dqn.train()
    values = dqn.module.forward_target({"obs": torch.ones(1, 2)})["qf_preds"]
    assert values[0].tolist() == pytest.approx([0.7, 0.5], abs=0.06)


class Hazard(Gamble):
    """Action 7 gives 0.6. Action 8 gives 1, but ends the episode one time in ten."""

    def step(self, action):
        self.time += 1
        fails = bool(action == 8 and self.np_random.random() < 0.1)
        return np.ones(2, np.float32), 0.6 if action == 7 else 1.0, fails, self.time == 20, {}


@pytest.mark.parametrize(
    ("algorithm", "options"),
    [(Dqn, DqnOptions), (Sac, SacOptions)],
)
def test_a_rare_large_loss_outweighs_a_small_gain(algorithm, options):
    """Care is worth 0.6 / (1 - 0.95) = 12, so the risk costs 0.1 * 0.95 * 12 for a gain of 0.4."""
    with repeatable_torch(0):
        envs = [Hazard() for _ in range(NUM_ENVS)]
        learner = algorithm(envs, options(gamma=0.95, width=16), np.random.default_rng(0))
        for _ in range(24):
            learner.train()
    assert learner.policy().act(np.ones((1, 2), np.float32)).tolist() == [0]


def test_the_numpy_policy_equals_rllibs():
    with repeatable_torch(0):
        rng = np.random.default_rng(0)
        dqn = Dqn([Cue() for _ in range(NUM_ENVS)], DqnOptions(), rng)
    # Training would leave the choice to luck, since no observation says which action is better.
    weights = dqn.get_weights()
    dqn.set_weights({name: np.float32(rng.normal(size=weights[name].shape)) for name in weights})
    inputs = np.float32(rng.normal(0, 9, size=(500, 2)))
    expected = (
        dqn.module.forward_target({"obs": torch.tensor(inputs)})["qf_preds"].argmax(1).numpy()
    )
    assert set(expected) == {0, 1}
    np.testing.assert_array_equal(dqn.policy().act(inputs), expected)


@pytest.mark.parametrize(("algorithm", "expected"), [(RecurrentDqn, 1), (Dqn, 0.5)])
def test_only_the_recurrent_network_remembers(algorithm, expected):
    outcome = PolicyTraining(algorithm, Cue, DqnOptions(), 0, budget=4_096).run()
    assert outcome.steps == 4_096
    assert outcome.test.mean == pytest.approx(expected, abs=0.1)


class Aim(gym.Env):
    """One step, which is worth more the nearer the action is to the best for the sign shown.

    If it `masks`, the highest choice would be best of all, but is never allowed.
    """

    observation_space, task = gym.spaces.Box(-1, 1, (1,)), 0

    def __init__(self, action_space, best, masks):
        self.action_space, self.best, self.masks = action_space, np.array(best), masks

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.side = int(self.np_random.integers(2))
        mask = np.tile([True, True, False], self.best[0].size)
        return np.float32([2 * self.side - 1]), {"action_mask": mask} if self.masks else {}

    def step(self, action):
        assert self.action_space.contains(action)
        assert not (self.masks and np.any(action == self.action_space.start + 2))
        return (
            np.zeros(1, np.float32),
            -np.square(action - self.best[self.side]).sum(),
            True,
            False,
            {},
        )


class CheckedAim(CheckedEnv):
    task = 0


REALS = gym.spaces.Box(np.float32([0, -4]), np.float32([2, 0])), [[0.5, -1], [1.5, -3]], False
CHOICE = gym.spaces.Discrete(3, start=4), [4, 5], True
CHOICES = gym.spaces.MultiDiscrete([3, 3], start=[0, -1]), [[0, 0], [1, -1]], True


@pytest.mark.parametrize(
    ("algorithm", "options", "problem"),
    [
        (Dqn, DqnOptions, CHOICE),
        (Sac, SacOptions, REALS),
        (Sac, SacOptions, CHOICES),
        (Ppo, PpoOptions, REALS),
        (Ppo, PpoOptions, CHOICES),
    ],
    ids=["dqn", "sac, reals", "sac, choices", "ppo, reals", "ppo, choices"],
)
def test_it_finds_the_best_allowed_action_and_needs_no_mask_afterwards(algorithm, options, problem):
    small = options(width=32, evaluation_episodes=8, test_episodes=8, learning_rate=3e-3)
    training = PolicyTraining(
        algorithm,
        lambda: CheckedAim(Aim(*problem), 9, None),
        small,
        0,
        6_144 if algorithm is Ppo else 2_048,
    )
    policy = training.run().policy
    policy = policy.from_tensors(*policy.to_tensors())
    actions = [*map(policy.actions.to_env, policy.act(np.float32([[-1], [1]])))]
    np.testing.assert_allclose(actions, problem[1], atol=0.3)
