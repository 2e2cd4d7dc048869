"""Giving an expert a block of registers, where those explain its groups and no small machine does.

The expert may group steps by all that must be remembered, or only by what matters at that step. Its
groups may also be ones that the history merely makes likely, and then the block holds a belief.
"""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np
from scipy.linalg import block_diag
from sklearn.tree import DecisionTreeClassifier

from ...core.errors import WayfoldError
from ...core.progress import log
from ..automata.agreement import agreement
from ..automata.consistency import (
    exact_symbols,
    history_conflicts,
    history_ids,
    region_symbols,
    repeat_often,
    step_conflicts,
)
from ..batches import UNJUDGED, NamedBatches, RequestBatches, SimilarityBatch
from ..outcomes import Outcomes
from ..registers.candidates import are_symbolic, register_rows
from ..registers.register import NO_ACTION, Register
from .encoder import Encoder
from .evaluation import batches_to_learn
from .inputs import EncoderInputs, Spaces, codec_for
from .options import LearnerOptions
from .register_memory import NO_VALUE, RegisterMemory, TaskTree
from .soft_bins import SoftBinCodec

MAX_SMALL_MACHINE = 12
"""Up to this many tasks, a machine is preferred to registers, since it can be drawn and planned."""
MAX_BELIEF_TASKS = 64
MAX_EXACT_KNOTS, REAL_KNOTS = 256, 16
MIN_HELD_OUT_ACCURACY = 0.995
"""Below it, the expert is asked for a batch that is LARGER_BATCH times the size."""
LARGER_BATCH = 8
_MACHINE_BUDGET = 1e8
_MAX_SWITCH_SHARE = 0.2
"""If a smaller share of the steps switch, and observations never repeat, a machine is assumed."""
_MAX_UNREPEATED_SHARE = 0.25
"""The most that histories with a task of their own may make up of all."""
_MAX_LASTING_ERRORS = 0.1
_MAX_NEW_GROUP_SHARE = 0.0005
"""If a step is likelier than this to show a new group, the expert is asked for a larger batch."""
_HELD_OUT_EVERY = 5
_DOUBTFUL_ACCURACY, _MIN_STANDARD_ERRORS = 0.9, 2
"""Registers with a lower held-out accuracy must beat chance by this many standard errors."""


def add_register_blocks(
    batches: NamedBatches,
    request: RequestBatches,
    spaces: Spaces,
    options: LearnerOptions,
    encoder: Encoder | None,
    *,
    prefers_machines: bool,
) -> tuple[Encoder | None, set[str]]:
    """Return the encoder with a new block for each expert that needs one, and those experts.

    With `prefers_machines`, an expert whose groups form a task machine of any size gets none.
    """
    experts: set[str] = set()
    with_actions = options.previous_action is not False
    for name in dict(batches):
        batch = max((own for sender, own in batches if sender == name), key=lambda b: len(b.groups))
        if not batches_to_learn([(name, batch)], encoder):
            continue
        if prefers_machines and _is_machine(batch, with_actions):
            continue
        if not (registers := _best_registers(name, batch, with_actions)):
            continue
        # Groups that were met once show how often a new one would turn up (Good, 1953).
        singletons = np.sum(np.bincount(batch.groups[batch.groups != UNJUDGED]) == 1)
        lacks_groups = singletons > _MAX_NEW_GROUP_SHARE * len(batch.groups)
        if lacks_groups or _held_out_accuracy(registers, batch) < MIN_HELD_OUT_ACCURACY:
            # Exploring repeats a few seeds, which would distort the odds of a belief.
            explore = not history_conflicts(batch, with_actions=with_actions)
            larger = request(LARGER_BATCH * options.batch_steps, explore).get(name, batch)
            if len(larger.groups) > len(batch.groups):
                registers = _best_registers(name, larger, with_actions) or registers
                # The search treats steps as independent, so a few long episodes can mislead it.
                is_doubtful = _held_out_accuracy(registers, larger) < _DOUBTFUL_ACCURACY
                if is_doubtful and not _beat_chance(registers, batch):
                    continue
                batch = larger
        encoder = _with_block(encoder, name, registers, batch, spaces)
        log.info("For %s, the encoder keeps %s.", name, "; and ".join(encoder.describe(-1)))
        experts.add(name)
    return encoder, experts


def memoryless_encoder(batch: SimilarityBatch, spaces: Spaces, experts: Sequence[str]) -> Encoder:
    """Return an encoder with a single task, which scales observations as in the batch."""
    inputs = EncoderInputs(codec_for(spaces[0]).fit(spaces[0], batch.observations))
    tree = TaskTree(
        np.array([-1]), np.zeros(1), np.zeros((1, 2), int), np.array([0]), np.ones((1, 1))
    )
    decoder = np.zeros((1 + inputs.size, 1), np.float32)
    block = RegisterMemory([], [], tree, decoder, np.zeros(1, bool), 1, snaps=True)
    return Encoder(inputs, [replace(block, experts=tuple(experts))])


def _is_machine(batch: SimilarityBatch, with_actions: bool) -> bool:
    """Return whether the same group and step always led to the same next group."""
    return not all(step_conflicts(batch, with_actions=flag) for flag in {False, with_actions})


def _best_registers(name: str, batch: SimilarityBatch, with_actions: bool) -> list[Register]:
    """Return the registers that explain the batch, or none if a task machine suits it better."""
    symbols = exact_symbols([batch], with_actions=False)
    repeats, is_small = repeat_often(symbols), batch.group_count <= MAX_SMALL_MACHINE
    judged = np.flatnonzero(batch.groups != UNJUDGED)
    is_machine = _is_machine(batch, with_actions)
    if repeats and is_small and is_machine:
        return []
    # Where observations never repeat, rare switches are the only evidence for a machine.
    if not repeats and batch.switches[judged].mean() < _MAX_SWITCH_SHARE:
        return []

    # These load numba, which the experts above do not need.
    from ..automata.outcome_search import MachineSearch, TriggerMachine
    from ..registers.selection import select_registers

    resets = batch.times == 0
    actions_vary = len(np.unique(batch.actions[~resets], axis=0)) > 1
    rows = register_rows(batch, with_actions=with_actions and actions_vary)
    outcomes = Outcomes.of(judged, np.zeros(len(judged), int), batch.groups[judged])
    score_to_beat = 0.0
    if is_small:
        (own,) = symbols if repeats else region_symbols([batch], with_actions=False)
        search = MachineSearch(own, resets, outcomes, _MACHINE_BUDGET)
        machine = search.search(TriggerMachine.with_one_task(), np.random.default_rng(0))
        states = machine.states(own, resets)
        fit = agreement(states, batch.groups)
        # A judge's random mistakes each add a switch. More errors than that mean that the history
        # only makes the group likely, which registers can express and a machine cannot.
        if 1 - fit.purity <= max((batch.switches & ~resets)[judged].mean(), _MAX_LASTING_ERRORS):
            if fit.is_explained:
                return []
            score_to_beat = outcomes.gain(states) - search.cost(machine)

    selection = select_registers(rows, resets, outcomes)
    states = selection.states(rows, resets)
    if is_small:
        is_better = outcomes.gain(states) - selection.cost > score_to_beat
        return selection.registers if is_better else []
    if selection.registers and outcomes.are_determined_by(states):
        return selection.registers
    _check_tasks_recur(name, batch)
    # A machine that has no contradiction can be learned exactly, and so beats a near miss.
    is_close = selection.registers and _held_out_accuracy(selection.registers, batch) > 0.8
    return selection.registers if is_close and not (repeats and is_machine) else []


def _check_tasks_recur(name: str, batch: SimilarityBatch) -> None:
    """Raise if many histories have a task of their own, since nothing can learn those."""
    histories = history_ids(batch.observations, batch.times)
    groups = batch.groups[np.unique(histories, return_index=True)[1]]
    groups = groups[groups != UNJUDGED]
    if (share := np.mean(np.bincount(groups)[groups] == 1)) > _MAX_UNREPEATED_SHARE:
        raise WayfoldError(
            f"The tasks of {name} multiply: it named {batch.group_count:,} in {len(groups):,} "
            f"histories, and {share:.0%} of those have a task that no other one has. Have its "
            "judge return only what matters at each step, such as the answer that is due. Or leave "
            "out `expert=`, to learn from the environment's rewards."
        )


def _values(registers: Sequence[Register], batch: SimilarityBatch) -> np.ndarray:
    """Return each register's value after each step: (steps, registers)."""
    from ..registers.selection import register_values

    rows, resets = register_rows(batch), batch.times == 0
    return np.column_stack([register_values(register, rows, resets) for register in registers])


def _fit_tree(values: np.ndarray, groups: np.ndarray) -> DecisionTreeClassifier:
    judged = groups != UNJUDGED
    tree = DecisionTreeClassifier(criterion="entropy", random_state=0)
    return tree.fit(np.nan_to_num(values[judged], nan=NO_VALUE), groups[judged])


def _held_out_hits(
    values: np.ndarray, batch: SimilarityBatch, fold: int
) -> tuple[np.ndarray, np.ndarray]:
    """Return the judged steps of every fifth episode, and which a tree of the others gets right."""
    judged = batch.groups != UNJUDGED
    held_out = np.cumsum(batch.times == 0) % _HELD_OUT_EVERY == fold
    steps = np.flatnonzero(held_out & judged)
    if not (len(steps) and (~held_out & judged).any()):
        return steps, np.zeros(len(steps), bool)
    tree = _fit_tree(values[~held_out], batch.groups[~held_out])
    return steps, tree.predict(np.nan_to_num(values[steps], nan=NO_VALUE)) == batch.groups[steps]


def _held_out_accuracy(registers: Sequence[Register], batch: SimilarityBatch) -> float:
    """Return how well a tree predicts the groups of every fifth episode, from the others."""
    _, hits = _held_out_hits(_values(registers, batch), batch, 0)
    return float(hits.mean()) if len(hits) else 0.0


def _beat_chance(registers: Sequence[Register], batch: SimilarityBatch) -> bool:
    """Return whether they beat the commonest group, in cross-validation over whole episodes."""
    values = _values(registers, batch)
    folds = (_held_out_hits(values, batch, fold) for fold in range(_HELD_OUT_EVERY))
    steps, hits = map(np.concatenate, zip(*folds, strict=True))
    episodes, groups = (np.cumsum(batch.times == 0) - 1)[steps], batch.groups[steps]
    if len(np.unique(episodes)) < _HELD_OUT_EVERY:
        return False
    gains = np.bincount(episodes, hits * 1.0 - (groups == np.bincount(groups).argmax()))
    return bool(gains.mean() > _MIN_STANDARD_ERRORS * gains.std() / np.sqrt(len(gains)))


def _with_block(
    encoder: Encoder | None,
    name: str,
    registers: list[Register],
    batch: SimilarityBatch,
    spaces: Spaces,
) -> Encoder:
    """Return the encoder with one more block, and with the action as an input if that needs it."""
    blocks = encoder.blocks if encoder else []
    before = inputs = (encoder or memoryless_encoder(batch, spaces, ())).inputs
    width = batch.observations.shape[1]
    if inputs.action is None and any(max(register.columns) >= width for register in registers):
        codec = codec_for(spaces[1]).fit(spaces[1], batch.actions[batch.times > 0])
        inputs = replace(inputs, action=codec)
    blocks = [block.with_extra_features(inputs.size - before.size) for block in blocks]

    values = _values(registers, batch)
    fitted = _fit_tree(values, batch.groups).tree_
    beliefs = fitted.value[:, 0].astype(np.float32)
    tree = TaskTree(
        registers=fitted.feature.copy(),
        thresholds=fitted.threshold.copy(),
        children=np.column_stack([fitted.children_left, fitted.children_right]),
        tasks=beliefs.argmax(axis=1),
        beliefs=beliefs if beliefs.shape[1] <= MAX_BELIEF_TASKS else beliefs[:, :0],
    )
    rows = register_rows(batch, with_actions=inputs.action is not None)
    # Even a sum over the longest episode then stays far below 1.
    scale = 2.0 ** -(24 + int(np.ceil(np.log2(1 + np.abs(rows).max()))))
    knots = [*map(_knots, values.T)]
    block = RegisterMemory(registers, knots, tree, _decoder(inputs), are_symbolic(rows), scale)
    return Encoder(inputs, [*blocks, replace(block, experts=(name,))])


def _knots(values: np.ndarray) -> np.ndarray:
    """Give each of a few values its own bin, and spread the bins of others by quantiles."""
    known = values[~np.isnan(values)]
    if len(distinct := np.unique(known)) <= MAX_EXACT_KNOTS:
        return distinct if len(distinct) else np.zeros(1)
    return np.unique(np.quantile(known, np.linspace(0, 1, REAL_KNOTS)))


def _decoder(inputs: EncoderInputs) -> np.ndarray:
    """Return `RegisterMemory.decoder`. A value is the mean of its knots, weighted by their bins."""
    offsets, maps = [], []
    # After a reset the features of the action are all zero, which leaves the offset alone.
    for codec, offset in (inputs.observation, 0), (inputs.action, NO_ACTION):
        if isinstance(codec, SoftBinCodec):
            offsets += [offset] * len(codec.layout.sizes)
            weights = np.where(codec.peak > 0, codec.centre.astype(np.float64) - offset, 0)
            is_own_column = codec.column[:, None] == range(len(codec.layout.sizes))
            maps.append(weights[:, None] * is_own_column)
    return np.vstack([offsets, block_diag(*maps)])
