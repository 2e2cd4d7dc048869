"""Working out tasks from a reward function alone, by active automata learning.

Two prefixes of an episode share a task when every continuation earns the same rewards
(Myhill-Nerode). `RewardMachineLearner` keeps its hypothesis in a discrimination tree (Kearns and
Vazirani, 1994), and looks for counterexamples by calling the function on random sequences, which
are called probes. `probes.py` makes those, and explains letters and words.
"""

import inspect
import math
from collections import defaultdict
from collections.abc import Callable, Hashable, Iterator, Sequence
from dataclasses import dataclass
from itertools import chain, islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.automata.discrimination_tree import DiscriminationTree, Word
from ..algorithms.batches import MAX_TASKS
from ..algorithms.episodes import Episode, Rollout
from ..core.errors import WayfoldError, blame_expert, public_type
from .probes import Probes, SeenSteps

MAX_CALLS = 100_000
CALLS_PER_STEP = 50
"""With a large alphabet, each step that is seen adds this many to the limit on calls."""
MAX_DEPTH = 64
"""If a task lies more switches than this from the reset, the reward is taken to be counting."""
MIN_PROBES, PROBES_PER_LETTER = 1_000, 6
"""The hypothesis is accepted after this many probes in a row without a counterexample."""
MIN_SAMPLES = 20
"""With a large alphabet, it is accepted after this many samples of letters in a row."""
MAX_SCAN_LENGTH, SCAN_LENGTH_PER_STEP = 100_000_000, 3_000
SINGLE_TASK_FACTOR = 3
"""A hypothesis with only one task must pass this many times as many probes or samples."""
_STEPS_PER_SAMPLE, _PROBES_PER_SAMPLE, _REAL_LETTERS_PER_SAMPLE = 3_000, 150, 10_000
_RARE_REWARDS = 4
_MAX_CACHED_REWARDS = 1_000_000
_REAL_PREFIXES_PER_UPDATE = 100
_CHECK_DETERMINISM_EVERY = 8


class RewardQuery(NamedTuple):
    """An episode so far. It asks for the rewards of the actions from number `first` on."""

    observations: list[Any]
    actions: list[Any]
    first: int


@dataclass(frozen=True)
class Reward:
    """An expert's private reward function, with its return values checked."""

    function: Callable[..., float]
    takes_actions: bool
    max_calls: int
    """The limit for working out the tasks. Calls that reward a policy are not counted."""

    def __call__(self, observations: Sequence[Any], actions: Sequence[Any]) -> float:
        """Return the reward for the last of T + 1 observations, which T actions led to."""
        given = [list(observations), list(actions)] if self.takes_actions else [list(observations)]
        try:
            value = self.function(*given)
        except (Exception, SystemExit) as error:
            remedy = (
                "It must accept any sequence of observations, also one that no episode could "
                "hold. Fix it, or use Expert.from_task."
            )
            raise blame_expert("Its reward function", error, remedy) from error
        value = value[()] if isinstance(value, np.ndarray) else value
        # The value is private, so the message names only its kind.
        if not isinstance(value, Real | np.bool_) or not math.isfinite(value):
            kind = "NaN or infinity" if isinstance(value, Real) else f"a {public_type(value)}"
            raise WayfoldError(
                f"Its reward function returned {kind}. Return one finite number, for the last "
                "of the observations."
            )
        return float(value)

    def answer(self, query: RewardQuery) -> np.ndarray:
        """Return the rewards that the query asks for, shape (len(actions) - first,)."""
        ends = range(query.first + 1, len(query.observations))
        return np.array([self(query.observations[: end + 1], query.actions[:end]) for end in ends])


def asks_for_actions(function: Callable[..., float]) -> bool:
    """Return whether the function's second argument is required, or is called `actions`."""
    try:
        _, second, *_ = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    by_position = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
    return by_position and (second.default is second.empty or second.name == "actions")


class RewardMachineLearner:
    """Learns the minimal automaton of a reward function. Its states are the tasks.

    The alphabet is the steps seen so far, so tasks may split as more episodes come in. A letter
    that is new costs a few short calls, which sort it down the tree. So real numbers need no bins.
    """

    def __init__(self, reward: Reward, rng: np.random.Generator) -> None:
        self.calls = 0
        self._reward = reward
        self._alphabet = SeenSteps(with_actions=reward.takes_actions)
        self._cache: dict[int, float] = {}
        """Rewards by the hash of the word, since words run to thousands of letters."""
        self._tree = DiscriminationTree(self._cached_reward, self._check_growth)
        self._probes = Probes(self._alphabet, self._tree, rng)
        self._known_letters = self._passed_probes = self._passed_samples = self._steps = 0

    @property
    def task_count(self) -> int:
        return len(self._tree.access_words)

    def tasks(self, episode: Episode) -> list[Hashable]:
        """Return the task at each observation, under the current hypothesis."""
        return [*self._tree.run(self._alphabet.word(episode))]

    def update(self, rollouts: Sequence[Rollout]) -> None:
        """Extend the alphabet with new rollouts, and probe in proportion to their steps."""
        alphabet = self._alphabet
        words = [alphabet.word(rollout.episode) for rollout in rollouts]
        for word, rollout in zip(words, rollouts, strict=True):
            alphabet.is_nonterminal |= dict.fromkeys(word[1 : len(word) - rollout.terminated], True)
        if not (words and alphabet.is_nonterminal):
            return
        self._steps += (steps := sum(map(len, words)))
        for prefix in islice(_notable_prefixes(words, rollouts), _REAL_PREFIXES_PER_UPDATE):
            self._refine(prefix)
        if not alphabet.is_small:
            more = min(math.ceil(steps / _STEPS_PER_SAMPLE), MIN_SAMPLES)
            self._probe_samples(words, max(MIN_SAMPLES, self._passed_samples + more))
            return
        if self._known_letters < len(alphabet):
            self._known_letters, self._passed_probes = len(alphabet), 0
        effort = max(3 * len(alphabet.is_nonterminal), steps)
        self._probe(words, min(self._required_probes, self._passed_probes + effort))

    def finish(self, rollouts: Sequence[Rollout]) -> None:
        """Run the probes that `update` put off. Call it when no more rollouts are coming."""
        if rollouts and self._alphabet.is_nonterminal:
            words = [self._alphabet.word(rollout.episode) for rollout in rollouts]
            if self._alphabet.is_small:
                self._probe(words, self._required_probes * self._probe_factor)
            else:
                self._probe_samples(words, MIN_SAMPLES * self._probe_factor)

    @property
    def _required_probes(self) -> int:
        return MIN_PROBES + PROBES_PER_LETTER * len(self._alphabet.is_nonterminal)

    @property
    def _probe_factor(self) -> int:
        return 1 if self.task_count > 1 else SINGLE_TASK_FACTOR

    def _probe(self, real_words: list[Word], goal: int) -> None:
        """Probe with the whole alphabet, until `goal` probes in a row agree with the hypothesis."""
        probes = self._probes.over([*self._alphabet.is_nonterminal], real_words)
        while self._passed_probes < goal:
            self._passed_probes = 0 if self._refine(next(probes)) else self._passed_probes + 1

    def _probe_samples(self, real_words: list[Word], goal: int) -> None:
        """Probe a large alphabet, until `goal` samples of it in a row give no counterexample."""
        probes = self._probes
        self._tree.run(real_words[0][:1])  # Probes start from the tasks, so there must be one.
        while self._passed_samples < goal:
            notable = self._rarely_rewarded_letters()
            letters = probes.sample_letters(real_words, notable)
            rewarded = [*notable, *(word[-1] for word in probes.counterexamples)]
            lasts = [probes.pick(rewarded) for _ in rewarded[:2]]
            words = chain(
                probes.real_prefixes(real_words, _REAL_LETTERS_PER_SAMPLE),
                islice(probes.over(letters, real_words), _PROBES_PER_SAMPLE),
                probes.after_all_discrete(lasts, both_ways=bool(self._passed_samples % 2)),
                probes.scan(self._max_scan_length) if self._passed_samples + 1 == goal else [],
            )
            self._passed_samples += 1
            if any(map(self._refine, words)):
                self._passed_samples, goal = 0, MIN_SAMPLES

    def _rarely_rewarded_letters(self) -> list[int]:
        """Return the discrete letters with the rarest rewards under a random task.

        Whether such a letter is rewarded most likely depends on what came before it.
        """
        prefix, by_reward = self._probes.pick(self._tree.access_words), defaultdict(list)
        for letter in self._alphabet.discrete:
            by_reward[self._cached_reward((*prefix, letter))].append(letter)
        rarest = sorted(by_reward.values(), key=len)[:-1][:_RARE_REWARDS]
        return [*map(self._probes.pick, rarest)]

    @property
    def _max_scan_length(self) -> int:
        """How many letters the scans may take in all. They matter most while no task is known."""
        if self.task_count > 1:
            return MAX_SCAN_LENGTH // 10
        return min(MAX_SCAN_LENGTH, SCAN_LENGTH_PER_STEP * self._steps)

    def _refine(self, word: Word) -> bool:
        """Split tasks until the hypothesis predicts the word. Returns whether any split."""
        has_split = False
        while len(word) > 1 and self._tree.is_counterexample(word):
            has_split, counterexample = True, self._shrink(word)
            self._check_determinism(counterexample)
            self._probes.counterexamples.append(counterexample)
            self._tree.split(counterexample)
        return has_split

    def _shrink(self, word: Word) -> Word:
        """Delete ever shorter runs of letters, as long as the word remains a counterexample."""
        length = len(word) - 2
        while length:
            start = 1
            while start + length < len(word):
                if self._tree.is_counterexample(shorter := word[:start] + word[start + length :]):
                    word = shorter
                else:
                    start += length
            length = min(length // 2, len(word) - 2)
        return word

    def _cached_reward(self, word: Word) -> float:
        if (key := hash(word)) not in self._cache:
            if len(self._cache) == _MAX_CACHED_REWARDS:
                self._cache.clear()
            # Rounded, since sums in another order differ in their last digits.
            self._cache[key] = float(f"{self._call_reward(word):.9g}")
            if len(self._cache) % _CHECK_DETERMINISM_EVERY == 1:
                self._check_determinism(word)
        return self._cache[key]

    def _call_reward(self, word: Word) -> float:
        self.calls += 1
        alphabet, limit = self._alphabet, self._reward.max_calls
        if self.calls > limit and not alphabet.is_small:
            limit += CALLS_PER_STEP * max(self._steps, len(alphabet))
        if self.calls > limit:
            raise _not_converged(f"{limit:,} calls")
        acted = word[1:] if self._reward.takes_actions else ()
        actions = [*map(alphabet.actions.__getitem__, acted)]
        return self._reward([*map(alphabet.observations.__getitem__, word)], actions)

    def _check_determinism(self, word: Word) -> None:
        if self._call_reward(word) != self._call_reward(word):
            raise WayfoldError(
                "Its reward function gave two answers for one sequence, so it is random or keeps "
                "a state of its own. Make it deterministic, or use Expert.from_task."
            )

    def _check_growth(self, access_word: Word) -> None:
        if len(access_word) > MAX_DEPTH + 1 or self.task_count > MAX_TASKS:
            raise _not_converged(f"{MAX_TASKS:,} tasks and {MAX_DEPTH} switches from the reset")


def _notable_prefixes(words: list[Word], rollouts: Sequence[Rollout]) -> Iterator[Word]:
    """Yield up to three real prefixes for each reward or ending that was seen, rarest first."""
    by_outcome: dict[Hashable, list[tuple[Word, int]]] = {}
    for word, rollout in zip(words, rollouts, strict=True):
        for step, reward in enumerate(rollout.rewards, 1):
            ending = word[step] if rollout.terminated and step == rollout.steps else None
            by_outcome.setdefault((reward, ending), []).append((word, step))
    for steps in sorted(by_outcome.values(), key=len):
        for word, step in steps[:: math.ceil(len(steps) / 3)]:
            yield word[: step + 1]


def _not_converged(budget: str) -> WayfoldError:
    return WayfoldError(
        f"The tasks of its reward function did not settle within {budget}. It may count without "
        "end, depend on the clock, or depend on the exact value of an earlier observation. Take "
        "that out of it, or use Expert.from_task."
    )
