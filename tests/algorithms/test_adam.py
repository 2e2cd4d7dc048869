import copy

import pytest
import torch

from wayfold.algorithms.adam import Adam


@pytest.mark.parametrize("max_norm", [0.05, torch.inf])
def test_it_takes_the_steps_of_torchs_optimiser(max_norm):
    torch.manual_seed(0)
    ours = torch.nn.Sequential(torch.nn.Linear(3, 8), torch.nn.Tanh(), torch.nn.Linear(8, 2))
    theirs = copy.deepcopy(ours)
    adam, peer = Adam(ours.parameters(), max_norm), torch.optim.Adam(theirs.parameters(), 0.01)
    for scale in range(1, 20):
        inputs = torch.randn(16, 3)
        adam.step(scale * ours(inputs).square().mean(), 0.01)
        peer.zero_grad()
        (scale * theirs(inputs).square().mean()).backward()
        torch.nn.utils.clip_grad_norm_(theirs.parameters(), max_norm)
        peer.step()
    torch.testing.assert_close(ours.state_dict(), theirs.state_dict())


def test_a_gradient_that_is_not_finite_changes_nothing():
    weights = torch.zeros(2, requires_grad=True)
    Adam([weights]).step(weights.sqrt().sum(), 0.1)
    assert weights.tolist() == [0, 0]
