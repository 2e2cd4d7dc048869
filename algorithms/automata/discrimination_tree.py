"""Active learning of a reward function's task machine (Kearns and Vazirani, 1994).

A *word* is a sequence of letters, each a number that stands for a step. Its first letter is a
reset. Two words reach the same *state* if they earn the same rewards after every suffix. The tree
finds the states by asking for the reward of the last step of chosen words.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

Word = tuple[int, ...]
_BEFORE_RESET = -1


@dataclass
class _Node:
    """A leaf holds a state. An inner node sorts words by their reward after `suffix`."""

    state: int | None = None
    suffix: Word = ()
    children: dict[float, "_Node"] = field(default_factory=dict)


class DiscriminationTree:
    """A hypothesis about the states. It only ever splits them, and a suffix proves each split.

    `reward` gives the reward of a word's last step. `on_new_state` gets each new access word.
    """

    def __init__(
        self, reward: Callable[[Word], float], on_new_state: Callable[[Word], None]
    ) -> None:
        self.access_words: list[Word] = []
        """For each state, one word that reaches it."""
        self._reward, self._on_new_state = reward, on_new_state
        self._root = _Node()
        self._leaves: list[_Node] = []
        self._transitions: dict[tuple[int, int], _Node] = {}

    @property
    def suffixes(self) -> list[Word]:
        """The suffixes that distinguish the states."""
        nodes = [self._root]
        for node in nodes:
            nodes += node.children.values()
        return [node.suffix for node in nodes if node.suffix]

    def run(self, word: Iterable[int]) -> list[int]:
        """Return the state after each letter."""
        state = _BEFORE_RESET
        return [state := self._step(state, letter) for letter in word]

    def is_counterexample(self, word: Word) -> bool:
        """Return whether the last step's reward differs from the one that the hypothesis gives."""
        reward, state = self._reward(word), self.run(word[:-1])[-1]
        return reward != self._reward((*self.access_words[state], word[-1]))

    def split(self, word: Word) -> None:
        """Split a state, found by binary search for where a counterexample goes astray."""
        states = [_BEFORE_RESET, *self.run(word[:-1])]
        right, wrong = 0, len(word) - 1
        while wrong - right > 1:
            middle = (right + wrong) // 2
            spliced = self._access_word(states[middle]) + word[middle:]
            is_same = self._reward(spliced) == self._reward(word)
            right, wrong = (middle, wrong) if is_same else (right, middle)
        state, suffix = states[wrong], word[wrong:]
        node, self._leaves[state] = self._leaves[state], _Node(state)
        node.state, node.suffix = None, suffix
        node.children[self._reward(self.access_words[state] + suffix)] = self._leaves[state]
        self._step(states[right], word[right])

    def _step(self, state: int, letter: int) -> int:
        """Return the next state. A new transition, or one into a split state, is sifted down."""
        node = self._transitions.get((state, letter), self._root)
        if node.state is None or (state, letter) not in self._transitions:
            word = (*self._access_word(state), letter)
            while node.suffix:
                node = node.children.setdefault(self._reward(word + node.suffix), _Node())
            if node.state is None:
                node.state = len(self.access_words)
                self.access_words.append(word)
                self._leaves.append(node)
                self._on_new_state(word)
            self._transitions[state, letter] = node
        return node.state

    def _access_word(self, state: int) -> Word:
        return () if state == _BEFORE_RESET else self.access_words[state]
