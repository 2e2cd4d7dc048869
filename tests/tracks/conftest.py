import json

import numpy as np
import pytest

import wayfold


@pytest.fixture(scope="session")
def exact_visits():
    """Visits with their ids and `seconds`, and the count of the fixes."""

    def summarise(*tracks, **options):
        table = wayfold.summarise(*tracks, **{"features": "paper", "keep_ids": True} | options)
        visits = table.to_pandas().assign(seconds=lambda it: np.exp(it.log_dwell))
        return visits, json.loads(table.schema.metadata[b"wayfold"])["fixes"]

    return summarise
