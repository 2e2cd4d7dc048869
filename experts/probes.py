"""The letters of a reward function's input, and the made-up words that test a hypothesis about it.

A letter is a number that stands for one distinct step, and a word is a tuple of letters that starts
with a reset. A probe is a word whose reward is compared with the one that the hypothesis gives.
"""

from collections.abc import Iterable, Iterator, Mapping, Sequence
from itertools import count, pairwise
from typing import Any

import numpy as np

from ..algorithms.automata.discrimination_tree import DiscriminationTree, Word
from ..algorithms.episodes import Episode

SMALL_ALPHABET, SMALL_REAL_ALPHABET = 2_000, 200
"""Up to this many letters, every probe may use them all. The second is for real numbers."""
MAX_DISCRETE_LETTERS = 10_000
"""Any further letters are only sampled, as real numbers are."""
MAX_SHUFFLES = 10
_LETTERS_PER_PROBE = 2_500
"""A large alphabet gets fewer shuffles in each probe, or probing would take minutes."""
_SAMPLED_LETTERS, _RELEVANT_LETTERS = 40, 16


class SeenSteps:
    """The distinct steps that have been seen: observations, with their actions if those matter."""

    def __init__(self, *, with_actions: bool) -> None:
        self.observations: list[Any] = []
        self.actions: list[Any] = []
        self.resets: dict[int, None] = {}
        self.is_nonterminal: dict[int, bool] = {}
        """For each letter seen after a reset: whether an episode ever went on after it."""
        self.discrete: dict[int, None] = {}
        """Those of them that are whole numbers, or that have followed two different letters."""
        self._with_actions = with_actions
        self._letter_of: dict[int, int] = {}
        """By the hash of the numbers, since an image has many."""
        self._is_whole: list[bool] = []
        self._first_predecessor: dict[int, int] = {}

    def __len__(self) -> int:
        return len(self.observations)

    @property
    def is_small(self) -> bool:
        is_discrete = 2 * len(self.discrete) >= len(self.is_nonterminal)
        return len(self) <= (SMALL_ALPHABET if is_discrete else SMALL_REAL_ALPHABET)

    def word(self, episode: Episode) -> Word:
        """Return the episode's letters, adding any new ones."""
        word = []
        for observation, action in zip(episode.observations, [None, *episode.actions], strict=True):
            numbers = _numbers((observation, action) if self._with_actions else observation)
            word.append(self._letter_of.setdefault(hash(numbers.tobytes()), len(self)))
            if word[-1] == len(self):
                self.observations.append(observation)
                self.actions.append(action)
                self._is_whole.append(not (numbers % 1).any())
        self.resets[word[0]] = None
        for previous, letter in pairwise(word):
            self.is_nonterminal.setdefault(letter, False)
            # A replayed episode repeats real numbers too, but always after the same letter.
            has_recurred = self._first_predecessor.setdefault(letter, previous) != previous
            is_discrete = has_recurred or self._is_whole[letter]
            if is_discrete and len(self.discrete) < MAX_DISCRETE_LETTERS:
                self.discrete[letter] = None
        return tuple(word)


class Probes:
    """Makes random probes, which build on what the hypothesis and its counterexamples show."""

    def __init__(
        self, alphabet: SeenSteps, tree: DiscriminationTree, rng: np.random.Generator
    ) -> None:
        self.counterexamples: list[Word] = []
        self._alphabet, self._tree, self._rng = alphabet, tree, rng
        self._scan_passes = self._scan_position = self._scan_length = 0

    def over(self, letters: Sequence[int], real_words: list[Word]) -> Iterator[Word]:
        """Yield probes made of these letters without end, taking turns among several kinds."""
        rng, pick, resets = self._rng, self.pick, [*self._alphabet.resets]
        shuffled = rng.permutation(letters)
        nonterminal = self._nonterminal(shuffled.tolist())
        depth = int(np.clip(_LETTERS_PER_PROBE // len(shuffled), 2, MAX_SHUFFLES))

        def prefix() -> Word:
            return pick([(pick(resets),), pick(self._tree.access_words or [(pick(resets),)])])

        def after_shuffles(last: int, share: float) -> Word:
            """Shuffles of the other letters contain every short sequence, so they reach deep tasks.

            Keeping only a `share` of the letters gets past one that ends all reward. The first
            shuffles may contain `last` too.
            """
            kept = nonterminal[(rng.random(len(nonterminal)) < share) & (nonterminal != last)]
            shuffles = [np.append(kept, last)] * pick([0, 0, 1, 2])
            shuffles += [kept] * pick([2, depth, depth])
            return (*prefix(), *np.concatenate([*map(rng.permutation, shuffles)]).tolist(), last)

        for turn in count():
            last = int(shuffled[turn % len(shuffled)])
            yield after_shuffles(last, pick([1, 1, 1, 0.8, 0.5]))
            # A suffix that has told some tasks apart often tells others apart too.
            suffix = pick([(last,), pick(self._tree.suffixes or [(last,)])])
            yield (*prefix(), *rng.choice(shuffled, pick([1, 1, 2, 4, 16])).tolist(), *suffix)
            if self.counterexamples and turn % 2:
                yield after_shuffles(pick(self.counterexamples)[-1], pick([1, 0.5, 0.25]))
            elif self.counterexamples:
                yield (
                    *prefix(),
                    *rng.choice(self._relevant(), rng.integers(1, 12)).tolist(),
                    *suffix,
                )
            if self.counterexamples and turn % 4 == 1:
                # What is rewarded in one order often is in others, which a long shuffle hides.
                reset, *middle, end = pick(self.counterexamples)
                yield (reset, *rng.permutation(middle).tolist(), end)
            if turn % 4 == 0:
                word = pick(real_words)
                yield word[: 1 + rng.integers(len(word))] + pick([(), suffix])

    def sample_letters(self, real_words: list[Word], notable: Sequence[int]) -> list[int]:
        """Return a few letters of a large alphabet: any, recent ones, and those that have mattered.

        A reward of real numbers depends on regions, and so a sample of them stands for the rest.
        """
        rng, relevant = self._rng, [*{*self._relevant(), *notable}]
        recent = [self.pick(self.pick(real_words)) for _ in range(_SAMPLED_LETTERS // 2)]
        letters = [*recent, *rng.integers(len(self._alphabet), size=_SAMPLED_LETTERS // 2).tolist()]
        letters += rng.permutation(relevant)[:_RELEVANT_LETTERS].tolist()
        seen = self._alphabet.is_nonterminal
        return [letter for letter in letters if letter in seen] or [next(iter(seen))]

    def after_all_discrete(self, lasts: Iterable[int], *, both_ways: bool) -> Iterator[Word]:
        """Yield a probe for each of `lasts`, after a shuffle of all the other discrete letters.

        A sample would seldom hold the one cell among thousands that switches the task. With
        `both_ways`, the shuffle's reverse follows, so that every pair comes in both orders.
        """
        nonterminal = self._nonterminal([*self._alphabet.discrete])
        for last in lasts:
            shuffle = self._rng.permutation(nonterminal[nonterminal != last]).tolist()
            reverse = shuffle[::-1] if both_ways else []
            yield (*self.pick(self._tree.access_words), *shuffle, *reverse, last)

    def scan(self, total_length: int) -> Iterator[Word]:
        """End a probe in each discrete letter in turn, to find a reward that no known task gives.

        One pass costs the square of their number. So each call goes on from the last, for at most
        two passes, and stops once all the probes so far hold `total_length` letters.
        """
        letters = [*self._alphabet.discrete]
        for _ in range(2):
            both_ways = bool(self._scan_passes % 2)
            for word in self.after_all_discrete(
                letters[self._scan_position :], both_ways=both_ways
            ):
                if self._scan_length > total_length:
                    return
                self._scan_position += 1
                self._scan_length += len(word)
                yield word
            self._scan_passes, self._scan_position = self._scan_passes + 1, 0

    def real_prefixes(self, real_words: list[Word], letters: int) -> Iterator[Word]:
        """Yield random prefixes of real episodes, with about this many letters in all."""
        while letters > 0:
            word = self.pick(real_words)
            letters -= (length := 1 + int(self._rng.integers(len(word))))
            yield word[:length]

    def pick(self, choices: Sequence[Any]) -> Any:
        return choices[int(self._rng.integers(len(choices)))]

    def _relevant(self) -> list[int]:
        return [letter for word in self.counterexamples for letter in word[1:]]

    def _nonterminal(self, letters: list[int]) -> np.ndarray:
        return np.array(
            [letter for letter in letters if self._alphabet.is_nonterminal[letter]], int
        )


def _numbers(value: Any) -> np.ndarray:
    """Flatten an observation or an action. None, the action before a reset, has no numbers."""
    if isinstance(value, Mapping):
        value = tuple(value[name] for name in sorted(value))
    if isinstance(value, tuple):
        return np.concatenate([np.empty(0), *map(_numbers, value)])
    if isinstance(value, str):
        return np.frombuffer(value.encode(), np.uint8).astype(np.float64)
    return np.empty(0) if value is None else np.asarray(value, dtype=np.float64).ravel()
