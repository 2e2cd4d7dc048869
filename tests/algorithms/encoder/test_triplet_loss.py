import numpy as np
import pytest
import torch
from pytorch_metric_learning import distances, losses, miners, reducers

from wayfold.algorithms.encoder.triplet_loss import Annealing, triplet_loss

EUCLIDEAN = distances.LpDistance(normalize_embeddings=False)


def peer(margin):
    return losses.TripletMarginLoss(
        margin, smooth_loss=True, distance=EUCLIDEAN, reducer=reducers.MeanReducer()
    )


@pytest.mark.parametrize("seed", range(5))
def test_hardest_triplets_match_pytorch_metric_learning(seed):
    rng = np.random.default_rng(seed)
    groups, per_group, dimension = rng.integers(2, 7, 3)
    margin = rng.uniform(0, 2)
    embeddings = torch.tensor(rng.normal(size=(groups, per_group, dimension)), requires_grad=True)
    points, labels = embeddings.flatten(0, 1), torch.arange(groups).repeat_interleave(per_group)
    theirs = peer(margin)(points, labels, miners.BatchHardMiner(distance=EUCLIDEAN)(points, labels))
    ours = triplet_loss(embeddings, margin=margin, p_hard=1, rng=rng).loss
    torch.testing.assert_close(ours, theirs)
    torch.testing.assert_close(*(torch.autograd.grad(loss, embeddings) for loss in (ours, theirs)))


def test_random_triplets_average_to_the_loss_over_all_triplets():
    rng = np.random.default_rng(0)
    embeddings = torch.tensor(rng.normal(size=(3, 4, 2)))
    theirs = peer(1)(embeddings.flatten(0, 1), torch.arange(3).repeat_interleave(4)).item()
    ours = [triplet_loss(embeddings, margin=1, p_hard=0, rng=rng).loss.item() for _ in range(1_000)]
    assert abs(np.mean(ours) - theirs) < 4 * np.std(ours) / np.sqrt(len(ours))


def test_a_value_worked_by_hand():
    embeddings = torch.tensor([[[0.0], [1.0]], [[4.0], [6.0]]])
    result = triplet_loss(embeddings, margin=1, p_hard=1, rng=np.random.default_rng(0))
    excess = np.array([1 + 1 - 4, 1 + 1 - 3, 1 + 2 - 3, 1 + 2 - 5])
    assert result.loss.item() == pytest.approx(np.log1p(np.exp(excess)).mean())
    assert (result.positive, result.negative) == result.hardest == (1.5, 3.75)


def test_a_batch_without_a_triplet_is_an_error():
    with pytest.raises(ValueError, match="no triplet"):
        triplet_loss(torch.zeros(1, 4, 2), margin=1, p_hard=0, rng=np.random.default_rng(0))


def test_annealing_waits_until_the_largest_positive_is_below_the_smallest_negative():
    annealing = Annealing(0.1, window=2, rise=0.5)
    history = []
    for means in [(1, 2), (3, 4), (1, 3.5), (0, 9), (0, 9)]:
        annealing.observe(*means)
        history.append(annealing.p_hard)
    assert history == [0.1, 0.1, 0.6, 0.6, 1.0]
