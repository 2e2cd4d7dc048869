"""Learning which prefixes earn the same rewards ever after (Kearns and Vazirani, 1994).

A word is a sequence of letters, each a number that stands for a step. Its first letter is a reset.
"""

from collections.abc import Callable, Iterable
from dataclasses import dataclass, field

Word = tuple[int, ...]
_BEFORE_RESET = -1


@dataclass
class _Node:
    """A leaf holds a class. Any other node sorts prefixes by their reward after `suffix`."""

    state: int | None = None
    suffix: Word = ()
    children: dict[float, "_Node"] = field(default_factory=dict)


class DiscriminationTree:
    """A guess at the classes. It only ever splits them, and each split is proven."""

    def __init__(self, pay: Callable[[Word], float], on_class: Callable[[Word], None]) -> None:
        self.access_words: list[Word] = []
        """One prefix of each class."""
        self._pay, self._on_class = pay, on_class
        self._root = _Node()
        self._leaves: list[_Node] = []
        self._reached: dict[tuple[int, int], _Node] = {}

    @property
    def suffixes(self) -> list[Word]:
        """Those that tell the classes apart."""
        nodes = [self._root]
        for node in nodes:
            nodes += node.children.values()
        return [node.suffix for node in nodes if node.suffix]

    def run(self, word: Iterable[int]) -> list[int]:
        """The class after each letter."""
        state = _BEFORE_RESET
        return [state := self.follow(state, letter) for letter in word]

    def follow(self, state: int, letter: int) -> int:
        node = self._reached.get((state, letter), self._root)
        if node.state is None or (state, letter) not in self._reached:
            word = (*self._example(state), letter)
            while node.suffix:
                node = node.children.setdefault(self._pay(word + node.suffix), _Node())
            if node.state is None:
                self._add(node, word)
            self._reached[state, letter] = node
        assert node.state is not None
        return node.state

    def is_counterexample(self, word: Word) -> bool:
        """Whether the last step pays other than it does from its class's example."""
        return self._pay(word) != self._pay((*self.access_words[self.run(word[:-1])[-1]], word[-1]))

    def split(self, word: Word) -> None:
        """Learn from a surprising word, by a search for the step where the guess went astray."""
        states = [_BEFORE_RESET, *self.run(word[:-1])]
        right, wrong = 0, len(word) - 1
        while wrong - right > 1:
            middle = (right + wrong) // 2
            same = self._pay(self._example(states[middle]) + word[middle:]) == self._pay(word)
            right, wrong = (middle, wrong) if same else (right, middle)
        state, suffix = states[wrong], word[wrong:]
        node, self._leaves[state] = self._leaves[state], _Node(state)
        node.state, node.suffix = None, suffix
        node.children[self._pay(self.access_words[state] + suffix)] = self._leaves[state]
        self.follow(states[right], word[right])

    def _example(self, state: int) -> Word:
        return () if state == _BEFORE_RESET else self.access_words[state]

    def _add(self, leaf: _Node, example: Word) -> None:
        leaf.state = len(self.access_words)
        self.access_words.append(example)
        self._leaves.append(leaf)
        self._on_class(example)
