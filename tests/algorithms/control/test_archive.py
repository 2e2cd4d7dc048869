import numpy as np

from wayfold.algorithms.control.exploration import ActionSequence, GoExploreArchive


def test_a_draw_is_a_prefix_or_that_prefix_without_its_loops():
    archive, rng = GoExploreArchive(), np.random.default_rng(0)
    rows = np.float32([[0], [1], [0], [2], [3], [2], [4], [5]])
    archive.add(ActionSequence(7, "abcdefg"), [None] * 6 + ["rare", "rare"], rows)
    drawn = [archive.draw(rng) for _ in range(20)]
    assert {(draw.seed, "".join(draw.actions)) for draw in drawn} == {(7, "abcdef"), (7, "cf")}
