"""Training one block for each team of experts, on inputs that they all share."""

from collections.abc import Sequence
from dataclasses import replace

import numpy as np

from ..experts.batch import SimilarityBatch
from ..experts.consistency import depends_on_actions
from ..layout import Layout
from ..pooling.teams import Team
from .contrastive import EmTrainer, TripletTrainer
from .encoder import Encoder
from .inputs import Channel, Inputs
from .match import MatchTrainer
from .settings import LearnerSettings, TrainerName
from .trainer import Record, Trainer

TRAINERS: dict[TrainerName, type[Trainer]] = {
    "match": MatchTrainer,
    "triplet": TripletTrainer,
    "em": EmTrainer,
}


class BlockTraining:
    """Each `fit` goes on from the last. The blocks of a `kept` encoder come first, unchanged."""

    def __init__(
        self,
        layouts: tuple[Layout, Layout],
        trainer_name: TrainerName,
        settings: LearnerSettings,
        rng: np.random.Generator,
        record: Record,
        kept: Encoder | None = None,
    ) -> None:
        self._layouts, self._kind, self._settings = layouts, TRAINERS[trainer_name], settings
        self._rng, self._record, self._kept = rng, record, kept
        self._inputs = kept.inputs if kept else None
        self._trainers: dict[tuple[str, bool], Trainer] = {}
        self._adopted: Encoder | None = None

    def fit(self, teams: Sequence[Team]) -> Encoder:
        inputs = self._fit_inputs(teams)
        blocks = self._kept.reading(inputs).blocks[:] if self._kept else []
        for team in teams:
            key, width = (team.experts[0], team.is_pooled), self._width(team.batches)
            trainer = self._trainers.get(key)
            if trainer is None or trainer.inputs is not inputs or trainer.width < width:
                trainer = self._kind(inputs, width, self._settings, self._rng, self._record)
                self._trainers[key] = trainer
                if self._adopted and self._adopted.inputs is inputs:
                    trainer.adopt(self._adopted, team.experts[0])
            blocks.append(replace(trainer.fit(team.batches), experts=tuple(team.experts)))
        self._adopted = None
        return Encoder(inputs, blocks)

    def adopt(self, encoder: Encoder) -> None:
        """Go on from the weights that an earlier training gave."""
        self._adopted, self._inputs = encoder, encoder.inputs

    def _width(self, batches: list[SimilarityBatch]) -> int:
        groups = max(batch.group_count for batch in batches)
        return self._settings.width or (64 if groups <= 16 else 128 if groups <= 64 else 256)

    def _fit_inputs(self, teams: Sequence[Team]) -> Inputs:
        """The same as before, unless exploring has found more than they can hold."""
        batches = [batch for team in teams for batch in team.batches]
        inputs = self._inputs
        latest = [batch for team in teams for batch in team.latest] if inputs else batches
        if inputs is None or (not self._kept and _overflows(inputs, latest)):
            rows = np.concatenate([batch.observations for batch in batches])
            inputs = Inputs(Channel.fit(self._layouts[0], rows), inputs.action if inputs else None)
        wanted = self._settings.previous_action
        if inputs.action is None and wanted is None:
            wanted = any(team.needs_actions for team in teams) or any(
                map(depends_on_actions, latest)
            )
        if inputs.action is None and wanted and batches:
            rows = np.concatenate([batch.actions[batch.times > 0] for batch in batches])
            inputs = replace(inputs, action=Channel.fit(self._layouts[1], rows))
        self._inputs = inputs
        return inputs


def _overflows(inputs: Inputs, batches: list[SimilarityBatch]) -> bool:
    features = inputs.observation.features
    return any(features.share_outside(batch.observations) > 0.005 for batch in batches)
