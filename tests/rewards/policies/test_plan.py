"""A plan either earns the optimum, which is worked out by hand here, or is refused."""

from functools import partial

import gymnasium as gym
import pytest

import wayfold
from wayfold.envs.experts import numbering

pytestmark = pytest.mark.usefixtures("local_ray")
slow = partial(pytest.param, marks=pytest.mark.slow)


class Small(gym.Env):
    """A corridor of six cells. Actions go left, stay and go right. Reaching cell 2 is a task."""

    observation_space = gym.spaces.Discrete(8)
    action_space = gym.spaces.Discrete(3)
    horizon, slip = 40, 0.0

    def __init__(self, **attributes):
        vars(self).update(attributes)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.clock = self.at = self.task = self.hidden = 0
        self.cue = int(self.np_random.integers(2))
        return self.begin(), {"task": self.task}

    def begin(self):
        return 0

    def step(self, action):
        if self.slip and self.np_random.random() < self.slip:
            action = self.np_random.integers(self.action_space.n)
        self.clock += 1
        observation, reward, terminated = self.take(int(action))
        return observation, reward, terminated, self.clock == self.horizon, {"task": self.task}

    def move(self, action, last=5):
        self.at = min(max(self.at + action - 1, 0), last)
        self.task |= self.at == 2
        return self.at


class TMaze(Small):
    """The corridor's cells look alike. Turning to the cued side at its end pays 1."""

    action_space = gym.spaces.Discrete(4)
    length, lure = 10, 0

    def begin(self):
        self.task = self.cue
        return self.cue

    def take(self, action):
        if self.lure and (self.at, action) == (0, 1):
            return 2, self.lure, True
        turned = self.at == self.length and action >= 2
        self.at = min(max(self.at + (action == 0) - (action == 1), 0), self.length)
        return 2 + (self.at == self.length), float(turned and action - 2 == self.cue), turned


class TimedDoor(Small):
    """The way to a prize of 1 opens after six steps of waiting. Leaving at once pays 0.2."""

    def take(self, action):
        if (self.at, action) == (0, 0):
            return 0, 0.2, True
        if self.hidden < 6:
            self.hidden = self.hidden + 1 if (self.at, action) == (3, 1) else 0
        at = self.move(action, 5 if self.hidden == 6 else 3)
        return at, float(at == 5), at == 5


class Pulsing(Small):
    """Cell 3 pays 2 at every step, and cell 4 pays 5 at every fourth."""

    def take(self, action):
        at = self.move(action)
        return at, 2 * (at == 3) + 5 * (at == 4 and self.clock % 4 == 0), False


class UnjudgedCue(Small):
    """The last action must match a cue from the reset, which the tasks leave out."""

    def begin(self):
        return 6 + self.cue

    def take(self, action):
        return (
            (5, float(action == self.cue), True) if self.at == 5 else (self.move(action), 0, False)
        )


class FadingPrize(Small):
    """The clock is hidden, but the shortest way is the best at any time."""

    def take(self, action):
        at = self.move(action)
        return at, (at == 5) * (1 - self.clock / 50), at == 5


class FarFarm(Small):
    """The far cell pays more per step, but the episode is too short to make that count."""

    horizon = 8

    def take(self, action):
        at = self.move(action)
        return at, (at == 0) + 1.3 * (at == 5), False


class NoisyPrize(Small):
    def take(self, action):
        at = self.move(action)
        return at, (at == 5) + self.np_random.normal(-0.1, 0.1), at == 5


class Barren(Small):
    def take(self, action):
        return self.move(action), 0, False


def planned(env, out):
    return wayfold.train(env, numbering, policy="plan", out=out)


@pytest.mark.parametrize(
    ("env", "optimum"),
    [
        (TMaze, 1),
        slow(Pulsing, 103),
        slow(partial(TMaze, length=25, horizon=100, lure=0.1), 1),
        slow(TimedDoor, 1),
        slow(UnjudgedCue, 1),
        slow(partial(UnjudgedCue, slip=0.1), 0.85),
    ],
)
def test_a_hidden_state_gives_the_optimum_or_an_error_and_keeps_the_encoder(env, optimum, tmp_path):
    try:
        outcome = planned(env, tmp_path)["return"] >= optimum
    except wayfold.WayfoldError as error:
        outcome = "`policy='dqn'`" in str(error)
    assert outcome
    assert wayfold.load(tmp_path).encoder.task_count == 2


@pytest.mark.parametrize(
    ("env", "optimum"), [(FadingPrize, 0.9), slow(FarFarm, 8), slow(NoisyPrize, 0.5)]
)
def test_a_plan_that_can_be_optimal_is_not_refused(env, optimum, tmp_path):
    assert planned(env, tmp_path)["return"] == pytest.approx(optimum, abs=0.05)


@pytest.mark.slow
def test_a_deck_that_runs_out_is_no_reason_to_refuse(tmp_path):
    first = wayfold.Expert.from_task(lambda one: [one.observations[0]] * len(one.observations))
    env = "popgym.envs:popgym-RepeatFirstEasy-v0"
    assert wayfold.train(env, first, policy="plan", out=tmp_path)["return"] == pytest.approx(1)


@pytest.mark.slow
def test_a_plan_that_found_no_reward_is_refused(tmp_path):
    with pytest.raises(wayfold.WayfoldError, match=r"no reward was found.*dqn"):
        planned(Barren, tmp_path)
