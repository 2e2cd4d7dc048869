"""Checking that a cluster has the nodes and resources that a job needs, with time limits."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import ray
from ray.exceptions import RayError, RayTaskError
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..core.errors import WayfoldError
from ..core.options import ClusterOptions
from ..core.progress import log
from . import ray_private
from .retries import MAX_RESTARTS
from .versions import check_same, own_version

# An autoscaler looks at the demand every five seconds, and reports what it did at its next look.
_SECONDS_FOR_AUTOSCALER = 12

SPREAD_ACTOR: Mapping[str, Any] = {"num_cpus": 0, "memory": 1, "scheduling_strategy": "SPREAD"}
"""Options for actors that go to the nodes in turn.

They reserve no CPU, or more actors than cores would wait for ever. They do reserve one byte, since
Ray sends an actor that reserves nothing to a random node, whatever its strategy.
"""
RESTARTING_ACTOR = {**SPREAD_ACTOR, "max_restarts": MAX_RESTARTS, "max_task_retries": MAX_RESTARTS}
"""The same, for an actor that Ray itself restarts, repeating the call that was lost."""


@dataclass(frozen=True)
class Cluster:
    """The Ray that a job runs on, with the job's limits on waiting for it."""

    options: ClusterOptions = field(default_factory=ClusterOptions)

    def require(self, demand: Mapping[str, float], message: str) -> None:
        """Wait for a node, busy or not, that has the resources in `demand`, or raise `message`."""
        if _is_met(demand):
            return
        if not ray_private.can_nodes_join():
            raise WayfoldError(message)
        wait, names = self.options.wait, " and ".join(demand)
        log.info(f"Waiting up to {wait:g} s for a node with enough {names}.")
        request = placement_group([dict(demand)])  # An autoscaler starts a node for it.
        try:
            until = time.monotonic() + wait
            while not _is_met(demand):
                if time.monotonic() > until:
                    raise WayfoldError(
                        f"{message} If the cluster autoscales, raise cluster.wait from {wait:g} "
                        "seconds in a `config=` file."
                    )
                time.sleep(0.25)
        finally:
            remove_placement_group(request)

    def require_cpu(self) -> None:
        self.require({"CPU": 1}, "No node has a CPU for Ray's tasks. Start one that has some.")

    def grow_to(self, cpus: int) -> None:
        """Ask an autoscaler for this many CPUs in all, and wait while it is starting nodes.

        This is for actors that reserve no CPU, which an autoscaler does not count as demand. It is
        no error if the cluster stays smaller.
        """
        # Only the nodes of `ray up` and KubeRay have a group. Nothing adds nodes to other clusters.
        has_groups = any("ray.io/node-group" in node["Labels"] for node in live_nodes())
        if not has_groups or _total_cpus() >= cpus:
            return
        log.info(f"Waiting up to {self.options.wait:g} s for the cluster to grow to {cpus} CPUs.")
        # Unlike Ray's request_resources, these end with a killed job and replace no other job's.
        requests = [placement_group([{"CPU": 1}]) for _ in range(cpus)]
        try:
            start = active = time.monotonic()
            while _total_cpus() < cpus:
                now = time.monotonic()
                active = now if ray_private.are_nodes_starting() else active
                if now - start > self.options.wait or now - active > _SECONDS_FOR_AUTOSCALER:
                    log.info(f"Going on with {_total_cpus():g} CPUs.")
                    return
                time.sleep(0.25)
        finally:
            for request in requests:
                remove_placement_group(request)

    def check_nodes(self) -> None:
        """Check that every node has this wayfold. `PickledWithModules` checks later ones."""
        if len(nodes := live_nodes()) < 2:
            return

        def installed() -> str:  # Nested, so that it travels whole to a node without wayfold.
            return import_module("wayfold.distributed.versions").own_version()

        asked = {
            ray.remote(installed)
            .options(num_cpus=0, max_retries=0, scheduling_strategy=on_node(node["NodeID"]))
            .remote(): node["NodeManagerHostname"]
            for node in nodes
        }
        answered, _ = ray.wait([*asked], num_returns=len(asked), timeout=self.options.wait)
        for reply in answered:
            # A node that has just been lost is no reason to stop.
            with suppress(RayError):
                try:
                    found = ray.get(reply)
                except RayTaskError:
                    found = None
                check_same(own_version(), found, asked[reply])


def live_nodes() -> list[dict[str, Any]]:
    return [node for node in ray.nodes() if node["Alive"]]


def on_node(node: str) -> NodeAffinitySchedulingStrategy:
    return NodeAffinitySchedulingStrategy(node, soft=False)


def _total_cpus() -> float:
    return sum(node["Resources"].get("CPU", 0) for node in live_nodes())


def _is_met(demand: Mapping[str, float]) -> bool:
    return any(
        all(node["Resources"].get(name, 0) >= amount for name, amount in demand.items())
        for node in live_nodes()
    )
