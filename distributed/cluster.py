"""What a job asks of the cluster that it runs on. No question waits for ever."""

import json
import time
from collections.abc import Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from importlib import import_module
from typing import Any

import ray
from ray._private import ray_constants
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.exceptions import RayError, RayTaskError
from ray.experimental.internal_kv import _internal_kv_get
from ray.util import placement_group, remove_placement_group
from ray.util.scheduling_strategies import NodeAffinitySchedulingStrategy

from ..core.errors import WayfoldError
from ..core.options import ClusterOptions
from ..core.progress import log
from .versions import check_same, own_version

# An autoscaler looks at the demand every five seconds, and reports what it did at its next look.
_SECONDS_FOR_AUTOSCALER = 12


@dataclass(frozen=True)
class Cluster:
    settings: ClusterOptions = field(default_factory=ClusterOptions)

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
                        "seconds in a `config=` file."
                    )
                time.sleep(0.25)
        finally:
            remove_placement_group(request)

    def require_cpu(self) -> None:
        self.require({"CPU": 1}, "No node has a CPU for Ray's tasks. Start one with --num-cpus.")

    def grow_to(self, cpus: int) -> None:
        """Ask an autoscaler for this many CPUs in all, and wait while it is starting nodes.

        This is for actors that reserve no CPU, which an autoscaler does not count as demand. It is
        no error if the cluster stays smaller.
        """
        # Only the nodes of `ray up` and KubeRay have a group. Nothing adds nodes to other clusters.
        has_groups = any("ray.io/node-group" in node["Labels"] for node in live_nodes())
        if not has_groups or _total_cpus() >= cpus:
            return
        log.info(f"Waiting up to {self.settings.wait:g} s for the cluster to grow to {cpus} CPUs.")
        # Unlike Ray's request_resources, these end with a killed job and replace no other job's.
        requests = [placement_group([{"CPU": 1}]) for _ in range(cpus)]
        try:
            start = active = time.monotonic()
            while _total_cpus() < cpus:
                now = time.monotonic()
                active = now if _are_nodes_starting() else active
                if now - start > self.settings.wait or now - active > _SECONDS_FOR_AUTOSCALER:
                    log.info(f"Going on with {_total_cpus():g} CPUs.")
                    return
                time.sleep(0.25)
        finally:
            for request in requests:
                remove_placement_group(request)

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


def _total_cpus() -> float:
    return sum(node["Resources"].get("CPU", 0) for node in live_nodes())


def _are_nodes_starting() -> bool:
    """What `ray status` shows as pending. Ray's two autoscalers report it in different places."""
    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_launches or status.pending_nodes)
    stored = _internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    report = json.loads(stored).get("autoscaler_report", {})
    return bool(report.get("pending_launches") or report.get("pending_nodes"))


def _is_met(demand: Mapping[str, float]) -> bool:
    return any(
        all(node["Resources"].get(name, 0) >= amount for name, amount in demand.items())
        for node in live_nodes()
    )
