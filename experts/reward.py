"""Working out tasks from a reward function alone, by calling it on made-up sequences."""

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

# An expert's private reward function, with its answers checked.

MAX_CALLS = 100_000


class RewardQuery(NamedTuple):
    """An episode so far, whose actions from number `first` on are still to be paid for."""

    observations: list[Any]
    actions: list[Any]
    first: int


@dataclass(frozen=True)
class RewardFunction:
    function: Callable[..., float]
    takes_actions: bool
    max_calls: int
    """For working out the tasks. Paying a policy is not counted."""

    def __call__(self, observations: Sequence[Any], actions: Sequence[Any]) -> float:
        """For the last of the observations. There is one action fewer."""
        given = [list(observations), list(actions)] if self.takes_actions else [list(observations)]
        try:
            paid = self.function(*given)
        except (Exception, SystemExit) as error:
            remedy = (
                "It must accept any sequence of observations, also one that no episode could "
                "hold. Mend it, or use Expert.from_task."
            )
            raise blame_expert("Its reward function", error, remedy) from error
        paid = paid[()] if isinstance(paid, np.ndarray) else paid
        # The value is private, so the message names only its kind.
        if not isinstance(paid, Real | np.bool_) or not math.isfinite(paid):
            kind = "NaN or infinity" if isinstance(paid, Real) else f"a {public_type(paid)}"
            raise WayfoldError(
                f"Its reward function returned {kind}. Return one finite number, for the last "
                "of the observations."
            )
        return float(paid)

    def answer(self, claim: RewardQuery) -> np.ndarray:
        ends = range(claim.first + 1, len(claim.observations))
        return np.array([self(claim.observations[: end + 1], claim.actions[:end]) for end in ends])


def asks_for_actions(function: Callable[..., float]) -> bool:
    """Whether a second argument is required, or is called `actions`."""
    try:
        _, second, *_ = inspect.signature(function).parameters.values()
    except ValueError:
        return False
    by_position = second.kind in (second.POSITIONAL_ONLY, second.POSITIONAL_OR_KEYWORD)
    return by_position and (second.default is second.empty or second.name == "actions")


MAX_LETTERS = 2_000
MAX_DEPTH = 64
"""A task that takes more switches than this to reach is taken for a counter."""
LEAST_PROBES, PROBES_PER_LETTER = 1_000, 6
"""Probes without a surprise, after which the classes count as settled."""
FRUITLESS_FACTOR = 3
"""So many times as many, before a reward is said to have no tasks at all."""
MOST_SHUFFLES = 10
_LETTERS_PER_PROBE = 2_500
"""Many letters get fewer shuffles, or probing would take minutes."""
_HINTS_PER_STUDY = 100
_REPEAT_EVERY = 8


class RewardMachineLearner:
    """Two prefixes share a task when every continuation earns the same rewards (Myhill-Nerode).

    Sequences are made of the steps seen so far, so the tasks may split as more is seen.
    """

    def __init__(self, reward: RewardFunction, rng: np.random.Generator) -> None:
        self.calls = 0
        self._reward, self._rng = reward, rng
        self._letter_of: dict[Hashable, int] = {}
        self._observations: list[Any] = []
        self._actions: list[Any] = []
        self._resets: dict[int, None] = {}
        self._goes_on: dict[int, bool] = {}
        """For each letter seen after a reset: whether an episode ever survived it."""
        self._paid: dict[int, float] = {}
        """By the hash of the word, since words run to thousands of letters."""
        self._classes = DiscriminationTree(self._pay, self._check_growth)
        self._known = self._clean_probes = 0
        self._surprises: list[Word] = []

    @property
    def task_count(self) -> int:
        return len(self._classes.access_words)

    def tasks(self, episode: Episode) -> list[Hashable]:
        return [*self._classes.run(self._spell(episode))]

    def study(self, walks: Sequence[Rollout]) -> None:
        """Take in new walks, and probe for about as long as they are, until the classes settle."""
        words = [self._spell(walk.episode) for walk in walks]
        for word, walk in zip(words, walks, strict=True):
            self._goes_on.update(dict.fromkeys(word[1 : len(word) - walk.terminated], True))
        if not (words and self._goes_on):
            return
        for hint in islice(self._hints(words, walks), _HINTS_PER_STUDY):
            self._learn_from(hint)
        if self._known < (known := len(self._observations)):
            self._known, self._clean_probes = known, 0
        effort = max(3 * len(self._goes_on), sum(map(len, words)))
        self._probe(words, min(self._enough, self._clean_probes + effort))

    def settle(self, walks: Sequence[Rollout]) -> None:
        """Finish what `study` left for later, when no more walks are coming."""
        if walks and self._goes_on:
            words = [self._spell(walk.episode) for walk in walks]
            self._probe(words, self._enough * (1 if self.task_count > 1 else FRUITLESS_FACTOR))

    @property
    def _enough(self) -> int:
        return LEAST_PROBES + PROBES_PER_LETTER * len(self._goes_on)

    def _probe(self, real: list[Word], goal: int) -> None:
        probes = self._probes(real)
        while self._clean_probes < goal:
            self._clean_probes = 0 if self._learn_from(next(probes)) else self._clean_probes + 1

    def _learn_from(self, word: Word) -> bool:
        found = False
        while len(word) > 1 and self._classes.is_counterexample(word):
            found, short = True, self._shrink(word)
            self._check_repeats(short)
            self._surprises.append(short)
            self._classes.split(short)
        return found

    def _shrink(self, word: Word) -> Word:
        """Delete ever shorter stretches, as long as the surprise remains."""
        stretch = len(word) - 2
        while stretch:
            at = 1
            while at + stretch < len(word):
                shorter = word[:at] + word[at + stretch :]
                word, at = (
                    (shorter, at)
                    if self._classes.is_counterexample(shorter)
                    else (word, at + stretch)
                )
            stretch = min(stretch // 2, len(word) - 2)
        return word

    def _hints(self, words: list[Word], walks: Sequence[Rollout]) -> Iterator[Word]:
        """Real prefixes that the environment ended or paid unusually for, the rarest first."""
        by_outcome: dict[Hashable, list[tuple[Word, int]]] = {}
        for word, walk in zip(words, walks, strict=True):
            for step, paid in enumerate(walk.rewards, 1):
                ending = word[step] if walk.terminated and step == walk.steps else None
                by_outcome.setdefault((paid, ending), []).append((word, step))
        for steps in sorted(by_outcome.values(), key=len):
            for word, step in steps[:: -(-len(steps) // 3)]:
                yield word[: step + 1]

    def _probes(self, real: list[Word]) -> Iterator[Word]:
        rng, resets = self._rng, list(self._resets)
        letters = rng.permutation(list(self._goes_on))
        living = np.array([letter for letter in letters if self._goes_on[letter]], dtype=int)
        depth = int(np.clip(_LETTERS_PER_PROBE // len(letters), 2, MOST_SHUFFLES))

        def pick(choices: Sequence[Any]) -> Any:
            return choices[int(rng.integers(len(choices)))]

        def opening() -> Word:
            return pick([(pick(resets),), pick(self._classes.access_words or [(pick(resets),)])])

        def after_shuffles(last: int, share: float) -> Word:
            """Shuffles of the other letters hold every short sequence, and so reach deep tasks.

            Leaving some out gets past a trap, and the first ones may hold `last` too.
            """
            kept = living[(rng.random(len(living)) < share) & (living != last)]
            shuffles = [np.append(kept, last)] * pick([0, 0, 1, 2]) + [kept] * pick(
                [2, depth, depth]
            )
            return (*opening(), *np.concatenate([*map(rng.permutation, shuffles)]).tolist(), last)

        for turn in count():
            last = int(letters[turn % len(letters)])
            yield after_shuffles(last, pick([1, 1, 1, 0.8, 0.5]))
            # A class often differs from its neighbour by what has told others apart.
            suffix = pick([(last,), pick(self._classes.suffixes or [(last,)])])
            yield (*opening(), *rng.choice(letters, pick([1, 1, 2, 4, 16])).tolist(), *suffix)
            if self._surprises and turn % 2:
                yield after_shuffles(pick(self._surprises)[-1], pick([1, 0.5, 0.25]))
            elif self._surprises:
                mattering = [letter for word in self._surprises for letter in word[1:]]
                yield (*opening(), *rng.choice(mattering, rng.integers(1, 12)).tolist(), *suffix)
            if self._surprises and turn % 4 == 1:
                # What pays in one order often pays in others, which a long shuffle hides.
                reset, *middle, end = pick(self._surprises)
                yield (reset, *rng.permutation(middle).tolist(), end)
            if turn % 4 == 0:
                word = pick(real)
                yield word[: 1 + rng.integers(len(word))] + pick([(), suffix])

    def _spell(self, episode: Episode) -> Word:
        actions = [None, *episode.actions]
        word = []
        for observation, action in zip(episode.observations, actions, strict=True):
            key = _key((observation, action) if self._reward.takes_actions else observation)
            word.append(self._letter_of.setdefault(key, len(self._letter_of)))
            if word[-1] == len(self._observations):
                self._observations.append(observation)
                self._actions.append(action)
        if len(self._letter_of) > MAX_LETTERS:
            what = (
                "pairs of action and observation" if self._reward.takes_actions else "observations"
            )
            raise WayfoldError(
                f"It has seen over {MAX_LETTERS:,} distinct {what}, and Expert.from_reward needs "
                "discrete ones that repeat. For continuous observations, use Expert.from_task."
            )
        self._resets[word[0]] = None
        for letter in word[1:]:
            self._goes_on.setdefault(letter, False)
        return tuple(word)

    def _pay(self, word: Word) -> float:
        if (key := hash(word)) not in self._paid:
            # Sums in another order differ in their last digits.
            self._paid[key] = float(f"{self._call(word):.9g}")
            if len(self._paid) % _REPEAT_EVERY == 1:
                self._check_repeats(word)
        return self._paid[key]

    def _call(self, word: Word) -> float:
        self.calls += 1
        if self.calls > self._reward.max_calls:
            raise _unsettled(f"within {self._reward.max_calls:,} calls")
        actions = [self._actions[letter] for letter in word[1:] if self._reward.takes_actions]
        return self._reward([self._observations[letter] for letter in word], actions)

    def _check_repeats(self, word: Word) -> None:
        if self._call(word) != self._call(word):
            raise WayfoldError(
                "Its reward function gave two answers for one sequence, so it is random or keeps "
                "a state of its own. Make it deterministic, or use Expert.from_task."
            )

    def _check_growth(self, example: Word) -> None:
        if len(example) > MAX_DEPTH + 1 or len(self._classes.access_words) > MAX_TASKS:
            raise _unsettled(f"within {MAX_TASKS:,} tasks and {MAX_DEPTH} switches from the reset")


def _unsettled(budget: str) -> WayfoldError:
    return WayfoldError(
        f"The tasks of its reward function did not settle {budget}. It may count without end or "
        "depend on the clock. Take that out of it, or use Expert.from_task."
    )


def _key(value: Any) -> Hashable:
    if isinstance(value, Mapping):
        return tuple((name, _key(value[name])) for name in sorted(value))
    if isinstance(value, tuple):
        return tuple(map(_key, value))
    return None if value is None else np.asarray(value, dtype=np.float64).tobytes()
