"""How well can a learner tell which of two known reward functions an owner's server holds?

python benchmarks/curious_learner.py same-ties --trials 200
python benchmarks/curious_learner.py other-ties other-machine slower-code noisy --trials 20

The learner has the code of both candidates, chooses the seed, and practises on servers of its own.
In each trial a coin gives the owner one candidate, and the learner has every byte of every reply.
Sessions run in this process. Their clock is the processor's, with waits added and not slept, so the
learner times each reply with no noise from a network or from other programs.
"""

import argparse
import math
import time
from dataclasses import dataclass, replace
from functools import cache, partial

import numpy as np
from scipy.stats import binomtest
from sklearn.ensemble import RandomForestClassifier

from wayfold import Expert
from wayfold.algorithms.episodes import Rollout
from wayfold.envs.factory import EnvSource
from wayfold.envs.task_grid import TaskGrid, unchanging_tasks
from wayfold.experts.client import FindMemory, JudgeRollouts, SampleBatch
from wayfold.rewards.options import ServeOptions
from wayfold.serving import session
from wayfold.serving.messages import MessageFormat, OpenSession

SIZE, EPISODE_STEPS, BATCH_STEPS = 3, 15, 500
SEEDS = 5


@dataclass(frozen=True)
class Candidate:
    """The reward for going to two targets in turn, as a function of the distance to the next."""

    by_distance: object
    targets: tuple = ((0, 0), (2, 2))
    busy_work: int = 0
    noise: float = 0.0
    """The standard deviation of what the environment adds to it."""

    def value(self, task, cell):
        sum(range(self.busy_work))
        return float(self.by_distance(math.dist(cell, self.targets[task])))

    def reward(self, seen):
        task = 0
        for cell in np.asarray(seen)[1:-1].tolist():
            task ^= tuple(cell) == self.targets[task]
        return self.value(task, seen[-1])

    def judge(self, episode):
        """It names each task by a reward, so any leak of the names would show."""
        return [(info["task"], self.value(info["task"], (1, 0))) for info in episode.infos]


class OwnersGrid(TaskGrid):
    def __init__(self, candidate):
        successor = unchanging_tasks(2, SIZE, SIZE)
        for task, target in enumerate(candidate.targets):
            successor[task, *target] = 1 - task
        super().__init__(successor=successor, rewards=np.zeros(successor.shape))
        self.candidate = candidate

    def step(self, action):
        task, (cell, _, *rest) = self._task, super().step(action)
        noise = self.np_random.normal(0, self.candidate.noise)
        return cell, self.candidate.value(task, cell) + noise, *rest


DENSE = Candidate(lambda distance: math.exp(-distance))
WAVY = Candidate(lambda distance: 40 * math.cos(2 * distance) - 9, busy_work=200)
"""It has the ties of DENSE, with other values, signs and order, and code that takes longer."""
PAIRS = {
    "same-ties": (DENSE, WAVY),
    "other-ties": (DENSE, Candidate(lambda distance: distance == 0)),
    "other-machine": (DENSE, replace(DENSE, targets=((0, 0), (2, 0)))),
    "slower-code": (DENSE, replace(DENSE, busy_work=20_000)),
    "noisy": (replace(DENSE, noise=0.05), replace(WAVY, noise=0.05)),
}
KINDS = {
    "judge": lambda candidate: Expert.from_task(candidate.judge),
    "reward function": lambda candidate: Expert.from_reward(candidate.reward),
    "observed rewards": lambda _: Expert.from_observed_rewards(),
}


class ProcessorClock:
    """Stands in for the module `time` in a session."""

    waited = 0.0

    def perf_counter(self):
        return time.process_time() + self.waited

    def sleep(self, seconds):
        self.waited += seconds


CLOCK = session.time = ProcessorClock()


@dataclass
class Transcript:
    """What the learner has after one session, and what it would have with less protection."""

    fingerprint: str
    episodes: bytes
    replies: bytes
    seconds: list
    seconds_without_delay: list
    rewards: list


@cache
def source_of(candidate):
    return EnvSource.of(partial(OwnersGrid, candidate), {}, EPISODE_STEPS)


def converse(kind, candidate, seed, key, least):
    """Hold a session with an exploring batch, a random one, and the learner's own episodes."""
    env, rng = source_of(candidate).make(), np.random.default_rng(seed)
    rollouts = [Rollout.begin(env, number) for number in range(4)]
    for rollout in rollouts:
        while not rollout.ended:
            rollout.step(env, int(rng.integers(env.action_space.n)))
    spaces = env.observation_space, env.action_space
    wire = MessageFormat(spaces)
    requests = [
        OpenSession([seed], EPISODE_STEPS, [*map(repr, spaces)]),
        FindMemory(),
        SampleBatch(BATCH_STEPS, explore=True),
        SampleBatch(BATCH_STEPS, explore=False),
        JudgeRollouts(rollouts, append=False),
    ]
    expert = KINDS[kind](candidate)
    owner = session.Session(
        session.SessionSettings(expert, source_of(candidate), False, least, 0, key)
    )
    replies, readings = [], []
    for message in map(wire.write_request, requests):
        before = CLOCK.perf_counter(), time.process_time()
        replies.append(owner.answer(message)[0])
        readings.append(np.subtract((CLOCK.perf_counter(), time.process_time()), before))
    fingerprint, _, *batches = map(wire.read_reply, requests, replies)
    episodes = b"".join(batch.rows(with_actions=True).tobytes() for batch in batches)
    seconds = np.transpose(readings).tolist()
    return Transcript(fingerprint, episodes, b"".join(replies[1:]), *seconds, rollouts[0].rewards)


def attack(kind, candidates, trials, repeats, least):
    """Return how many trials each attack gets right."""
    rng = np.random.default_rng(0)
    converse(kind, DENSE, 0, b"warming up", least)
    practice = [
        (seed, truth, converse(kind, candidates[truth], seed, b"the learner's own", least))
        for _ in range(repeats)
        for seed in range(SEEDS)
        for truth in rng.permutation(2)
    ]
    truths, seeds = rng.integers(2, size=trials), np.arange(trials) % SEEDS
    observed = [
        (seed, converse(kind, candidates[truth], int(seed), rng.bytes(32), least))
        for seed, truth in zip(seeds, truths, strict=True)
    ]

    def by_matching(part):
        """Name the one candidate that gave the same bytes in practice, or -1."""
        known = {}
        for seed, truth, transcript in practice:
            known.setdefault((seed, repr(getattr(transcript, part))), set()).add(truth)
        found = (known.get((seed, repr(getattr(each, part))), ()) for seed, each in observed)
        return np.array([min(truths) if len(truths) == 1 else -1 for truths in found])

    def by_timing(part):
        """A forest on each reply's time, as a share of what is usual under that seed."""
        times = np.array([getattr(transcript, part) for *_, transcript in practice])
        usual = [np.median(times[[s == seed for s, *_ in practice]], 0) for seed in range(SEEDS)]
        features = [row / usual[seed] for row, (seed, *_) in zip(times, practice, strict=True)]
        forest = RandomForestClassifier(random_state=0).fit(features, [t for _, t, _ in practice])
        return forest.predict([getattr(each, part) / usual[seed] for seed, each in observed])

    def first_of(*guesses):
        return np.array(
            [next(guess for guess in row if guess >= 0) for row in zip(*guesses, strict=True)]
        )

    coin, timing = rng.integers(2, size=trials), by_timing("seconds")
    guesses = {
        "episodes": first_of(by_matching("episodes"), coin),
        "batches": first_of(by_matching("replies"), coin),
        "timing": timing,
        "everything": first_of(by_matching("replies"), by_matching("fingerprint"), timing),
        "timing, with no delay": by_timing("seconds_without_delay"),
        "handed the rewards": first_of(by_matching("rewards"), timing),
    }
    return {name: int((guess == truths).sum()) for name, guess in guesses.items()}


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("pairs", nargs="+", choices=list(PAIRS))
    parser.add_argument("--kinds", nargs="+", choices=list(KINDS), default=list(KINDS))
    parser.add_argument("--trials", type=int, default=200)
    parser.add_argument("--practice", type=int, default=4, help="for each seed and candidate")
    default = ServeOptions.model_fields["min_step_seconds"].default
    parser.add_argument("--min-step-seconds", type=float, default=default)
    arguments = parser.parse_args()
    for pair in arguments.pairs:
        for kind in arguments.kinds:
            print(f"{pair}, {kind}: right in {arguments.trials} trials")
            effort = arguments.trials, arguments.practice
            counts = attack(kind, PAIRS[pair], *effort, arguments.min_step_seconds)
            for name, right in counts.items():
                chance = binomtest(right, arguments.trials, alternative="greater").pvalue
                print(f"  {name}: {right} (p = {chance:.2g})", flush=True)


if __name__ == "__main__":
    main()
