import numpy as np
import pytest
import torch

from wayfold.algorithms.encoder.gated_cell import GatedCellMemory
from wayfold.algorithms.encoder.gated_cell_torch import GatedCell


@pytest.mark.parametrize("seed", range(3))
def test_numpy_equals_torch_on_episodes_of_any_length(seed):
    rng = np.random.default_rng(seed)
    torch.manual_seed(seed)
    cell = GatedCell(5, 8, 3, marks_start=seed > 0)
    lengths = rng.integers(1, 30, 6)
    episodes = [torch.randn(length, 1, 5) * 3 for length in lengths]
    expected = torch.cat([cell.unroll(episode, torch.zeros(1, 3)) for episode in episodes])
    block = GatedCellMemory(cell.weights(), np.zeros((1, 3)), snaps=False)
    result = block.run(lambda rows: rows, torch.cat(episodes)[:, 0].numpy(), lengths)
    np.testing.assert_allclose(result, expected.detach()[:, 0], atol=1e-5)
