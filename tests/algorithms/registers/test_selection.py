import numpy as np
import pytest

from wayfold.algorithms.outcomes import Outcomes
from wayfold.algorithms.registers.register import Kind
from wayfold.algorithms.registers.selection import select_registers

LENGTH, EPISODES = 30, 50


def selected(rule, seed=0):
    """`rule` maps symbols, (episodes, steps), to outcomes of the same shape."""
    symbols = np.random.default_rng(seed).integers(3, size=(EPISODES, LENGTH))
    steps = np.arange(symbols.size)
    outcomes = Outcomes.of(steps, np.zeros_like(steps), rule(symbols).ravel())
    found = select_registers(symbols.reshape(-1, 1), steps % LENGTH == 0, outcomes)
    return {(Kind(register.kind), register.number) for register in found.registers}


def delayed(symbols, lag):
    return np.pad(symbols, ((0, 0), (lag, 0)))[:, :LENGTH]


def test_it_finds_a_rule_that_no_single_register_hints_at():
    found = selected(lambda s: (delayed(s, 2) + delayed(s, 7) + s[:, :1]) % 3)
    assert found == {(Kind.LAG, 2), (Kind.LAG, 7), (Kind.EARLY, 0)}


def test_it_finds_a_rule_through_mistakes():
    wrong = np.random.default_rng(1).random((EPISODES, LENGTH)) < 0.3
    assert selected(lambda s: (delayed(s, 11) + wrong) % 3) == {(Kind.LAG, 11)}


@pytest.mark.parametrize("seed", range(2))
def test_it_finds_nothing_in_noise(seed):
    assert not selected(lambda s: np.random.default_rng(100 + seed).integers(3, size=s.shape), seed)
