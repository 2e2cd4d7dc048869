"""Every use of Ray that is outside its public interface.

Ray is held to one minor version for the sake of this file. tests/distributed/test_ray_private.py
has a test for each use, which shows whether a newer Ray still fits.
"""

import faulthandler
import json
import logging
import os
import secrets
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager, suppress
from typing import Any

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader
from ray._private.node import Node, psutil
from ray.autoscaler.v2.sdk import get_cluster_status
from ray.autoscaler.v2.utils import is_autoscaler_v2
from ray.experimental import internal_kv

from ..core.errors import WayfoldError

_NAMESPACE = b"wayfold"


@contextmanager
def no_side_effects() -> Iterator[None]:
    """Keep `ray.init` from uploading the user's files, and from changing this process for good."""
    # Ray reads a token once for each process, and the next cluster may have another.
    forget_token = AuthenticationTokenLoader.instance().reset_cache
    with ExitStack() as stack:
        # Under `uv run`, Ray would send the whole current folder to the cluster.
        _override(stack, ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False)
        # Ray would set a native and a Python handler for SIGTERM, and never remove them.
        _override(stack, ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True)
        _override(stack, utils, "set_sigterm_handler", lambda _: None)
        if not faulthandler.is_enabled():
            stack.callback(faulthandler.disable)
        forget_token()
        stack.callback(forget_token)
        yield


@contextmanager
def loopback_only() -> Iterator[None]:
    """Make a Ray that is started in this block listen and connect on loopback alone."""
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name this also works on Linux: no route look-up, no public listener.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        # Without a token Ray would write one to ~/.ray.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
    }
    with environment_variables(variables), ExitStack() as stack:
        _override(stack, ray_constants, "ENABLE_RAY_CLUSTER", False)
        # The API server probes cloud metadata addresses, and has no switch for that.
        _override(stack, Node, "start_api_server", lambda *_, **__: None)
        # One machine needs no autoscaler, whose process is slow to start and to end.
        _override(stack, Node, "start_monitor", lambda *_, **__: None)
        # Ray waits for its agent, which starts seconds sooner without the dashboard's packages.
        _override(stack, utils, "get_dashboard_dependency_error", ImportError)
        yield


@contextmanager
def no_log_monitor() -> Iterator[None]:
    """Start a local Ray without the process that passes on what its workers print."""
    with ExitStack() as stack:
        _override(stack, Node, "start_log_monitor", lambda *_, **__: None)
        yield


@contextmanager
def environment_variables(variables: Mapping[str, str]) -> Iterator[None]:
    """Set these variables for the block. Afterwards, also undo any that Ray has set itself."""
    before = dict(os.environ)
    os.environ.update(variables)
    try:
        yield
    finally:
        for name in os.environ.keys() - before.keys():
            del os.environ[name]
        os.environ.update(before)


def init_local(session_root: str, logging_level: int) -> None:
    """Start a local Ray that keeps its sockets and logs in `session_root`."""
    try:
        ray.init(
            "local", include_dashboard=False, logging_level=logging_level, _temp_dir=session_root
        )
    except Exception as error:  # Ray has no narrower type for it.
        if "timed out during startup" not in str(error):
            raise
        raise WayfoldError(
            "Ray took too long to start. Try again when the machine is less busy."
        ) from None


def shut_down_local() -> None:
    """Stop a local Ray. `ray.shutdown` alone leaves its workers and agents running for a while."""
    servers: list[Any] = worker._global_node.live_processes() if worker._global_node else []
    parents = [psutil.Process(server.pid) for _, server in servers]
    descendants = [child for parent in parents for child in parent.children(recursive=True)]
    ray.shutdown(wait_for_processes=True)
    for process in descendants:
        with suppress(psutil.NoSuchProcess):
            process.kill()


def auto_address() -> str:
    """The address that "auto" stands for. Raises ConnectionError if no cluster is running."""
    return services.canonicalize_bootstrap_address_or_die("auto")


def is_this_machine_a_node() -> bool:
    return bool(services.find_node_ids())


def can_nodes_join() -> bool:
    """False for a Ray that listens on loopback alone."""
    return ray_constants.ENABLE_RAY_CLUSTER


def is_ray_client() -> bool:
    """Whether this process is connected through ray://, and so is on no node."""
    return ray.util.client.ray.is_connected()


def are_nodes_starting() -> bool:
    """Whether `ray status` shows pending nodes. Its two autoscalers report them differently."""
    if is_autoscaler_v2(fetch_from_server=True):
        status = get_cluster_status(ray.get_runtime_context().gcs_address)
        return bool(status.pending_launches or status.pending_nodes)
    stored = internal_kv._internal_kv_get(ray_constants.DEBUG_AUTOSCALING_STATUS) or "{}"
    report = json.loads(stored).get("autoscaler_report", {})
    return bool(report.get("pending_launches") or report.get("pending_nodes"))


def put_value(key: bytes, value: bytes) -> None:
    """Write to the cluster's key-value store, which an actor can do in the middle of a call."""
    internal_kv._internal_kv_put(key, value, namespace=_NAMESPACE)


def get_value(key: bytes) -> bytes | None:
    return internal_kv._internal_kv_get(key, namespace=_NAMESPACE)


def delete_value(key: bytes) -> None:
    internal_kv._internal_kv_del(key, namespace=_NAMESPACE)


def silence_rllib() -> None:
    """Hide RLlib's warnings about its own defaults and deprecations, which no user can act on."""
    for name in ("ray.rllib", "ray._common.deprecation"):
        logging.getLogger(name).setLevel(logging.ERROR)


def _override(stack: ExitStack, owner: object, name: str, value: object) -> None:
    """Replace an attribute until `stack` closes. It fails if Ray no longer has that attribute."""
    stack.callback(setattr, owner, name, getattr(owner, name))
    setattr(owner, name, value)
