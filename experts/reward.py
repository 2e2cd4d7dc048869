"""Working out tasks from a reward function alone, by active automata learning.

Two prefixes of an episode share a task when every continuation earns the same rewards
(Myhill-Nerode). `RewardMachineLearner` keeps its hypothesis in a discrimination tree (Kearns and
Vazirani, 1994), and looks for counterexamples by calling the function on random sequences, which
are called probes. A letter is a number that stands for one distinct step, and a word is a tuple of
letters that starts with a reset.
"""

import inspect
import math
from collections.abc import Callable, Hashable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import count, islice
from numbers import Real
from typing import Any, NamedTuple

import numpy as np

from ..algorithms.automata.discrimination_tree import DiscriminationTree, Word
from ..algorithms.batches import MAX_TASKS
from ..algorithms.episodes import Episode, Rollout
from ..core.errors import WayfoldError, blame_expert, public_type

MAX_CALLS = 100_000
MAX_LETTERS = 2_000
MAX_DEPTH = 64
"""If a task lies more switches than this from the reset, the reward is taken to be counting."""
MIN_PROBES, PROBES_PER_LETTER = 1_000, 6
"""The hypothesis is accepted after this many probes in a row without a counterexample."""
SINGLE_TASK_FACTOR = 3
"""A hypothesis with only one task must pass this many times as many."""
MAX_SHUFFLES = 10
_LETTERS_PER_PROBE = 2_500
"""A large alphabet gets fewer shuffles in each probe, or probing would take minutes."""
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

    The alphabet is the steps seen so far, so tasks may split as more episodes come in.
    """

    def __init__(self, reward: Reward, rng: np.random.Generator) -> None:
        self.calls = 0
        self._reward, self._rng = reward, rng
        self._letter_of: dict[Hashable, int] = {}
        self._observations: list[Any] = []
        self._actions: list[Any] = []
        self._resets: dict[int, None] = {}
        self._is_survivable: dict[int, bool] = {}
        """For each letter seen after a reset: whether an episode ever went on after it."""
        self._cache: dict[int, float] = {}
        """Rewards by the hash of the word, since words run to thousands of letters."""
        self._tree = DiscriminationTree(self._cached_reward, self._check_growth)
        self._known_letters = self._passed_probes = 0
        self._counterexamples: list[Word] = []

    @property
    def task_count(self) -> int:
        return len(self._tree.access_words)

    def tasks(self, episode: Episode) -> list[Hashable]:
        """Return the task at each observation, under the current hypothesis."""
        return [*self._tree.run(self._to_word(episode))]

    def update(self, rollouts: Sequence[Rollout]) -> None:
        """Extend the alphabet with new rollouts, and run about one probe for each step."""
        words = [self._to_word(rollout.episode) for rollout in rollouts]
        for word, rollout in zip(words, rollouts, strict=True):
            self._is_survivable |= dict.fromkeys(word[1 : len(word) - rollout.terminated], True)
        if not (words and self._is_survivable):
            return
        for prefix in islice(_notable_prefixes(words, rollouts), _REAL_PREFIXES_PER_UPDATE):
            self._refine(prefix)
        if self._known_letters < len(self._observations):
            self._known_letters, self._passed_probes = len(self._observations), 0
        effort = max(3 * len(self._is_survivable), sum(map(len, words)))
        self._probe(words, min(self._required_probes, self._passed_probes + effort))

    def finish(self, rollouts: Sequence[Rollout]) -> None:
        """Run the probes that `update` put off. Call it when no more rollouts are coming."""
        if rollouts and self._is_survivable:
            factor = 1 if self.task_count > 1 else SINGLE_TASK_FACTOR
            words = [self._to_word(rollout.episode) for rollout in rollouts]
            self._probe(words, self._required_probes * factor)

    @property
    def _required_probes(self) -> int:
        return MIN_PROBES + PROBES_PER_LETTER * len(self._is_survivable)

    def _probe(self, real_words: list[Word], goal: int) -> None:
        """Probe until `goal` probes in a row agree with the hypothesis."""
        probes = self._random_probes(real_words)
        while self._passed_probes < goal:
            self._passed_probes = 0 if self._refine(next(probes)) else self._passed_probes + 1

    def _refine(self, word: Word) -> bool:
        """Split tasks until the hypothesis predicts the word. Returns whether any split."""
        has_split = False
        while len(word) > 1 and self._tree.is_counterexample(word):
            has_split, counterexample = True, self._shrink(word)
            self._check_determinism(counterexample)
            self._counterexamples.append(counterexample)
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

    def _random_probes(self, real_words: list[Word]) -> Iterator[Word]:
        """Yield test words without end, taking turns among several kinds."""
        rng, resets = self._rng, list(self._resets)
        letters = rng.permutation(list(self._is_survivable))
        survivable = np.array([letter for letter in letters if self._is_survivable[letter]], int)
        depth = int(np.clip(_LETTERS_PER_PROBE // len(letters), 2, MAX_SHUFFLES))

        def pick(choices: Sequence[Any]) -> Any:
            return choices[int(rng.integers(len(choices)))]

        def opening() -> Word:
            return pick([(pick(resets),), pick(self._tree.access_words or [(pick(resets),)])])

        def after_shuffles(last: int, share: float) -> Word:
            """Shuffles of the other letters contain every short sequence, so they reach deep tasks.

            Keeping only a `share` of the letters gets past one that ends all reward. The first
            shuffles may contain `last` too.
            """
            kept = survivable[(rng.random(len(survivable)) < share) & (survivable != last)]
            shuffles = [np.append(kept, last)] * pick([0, 0, 1, 2])
            shuffles += [kept] * pick([2, depth, depth])
            return (*opening(), *np.concatenate([*map(rng.permutation, shuffles)]).tolist(), last)

        for turn in count():
            last = int(letters[turn % len(letters)])
            yield after_shuffles(last, pick([1, 1, 1, 0.8, 0.5]))
            # A suffix that has told some tasks apart often tells others apart too.
            suffix = pick([(last,), pick(self._tree.suffixes or [(last,)])])
            yield (*opening(), *rng.choice(letters, pick([1, 1, 2, 4, 16])).tolist(), *suffix)
            if self._counterexamples and turn % 2:
                yield after_shuffles(pick(self._counterexamples)[-1], pick([1, 0.5, 0.25]))
            elif self._counterexamples:
                relevant = [letter for word in self._counterexamples for letter in word[1:]]
                yield (*opening(), *rng.choice(relevant, rng.integers(1, 12)).tolist(), *suffix)
            if self._counterexamples and turn % 4 == 1:
                # What is rewarded in one order often is in others, which a long shuffle hides.
                reset, *middle, end = pick(self._counterexamples)
                yield (reset, *rng.permutation(middle).tolist(), end)
            if turn % 4 == 0:
                word = pick(real_words)
                yield word[: 1 + rng.integers(len(word))] + pick([(), suffix])

    def _to_word(self, episode: Episode) -> Word:
        """Return the episode's letters, adding any new ones to the alphabet."""
        takes_actions, word = self._reward.takes_actions, []
        for observation, action in zip(episode.observations, [None, *episode.actions], strict=True):
            key = _hashable((observation, action) if takes_actions else observation)
            word.append(self._letter_of.setdefault(key, len(self._letter_of)))
            if word[-1] == len(self._observations):
                self._observations.append(observation)
                self._actions.append(action)
        if len(self._letter_of) > MAX_LETTERS:
            what = "pairs of action and observation" if takes_actions else "observations"
            raise WayfoldError(
                f"It has seen over {MAX_LETTERS:,} distinct {what}, and Expert.from_reward needs "
                "discrete ones that repeat. For continuous observations, use Expert.from_task."
            )
        self._resets[word[0]] = None
        for letter in word[1:]:
            self._is_survivable.setdefault(letter, False)
        return tuple(word)

    def _cached_reward(self, word: Word) -> float:
        if (key := hash(word)) not in self._cache:
            # Rounded, since sums in another order differ in their last digits.
            self._cache[key] = float(f"{self._call_reward(word):.9g}")
            if len(self._cache) % _CHECK_DETERMINISM_EVERY == 1:
                self._check_determinism(word)
        return self._cache[key]

    def _call_reward(self, word: Word) -> float:
        self.calls += 1
        if self.calls > self._reward.max_calls:
            raise _not_converged(f"{self._reward.max_calls:,} calls")
        actions = [self._actions[letter] for letter in word[1:] if self._reward.takes_actions]
        return self._reward([self._observations[letter] for letter in word], actions)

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
        "end or depend on the clock. Take that out of it, or use Expert.from_task."
    )


def _hashable(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return tuple((name, _hashable(value[name])) for name in sorted(value))
    if isinstance(value, tuple):
        return tuple(map(_hashable, value))
    return None if value is None else np.asarray(value, dtype=np.float64).tobytes()
