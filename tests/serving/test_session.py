import math
import time
from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest
from gymnasium.wrappers import TransformReward

from wayfold import Expert
from wayfold.algorithms.episodes import Rollout
from wayfold.envs.experts import naming
from wayfold.envs.factory import EnvSource
from wayfold.experts.client import ComputeRewards, FindMemory, HasReward, JudgeRollouts, SampleBatch
from wayfold.experts.reward import RewardQuery
from wayfold.experts.worker import ExpertWorker, expert_fingerprint
from wayfold.serving.messages import MessageFormat, OpenSession, Refusal
from wayfold.serving.session import CallTimer, Session, SessionSettings

SOURCE = EnvSource.of("wayfold/Grid-v0", {"size": (3, 1), "targets": [(0, 0), (2, 0)]}, 20)
ENV = SOURCE.make()
SPACES = ENV.observation_space, ENV.action_space
FORMAT = MessageFormat(SPACES)
OPEN = OpenSession([5], 20, [*map(repr, SPACES)])


class Learner:
    """Talks to a session in this process, and keeps all that it is sent."""

    def __init__(self, expert, source=SOURCE, shares=False, least=0.0, key=b"key", opening=OPEN):
        self.session = Session(SessionSettings(expert, source, shares, least, 0, key))
        self.received, self.notes = [], []
        self.fingerprint = self.ask(opening)

    def ask(self, request):
        reply, note = self.session.answer(FORMAT.write_request(request))
        self.received.append(reply)
        self.notes.append(note)
        return FORMAT.read_reply(request, reply)


def played(seed, actions):
    rollout = Rollout.begin(ENV, seed)
    for action in actions:
        rollout.step(ENV, action)
    return rollout


def door_after_key(door, otherwise):
    def reward(seen):
        return door if seen[-1][0] == 2 and any(x == 0 for x, _ in seen) else otherwise

    return Expert.from_reward(reward)


def test_a_session_answers_as_an_actor_would():
    learner = Learner(naming)
    worker = ExpertWorker.with_simulator(naming, SOURCE.make(), np.random.default_rng([5]))
    first, second = ([played(seed, [3, 3, 1, 1])] for seed in range(2))
    for request in SampleBatch(400, True), JudgeRollouts(first, False), JudgeRollouts(second, True):
        np.testing.assert_equal(vars(learner.ask(request)), vars(worker.answer(request)))
    assert [note["steps"] for note in learner.notes[2:]] == [5, 5]  # Each step counts once.
    assert b"stage" not in b"".join(learner.received)


def test_rewards_with_the_same_ties_give_the_same_bytes():
    learners = [Learner(door_after_key(*values)) for values in ((1, 0), (-7.5, 3))]
    for learner in learners:
        assert learner.ask(SampleBatch(400, explore=True)).group_count == 2
        learner.ask(JudgeRollouts([played(0, [3, 3, 1, 1])], append=False))
    assert learners[0].received[1:] == learners[1].received[1:]


def test_observed_rewards_are_those_of_the_owners_environment():
    def learner_of(scale):
        source = replace(
            SOURCE, factory=lambda: TransformReward(SOURCE.make(), lambda r: scale * r)
        )
        learner = Learner(Expert.from_observed_rewards(), source)
        assert learner.ask(FindMemory()) == "memory"
        (rollout := played(0, [3, 3, 1, 1])).rewards.clear()
        assert learner.ask(JudgeRollouts([rollout], append=False)).group_count == 2
        learner.ask(SampleBatch(400, explore=True))
        return learner

    assert learner_of(1).received == learner_of(-30).received


def test_the_fingerprint_shows_a_change_but_confirms_no_guess():
    one, other = door_after_key(1, 0), door_after_key(2, 0)
    fingerprint = Learner(one).fingerprint
    assert fingerprint == Learner(one).fingerprint != Learner(other).fingerprint
    assert fingerprint not in (Learner(one, key=b"guess").fingerprint, expert_fingerprint(one))


def test_rewards_leave_only_if_they_are_shared():
    request = ComputeRewards([RewardQuery([(1, 0), (0, 0), (2, 0)], [3, 1], 0)])
    sharing, keeping = (Learner(door_after_key(4, -1), shares=shares) for shares in (True, False))
    assert (sharing.ask(HasReward()), keeping.ask(HasReward())) == (True, False)
    assert sharing.ask(request)[0].tolist() == [-1, 4]
    with pytest.raises(Refusal, match="shares no rewards"):
        keeping.ask(request)


def test_an_episode_that_the_owners_environment_does_not_repeat_is_not_judged():
    made_up = played(0, [3, 3, 1])
    made_up.episode.observations[-1] = np.array([2, 0])
    batch = Learner(naming).ask(JudgeRollouts([played(1, [1]), made_up], append=False))
    assert batch.groups.tolist() == [-1] * 6


def test_other_spaces_are_named():
    opening = OpenSession([0], 20, [repr(gym.spaces.MultiDiscrete([5, 5])), OPEN.spaces[1]])
    with pytest.raises(Refusal, match=r"observations MultiDiscrete\(\[3 1\]\), .*\(\[5 5\]\)"):
        Learner(naming, opening=opening)
    with pytest.raises(Refusal, match="out of turn"):
        Learner(naming, opening=HasReward())


@pytest.mark.parametrize(("cost", "charged"), [(0.2, 1), (0.9, 1), (1.1, 2), (2.5, 4), (3.9, 4)])
def test_calls_are_charged_a_power_of_two(cost, charged, monkeypatch):
    now = [0.0]
    monkeypatch.setattr(time, "perf_counter", lambda: now[0])
    monkeypatch.setattr(time, "sleep", lambda seconds: now.append(now.pop() + seconds))
    timer = CallTimer(least=1.0, beat=lambda: None)
    call = timer.timed(time.sleep, steps=lambda _: 1)
    for _ in range(10):
        call(cost)
    timer.hold_back()
    timer.hold_back()  # The calls are charged once.
    assert math.isclose(now[0], 10 * charged)


def test_a_reply_is_held_back():
    learner, began = Learner(naming, least=0.01), time.perf_counter()
    learner.ask(JudgeRollouts([played(0, [1] * 9)], append=False))
    assert time.perf_counter() - began >= 10 * 0.01
