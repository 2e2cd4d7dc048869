"""Working out, from episodes and their rewards, what the reward remembers.

Three kinds of hypothesis compete by description length (see `algorithms/outcomes.py`): no memory, a
task machine, and a few registers. Each is tried in several *contexts*, since a reward may depend on
the observation that a step enters, on its action, or on where it began.
"""

from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from functools import cache, cached_property
from typing import Literal

import numpy as np

from ..algorithms.automata.alphabet import Alphabet, persistent_columns
from ..algorithms.automata.outcome_search import MachineSearch, TriggerMachine
from ..algorithms.batches import SimilarityBatch
from ..algorithms.episodes import Rollout
from ..algorithms.outcomes import Outcomes, number_distinct, reward_levels
from ..algorithms.registers.candidates import register_rows
from ..algorithms.registers.selection import MAX_STEPS_FOR_COMBINATIONS, Selection, select_registers
from ..algorithms.spaces import Layout
from .episode_sources import rollouts_to_batch

OBSERVATION_REGIONS, ACTION_REGIONS = 48, 8
SEARCH_BUDGET = 2e8
"""The steps over which one search for a machine runs its candidates: about a second's work."""
MIN_IMPROVEMENT = 5.0
"""The nats by which a hypothesis must beat the current one to replace it."""
_CONVINCING_GAIN = 200.0
_MAX_SPARSE_SHARE = 0.2
_MAX_REGRESSION_STEPS = 20_000
_MIN_ERROR_SHARE = 0.01
"""A smaller error than this share of the reward's variance leaves nothing for memory to explain."""

Context = Literal["next", "move", "action", "action and next"]
CONTEXTS: tuple[Context, ...] = "next", "move", "action", "action and next"


class Experience:
    """Concatenated rollouts. Each row has the reward and termination of the step that led to it."""

    def __init__(self, rollouts: Sequence[Rollout], layouts: tuple[Layout, Layout]) -> None:
        self.batch: SimilarityBatch = rollouts_to_batch(rollouts, layouts)
        self.resets = self.batch.times == 0
        self.steps = np.flatnonzero(~self.resets)
        """The rows that a step led to."""
        self.rewards = np.concatenate([[0.0, *rollout.rewards] for rollout in rollouts])
        self.terminated = np.zeros(len(self.resets), bool)
        last_rows = np.cumsum(self.batch.lengths) - 1
        self.terminated[last_rows] = [rollout.terminated for rollout in rollouts]

    @cached_property
    def register_rows(self) -> np.ndarray:
        return register_rows(self.batch)


@dataclass(frozen=True)
class Symbols:
    """How a task machine reads a step."""

    observations: Alphabet
    actions: Alphabet | None = None
    reward_above: float = np.inf
    """A step with a higher reward is a symbol of its own. That marks the edge of a target exactly,
    where regions of real numbers do so only roughly. The encoder then learns that edge."""

    def of(self, experience: Experience) -> np.ndarray:
        """Return each row's symbol: (rows,)."""
        symbols = self.observations.symbols(experience.batch.observations)
        if self.actions:
            actions = self.actions.symbols(experience.batch.actions)
            symbols = _pair(symbols, np.where(experience.resets, 0, 1 + actions))
        return np.where((experience.rewards > self.reward_above) & ~experience.resets, 0, 1 + symbols)

    def of_step(self, observation: np.ndarray, action: np.ndarray | None, reward: float) -> int:
        """Return one row's symbol. `action` is None after a reset."""
        symbol = self.observations.symbol(observation)
        if self.actions:
            symbol = _pair(symbol, 0 if action is None else 1 + self.actions.symbol(action))
        return 0 if action is not None and reward > self.reward_above else 1 + symbol


def _pair(first, second):  # type: ignore[no-untyped-def]
    """Cantor's pairing, which numbers pairs alike however far their alphabets grow."""
    return (first + second) * (first + second + 1) // 2 + second


@dataclass(frozen=True)
class MachineHypothesis:
    context: Context
    symbols: Symbols
    machine: TriggerMachine
    cost: float = 0.0

    def states(self, experience: Experience) -> np.ndarray:
        """Return the state that predicts the next reward, after each row: (rows,)."""
        return self.machine.states(self.symbols.of(experience), experience.resets)

    def tasks(self, experience: Experience) -> np.ndarray:
        """Return the part of that state which the current observation does not show."""
        return self.states(experience)

    @property
    def has_memory(self) -> bool:
        return bool(self.machine.triggers)


@dataclass(frozen=True)
class RegisterHypothesis:
    context: Context
    selection: Selection
    memories: Selection

    @property
    def cost(self) -> float:
        return self.selection.cost

    def states(self, experience: Experience) -> np.ndarray:
        return self.selection.states(experience.register_rows, experience.resets)

    def tasks(self, experience: Experience) -> np.ndarray:
        return self.memories.states(experience.register_rows, experience.resets)

    @property
    def has_memory(self) -> bool:
        return bool(self.memories.registers)


Hypothesis = MachineHypothesis | RegisterHypothesis


class RewardMemory:
    """The best hypothesis so far. The alphabets are fitted once, to the `first` episodes."""

    def __init__(
        self, first: Experience, rng: np.random.Generator, keep_alive: Callable[[], object]
    ) -> None:
        self._rng, self._keep_alive = rng, keep_alive
        observations, actions = first.batch.observations, first.batch.actions[first.steps]
        every = np.arange(observations.shape[1])
        persistent = persistent_columns(observations, first.resets)
        self.observations = Alphabet.fit(
            observations, persistent if len(persistent) else every, OBSERVATION_REGIONS
        )
        self._actions = Alphabet.fit(actions, np.arange(actions.shape[1]), ACTION_REGIONS)
        self._whole_observations = []
        if 0 < len(persistent) < len(every):
            whole = Alphabet.fit(observations, every, OBSERVATION_REGIONS)
            self._whole_observations = [whole] * whole.is_exact
        self.is_tabular = self.observations.is_exact and self._actions.is_exact

        self.machine = MachineHypothesis(
            "next", Symbols(self.observations), TriggerMachine.with_one_task()
        )
        """The best machine, which guides the exploration even while registers do better."""
        self.best: Hypothesis = self.machine
        self._combined: set[Context] = set()
        self.is_exact = False
        """Whether the best hypothesis accounts for every reward."""
        self.open_steps = np.zeros(0, int)
        """The rows whose reward is open without memory."""

    def update(self, experience: Experience, *, afresh: bool, effort: float = 1) -> bool:
        """Revise the hypotheses on all episodes so far, and return whether the best one changed.

        Only the best machine is refined, unless `afresh`.
        """
        outcomes = cache(self._outcomes_of(experience))

        def score(hypothesis: Hypothesis) -> float:
            own = outcomes(hypothesis.context)
            return own.log_evidence + own.gain(hypothesis.states(experience)) - hypothesis.cost

        def is_exact(hypothesis: Hypothesis) -> bool:
            return outcomes(hypothesis.context).are_determined_by(hypothesis.states(experience))

        def is_convincing(hypothesis: Hypothesis) -> bool:
            return is_exact(hypothesis) and score(hypothesis) > score(nothing) + _CONVINCING_GAIN

        def search_machine(start: MachineHypothesis, share: float = 1) -> MachineHypothesis:
            self._keep_alive()
            symbols, budget = start.symbols.of(experience), share * effort * SEARCH_BUDGET
            search = MachineSearch(symbols, experience.resets, outcomes(start.context), budget)
            machine = search.search(start.machine, self._rng)
            return replace(start, machine=machine, cost=search.cost(machine))

        def search_registers(context: Context) -> RegisterHypothesis:
            self._keep_alive()
            rows, own = experience.register_rows, outcomes(context)
            # Combinations are scored on a fixed number of steps, so more would show nothing new.
            is_new = context not in self._combined
            found = select_registers(rows, experience.resets, own, in_combination=is_new)
            self._combined |= {context} if len(own) >= MAX_STEPS_FOR_COMBINATIONS else set()
            width = experience.batch.observations.shape[1]
            return RegisterHypothesis(context, found, found.memories(width))

        plain = max(CONTEXTS, key=lambda context: outcomes(context).log_evidence)
        nothing = MachineHypothesis(plain, Symbols(self.observations), TriggerMachine.with_one_task())
        found: list[Hypothesis] = [nothing]
        is_open = len(outcomes(plain)) > 0
        if is_open and not self.is_tabular and (afresh or not self.best.has_memory):
            errors = _regression_errors(experience)
            is_open = errors.mean() > _MIN_ERROR_SHARE * experience.rewards[experience.steps].var()
        if is_open and not is_convincing(self.best):
            symbols = self._symbols(experience)
            start = self.machine if self.machine.has_memory else replace(nothing, symbols=symbols[0])
            found.append(search_machine(start, share=0.5))
            if afresh and not is_convincing(found[-1]):
                # Where the present settles most rewards, the action alone is too coarse a context.
                is_mostly_open = 2 * len(outcomes(plain)) > len(experience.steps)
                for context in dict.fromkeys([*["action"] * is_mostly_open, plain]):
                    if not any(map(is_convincing, found)):
                        found.append(search_registers(context))
                variants = [(plain, each) for each in symbols] + [("move", symbols[0])] * (plain != "move")
                for context, each in variants:
                    if not any(map(is_convincing, found)):
                        found.append(search_machine(replace(nothing, context=context, symbols=each)))

        machines = [each for each in [*found, self.machine] if isinstance(each, MachineHypothesis)]
        self.machine = max(machines, key=score)
        new = max(found, key=score)
        is_better = score(new) > score(self.best) + MIN_IMPROVEMENT * (not is_exact(new)) + 1e-6
        if is_better and new.has_memory and not self.is_tabular:
            is_better = _lowers_error(experience, new.tasks(experience))
        earlier = self.best
        if is_better or not is_open:
            self.best = new
        self.is_exact = not is_open or is_exact(self.best)
        self.open_steps = outcomes(self.best.context).rows + 1
        before, after = earlier.tasks(experience), self.best.tasks(experience)
        counts = {number_distinct(*each).max() for each in ([before], [after], [before, after])}
        return len(counts) > 1

    def _outcomes_of(self, experience: Experience) -> Callable[[Context], Outcomes]:
        batch, steps = experience.batch, experience.steps
        levels, is_noisy = reward_levels(experience.rewards[steps])
        if self.is_tabular and not is_noisy:
            # An ending may be all that shows success. That of the longest episodes is the clock's.
            is_early = batch.times[steps] < batch.times.max()
            levels = 2 * levels + (experience.terminated[steps] & is_early)
        observations = self.observations.symbols(batch.observations)
        actions = self._actions.symbols(batch.actions[steps])
        columns = {
            "next": [observations[steps]],
            "move": [observations[steps - 1], actions],
            "action": [actions],
            "action and next": [actions, observations[steps]],
        }
        return lambda context: Outcomes.of(
            steps - 1, number_distinct(*columns[context]), levels, is_noisy=is_noisy
        )

    def _symbols(self, experience: Experience) -> list[Symbols]:
        """Return the ways in which a machine might read a step, the likeliest first."""
        plain = Symbols(self.observations)
        if self.observations.is_exact:
            wholes = map(Symbols, self._whole_observations)
            return [plain, replace(plain, actions=self._actions), *wholes]
        rewards = experience.rewards[experience.steps]
        levels, _ = reward_levels(rewards)
        usual = rewards[levels <= np.median(levels)].max()
        is_sparse = np.mean(rewards > usual) < _MAX_SPARSE_SHARE
        return [replace(plain, reward_above=usual), plain] if is_sparse else [plain]


def _lowers_error(experience: Experience, tasks: np.ndarray) -> bool:
    """Return whether the tasks help a flexible regression on held-out episodes.

    Regions round real numbers, so a memory can gain merely by telling more of the present.
    """
    without = _regression_errors(experience)
    savings = without - _regression_errors(experience, tasks)
    return bool(savings.mean() > 0.05 * without.mean() + 2 * savings.std() / len(savings) ** 0.5)


def _regression_errors(experience: Experience, tasks: np.ndarray | None = None) -> np.ndarray:
    """Return the squared errors of gradient boosting, on the steps of every third episode."""
    from sklearn.ensemble import HistGradientBoostingRegressor
    from threadpoolctl import threadpool_limits

    batch, steps = experience.batch, experience.steps[-_MAX_REGRESSION_STEPS:]
    columns = [batch.observations[steps - 1], batch.actions[steps], batch.observations[steps]]
    inputs = np.column_stack(columns if tasks is None else [*columns, tasks[steps - 1]])
    rewards, episodes = experience.rewards[steps], np.cumsum(experience.resets)[steps]
    held_out = episodes % 3 == 0 if np.ptp(episodes) > 1 else np.arange(len(steps)) % 3 == 0
    model = HistGradientBoostingRegressor(learning_rate=0.2, max_iter=60, early_stopping=False)
    with threadpool_limits(1):
        model.fit(inputs[~held_out], rewards[~held_out])
        return (model.predict(inputs[held_out]) - rewards[held_out]) ** 2
