"""Judges whose memory is too large for a table, or that the history only makes likely."""

import gymnasium as gym
import numpy as np
import pytest
from gymnasium import spaces

from wayfold import Expert, TaskAwareObservation, WayfoldError
from wayfold.storage.agents import encoder_from_tensors, encoder_to_tensors


class Draws(gym.Env):
    """Each observation is a fresh draw from the space."""

    action_space = spaces.Discrete(3, start=-1)

    def __init__(self, space, length=50):
        self.observation_space, self.length = space, length

    def reset(self, *, seed=None, options=None):
        self.observation_space.seed(seed)
        self.time = 0
        return self.observation_space.sample(), {}

    def step(self, action):
        self.time += 1
        return self.observation_space.sample(), 0.0, False, self.time == self.length, {}


def cards():
    return Draws(spaces.Discrete(5, start=10))


def judging(rule):
    """`rule` takes the observations and the actions so far."""

    def judge(episode):
        seen, actions = episode.observations, episode.actions
        return [rule(seen[: t + 1], actions[:t]) for t in range(len(seen))]

    return Expert.from_task(judge)


@pytest.fixture(scope="module")
def delay(learn):
    return learn(cards, judging(lambda seen, _: seen[-18] if len(seen) > 17 else "none"))


def test_a_judge_may_give_only_the_card_that_is_due(delay):
    encoder, accuracy = delay
    assert encoder.describe(0) == ["the observation 17 steps ago"]
    assert not encoder.uses_actions
    assert accuracy() == accuracy(Draws(spaces.Discrete(5, start=10), length=600)) == 1


def test_stepping_storing_and_the_wrapper_give_the_same_embedding(delay, random_episode):
    encoder = encoder_from_tensors(*encoder_to_tensors(delay[0]))
    observations, actions, _ = random_episode(cards())
    wrapped = TaskAwareObservation(cards(), encoder)
    rows = [wrapped.reset(seed=0)[0], *(wrapped.step(action)[0] for action in actions)]
    assert all(row in wrapped.observation_space for row in rows)
    np.testing.assert_array_equal(np.array(rows)[:, 5:], delay[0].embed(observations))


@pytest.mark.slow
def test_a_judge_may_also_spell_out_all_that_is_remembered(learn):
    encoder, accuracy = learn(cards, judging(lambda seen, _: tuple(seen[-3:])))
    assert len(encoder.describe(0)) == 3
    assert accuracy() > 0.999


@pytest.mark.slow
def test_it_remembers_real_numbers_and_actions(learn):
    def rule(seen, actions):
        return len(seen) > 4 and (seen[-5][1] > 0.3, actions[-2])

    encoder, accuracy = learn(lambda: Draws(spaces.Box(-1, 1, (2,))), judging(rule))
    assert {"the observation[1] 4 steps ago", "the action 1 step ago"} <= {*encoder.describe(0)}
    assert accuracy() > 0.99


def test_tasks_that_multiply_are_refused_at_the_first_batch(learn):
    judge = judging(lambda seen, _: hash(tuple(seen)) % 1_000)
    with pytest.raises(WayfoldError, match=r"multiply.*only what matters at each step"):
        learn(lambda: Draws(spaces.Discrete(5), length=20), judge, batch_steps=600)


class Rumours(gym.Env):
    """A hidden coin, and reports of it that are right three times in four."""

    observation_space, action_space = spaces.Discrete(2), spaces.Discrete(1)

    def reset(self, *, seed=None, options=None):
        super().reset(seed=seed)
        self.coin, self.time = int(self.np_random.integers(2)), -1
        observation, *_, info = self.step(0)
        return observation, info

    def step(self, action):
        self.time += 1
        report = self.coin ^ int(self.np_random.random() < 0.25)
        return report, 0.0, False, self.time == 7, {"task": self.coin}


@pytest.mark.slow
def test_where_the_history_gives_a_belief_the_embedding_holds_it(learn):
    encoder, _ = learn(Rumours)
    for reports, lead in ([1], 1), ([0, 1], 0), ([1, 0, 1, 1], 2), ([0, 0, 1, 0, 0], 3):
        assert encoder.embed(reports)[-1, :2].max() == pytest.approx(1 / (1 + 3**-lead), abs=0.04)
