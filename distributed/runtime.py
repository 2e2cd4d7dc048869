"""Starting and stopping Ray. A local Ray stays on loopback, and leaves no file behind."""

import faulthandler
import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from typing import Any
from unittest.mock import patch
from urllib.parse import urlsplit

import ray
from ray._private import ray_constants, services, utils, worker
from ray._private.authentication.authentication_token_setup import AuthenticationTokenLoader
from ray._private.node import Node, psutil
from ray.exceptions import AuthenticationError

from ..core.errors import WayfoldError
from ..core.interrupts import uninterrupted
from ..core.options import ClusterOptions
from ..storage.leftovers import record
from .cluster import Cluster

# Connecting to a running cluster, or saying soon why not. Ray itself would retry for minutes.

_LOCALLY = "or leave out `address=` and RAY_ADDRESS to run on this machine"
_SUBMIT = "Use `ray job submit -- wayfold ...`"
_LONGEST_KNOCK = 15  # seconds


def join(address: str, wait: float) -> None:
    if address.startswith(("http://", "https://")):
        raise WayfoldError(
            f"{address} is the address of a job server. {_SUBMIT} with it, or give the head's "
            f"host:6379, {_LOCALLY}."
        )
    try:
        if address == "auto":
            address = services.canonicalize_bootstrap_address_or_die(address)
        _knock(address, min(wait, _LONGEST_KNOCK))
        if not address.startswith("ray://"):
            _greet(address, wait)
        ray.init(address, logging_level=logging.ERROR)
    except AuthenticationError:
        raise WayfoldError(
            f"The cluster at {address} refuses this machine's token. Copy the head's "
            "~/.ray/auth_token here, or set RAY_AUTH_TOKEN."
        ) from None
    except OSError as error:
        cause = f" ({error.strerror})" if error.strerror else ""
        raise WayfoldError(
            f"No Ray cluster answers at {address}{cause}. Check that it is up, {_LOCALLY}."
        ) from None


def _knock(address: str, seconds: float) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or (10_001 if parts.scheme == "ray" else None)
    except ValueError:
        host = port = None
    if not (host and port):
        raise WayfoldError(f"{address} is no cluster's address. Write host:port, or auto.")
    socket.create_connection((host, port), seconds).close()


def _greet(address: str, seconds: float) -> None:
    """In a process of its own, since Ray's client takes no time limit."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "health-check", "--address", address]
    try:
        done = subprocess.run(command, capture_output=True, text=True, timeout=seconds)
    except subprocess.TimeoutExpired:
        done = subprocess.CompletedProcess(command, 1, "", "")
    if "AuthenticationError" in done.stderr:
        raise AuthenticationError("")
    if "version mismatch" in (done.stdout + done.stderr).lower():
        raise WayfoldError(
            f"The cluster at {address} runs another version of Ray than this {ray.__version__}. "
            "Install wayfold with the same constraints.txt on every node."
        )
    if done.returncode:
        raise WayfoldError(
            f"No Ray cluster answers at {address}, though something listens there. Give the "
            f"head's port, which is usually 6379, {_LOCALLY}."
        )
    if not services.find_node_ids():
        raise WayfoldError(
            f"This machine is no node of the cluster at {address}. {_SUBMIT}, or join it first "
            f"with `ray start --address {address}`."
        )


LONGEST_SESSION_ROOT = 43
"""In bytes. The path of a Unix socket may have 107, and Ray adds up to 64."""


@contextmanager
def ray_running(
    address: str | None = None, settings: ClusterOptions | None = None
) -> Iterator[Cluster]:
    """Use the caller's Ray, else the cluster at `address` or `RAY_ADDRESS`, else a local one."""
    cluster = Cluster(settings or ClusterOptions())
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(_unobtrusive())
            if address == "local":
                stack.enter_context(_loopback_only())
                root = stack.enter_context(_session_root())
                stack.callback(_shut_down_local)
                with uninterrupted():  # Ray cannot stop the processes of a start that is cut short.
                    ray.init(
                        address,
                        include_dashboard=False,
                        logging_level=logging.ERROR,
                        _temp_dir=root,
                    )
            else:
                stack.callback(ray.shutdown)
                join(address, cluster.settings.wait)
        cluster.check_nodes()
        yield cluster


@contextmanager
def _unobtrusive() -> Iterator[None]:
    """Keep Ray from uploading the user's files, and from changing this process for good."""
    # Ray reads a token once for each process, and the next cluster may have another.
    forget_token = AuthenticationTokenLoader.instance().reset_cache
    with (
        # Under `uv run`, Ray would send the whole current folder to the cluster.
        patch.object(ray_constants, "RAY_ENABLE_UV_RUN_RUNTIME_ENV", False),
        # Ray would set a native and a Python handler for SIGTERM, and never remove them.
        patch.object(ray_constants, "RAY_DISABLE_FAILURE_SIGNAL_HANDLER", True),
        patch.object(utils, "set_sigterm_handler", lambda _: None),
    ):
        had_fault_handler = faulthandler.is_enabled()
        forget_token()
        try:
            yield
        finally:
            forget_token()
            if not had_fault_handler:
                faulthandler.disable()


@contextmanager
def _loopback_only() -> Iterator[None]:
    variables = {
        "RAY_USAGE_STATS_ENABLED": "0",
        # Despite its name this also works on Linux: no route look-up, no public listener.
        ray_constants.ENABLE_RAY_CLUSTERS_ENV_VAR: "0",
        # Without a token Ray would write one to ~/.ray.
        "RAY_AUTH_TOKEN": os.environ.get("RAY_AUTH_TOKEN") or secrets.token_hex(32),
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


@contextmanager
def _session_root() -> Iterator[str]:
    """A private temporary folder for a local Ray's sockets, logs and spilled objects."""
    asked = os.environ.get("RAY_TMPDIR", "")
    with ExitStack() as stack:
        try:
            parent = asked if os.access(asked, os.W_OK) else tempfile.gettempdir()
            root = Path(parent, f"wayfold-ray-{secrets.token_hex(4)}").absolute()
            record("scratch folder", root)
            root.mkdir(0o700)
        except OSError as error:
            raise WayfoldError(
                f"Cannot write to the temporary folder: {error.strerror}. Set TMPDIR to another."
            ) from None
        stack.callback(shutil.rmtree, root, ignore_errors=True)
        if len(bytes(root)) > LONGEST_SESSION_ROOT:
            # Linux gives each open folder a short name, which other processes can use too.
            opened = os.open(root, os.O_DIRECTORY)
            stack.callback(os.close, opened)
            root = Path(f"/proc/{os.getpid()}/fd/{opened}")
        yield str(root)


def _shut_down_local() -> None:
    """`ray.shutdown` alone leaves workers and agents running for a while, and writing logs."""
    with uninterrupted():
        servers: list[Any] = worker._global_node.live_processes() if worker._global_node else []
        helpers = [
            helper
            for _, server in servers
            for helper in psutil.Process(server.pid).children(recursive=True)
        ]
        ray.shutdown(wait_for_processes=True)
        for helper in helpers:
            with suppress(psutil.NoSuchProcess):
                helper.kill()
