from functools import partial

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces
from gymnasium.wrappers import TimeLimit, TransformReward

from wayfold.algorithms.automata.agreement import agreement
from wayfold.algorithms.encoder.inputs import layout_for
from wayfold.algorithms.episodes import Rollout
from wayfold.envs.experts import observed
from wayfold.envs.grid import ReferenceGrid
from wayfold.experts.client import FindMemory, SampleBatch
from wayfold.experts.experience import Experience
from wayfold.experts.worker import ExpertWorker


def small_grid():
    return TimeLimit(ReferenceGrid(size=4, targets=[(0, 0), (3, 3), (0, 3)], reward="sparse"), 50)


class RingRoad(gym.Env):
    """Ring the bell at stops 2, 6 and 4 in turn. The weather is drawn at the reset, and is idle."""

    observation_space = spaces.Dict(stop=spaces.Discrete(8), weather=spaces.Discrete(4))
    action_space = spaces.Discrete(3)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.stop, self.task, self.weather = 0, 0, int(self.np_random.integers(4))
        return {"stop": self.stop, "weather": self.weather}, {"task": 0}

    def step(self, action):
        is_right = action == 2 and self.stop == (2, 6, 4)[self.task]
        is_done = is_right and self.task == 2
        self.task += is_right and not is_done
        self.stop = (self.stop + (-1, 1, 0)[action]) % 8
        observation = {"stop": self.stop, "weather": self.weather}
        return observation, 10 if is_done else -0.1, is_done, False, {"task": self.task}


class Porter(gym.Env):
    """Pick up at one end of a corridor and drop off at the other, while a battery runs down."""

    observation_space, action_space = spaces.Box(0, 4, (2,)), spaces.Discrete(4)

    def __init__(self, least_charge=1.0):
        self.least_charge = least_charge

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.is_loaded = 2, False
        self.charge = self.np_random.uniform(self.least_charge, 1)
        return np.array([self.place, self.charge], "f4"), {"task": 0}

    def step(self, action):
        delivers = self.is_loaded and (action, self.place) == (3, 4)
        self.is_loaded = (self.is_loaded or (action, self.place) == (2, 0)) and not delivers
        self.place = min(max(self.place + (-1, 1, 0, 0)[action], 0), 4)
        self.charge -= 0.01
        observation = np.array([self.place, self.charge], "f4")
        return observation, float(delivers), False, False, {"task": int(self.is_loaded)}


class NightShift(Porter):
    """The reward depends on the place and the battery, which are both in view."""

    def step(self, action):
        observation, _, *rest = super().step(action)
        return observation, float(self.place == (0 if self.charge > 0.825 else 4)), *rest


class Rover(Porter):
    """Only moves drain the battery. It can be charged in the middle, and must not run out."""

    def step(self, action):
        place, charge = self.place, self.charge
        _, reward, _, _, info = super().step(action)
        charge = round(charge - 0.05 * (self.place != place), 2)
        self.charge = 1.0 if (action, place) == (2, 2) else charge
        is_empty = self.charge == 0
        return np.array([self.place, self.charge], "f4"), reward - is_empty, is_empty, False, info


class Haulier(Porter):
    """Each move costs fuel, at a price that is in view in place of the battery."""

    def step(self, action):
        cost = 0.1 * self.charge * (action < 2)
        observation, reward, *rest = super().step(action)
        observation[1] = self.charge = self.np_random.random()
        return observation, reward - cost, *rest


class Greenhouse(Porter):
    """A temperature that drifts, and changes nothing, is in view in place of the battery."""

    def step(self, action):
        self.charge += 0.01 + self.np_random.normal(0, 0.05)
        return super().step(action)


class Postman(gym.Env):
    """Pick up at one end, and drop off at an address that is in view, as the time left is."""

    observation_space, action_space = spaces.Box(0, 50, (3,)), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.address, self.left = 2, self.np_random.integers(2, 7), 50
        self.is_loaded = False
        return np.array([self.place, self.address, self.left], "f4"), {"task": 0}

    def step(self, action):
        delivers = self.is_loaded and (action, self.place) == (3, self.address)
        self.is_loaded = (self.is_loaded or (action, self.place) == (2, 0)) and not delivers
        self.place, self.left = min(max(self.place + (-1, 1, 0, 0)[action], 0), 6), self.left - 1
        observation = np.array([self.place, self.address, self.left], "f4")
        return observation, float(delivers), False, not self.left, {"task": int(self.is_loaded)}


class KeyAndDoor(gym.Env):
    """Pick up a key in one corner and reach the door in another, for less the longer it takes."""

    observation_space, action_space = spaces.Box(0, 60, (3,)), spaces.Discrete(5)

    def __init__(self, shows_time):
        self.shows_time = shows_time

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time, self.has_key = (1, 1), 0, False
        return np.array([*self.place, 0], "f4"), {"task": 0}

    def step(self, action):
        move = [(1, 0), (-1, 0), (0, 1), (0, -1), (0, 0)][action]
        self.place, self.time = tuple(np.add(self.place, move).clip(0, 3)), self.time + 1
        self.has_key |= (action, self.place) == (4, (0, 3))
        is_done = self.has_key and self.place == (3, 0)
        observation = np.array([*self.place, self.time * self.shows_time], "f4")
        reward = is_done * (1 - 0.9 * self.time / 60)
        return observation, reward, is_done, self.time == 60, {"task": int(self.has_key)}


class Conveyor(gym.Env):
    """The position rises at every step. A cue at the start says what to choose at position 13."""

    observation_space, action_space = spaces.Box(0, 20, (2,)), spaces.Discrete(2)

    def __init__(self, holds_cue):
        self.holds_cue = holds_cue

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.cue = 0, int(self.np_random.integers(2))
        return np.array([0, 1 + self.cue], "f4"), {"task": self.cue}

    def step(self, action):
        reward = (self.place == 13) * (1 if action == self.cue else -1)
        self.place += 1
        observation = np.array([self.place, (1 + self.cue) * self.holds_cue], "f4")
        return observation, reward, self.place == 20, False, {"task": self.cue}


class Pump(gym.Env):
    """It runs for four steps after a service or a reset. The observation is idle."""

    observation_space, action_space = spaces.Discrete(3), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.wear = 0
        return int(self.np_random.integers(3)), {"task": 0}

    def step(self, action):
        reward = -0.5 if action else float(self.wear < 4)
        self.wear = 0 if action else min(self.wear + 1, 4)
        return int(self.np_random.integers(3)), reward, False, False, {"task": self.wear}


class LockedDoor(gym.Env):
    """A door in a corridor opens only for the key at one end. The other end always pays."""

    observation_space, action_space = spaces.Discrete(8), spaces.Discrete(2)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.has_key = 3, False
        return self.place, {"task": 0}

    def is_open(self):
        return self.has_key

    def step(self, action):
        self.place = min(max(self.place + 2 * action - 1, 0), 7 if self.is_open() else 4)
        self.has_key |= self.place == 0
        return self.place, float(self.place == 7), self.place == 7, False, {"task": self.has_key}


class StickyDoor(LockedDoor):
    """The door opens by chance."""

    def is_open(self):
        return self.place > 4 or self.np_random.random() < 0.5


class Inspection(gym.Env):
    """Only the last step pays: a point for each of two corners that was visited."""

    observation_space, action_space = spaces.MultiDiscrete([3, 3]), spaces.Discrete(4)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.place, self.time, self.task = (1, 1), 0, 0
        return np.array(self.place), {"task": 0}

    def score(self):
        return self.task.bit_count()

    def step(self, action):
        move = [(1, 0), (-1, 0), (0, 1), (0, -1)][action]
        self.place, self.time = tuple(np.add(self.place, move).clip(0, 2)), self.time + 1
        self.task |= {(0, 0): 1, (2, 2): 2}.get(self.place, 0)
        is_over = self.time == 12
        return np.array(self.place), is_over * self.score(), is_over, False, {"task": self.task}


class Rendezvous(Inspection):
    """Only the place at the last step counts, so the time is all that there is to remember."""

    def score(self):
        return self.place[0]


class Curfew(Porter):
    """A delivery ends the episode, and running out of time is fined."""

    def step(self, action):
        observation, reward, _, _, info = super().step(action)
        observation[1], is_late = 0, self.charge < 0.805
        info["task"] |= bool(reward)  # Nothing follows a delivery, so it starts no new task.
        return observation, reward or -1.0 * is_late, bool(reward), is_late, info


def noisy(make):
    rng = np.random.default_rng(0)
    return TransformReward(make(), lambda reward: reward + rng.normal(0, 0.3))


def worker_in(env):
    return ExpertWorker.with_simulator(observed, env, np.random.default_rng(0))


def slow(make, name):
    return pytest.param(make, id=name, marks=pytest.mark.slow)


@pytest.mark.parametrize(
    "make",
    [
        small_grid,
        pytest.param(lambda: TimeLimit(RingRoad(), 60), id="an action that moves nothing"),
        pytest.param(lambda: TimeLimit(Porter(), 40), id="a clock"),
        pytest.param(lambda: TimeLimit(Porter(0.5), 40), id="a clock that never repeats"),
        pytest.param(partial(Conveyor, holds_cue=False), id="a position that looks like a clock"),
        pytest.param(partial(KeyAndDoor, shows_time=False), id="a shrinking reward"),
        pytest.param(lambda: TimeLimit(Pump(), 50), id="the steps since a service"),
        pytest.param(lambda: TimeLimit(Rover(), 60), id="a battery that moves drain"),
        slow(partial(KeyAndDoor, shows_time=True), "a shrinking reward and a clock"),
        pytest.param(lambda: TimeLimit(Haulier(0), 40), id="a running cost"),
        pytest.param(lambda: TimeLimit(Greenhouse(), 40), id="a reading that drifts"),
        pytest.param(lambda: TimeLimit(LockedDoor(), 30), id="a key that changes only a move"),
        pytest.param(Inspection, id="a score at the end"),
        pytest.param(Curfew, id="a fine at the time limit"),
        slow(Postman, "a goal in view"),
        slow(partial(noisy, small_grid), "noisy"),
        slow(partial(gym.make, "wayfold/Grid-v0", slip=0.1), "dense and slippery"),
        slow(partial(gym.make, "wayfold/Courier-v0"), "courier"),
        slow(partial(noisy, partial(gym.make, "wayfold/Courier-v0")), "noisy courier"),
        slow(partial(gym.make, "wayfold/Arena-v0"), "arena"),
    ],
)
def test_it_finds_the_true_tasks(make):
    worker = worker_in(make())
    rollouts = worker.collect(2_000, explore=True)
    true = np.array([info["task"] for rollout in rollouts for info in rollout.episode.infos])
    assert agreement(worker.judge(rollouts).groups, true).balanced > 0.99


@pytest.mark.parametrize("limit_terminates", [False, True])
def test_a_success_on_the_last_step_is_an_ending_like_any_other(limit_terminates):
    env, job, rollouts = RingRoad(), [1, 1, 2, 1, 1, 1, 1, 2, 0, 0, 2], []
    for actions in job, [2, *job], [2] * 12:
        rollouts.append(rollout := Rollout.begin(env, 0))
        for action in actions:
            rollout.step(env, action)
    rollouts[-1].terminated = limit_terminates
    experience = Experience(
        rollouts, (*map(layout_for, (env.observation_space, env.action_space)),)
    )
    assert np.flatnonzero(experience.endings).tolist() == [10, 22]


def test_its_batches_show_neither_the_values_of_the_rewards_nor_their_order():
    reversed_grid = TransformReward(small_grid(), lambda reward: 7 - 30 * reward)
    one, other = (
        worker_in(env).answer(SampleBatch(1_000, explore=True))
        for env in (small_grid(), reversed_grid)
    )
    assert one.group_count == 3
    for name, column in vars(one).items():
        np.testing.assert_array_equal(column, vars(other)[name])


@pytest.mark.parametrize(
    ("make", "finding"),
    [
        (partial(gym.make, "Taxi-v3"), "no memory"),
        pytest.param(partial(gym.make, "Pendulum-v1"), "no memory", marks=pytest.mark.slow),
        pytest.param(partial(gym.make, "CartPole-v1"), "constant", marks=pytest.mark.slow),
        pytest.param(
            partial(noisy, partial(gym.make, "Taxi-v3")), "unexplained", marks=pytest.mark.slow
        ),
    ],
    ids=["Taxi", "Pendulum", "CartPole", "noisy Taxi"],
)
def test_it_says_so_where_no_memory_helps(make, finding):
    assert worker_in(make()).answer(FindMemory()) == finding


@pytest.mark.parametrize("env", [TimeLimit(NightShift(), 40), Conveyor(holds_cue=True)])
def test_a_reward_that_reads_the_clock_needs_no_memory(env):
    assert worker_in(env).answer(FindMemory()) == "no memory"


def test_a_move_that_fails_by_chance_needs_no_memory():
    assert worker_in(TimeLimit(StickyDoor(), 30)).answer(FindMemory()) == "no memory"


def test_a_reward_that_depends_on_the_time_limit_alone_still_has_a_memory():
    assert worker_in(Rendezvous()).answer(FindMemory()) == "memory"


@pytest.mark.parametrize(
    ("unpaid", "finding"),
    [(0, "memory"), pytest.param(0.2, "partial memory", marks=pytest.mark.slow)],
)
def test_it_says_whether_the_memory_explains_every_reward(unpaid, finding):
    rng = np.random.default_rng(0)
    env = TransformReward(TimeLimit(Porter(), 40), lambda reward: reward * (rng.random() >= unpaid))
    assert worker_in(env).answer(FindMemory()) == finding
