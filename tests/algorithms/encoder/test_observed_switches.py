import gymnasium as gym
import numpy as np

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
