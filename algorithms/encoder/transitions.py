"""The distinct single steps of linked batches: what the `match` trainer learns."""

from dataclasses import dataclass

import numpy as np

from ...errors import WayfoldError
from ..experts.batch import UNJUDGED, SimilarityBatch
from ..layout import row_keys
from .inputs import Inputs
from .linking import START


@dataclass(frozen=True)
class Transitions:
    """From code `previous[i]`, `rows[i]` most often led to code `following[i]`."""

    previous: np.ndarray
    rows: np.ndarray
    following: np.ndarray

    @classmethod
    def of(cls, linked: list[tuple[SimilarityBatch, np.ndarray]], inputs: Inputs) -> "Transitions":
        """Each batch comes with its groups' codes."""
        tables = []
        for batch, codes in linked:
            following = np.append(codes, UNJUDGED)[batch.groups]
            previous = batch.before(following, START)
            table = np.column_stack([previous, inputs.batch_rows(batch), following])
            tables.append(table[(previous != UNJUDGED) & (following != UNJUDGED)].astype("f4"))
        table = np.concatenate(tables)
        if not len(table):
            raise WayfoldError(
                "No two steps in a row were judged, and the match trainer learns from such pairs. "
                "Judge more steps, or use --trainer triplet."
            )
        _, first, counts = np.unique(row_keys(table), return_index=True, return_counts=True)
        commonest_first = table[first[np.argsort(-counts, kind="stable")]]
        _, first = np.unique(row_keys(commonest_first[:, :-1]), return_index=True)
        table = commonest_first[first]
        return cls(table[:, 0].astype(int), table[:, 1:-1], table[:, -1].astype(int))

    def __len__(self) -> int:
        return len(self.rows)
