"""Connecting to a running cluster, or saying soon why not. Ray itself would retry for minutes."""

import logging
import socket
import subprocess
import sys
from urllib.parse import urlsplit

import ray
from ray._private import services
from ray.exceptions import AuthenticationError

from ..errors import WayfoldError

_LOCALLY = "or leave out --address and RAY_ADDRESS to run on this machine"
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
