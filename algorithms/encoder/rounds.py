"""The one loop of encoder rounds: train a block for each cluster, score, and keep the best.

Its callers, in `training.py`, differ only in where the data comes from (`RoundData`) and in when
they stop (`StoppingRule`).
"""

from collections import deque
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass, replace
from itertools import count
from typing import NamedTuple

import numpy as np

from ..automata.clustering import ExpertCluster
from ..automata.consistency import depends_on_actions, exact_symbols, repeat_often
from ..batches import SimilarityBatch
from .contrastive import EmTrainer, TripletTrainer
from .encoder import Encoder
from .evaluation import batch_agreement
from .inputs import EncoderInputs, Spaces, codec_for
from .match import MatchTrainer
from .options import LearnerOptions, TrainerName
from .trainer import LogMetrics, Trainer

TRAINERS: dict[TrainerName, type[Trainer]] = {
    "match": MatchTrainer,
    "triplet": TripletTrainer,
    "em": EmTrainer,
}
MIN_GAIN = 0.002
RECENT_ROUNDS, MAX_ERROR_RATIO = 4, 0.6
"""A gain counts only if it beats that many recent scores, or leaves under that share of errors."""
PERFECT, NEARLY_PERFECT = 1 - 1e-9, 0.99
"""Where observations never repeat, the edge of a target is never learnt exactly. There a nearly
perfect round counts as perfect, unless it halved the errors."""
MAX_SHARE_OUT_OF_RANGE = 0.005
UPDATES_PER_LOG = 20


@dataclass
class RoundData:
    """The clusters of experts that rounds train and test on. Here they are fixed."""

    training: list[ExpertCluster]
    testing: list[ExpertCluster]
    """The `latest` batches of these clusters score each round's encoder."""

    def refresh(self, encoder: Encoder, round_number: int) -> bool:
        """Fetch any new data before `encoder` is scored. Return whether it shows new groups."""
        return False


class StoppingRule(NamedTuple):
    patience: float
    """Stop after this many rounds in a row with neither a gain nor a new group."""
    perfect_rounds: int
    """Stop after this many rounds in a row in which the best score is perfect."""


class Round(NamedTuple):
    number: int
    """Counted from 1."""
    encoder: Encoder
    score: float
    best: Encoder
    """The best encoder so far on this round's test batches. A tie goes to the newer one."""
    best_score: float
    is_restored: bool
    is_last: bool


@dataclass
class EncoderTraining:
    """Trains one block for each cluster of experts, on inputs that all blocks share."""

    spaces: Spaces
    trainer_name: TrainerName
    options: LearnerOptions
    seed: int
    log_update: LogMetrics
    """Called after every gradient step."""
    reused: Encoder | None
    """An earlier encoder, whose blocks come first and stay as they are."""

    def __post_init__(self) -> None:
        self._rng = np.random.default_rng(self.seed)
        self._inputs = self.reused.inputs if self.reused else None
        self._trainers: dict[tuple[str, bool], Trainer] = {}

    def rounds(
        self,
        data: RoundData,
        stopping: StoppingRule,
        best: Encoder | None = None,
        restore: Callable[[int], Encoder | None] = lambda _: None,
    ) -> Iterator[Round]:
        """Yield each round, up to `options.max_rounds`. Iterate inside `repeatable_torch`.

        `best` is an encoder to beat. If `restore` has a round's encoder from an interrupted job,
        that round is not trained again.
        """
        rounds_without_gain = perfect_rounds = 0
        warm_start, recent = None, deque[float](maxlen=RECENT_ROUNDS)
        for number in range(1, self.options.max_rounds + 1):
            restored = restore(number)
            encoder = restored or self._train(data.training, warm_start)
            warm_start, self._inputs = restored, encoder.inputs

            has_new_groups = data.refresh(encoder, number)
            tests = [batch for cluster in data.testing for batch in cluster.latest]
            score = _score(encoder, tests)
            # Scored again, since exploring makes later batches harder.
            to_beat = _score(best, tests) if best else -1.0
            if best is None or score >= to_beat:
                best = encoder
            best_score = max(score, to_beat)

            # On a fresh batch the newer encoder often wins by chance, so a small lead is no gain.
            error, error_to_beat = 1 - score, 1 - to_beat
            beats_chance = score > max(recent, default=0) or error < MAX_ERROR_RATIO * error_to_beat
            has_gained = has_new_groups or (score > to_beat + MIN_GAIN and beats_chance)
            recent.append(score)
            rounds_without_gain = 0 if has_gained else rounds_without_gain + 1

            counts_as_perfect = best_score > PERFECT or (
                best_score > NEARLY_PERFECT
                and error > error_to_beat / 2
                and not has_new_groups
                and not repeat_often(exact_symbols(tests, with_actions=False))
            )
            perfect_rounds = perfect_rounds + 1 if counts_as_perfect else 0
            has_stalled = rounds_without_gain >= stopping.patience
            is_perfect = perfect_rounds >= stopping.perfect_rounds
            is_last = has_stalled or is_perfect or number == self.options.max_rounds
            yield Round(number, encoder, score, best, best_score, restored is not None, is_last)
            if is_last:
                return

    def _train(self, clusters: Sequence[ExpertCluster], warm_start: Encoder | None) -> Encoder:
        """Train each cluster's block for one round. Its trainer goes on from the last round."""
        trainer_type, inputs, blocks = TRAINERS[self.trainer_name], self._fit_inputs(clusters), []
        if self.reused:
            extra = inputs.size - self.reused.inputs.size
            blocks = [block.with_extra_features(extra) for block in self.reused.blocks]
        for cluster in clusters:
            groups = max(batch.group_count for batch in cluster.batches)
            width = self.options.width or (64 if groups <= 16 else 128 if groups <= 64 else 256)
            trainer = self._trainers.get(key := (cluster.experts[0], cluster.is_pooled))
            if trainer is None or trainer.inputs is not inputs or trainer.width < width:
                trainer = trainer_type(inputs, width, self.options, self._rng, self.log_update)
                self._trainers[key] = trainer
                index = warm_start.block_of(cluster.experts[0]) if warm_start else None
                if warm_start and warm_start.inputs is inputs and index is not None:
                    trainer.warm_start(warm_start.blocks[index])
            blocks.append(replace(trainer.fit(cluster.batches), experts=tuple(cluster.experts)))
        return Encoder(inputs, blocks)

    def _fit_inputs(self, clusters: Sequence[ExpertCluster]) -> EncoderInputs:
        """Return the last round's inputs, unless new batches leave their range or need actions."""
        observation_space, action_space = self.spaces
        inputs = self._inputs
        batches = [batch for cluster in clusters for batch in cluster.batches]
        new = [batch for cluster in clusters for batch in cluster.latest] if inputs else batches
        if inputs is None or (not self.reused and _is_out_of_range(inputs, new)):
            rows = np.concatenate([batch.observations for batch in batches])
            codec = codec_for(observation_space).fit(observation_space, rows)
            inputs = EncoderInputs(codec, inputs.action if inputs else None)
        use_actions = self.options.previous_action
        if inputs.action is None and use_actions is None:
            are_needed = any(cluster.needs_actions for cluster in clusters)
            use_actions = are_needed or any(map(depends_on_actions, new))
        if inputs.action is None and use_actions and batches:
            rows = np.concatenate([batch.actions[batch.times > 0] for batch in batches])
            inputs = replace(inputs, action=codec_for(action_space).fit(action_space, rows))
        return inputs


def log_some_updates(log_metrics: LogMetrics, first_update: int = 0) -> LogMetrics:
    """Return a function that numbers the updates, and logs one in UPDATES_PER_LOG."""
    updates = count(first_update)

    def log_update(metrics: dict[str, float]) -> None:
        if (update := next(updates)) % UPDATES_PER_LOG == 0:
            log_metrics({"update": update, **metrics})

    return log_update


def _score(encoder: Encoder, batches: list[SimilarityBatch]) -> float:
    """Return the mean balanced accuracy on the batches, or 1 if there are none."""
    return float(np.mean([batch_agreement(encoder, batch).balanced for batch in batches] or 1))


def _is_out_of_range(inputs: EncoderInputs, batches: list[SimilarityBatch]) -> bool:
    shares = (inputs.observation.share_out_of_range(batch.observations) for batch in batches)
    return any(share > MAX_SHARE_OUT_OF_RANGE for share in shares)
