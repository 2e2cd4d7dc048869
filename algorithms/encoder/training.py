"""Learning an encoder from experts' similarity batches, for `train` or for one trial of a sweep.

`learn_encoder` asks the experts for fresh batches in every round. `learn_encoder_exactly` is given
batches that already show every transition. `collect_batches` asks in advance, for the trials of a
sweep. All three lead to the loop in `rounds.py`.

An `EncoderTrial` trains on fixed batches, and is scored at each rung: a number of rounds after
which successive halving may stop it.
"""

import math
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from functools import partial

import numpy as np

from ...core.checkpointer import NO_CHECKPOINTER, Checkpointer
from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ...core.seeds import on_any_gpu, repeatable_torch
from ..automata.clustering import ExpertCluster, cluster_experts
from ..automata.consistency import exact_symbols, history_conflicts, skips_in_runs, step_conflicts
from ..automata.state_merging import infer_machines
from ..batches import UNJUDGED, NamedBatches, RequestBatches, SimilarityBatch
from ..outcomes import number_distinct
from ..spaces import Layout
from .encoder import Encoder
from .evaluation import assign_remaining_experts, batch_agreement, batches_to_learn
from .inputs import Spaces
from .options import LearnerOptions, TrainerName
from .register_training import add_register_blocks
from .rounds import TRAINERS, EncoderTraining, RoundData, StoppingRule, log_some_updates
from .trainer import LogMetrics

STOPPING = StoppingRule(patience=4, perfect_rounds=2)
MAX_DOUBLINGS = 3
MIN_COVERED_COUNT = 10
"""A pair of a task and an observation is well covered once a batch holds it this often."""
MAX_NUMBERS_PER_BATCH = 4_000_000
"""Batches of wide observations stop doubling here, since all batches are kept."""
MISTAKE_CHECK_ROUND, MIN_SKILL_WITHOUT_MISTAKES = 2, 0.8
"""From this round on, a lower skill on a batch is taken to mean that its expert makes mistakes."""


def learn_encoder(
    request: RequestBatches,
    spaces: Spaces,
    trainer_name: TrainerName,
    options: LearnerOptions,
    *,
    seed: int,
    log_metrics: LogMetrics,
    stored: NamedBatches = (),
    reused: Encoder | None = None,
    send_guide: Callable[[Encoder], None] = lambda _: None,
    checkpointer: Checkpointer = NO_CHECKPOINTER,
    first_update: int = 0,
    prefers_machines: bool = False,
) -> Encoder:
    """Return the best encoder of several rounds. Each new batch first tests it, then trains it.

    `stored` batches are there from the start. Experts that the `reused` encoder does not predict
    get new blocks after its own. Under `match`, one whose groups registers explain gets a block of
    those at once, unless it `prefers_machines` and one fits. Imperfect experts would explore badly
    by their own judgement, so `send_guide` gives them each round's encoder. Rounds in the
    `checkpointer` are not trained again, but the experts do repeat theirs, to get back to the state
    that they were in.
    """
    batches = _first_batches(request, options.batch_steps, stored, needed=reused is None)
    if trainer_name == "match":
        reused, with_registers = add_register_blocks(
            batches, request, spaces, options, reused, prefers_machines=prefers_machines
        )
        batches = [(name, batch) for name, batch in batches if name not in with_registers]
        if reused and with_registers and not batches_to_learn(batches, reused):
            return assign_remaining_experts(reused, batches)
        request = partial(_without_experts, with_registers, request)
    for _ in range(TRAINERS[trainer_name].extra_first_batches):
        batches += _with_groups(request(2 * options.batch_steps))
    log_update = log_some_updates(log_metrics, first_update)
    training = EncoderTraining(spaces, trainer_name, options, seed, log_update, reused)
    data = _LiveData(batches, request, send_guide, training)

    rounds = training.rounds(data, STOPPING, reused, lambda n: checkpointer.load(f"round{n}"))
    with repeatable_torch(seed), on_any_gpu():
        for result in rounds:
            number, score = result.number, result.score
            if not result.is_restored:
                groups = max((batch.group_count for _, batch in data.batches), default=0)
                log_metrics({"round": number, "agreement": score, "groups": groups})
                checkpointer.save(f"round{number}", result.encoder)
            report_progress("Encoder rounds", number, options.max_rounds, f"agreement {score:.1%}")
    return assign_remaining_experts(result.best, data.batches)


def learn_encoder_exactly(
    batches: NamedBatches,
    spaces: Spaces,
    options: LearnerOptions,
    *,
    seed: int,
    log_metrics: LogMetrics,
    reused: Encoder | None,
) -> Encoder | None:
    """Train `match` until it fits consistent batches that show every transition.

    Returns None if they hold no task to learn and there is no `reused` encoder.
    """
    if not (new := batches_to_learn(batches, reused)):
        return reused and assign_remaining_experts(reused, batches)
    with_actions = bool(options.previous_action)
    symbols = exact_symbols([batch for _, batch in new], with_actions=with_actions)
    inferred, _ = infer_machines(new, symbols, with_actions=with_actions)
    clusters = [ExpertCluster.as_judged([new[i] for i in indices]) for _, indices in inferred]
    log_update = log_some_updates(log_metrics)
    training = EncoderTraining(spaces, "match", options, seed, log_update, reused)
    until_perfect = StoppingRule(patience=math.inf, perfect_rounds=1)
    with repeatable_torch(seed), on_any_gpu():
        *_, last = training.rounds(RoundData(clusters, clusters), until_perfect)
    return assign_remaining_experts(last.best, batches)


def collect_batches(
    request: RequestBatches,
    layout: Layout,
    options: LearnerOptions,
    stored: NamedBatches,
    *,
    needed: bool,
) -> tuple[NamedBatches, NamedBatches]:
    """Return batches to train on, and one more from each live expert to test on.

    Asking goes on while exploring finds new groups. `layout` is that of the observations. If tasks
    are `needed`, batches that show none are an error.
    """
    batches = _first_batches(request, options.batch_steps, stored, needed=needed)
    for number in range(1, options.max_rounds + 1):
        fresh = _with_groups(request(_batch_steps(number, layout, options)))
        is_enough = number > MAX_DOUBLINGS + 1 and not _show_new_groups(fresh, batches)
        if is_enough or number == options.max_rounds:
            break
        batches += fresh
    return batches, fresh


def clusters_for_trainer(
    trainer: TrainerName, with_actions: bool | None, batches: NamedBatches, suspect_mistakes: bool
) -> list[ExpertCluster]:
    """Cluster the experts. `cluster_experts` explains `with_actions` and `suspect_mistakes`."""
    if not batches:
        return []
    clusters = cluster_experts(batches, with_actions, suspect_mistakes)
    # The paper's trainers can remember more than the groups show, with no machine's help.
    is_one_pool = len(clusters) == 1 and clusters[0].is_pooled
    if trainer != "match" and is_one_pool and all(map(_is_learnable, dict(batches).values())):
        return [ExpertCluster.as_judged(batches)]
    return clusters


class _LiveData(RoundData):
    """Data that grows by a batch from each live expert in every round, and is clustered again."""

    def __init__(
        self,
        batches: NamedBatches,
        request: RequestBatches,
        send_guide: Callable[[Encoder], None],
        training: EncoderTraining,
    ) -> None:
        self.batches = list(batches)
        self._request, self._send_guide, self._setup = request, send_guide, training
        self._suspect_mistakes = False
        self._cluster()

    def refresh(self, encoder: Encoder, round_number: int) -> bool:
        if any(cluster.is_pooled for cluster in self.training):
            self._send_guide(encoder)
        steps = _batch_steps(round_number, encoder.inputs.observation.layout, self._setup.options)
        if all(map(_is_well_covered, dict(self.batches).values())):
            steps = max(self._setup.options.batch_steps // 4, 1)
        fresh = _with_groups(self._request(steps))
        has_new_groups = _show_new_groups(fresh, self.batches)
        self.batches += fresh
        if round_number >= MISTAKE_CHECK_ROUND and not self._suspect_mistakes:
            newest = [batch for batch in dict(self.batches).values() if batch.group_count > 1]
            skills = (batch_agreement(encoder, batch).skill for batch in newest)
            self._suspect_mistakes = any(skill < MIN_SKILL_WITHOUT_MISTAKES for skill in skills)
        if fresh or round_number == MISTAKE_CHECK_ROUND:
            self._cluster()
        return has_new_groups

    def _cluster(self) -> None:
        new = batches_to_learn(self.batches, self._setup.reused)
        trainer, with_actions = self._setup.trainer_name, self._setup.options.previous_action
        clusters = clusters_for_trainer(trainer, with_actions, new, self._suspect_mistakes)
        self.training = self.testing = clusters


def _first_batches(
    request: RequestBatches, steps: int, stored: NamedBatches, *, needed: bool
) -> list[tuple[str, SimilarityBatch]]:
    """Ask for batches. If tasks are `needed`, double their size until one shows two tasks."""
    usable = [(name, batch) for name, batch in stored if batch.group_count]
    for doubling in range(MAX_DOUBLINGS + 2):
        fresh = request(steps * 2**doubling)
        batches = usable + _with_groups(fresh)
        if not needed or batches_to_learn(batches, None):
            return batches
    raise WayfoldError(
        f"Every batch from {', '.join([*dict(stored), *fresh])} has a single group or none, so "
        "there is nothing to tell apart. Check that the judge gives different tasks different "
        "labels, or that the reward depends on more than the last observation. If random episodes "
        "seldom finish the first task, raise learner.batch_steps."
    )


def _batch_steps(round_number: int, layout: Layout, options: LearnerOptions) -> int:
    """Return the size of the batches to ask for after this round."""
    limit = max(options.batch_steps, MAX_NUMBERS_PER_BATCH // len(layout.sizes))
    return min(options.batch_steps * 2 ** min(round_number, MAX_DOUBLINGS), limit)


def _without_experts(
    names: set[str], request: RequestBatches, steps: int, explore: bool = True
) -> dict[str, SimilarityBatch]:
    return {name: batch for name, batch in request(steps, explore).items() if name not in names}


def _is_well_covered(batch: SimilarityBatch) -> bool:
    """Return whether all is judged, and each observation has often come under each of its tasks.

    By Good and Turing's estimate, a larger batch would then show nothing new.
    """
    (symbols,) = exact_symbols([batch], with_actions=False)
    pairs = number_distinct(batch.previous(batch.groups, UNJUDGED), symbols)[batch.times > 0]
    counts = np.unique(pairs, return_counts=True)[1]
    is_clean = batch.groups.min() > UNJUDGED and not step_conflicts(batch, with_actions=False)
    return bool(is_clean and counts.min(initial=MIN_COVERED_COUNT) >= MIN_COVERED_COUNT)


def _with_groups(batches: Mapping[str, SimilarityBatch]) -> list[tuple[str, SimilarityBatch]]:
    """Leave out the batches in which no step was judged."""
    return [(name, batch) for name, batch in batches.items() if batch.group_count]


def _show_new_groups(fresh: NamedBatches, earlier: NamedBatches) -> bool:
    """Return whether a fresh batch has more groups than any earlier one of its expert."""
    return any(
        all(batch.group_count > old.group_count for sender, old in earlier if sender == name)
        for name, batch in fresh
    )


def _is_learnable(batch: SimilarityBatch) -> bool:
    """Return whether the batch skips no stretches, and its groups follow from the history."""
    return not skips_in_runs(batch) and not history_conflicts(batch, with_actions=False)


TRIAL_STOPPING = StoppingRule(patience=6, perfect_rounds=1)
"""The triplet loss often stalls for a few rounds before it finds one more task."""

KeepAlive = Callable[[], None]
"""Called often while a trial runs. It raises to stop the trial."""


@dataclass(frozen=True)
class Rung:
    """A trial's best encoder after some number of rounds, with its scores."""

    rounds: int
    score: float
    agreement: float
    is_last: bool
    """Whether the trial has ended by itself."""
    encoder: Encoder
    metrics: list[dict[str, float]]
    """The rows of the training curves so far."""

    @property
    def sort_key(self) -> tuple[float, bool, int]:
        """Higher is better. Ties go to an encoder that cannot drift, and then to fewer rounds."""
        return self.score, all(block.snaps for block in self.encoder.blocks), -self.rounds


@dataclass(frozen=True)
class EncoderTrial:
    """All that one trial needs, so that it can be sent to another process."""

    spaces: Spaces
    trainer: TrainerName
    options: LearnerOptions
    seed: int
    reused: Encoder | None
    data: RoundData
    scorer: Callable[[Encoder, KeepAlive], float] | None = None
    """Gives an encoder's score. Without it, the score is the agreement on the test batches."""

    def run(self, rungs: Sequence[int], keep_alive: KeepAlive) -> Iterator[Rung]:
        """Yield the result after each of these numbers of rounds, and when training ends."""
        rows: list[dict[str, float]] = []
        log_update = log_some_updates(rows.append)

        def on_update(metrics: dict[str, float]) -> None:
            log_update(metrics)
            keep_alive()

        setup = self.spaces, self.trainer, self.options, self.seed
        training = EncoderTraining(*setup, on_update, self.reused)
        with repeatable_torch(self.seed):
            for result in training.rounds(self.data, TRIAL_STOPPING):
                rows.append({"round": result.number, "agreement": result.score})
                if result.is_last or result.number in rungs:
                    best, agreement = result.best, result.best_score
                    score = self.scorer(best, keep_alive) if self.scorer else agreement
                    yield Rung(result.number, score, agreement, result.is_last, best, rows[:])
