from itertools import product

import numpy as np
import pytest

from wayfold import WayfoldError, expected_arrivals


@pytest.mark.parametrize("seed", range(5))
def test_the_interval_is_that_of_every_outcome_written_out(seed):
    chances, exact = np.random.default_rng(seed).random(9), np.zeros(10)
    for arrives in product((0, 1), repeat=9):
        exact[sum(arrives)] += np.where(arrives, chances, 1 - chances).prod()
    expected, low, high = expected_arrivals(chances, confidence=0.8)
    assert expected == pytest.approx(exact @ np.arange(10))
    assert exact[:low].sum() < 0.1 <= exact[: low + 1].sum()
    assert exact[high + 1 :].sum() <= 0.1 < exact[high:].sum()


def test_an_empty_store_and_a_certain_one():
    assert expected_arrivals([]) == (0, 0, 0)
    assert expected_arrivals([1, 0, 1]) == (2, 2, 2)
    with pytest.raises(WayfoldError, match="from 0 to 1"):
        expected_arrivals([0.5, np.nan])
