from types import SimpleNamespace

import gymnasium as gym
import numpy as np

from wayfold.algorithms.batches import SimilarityBatch
from wayfold.algorithms.encoder.inputs import layout_for
from wayfold.algorithms.encoder.observed_switches import Switch, observe_switches
from wayfold.envs.experts import numbering
from wayfold.envs.grid import REFERENCE_TARGETS
from wayfold.experts.worker import ExpertWorker


def test_the_grids_machine_is_its_cycle_of_targets(grid_encoder):
    worker = ExpertWorker.with_simulator(
        numbering, gym.make("wayfold/Grid-v0"), np.random.default_rng(0)
    )
    machine = observe_switches(grid_encoder, 0, [worker.judge(worker.collect(8_000, explore=True))])
    tasks = grid_encoder.tasks([(0, 0), *REFERENCE_TARGETS]).tolist()
    start, *switches = machine.switches
    assert (start.source, start.target, machine.tasks) == (None, tasks[0], 5)
    assert {(one.source, one.target, one.label) for one in switches} == {
        (tasks[at], tasks[at + 1], str(target)) for at, target in enumerate(REFERENCE_TARGETS)
    }


def test_many_observations_are_described_by_their_ranges():
    switch = Switch(0, 1, 90, 90, [[0.1, 3, 9]], None, [(0, 0.05, 0.35), (1, 3, 3)])
    assert switch.label == "[0] 0.05 to 0.35, [1] = 3"
    assert switch.describe(["x", "floor", "load"]) == "x 0.05 to 0.35, floor = 3"


def test_a_few_observations_are_listed_with_the_names_of_their_columns():
    switch = Switch(0, 1, 9, 1, [[0, 6]], [[2]], [])
    assert switch.describe(["raining", "stop"]) == "2 → (raining=0, stop=6)"


def test_ranges_come_with_the_action_if_it_is_always_the_same():
    for actions, label in ([[2], [2]], "2 → [1] = 0"), ([[2], [3]], "[1] = 0"):
        assert Switch(0, 1, 90, 40, [[0.5, 0], [0.6, 0]], actions, [(1, 0, 0)]).label == label


def test_a_switch_at_two_places_is_named_by_them_and_not_by_the_clock():
    places, times = np.random.default_rng(0).integers(5, size=(4_000, 2)), np.arange(4_000) % 40
    is_hit = ((places == 0).all(axis=1) | (places == 4).all(axis=1)) & (times > 0)
    tasks = is_hit.reshape(-1, 40).cumsum(axis=1).clip(max=1).ravel()
    rows = np.column_stack([places, times]).astype("f4")
    encoder = SimpleNamespace(
        blocks=[SimpleNamespace(experts=[], task_count=2)],
        inputs=SimpleNamespace(layout=layout_for(gym.spaces.Box(0, 40, (3,))), action=None),
        single_block=lambda _: SimpleNamespace(batch_tasks=lambda _: tasks),
    )
    batch = SimilarityBatch(rows, np.zeros((4_000, 1), "f4"), tasks, np.full(100, 40))
    _, switch = observe_switches(encoder, 0, [batch]).switches
    assert switch.describe(["x", "y", "time"]) == "x = 0, y = 0 or x = 4, y = 4"
