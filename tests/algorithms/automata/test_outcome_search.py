import numpy as np
import pytest

from wayfold.algorithms.automata.agreement import agreement
from wayfold.algorithms.automata.outcome_search import MachineSearch, TriggerMachine
from wayfold.algorithms.outcomes import Outcomes

LENGTH = 60


def in_order(task, symbol):
    """Symbols 3, 7 and 3 again, in turn. Only the last is rewarded."""
    hit = symbol == (3, 7, 3)[task]
    return (task + hit) % 3, hit and task == 2


def in_any_order(task, symbol):
    """Symbols 1, 2 and 3 in any order, and then 0. Symbol 9 loses all."""
    is_done = symbol == 0 and task == 7
    return 0 if is_done or symbol == 9 else task | (1 << symbol >> 1) * (symbol < 4), is_done


@pytest.mark.parametrize(("rule", "count"), [(in_order, 3), (in_any_order, 8)])
def test_it_finds_the_machine_behind_rewards_that_come_several_events_later(rule, count):
    rng = np.random.default_rng(0)
    symbols = rng.integers(12, size=100 * LENGTH)
    resets = np.arange(len(symbols)) % LENGTH == 0
    tasks, rewards = [], []
    for symbol, is_reset in zip(symbols.tolist(), resets, strict=True):
        task, reward = (0, False) if is_reset else rule(tasks[-1], symbol)
        tasks.append(task)
        rewards.append(reward)
    steps = np.flatnonzero(~resets)
    outcomes = Outcomes.of(steps - 1, symbols[steps], np.array(rewards)[steps])

    search = MachineSearch(symbols, resets, outcomes, budget=4e8)
    states = search.search(TriggerMachine.with_one_task(), rng).states(symbols, resets)
    assert len(set(states)) == count
    assert agreement(states, np.array(tasks)).accuracy == 1


@pytest.mark.parametrize("seed", range(3))
def test_it_finds_a_flag_that_explains_nothing_unless_the_reward_clears_it(seed):
    rng = np.random.default_rng(seed)
    symbols, steps = rng.integers(12, size=4_000), np.arange(4_000)
    resets, flags = steps % 2_000 == 0, [False]
    for symbol, is_reset in zip(symbols[1:], resets[1:], strict=True):
        flags.append(not is_reset and symbol != 0 and (flags[-1] or symbol == 5))
    rewards = (symbols[1:] == 0) & (np.array(flags[:-1]) ^ (rng.random(3_999) < 0.1))
    outcomes = Outcomes.of(steps[:-1], symbols[1:], rewards)
    machine = MachineSearch(symbols, resets, outcomes, 1e8).search(
        TriggerMachine.with_one_task(), rng
    )
    assert agreement(machine.states(symbols, resets), np.array(flags, int)).accuracy > 0.99


def test_it_finds_no_machine_behind_chance():
    rng = np.random.default_rng(0)
    symbols, steps = rng.integers(12, size=3_000), np.arange(3_000)
    outcomes = Outcomes.of(steps[:-1], symbols[1:], rng.random(2_999) < 0.02 * symbols[1:])
    search = MachineSearch(symbols, steps % LENGTH == 0, outcomes, budget=1e8)
    assert not search.search(TriggerMachine.with_one_task(), rng).triggers
