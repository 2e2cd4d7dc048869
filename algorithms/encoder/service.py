"""Which experts an encoder's blocks already serve."""

from dataclasses import replace

import numpy as np

from ..experts.batch import SimilarityBatch
from ..experts.consistency import skips_in_runs
from ..pooling.teams import History, may_hold_mistakes
from .agreement import batch_agreement, block_agreements
from .encoder import Encoder

LEAST_PREDICTED = 0.999
"""Of a batch that cannot hold mistakes."""


def unserved(history: History, kept: Encoder | None) -> History:
    """The batches of the experts that tell tasks apart which `kept` does not."""
    telling = {name for name, batch in history if _tells_more(batch, kept)}
    return [(name, batch) for name, batch in history if name in telling]


def with_all_experts(encoder: Encoder, history: History) -> Encoder:
    """An expert that trained no block is named on the one that predicts it, if any does."""
    blocks = encoder.blocks[:]
    for name, batch in dict(history).items():
        if batch.group_count > 1 and encoder.block_of(name) is None:
            found = block_agreements(encoder, batch)
            at = int(np.argmax([one.predicted + one.balanced for one in found]))
            if found[at].is_settled:
                blocks[at] = replace(blocks[at], experts=(*blocks[at].experts, name))
    return Encoder(encoder.inputs, blocks)


def _tells_more(batch: SimilarityBatch, kept: Encoder | None) -> bool:
    if kept is None or batch.group_count < 2:
        return kept is None and (batch.group_count > 1 or skips_in_runs(batch))
    found = batch_agreement(kept, batch)
    if found.is_settled and found.predicted < LEAST_PREDICTED:
        return not may_hold_mistakes(batch, with_actions=kept.uses_actions)
    return not found.is_settled
