"""Faults on a real Ray of two nodes. `make test-cluster` has them on separate hosts."""

import contextlib
import os
import time
from functools import partial
from itertools import pairwise

import pytest
import ray
from ray.cluster_utils import Cluster as Nodes

from wayfold import Expert, WayfoldError
from wayfold.core.options import ClusterOptions
from wayfold.distributed import serialisation
from wayfold.distributed.cluster import SPREAD_ACTOR, Cluster
from wayfold.distributed.executor import RayExecutor
from wayfold.distributed.expert_pool import start_expert_pool
from wayfold.distributed.ray_private import loopback_only
from wayfold.envs.experts import numbering
from wayfold.envs.factory import EnvSource
from wayfold.experts.episode_sources import MIN_EPISODES
from wayfold.storage.checkpoints import digest

GRID = EnvSource.of("wayfold/Grid-v0", {})


@pytest.fixture(scope="module")
def nodes(tmp_path_factory):
    """The second node alone has the resource `vault`, and the module `vaulted` in its folder."""
    folder = tmp_path_factory.mktemp("vault")
    (folder / "vaulted.py").write_text("from wayfold.envs.experts import numbering as expert")
    with loopback_only():
        nodes = Nodes(initialize_head=True, connect=True, head_node_args={"num_cpus": 1})
        with contextlib.chdir(folder):
            nodes.add_node(num_cpus=1, resources={"vault": 1})
        yield nodes
        ray.shutdown()
        nodes.shutdown()


def troubled(trouble, marker=None):
    """An expert that gets into trouble in its second batch: once, if it can leave a marker."""
    calls = iter(range(10**9))

    def judge(episode):
        if next(calls) == MIN_EPISODES + 2 and not (marker and marker.exists()):
            marker and marker.touch()
            trouble()
        return [info["task"] for info in episode.infos]

    return Expert.from_task(judge)


def conversation(experts):
    """Three batches from each expert, and the faults on the way."""
    rows = []
    with start_expert_pool(experts, GRID, [0], record=rows.append) as panel:
        batches = [panel.sample(400, explore=False) for _ in range(3)]
    return batches, [(row["expert"], row["event"]) for row in rows if "warning" in row]


@pytest.fixture(scope="module")
def calm(nodes):
    return conversation({"alice": numbering, "bob": numbering})[0]


def test_a_placed_expert_needs_its_module_on_that_node_alone(calm):
    assert digest(conversation({"alice": "vaulted:expert@vault"})[0][2]["alice"]) == digest(
        calm[2]["alice"]
    )
    with pytest.raises(WayfoldError, match="ModuleNotFoundError"):
        conversation({"alice": "vaulted:expert@node:__internal_head__"})


def test_actors_go_to_the_nodes_in_turn(nodes):
    @ray.remote(**SPREAD_ACTOR)
    class Probe:
        def node(self):
            return ray.get_runtime_context().get_node_id()

    # Random placement would alternate one time in 32.
    found = [ray.get(Probe.remote().node.remote()) for _ in range(6)]
    assert all(one != other for one, other in pairwise(found))


def test_a_dead_expert_restarts_and_changes_no_batch(calm, tmp_path):
    dying = troubled(partial(os._exit, 1), tmp_path / "died")
    batches, faults = conversation({"alice": dying, "bob": numbering})
    assert faults == [("alice", "restarted")]
    assert digest(batches) == digest(calm)


@pytest.mark.slow
def test_an_expert_that_keeps_failing_is_dropped(calm):
    batches, faults = conversation({"alice": troubled(lambda: 1 / 0), "bob": numbering})
    assert faults == [("alice", "dropped")]
    assert digest(batches[1:]) == digest([{"bob": found["bob"]} for found in calm[1:]])


@pytest.mark.slow
def test_an_expert_that_hangs_is_skipped(nodes):
    rows, hanging = [], troubled(partial(time.sleep, 600))
    with start_expert_pool(
        {"alice": hanging, "bob": numbering}, GRID, [0], record=rows.append
    ) as panel:
        assert [*panel.sample(400)] == ["alice", "bob"]
        # Only now, since a busy machine is slow to start an actor.
        panel._cluster = Cluster(ClusterOptions(deadline=3))
        assert [*panel.sample(400)] == ["bob"]
    assert (rows[-1]["expert"], rows[-1]["event"]) == ("alice", "skipped")


def test_another_version_on_a_node_is_refused(nodes, monkeypatch):
    Cluster().check_nodes()
    monkeypatch.setattr(serialisation, "own_version", lambda: "0.0.1")
    with pytest.raises(WayfoldError, match=r"has wayfold version .* this job runs version 0.0.1"):
        conversation({"alice": "vaulted:expert@vault"})


def test_tasks_spread_and_outlive_their_node(nodes, tmp_path):
    def wait_at(gate):
        node = ray.get_runtime_context().get_node_id()
        (tmp_path / node).touch()
        while not gate.exists():
            time.sleep(0.05)
        return node

    errands = RayExecutor(Cluster(), "Chain")
    for number in range(2):
        errands.send(number, wait_at, tmp_path / "gate")
    while len([*tmp_path.iterdir()]) < 2:
        time.sleep(0.05)
    nodes.remove_node(*nodes.worker_nodes)
    (tmp_path / "gate").touch()
    done = [errands.next_done() for _ in range(2)]
    assert sorted(one.losses for one in done) == [0, 1]
    assert {one.value for one in done} == {nodes.head_node.node_id}
