"""Working out, from episodes and their rewards, what the reward remembers.

Three kinds of hypothesis compete by description length (see `algorithms/outcomes.py`): no memory, a
task machine, and a few registers. Each is tried in several *contexts*, since a reward may depend on
the observation that a step enters, on its action, or on where it began.

Once the reward is settled, the same search is tried on where moves lead. That finds a key which
opens a door, even if the reward behind the door is always the same.

Where there are few distinct rewards, only which of them are equal has any effect. So the expert's
tasks and episodes say nothing of their values, or of their order.
"""

from collections.abc import Callable, Iterator
from copy import copy
from dataclasses import dataclass, field, replace
from typing import Any, Literal, TypeVar

import numpy as np

from ..algorithms.automata.alphabet import (
    Alphabet,
    changing_columns,
    clock_columns,
    drifting_columns,
    persistent_columns,
)
from ..algorithms.automata.outcome_search import MachineSearch, TriggerMachine
from ..algorithms.control.experiments import find_interactions
from ..algorithms.outcomes import (
    Outcomes,
    in_unusual_context,
    number_distinct,
)
from ..algorithms.registers.selection import MAX_STEPS_FOR_COMBINATIONS, Selection, select_registers
from .experience import Experience

OBSERVATION_REGIONS, ACTION_REGIONS = 48, 8
SEARCH_BUDGET = 2e8
"""The steps over which one search for a machine runs its candidates: about a second's work."""
MIN_IMPROVEMENT = 5.0
"""The nats by which a hypothesis must beat the current one to replace it."""
_CONVINCING_GAIN = 80.0
"""A lead of this many nats over the memoryless baseline counts as clear."""

Context = Literal["next", "move", "action", "action and next", "timed move"]
"""What is known of a step without memory. A move is the observation before it, with its action.
Only a timed move includes the observation's clocks."""
Target = Literal["reward", "destination", "both"]
"""What a hypothesis must predict of a step. A destination is the observation that it enters."""


@dataclass(frozen=True)
class Symbols:
    """How a task machine reads a step."""

    observations: Alphabet
    actions: Alphabet | None = None
    usual_rewards: tuple[float, float] = -np.inf, np.inf
    """A step with a reward outside this range is a symbol of its own. That marks the edge of a
    target exactly, where regions do so only roughly. The encoder then learns that edge."""

    def of(self, experience: Experience) -> np.ndarray:
        """Return each row's symbol: (rows,)."""
        batch, is_step = experience.batch, ~experience.resets
        observations = self.observations.symbols(batch.observations)
        actions = self.actions and self.actions.symbols(batch.actions)
        return self._combine(observations, actions, experience.rewards, is_step)

    def of_step(self, observation: np.ndarray, action: np.ndarray, reward: float | None) -> int:
        """Return one row's symbol. `reward` is None after a reset."""
        symbols = (
            self.observations.symbol(observation),
            self.actions and self.actions.symbol(action),
        )
        return self._combine(*symbols, reward or 0, reward is not None)

    def _combine(self, symbol: Any, action: Any, reward: Any, is_step: Any) -> Any:
        if self.actions:
            # Cantor's pairing numbers a pair alike, however far the two alphabets grow.
            total = symbol + (action := (1 + action) * is_step)
            symbol = total * (total + 1) // 2 + action
        low, high = self.usual_rewards
        return (1 + symbol) * (1 - is_step * ((reward < low) | (reward > high)))


@dataclass(frozen=True)
class MachineHypothesis:
    context: Context
    symbols: Symbols
    machine: TriggerMachine = field(default_factory=TriggerMachine.with_one_task)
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
_H = TypeVar("_H", bound=Hypothesis)


class Scorer:
    """Scores hypotheses on one set of episodes. `baseline` is the best context without memory."""

    def __init__(
        self,
        experience: Experience,
        observations: Alphabet,
        actions: Alphabet,
        clocks: Alphabet | None,
        target: Target,
    ) -> None:
        self.experience, batch, steps = experience, experience.batch, experience.steps
        levels, is_noisy = experience.levels, experience.is_noisy
        if observations.is_exact and actions.is_exact and not is_noisy:
            levels = 2 * levels + experience.endings  # One may be the only sign of success.
        symbols, taken = observations.symbols(batch.observations), actions.symbols(batch.actions)
        contexts: dict[Context, list[np.ndarray]] = {
            "next": [symbols[steps]],
            "move": [symbols[steps - 1], taken[steps]],
            "action": [taken[steps]],
            "action and next": [taken[steps], symbols[steps]],
        }
        if target != "reward":
            levels, is_noisy = number_distinct(symbols[steps], levels * (target == "both")), False
            contexts = {"move": contexts["move"]}

        def given(columns: list[np.ndarray]) -> Outcomes:
            return Outcomes.of(steps - 1, number_distinct(*columns), levels, is_noisy=is_noisy)

        if clocks:
            # Often only a few readings matter, such as an empty battery, and the rest can be one.
            readings = clocks.symbols(batch.observations)
            few = (1 + readings[steps]) * in_unusual_context(readings[steps], levels)
            timed = [[*contexts["move"], each] for each in (readings[steps - 1], few)]
            contexts["timed move"] = max(timed, key=lambda each: given(each).log_evidence)
        self.outcomes = {context: given(columns) for context, columns in contexts.items()}
        self.baseline = _best_context(contexts, self.outcomes)
        self.known: list[np.ndarray] = []
        """Further columns, (steps,) each, that every context holds."""

        # A score or a fine may come at the time limit. Keeping time would then gain more than the
        # memory that the score depends on, so every context says whether the limit is reached.
        at_limit = experience.is_at_limit
        set_apart = given([(1 + number_distinct(*contexts[self.baseline])) * ~at_limit])
        if set_apart.log_evidence > self.outcomes[self.baseline].log_evidence + _CONVINCING_GAIN:
            contexts = {context: [*columns, at_limit] for context, columns in contexts.items()}
            outcomes = {context: given(columns) for context, columns in contexts.items()}
            baseline = _best_context(contexts, outcomes)
            # If that explains every reward, then the time is just what has to be remembered.
            if len(outcomes[baseline]) and (
                observations.is_exact or not experience.follows_from_the_present(at_limit)
            ):
                self.outcomes, self.baseline, self.known = outcomes, baseline, [at_limit]

    def score(self, hypothesis: Hypothesis) -> float:
        """Return the log probability of the rewards, less the hypothesis's description length."""
        outcomes, states = self.outcomes[hypothesis.context], hypothesis.states(self.experience)
        return outcomes.log_evidence + outcomes.gain(states) - hypothesis.cost

    def in_context(self, hypothesis: _H) -> _H:
        """Move it to the baseline's context, if its own is not scored or lacks the clocks.

        Where the reward depends on the clocks, counting steps then gains nothing.
        """
        if self.baseline == "timed move" or hypothesis.context not in self.outcomes:
            return replace(hypothesis, context=self.baseline)
        return hypothesis

    def is_exact(self, hypothesis: Hypothesis) -> bool:
        states = hypothesis.states(self.experience)
        return self.outcomes[hypothesis.context].are_determined_by(states)

    def is_convincing(self, hypothesis: Hypothesis) -> bool:
        """Return whether it is exact, and on so much evidence that no other is worth a search."""
        return self.is_exact(hypothesis) and self.clearly_beats_baseline(hypothesis)

    def clearly_beats_baseline(self, hypothesis: Hypothesis) -> bool:
        return self.score(hypothesis) > self.outcomes[self.baseline].log_evidence + _CONVINCING_GAIN


class RewardMemory:
    """The best hypothesis so far. The alphabets are fitted once, to the `first` episodes.

    `effort` multiplies the budget of each search for a machine.
    """

    def __init__(
        self,
        first: Experience,
        rng: np.random.Generator,
        keep_alive: Callable[[], object],
        effort: float = 1,
    ) -> None:
        self._rng, self._keep_alive, self._budget = rng, keep_alive, effort * SEARCH_BUDGET
        rows, actions = first.batch.observations, first.batch.actions[first.steps]
        every, persistent = np.arange(rows.shape[1]), persistent_columns(rows, first.resets)
        self._all_columns = self.observations = Alphabet.fit(rows, every, OBSERVATION_REGIONS)
        self._actions = Alphabet.fit(actions, np.arange(actions.shape[1]), ACTION_REGIONS)
        # With a clock, no observation recurs in an episode, and every action seems to move. A
        # column that drifts does the same, and so counts as one.
        drifting = drifting_columns(rows, self._actions.symbols(actions), first.resets)
        clocks = np.intersect1d(persistent, np.r_[clock_columns(rows, first.resets), drifting])
        omits_clocks = 0 < len(clocks) < len(persistent)
        self._clocks = Alphabet.fit(rows, clocks, OBSERVATION_REGIONS) if omits_clocks else None
        kept = np.setdiff1d(persistent, clocks) if omits_clocks else persistent
        if 0 < len(kept) < len(every):
            self.observations = Alphabet.fit(rows, kept, OBSERVATION_REGIONS)
        self.is_tabular = self.observations.is_exact and self._actions.is_exact
        self._interaction_symbols = self._symbols_for_interactions(first)

        self.machine = MachineHypothesis("next", Symbols(self.observations))
        """The best machine, which guides the exploration even while registers do better."""
        self.best: Hypothesis = self.machine
        self.is_exact = False
        """Whether the best hypothesis accounts for every reward."""
        self.clearly_beats_baseline = False
        """Whether it scores far above the memoryless baseline."""
        self.target: Target = "reward"
        self._tried_in_combination: set[Context] = set()

    def with_destinations(self, experience: Experience) -> "RewardMemory | None":
        """Return a revised copy that also predicts where moves lead, if that takes other tasks.

        It is not tried where most moves have several destinations, which is likely to be chance.
        """
        if not self.is_tabular or (self.best.has_memory and not self.is_exact):
            return None
        wider = copy(self)
        wider.target = "both" if self.best.has_memory else "destination"
        wider._tried_in_combination = set()
        scorer = wider._scorer(experience, "destination")
        if not 0 < 2 * len(scorer.outcomes["move"]) < len(experience.steps):
            return None
        return wider if wider.update(experience, afresh=True) else None

    def update(self, experience: Experience, *, afresh: bool) -> bool:
        """Revise the hypotheses on all episodes so far, and return whether the tasks changed.

        It refines the best machine. With `afresh`, it also searches for others and for registers.
        """
        scorer = self._scorer(experience, self.target)
        earlier, self.machine = scorer.in_context(self.best), scorer.in_context(self.machine)
        found: list[Hypothesis] = [MachineHypothesis(scorer.baseline, Symbols(self.observations))]
        is_unexplained = len(scorer.outcomes[scorer.baseline]) > 0
        is_lossy = self.target == "reward" and (self._clocks is not None or not self.is_tabular)
        if is_unexplained and is_lossy and not earlier.has_memory:
            is_unexplained = not experience.follows_from_the_present()
        if is_unexplained and not scorer.is_convincing(earlier):
            for hypothesis in self._search(scorer, afresh=afresh):
                self._keep_alive()
                found.append(hypothesis := scorer.in_context(hypothesis))
                if scorer.is_convincing(hypothesis):
                    break

        machines = [each for each in [*found, self.machine] if isinstance(each, MachineHypothesis)]
        self.machine, new = max(machines, key=scorer.score), max(found, key=scorer.score)
        margin = MIN_IMPROVEMENT if earlier.has_memory and not scorer.is_exact(new) else 0
        is_better = scorer.score(new) > scorer.score(earlier) + margin + 1e-6
        if is_better and new.has_memory and not self.is_tabular:
            is_better = experience.is_helped_by(new.tasks(experience), *scorer.known)
        elif is_better and new.has_memory and new.context == "action" and not scorer.is_exact(new):
            # A memory can gain merely by predicting the observation, so control for that.
            is_better = scorer.outcomes["move"].depend_on(new.tasks(experience))
        self.best = new if is_better or not is_unexplained else earlier
        self.is_exact = not is_unexplained or scorer.is_exact(self.best)
        self.clearly_beats_baseline = scorer.clearly_beats_baseline(self.best)
        self.outcomes = scorer.outcomes[self.best.context]
        """The steps whose context alone does not determine their reward."""
        return not _same_partition(earlier.tasks(experience), self.best.tasks(experience))

    def _scorer(self, experience: Experience, target: Target) -> Scorer:
        return Scorer(experience, self.observations, self._actions, self._clocks, target)

    def _search(self, scorer: Scorer, *, afresh: bool) -> Iterator[Hypothesis]:
        """Yield the result of one search after another, the most promising first."""
        # Noise can hide that the observation matters, or make it seem that the action does.
        context: Context = "move" if scorer.baseline == "move" else "next"
        candidates = self._candidate_symbols(scorer.experience)
        starts = [MachineHypothesis(context, symbols) for symbols in candidates]
        other: Context = scorer.baseline if scorer.baseline == "action and next" else "move"
        starts.append(replace(starts[0], context="next" if context == "move" else other))
        starts[:0] = [MachineHypothesis("move", each) for each in self._interaction_symbols]
        if scorer.baseline == "timed move":
            starts.insert(0, MachineHypothesis(scorer.baseline, candidates[0]))
        yield self._search_machine(scorer, self.machine if self.machine.has_memory else starts[0])
        if afresh:
            # Where the baseline determines most rewards, the action alone is too coarse a context.
            by_action, by_baseline = scorer.outcomes.get("action"), scorer.outcomes[scorer.baseline]
            is_coarse = by_action is None or len(by_action) > 2 * len(by_baseline)
            contexts: list[Context] = (
                [scorer.baseline] if is_coarse else ["action", scorer.baseline]
            )
            yield from (self._search_registers(scorer, each) for each in dict.fromkeys(contexts))
            yield from (self._search_machine(scorer, start) for start in starts)

    def _search_machine(self, scorer: Scorer, start: MachineHypothesis) -> MachineHypothesis:
        start = start if start.context in scorer.outcomes else scorer.in_context(start)
        experience, outcomes = scorer.experience, scorer.outcomes[start.context]
        search = MachineSearch(
            start.symbols.of(experience), experience.resets, outcomes, self._budget
        )
        machine = search.search(start.machine, self._rng)
        found = replace(start, machine=machine, cost=search.cost(machine))
        if any(start.symbols is each for each in self._interaction_symbols):
            # Otherwise a wrong hypothesis could win merely by having a coarser context.
            variants = (replace(found, context=context) for context in scorer.outcomes)
            return max([found, *filter(scorer.is_exact, variants)], key=scorer.score)
        return found

    def _search_registers(self, scorer: Scorer, context: Context) -> RegisterHypothesis:
        experience, outcomes = scorer.experience, scorer.outcomes[context]
        rows, is_new = experience.register_rows, context not in self._tried_in_combination
        found = select_registers(rows, experience.resets, outcomes, in_combination=is_new)
        # Combinations are scored on a fixed number of steps, so more would show nothing new.
        if len(outcomes) >= MAX_STEPS_FOR_COMBINATIONS:
            self._tried_in_combination.add(context)
        width = experience.batch.observations.shape[1]
        return RegisterHypothesis(context, found, found.memories(width))

    def _symbols_for_interactions(self, first: Experience) -> list[Symbols]:
        """Return the ways to read a step with its action, if some action is an interaction.

        The first leaves out the columns that only a reset changes, such as the weather. A switch
        that is found under one of their values then holds under all. The last does so too, but
        marks a sparse reward, since such a column may say where it is paid, as a goal does.
        """
        if not self.is_tabular:
            return []
        rows, steps = first.batch.observations, first.steps
        seen, taken = self.observations.symbols(rows), self._actions.symbols(first.batch.actions)
        if not len(find_interactions(seen[steps - 1], taken[steps], seen[steps])):
            return []
        columns = np.intersect1d(self.observations.columns, changing_columns(rows, first.resets))
        narrower = [Alphabet(columns)] if len(columns) < len(self.observations.columns) else []
        ways = [Symbols(alphabet, self._actions) for alphabet in [*narrower, self.observations]]
        if narrower and (usual := first.usual_rewards):
            ways.append(replace(ways[0], usual_rewards=usual))
        return ways

    def _candidate_symbols(self, experience: Experience) -> list[Symbols]:
        """Return the ways in which a machine might read a step, the likeliest first."""
        default = Symbols(self.observations)
        if self.observations.is_exact:
            candidates = [default, replace(default, actions=self._actions)]
            if self._all_columns.is_exact and self._all_columns is not self.observations:
                candidates.append(Symbols(self._all_columns))
            return candidates
        usual = experience.usual_rewards
        return [replace(default, usual_rewards=usual), default] if usual else [default]


def _best_context(
    contexts: dict[Context, list[np.ndarray]], outcomes: dict[Context, Outcomes]
) -> Context:
    """Return the context that best predicts the outcomes without memory."""
    # Prefer one that determines them, unless it is too fine to repeat.
    deterministic = [
        context
        for context, columns in contexts.items()
        if not len(outcomes[context]) and 2 * number_distinct(*columns).max() < len(columns[0])
    ]
    best = max(deterministic or contexts, key=lambda each: outcomes[each].log_evidence)
    if best == "action" and 2 * len(outcomes["next"]) < len(outcomes["action"]):
        return "next"  # A few observations stand out of the noise, if only just.
    return best


def _same_partition(first: np.ndarray, second: np.ndarray) -> bool:
    """Return whether two labellings of the same rows differ only in their labels' numbers."""
    pairs = number_distinct(first, second).max()
    return bool(pairs == number_distinct(first).max() == number_distinct(second).max())
