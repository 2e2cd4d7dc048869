import numpy as np

from wayfold.algorithms.control.exploration import ActionSequence, GoExploreArchive


def test_a_route_is_a_prefix_or_that_prefix_without_its_loops():
    routes, rng = GoExploreArchive(), np.random.default_rng(0)
    places = np.float32([[0], [1], [0], [2], [3], [2], [4], [5]])
    routes.add(ActionSequence(7, "abcdefg"), [None] * 6 + ["rare", "rare"], places)
    drawn = [routes.draw(rng) for _ in range(20)]
    assert {(route.seed, "".join(route.actions)) for route in drawn} == {(7, "abcdef"), (7, "cf")}
