"""Starting a local Ray or joining a cluster for the length of a job.

A local Ray stays on loopback and leaves no file behind. If a cluster cannot be joined, the job
says why within seconds, where Ray itself would retry for minutes.
"""

import logging
import os
import secrets
import shutil
import socket
import subprocess
import sys
import tempfile
from collections.abc import Iterable, Iterator
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, contextmanager
from importlib import import_module
from pathlib import Path
from urllib.parse import urlsplit

import ray
from ray.exceptions import AuthenticationError

from ..core.errors import WayfoldError
from ..core.interrupts import uninterrupted
from ..core.options import ClusterOptions
from ..core.progress import log
from ..storage.leftovers import record
from ..storage.options import JobOptions
from . import ray_private
from .cluster import Cluster

MAX_SESSION_ROOT_BYTES = 43
"""The path of a Unix socket may have 107 bytes, and Ray adds up to 64."""
MAX_CONNECT_SECONDS = 15
_LOCALLY = "or leave out `address=` and RAY_ADDRESS to run on this machine"
_SUBMIT = "Use `ray job submit -- wayfold ...`"


@contextmanager
def ray_for_job(options: JobOptions, imports: Iterable[str] = ()) -> Iterator[Cluster]:
    """`ray_running` for a command. The slow modules in `imports` load while Ray starts."""
    out = Path(options.out)
    if "runtime_resources/working_dir_files/" in out.resolve().as_posix():
        raise WayfoldError(
            f"{out} lies in Ray's copy of the job's working directory, which Ray may delete once "
            f"the job ends. Give an absolute `out=`, such as {Path.home() / 'runs' / out.name}."
        )
    with ExitStack() as stack:
        with ThreadPoolExecutor(1) as importer:
            importer.map(import_module, imports)
            cluster = stack.enter_context(ray_running(options.address, options.cluster))
        yield cluster


@contextmanager
def ray_running(
    address: str | None = None, options: ClusterOptions | None = None
) -> Iterator[Cluster]:
    """Use the caller's Ray, else the cluster at `address` or `RAY_ADDRESS`, else a local one."""
    cluster = Cluster(options or ClusterOptions())
    address = address or os.environ.get("RAY_ADDRESS") or "local"
    with ExitStack() as stack:
        if not ray.is_initialized():
            stack.enter_context(ray_private.no_side_effects())
            if address == "local":
                stack.enter_context(ray_private.loopback_only())
                root = stack.enter_context(_session_root())
                stack.callback(uninterrupted()(ray_private.shut_down_local))
                with uninterrupted():  # Ray cannot stop the processes of a start that is cut short.
                    ray_private.init_local(root, logging.ERROR)
            else:
                stack.callback(ray.shutdown)
                join(address, cluster.options.wait)
        cluster.check_nodes()
        yield cluster


def warn_of_uploads(experts: Iterable[object]) -> None:
    """Warn if the module of an expert that is meant for one node was sent to all of them.

    Ray uploads a job's working directory before any of wayfold runs, so this cannot be prevented.
    """
    if not ray.get_runtime_context().runtime_env.get("working_dir"):
        return
    for expert in (name for name in experts if isinstance(name, str) and "@" in name):
        module = Path(*expert.partition(":")[0].split("."))
        if (module / "__init__.py").exists() or module.with_suffix(".py").exists():
            log.warning(
                f"The module of {expert} was uploaded with the job's working directory, so every "
                "node can read it. To keep it private, move it out of that folder."
            )


def join(address: str, wait: float) -> None:
    """Connect to a running cluster, waiting up to `wait` seconds for it."""
    if address.startswith(("http://", "https://")):
        raise WayfoldError(
            f"{address} is the address of a job server. {_SUBMIT} with it, or give the head's "
            f"host:6379, {_LOCALLY}."
        )
    try:
        if address == "auto":
            address = ray_private.auto_address()
        _check_port(address, min(wait, MAX_CONNECT_SECONDS))
        if not address.startswith("ray://"):
            _check_health(address, wait)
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


def _check_port(address: str, seconds: float) -> None:
    try:
        parts = urlsplit(address if "://" in address else f"//{address}")
        host, port = parts.hostname, parts.port or (10_001 if parts.scheme == "ray" else None)
    except ValueError:
        host = port = None
    if not (host and port):
        raise WayfoldError(f"{address} is no cluster's address. Write host:port, or auto.")
    socket.create_connection((host, port), seconds).close()


def _check_health(address: str, seconds: float) -> None:
    """Run `ray health-check` in a process of its own, since Ray's client takes no time limit."""
    command = [sys.executable, "-m", "ray.scripts.scripts", "health-check"]
    try:
        variables = os.environ | {"RAY_ADDRESS": address}
        done = subprocess.run(
            command, env=variables, capture_output=True, text=True, timeout=seconds
        )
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
    if not ray_private.is_this_machine_a_node():
        raise WayfoldError(
            f"This machine is no node of the cluster at {address}. {_SUBMIT}, or join it first "
            "with `ray start` and that address."
        )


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
        if len(bytes(root)) > MAX_SESSION_ROOT_BYTES:
            # Linux gives each open folder a short name, which other processes can use too.
            opened = os.open(root, os.O_DIRECTORY)
            stack.callback(os.close, opened)
            root = Path(f"/proc/{os.getpid()}/fd/{opened}")
        yield str(root)
