"""What a job asks of the cluster that it runs on. No question waits for ever."""

import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import ray
from ray._private import ray_constants
from ray.exceptions import RayError, RayTaskError
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..errors import WayfoldError
from ..progress import log
from .settings import ClusterSettings
from .versions import check_same, own_version


@dataclass(frozen=True)
class Cluster:
    settings: ClusterSettings = field(default_factory=ClusterSettings)

    def require(self, demand: Mapping[str, float], complaint: str) -> None:
        """Return once some node is large enough for `demand`, whether or not it is busy."""
        if _is_met(demand):
            return
        if not ray_constants.ENABLE_RAY_CLUSTER:
            raise WayfoldError(complaint)  # No node can join a Ray on loopback.
        wait, names = self.settings.wait, " and ".join(demand)
        log.info(f"Waiting up to {wait:g} s for a node with enough {names}.")
        request = placement_group([dict(demand)])  # An autoscaler starts a node for it.
        try:
            until = time.monotonic() + wait
            while not _is_met(demand):
                if time.monotonic() > until:
                    raise WayfoldError(
                        f"{complaint} If the cluster autoscales, raise cluster.wait from {wait:g} "
                        "seconds in a --config file."
                    )
                time.sleep(0.25)
        finally:
            remove_placement_group(request)

    def require_cpu(self) -> None:
        self.require({"CPU": 1}, "No node has a CPU for Ray's tasks. Start one with --num-cpus.")

    def check_nodes(self) -> None:
        """Nodes that join later are checked when they open their first `Parcel`."""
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
        answered, _ = ray.wait([*asked], num_returns=len(asked), timeout=self.settings.wait)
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


def has_working_dir() -> bool:
    """Whether the current folder is Ray's own copy of one that was uploaded with the job."""
    return bool(ray.get_runtime_context().runtime_env.get("working_dir"))


def _is_met(demand: Mapping[str, float]) -> bool:
    return any(
        all(node["Resources"].get(name, 0) >= amount for name, amount in demand.items())
        for node in live_nodes()
    )
