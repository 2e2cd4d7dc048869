import numpy as np
import pytest
import torch

from wayfold.algorithms.encoder.image_network import SUMMARY_SIZE, ImageNetwork, find_symbols


def test_the_network_is_two_strided_convolutions():
    rng = np.random.default_rng(0)
    frames = rng.integers(256, size=(3, 48, 64, 3), dtype=np.uint8)  # Its kernels are 3x4 and 2x2.
    first, second = (np.float32(rng.normal(size=shape)) for shape in [(5, 3, 4, 3), (2, 2, 2, 5)])
    weights = {"first.weight": first.reshape(5, -1), "second.weight": second.reshape(2, -1)}
    weights |= {"summary.weight": np.zeros((SUMMARY_SIZE, 128)), "symbols": find_symbols(frames)}
    weights |= {f"{layer}.bias": 0 for layer in ("first", "second", "summary")}
    _, found = ImageNetwork(weights | {"mean": np.float32(9), "map.mean": 0, "map.scale": 1})(
        frames
    )

    expected = torch.tensor(frames).permute(0, 3, 1, 2) - 9.0
    for kernel in first, second:
        weight = torch.tensor(kernel).permute(0, 3, 1, 2)
        expected = torch.conv2d(expected, weight, stride=kernel.shape[1:3]).relu()
    assert found == pytest.approx(expected.permute(0, 2, 3, 1).flatten(1).numpy(), abs=0.05)
