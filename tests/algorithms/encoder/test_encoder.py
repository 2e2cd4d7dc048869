from dataclasses import replace

import gymnasium as gym
import numpy as np
import pytest

from wayfold import Encoder, WayfoldError


@pytest.mark.parametrize("snaps", [True, False])
def test_stepping_equals_embedding_the_whole_episode(grid_encoder, random_episode, snaps):
    encoder = Encoder(grid_encoder.inputs, [replace(grid_encoder.blocks[0], snaps=snaps)])
    observations, _, _ = random_episode(gym.make("wayfold/Grid-v0"))
    stepped = [encoder.start(observations[0])]
    for observation in observations[1:]:
        stepped.append(encoder.step(stepped[-1], observation))
    np.testing.assert_allclose(stepped, encoder.embed(observations), atol=1e-4)


def test_tasks_number_the_combination_of_blocks(grid_encoder, random_episode):
    twice = Encoder(grid_encoder.inputs, grid_encoder.blocks * 2)
    observations, _, _ = random_episode(gym.make("wayfold/Grid-v0"))
    assert twice.embed(observations).shape == (101, 32)
    np.testing.assert_array_equal(twice.tasks(observations), 6 * grid_encoder.tasks(observations))


def test_an_empty_episode_has_no_embeddings(grid_encoder):
    assert grid_encoder.embed([]).shape == (0, 16)


def test_another_environments_observation_is_refused(grid_encoder):
    with pytest.raises(WayfoldError, match="not in the environment's space"):
        grid_encoder.embed([[9, 9]])
