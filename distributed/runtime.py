"""Starting and stopping Ray. A local Ray stays on loopback and out of the home folder."""

import logging
import os
import secrets
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager
from unittest.mock import patch

import ray
from ray._private import ray_constants, utils
from ray._private.node import Node

from .cluster import Cluster
from .joining import join
from .settings import ClusterSettings

# Ray reads its token once per process, so every local cluster of this process shares one.
_LOCAL_TOKEN = secrets.token_hex(32)


@contextmanager
def ray_running(
    address: str | None = None, settings: ClusterSettings | None = None
) -> Iterator[Cluster]:
    """Use the caller's Ray, else the cluster at `address` or `RAY_ADDRESS`, else a local one."""
    cluster = Cluster(settings or ClusterSettings())
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if not ray.is_initialized():
            if address == "local":
                stack.enter_context(_loopback_only())
                stack.callback(ray.shutdown)
                ray.init(address, include_dashboard=False, logging_level=logging.ERROR)
            else:
                stack.callback(ray.shutdown)
                join(address, cluster.settings.wait)
        cluster.check_nodes()
        yield cluster


@contextmanager
def _loopback_only() -> Iterator[None]:
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name this also works on Linux: no route look-up, no public listener.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        # Without a token Ray would write one to ~/.ray.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN", _LOCAL_TOKEN),
    }
    with (
        patch.dict(os.environ, variables),
        patch.object(ray_constants, "ENABLE_RAY_CLUSTER", False),
        # The API server probes cloud metadata addresses, and has no switch for that.
        patch.object(Node, "start_api_server", lambda *_, **__: None),
        # Ray waits for its agent, which starts seconds sooner without the dashboard's packages.
        patch.object(utils, "get_dashboard_dependency_error", ImportError),
    ):
        yield
