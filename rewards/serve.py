"""`serve` and `revoke`: an expert answers learners from its owner's machine, without Ray.

This file checks the options, opens the port and writes the invitations. `serving/` does the rest.
"""

import fcntl
import socket
import struct
from collections.abc import Iterator
from contextlib import ExitStack, suppress
from ipaddress import ip_address
from pathlib import Path

from ..core.errors import WayfoldError
from ..core.options import command
from ..core.progress import log, report_result
from ..distributed.versions import own_version
from ..experts.expert import Expert
from ..serving.invitations import holds_invitation, join_address, split_address
from ..serving.server import ExpertServer
from ..serving.server_folder import ServerFolder, revoke_invitation
from ..serving.session import SessionSettings
from .options import BackgroundServeOptions, RevokeOptions, ServeOptions
from .problem import check_module_name

_KEEP_ALIVE = {socket.TCP_KEEPIDLE: 30, socket.TCP_KEEPINTVL: 10, socket.TCP_KEEPCNT: 6}
"""A session whose learner has vanished ends after 90 s. The probes also keep a NAT's entry."""
_GET_INTERFACE_ADDRESS = 0x8915  # SIOCGIFADDR, in netdevice(7).


@command(BackgroundServeOptions)
def serve(options: BackgroundServeOptions) -> ExpertServer:
    """Serve one expert to the learners who hold an invitation, until it is interrupted.

    `train`, `compare` and `sweep` take the invitation as an expert. The server's key and its log of
    all that left are in a folder beside the invitation, which stays with the owner.

    Returns
    -------
    ExpertServer
        With `background`, the running server. `stop()` ends it, and so does the end of a `with`
        block. Its `log_file` is the path of the log.

    Examples
    --------
    >>> small = {"env_options": {"size": 3, "targets": [[0, 0], [2, 2]]}, "max_episode_steps": 20}
    >>> expert = wayfold.Expert.from_task(lambda episode: [info["task"] for info in episode.infos])
    >>> where = {"listen": "127.0.0.1:0", "invite": "alice.invite", "background": True}
    >>> with wayfold.serve("wayfold/Grid-v0", expert, config=small, **where):
    ...     result = wayfold.train(expert="alice.invite", policy="plan", config=small, out="run")
    >>> result.task_accuracy
    1.0
    """
    server = _start(options)
    if not options.background:
        with server:
            server.wait()
    return server


@command(ServeOptions)
def serve_until_stopped(options: ServeOptions) -> None:
    """`serve` on the command line, where there is no background."""
    with _start(options) as server:
        server.wait()


@command(RevokeOptions)
def revoke(options: RevokeOptions) -> None:
    """Withdraw an invitation for good, whether or not its server is running.

    The server goes on serving its other invitations. When it next starts with this one's name, it
    writes a new invitation there.

    Examples
    --------
    >>> expert = "wayfold.envs.experts:numbering"
    >>> with wayfold.serve(expert=expert, listen="127.0.0.1:0", invite="a.invite", background=True):
    ...     wayfold.revoke("a.invite")
    ...     wayfold.train(expert="a.invite", out="run")
    Traceback (most recent call last):
    wayfold.core.errors.WayfoldError: ... Its owner has revoked the invitation. Ask for a new one.
    """
    revoke_invitation(Path(options.invitation))
    report_result(f"Revoked {options.invitation}.")


def _start(options: ServeOptions) -> ExpertServer:
    paths = [*dict.fromkeys(map(Path, options.invite))]
    expert = options.expert or Expert.from_observed_rewards()
    for path in paths:
        if path.exists() and not (holds_invitation(path) or path.stat().st_size == 0):
            raise WayfoldError(f"{path} exists, and is no invitation. Choose another `invite=`.")
    if isinstance(expert, str):
        check_module_name(expert)
    source = options.env_source()

    with ExitStack() as undo:
        listener = undo.enter_context(_listen(options.listen))
        address = _public_address(options, listener)
        try:
            folder = ServerFolder(paths)
            undo.callback(folder.abandon)
            settings = SessionSettings(
                expert,
                source,
                options.share_rewards,
                options.min_step_seconds,
                options.seed,
                folder.derive_key("fingerprint"),
            )
            server = ExpertServer(listener, folder, settings, own_version(), options.max_steps)
            undo.callback(server.stop)
            for path in paths:
                folder.invitation(path.name, address).write(path)
        except OSError as error:
            raise WayfoldError(
                f"Cannot write to {paths[0].parent}: {error.strerror}. Choose another `invite=`."
            ) from None
        undo.pop_all()

    if options.share_rewards and not server.has_reward:
        log.warning("No rewards will be shared, since the expert is not from Expert.from_reward.")
    shared = "groups and rewards" if options.share_rewards and server.has_reward else "groups"
    report_result(f"Serving {shared} at {address}. Hand over {', '.join(map(str, paths))} alone.")
    cap = f" of the {options.max_steps:,} allowed" if options.max_steps else ""
    report_result(f"Log: {folder.log_file}. So far, {folder.steps:,} steps{cap} have left.")
    return server


def _listen(address: str) -> socket.socket:
    if not (parts := split_address(address)):
        raise WayfoldError(
            f"Cannot listen on {address}. Give `listen=HOST:PORT`, such as 192.168.1.5:7700, or "
            "0.0.0.0:7700 for every address of this machine."
        )
    try:
        family = socket.AF_INET6 if ":" in parts[0] else socket.AF_INET
        listener = socket.create_server(parts, family=family)
    except (OSError, UnicodeError) as error:
        cause = str(getattr(error, "strerror", error)).partition(" (while")[0]
        raise WayfoldError(
            f"Cannot listen on {address}: {cause}. Give `listen=` one of this machine's addresses "
            "and a free port."
        ) from None
    for option, value in _KEEP_ALIVE.items():
        listener.setsockopt(socket.IPPROTO_TCP, option, value)
    return listener


def _public_address(options: ServeOptions, listener: socket.socket) -> str:
    """The address for the invitations. Nothing is sent over the network to find it."""
    bound, port = listener.getsockname()[:2]
    if given := options.advertise:
        address = given if split_address(given) else join_address(given.strip("[]"), port)
        if not split_address(address):
            raise WayfoldError(f"{given} is no address. Give `advertise=` as HOST or HOST:PORT.")
        return address
    if not ip_address(bound).is_unspecified:
        return f"{options.listen.rpartition(':')[0]}:{port}"
    hosts = [*_own_addresses()] or ["127.0.0.1"]
    if len(hosts) > 1 or ":" in bound:
        raise WayfoldError(
            f"This machine has several addresses, such as {' and '.join(hosts)}, and an invitation "
            "names one. Add `advertise=HOST` with the one that learners reach."
        )
    return join_address(hosts[0], port)


def _own_addresses() -> Iterator[str]:
    """Yield the IPv4 address of each interface but the loopback."""
    with socket.socket() as probe:
        for _, name in socket.if_nameindex():
            with suppress(OSError):  # It has none.
                found = fcntl.ioctl(
                    probe, _GET_INTERFACE_ADDRESS, struct.pack("40s", name.encode())
                )
                if not (address := ip_address(found[20:24])).is_loopback:
                    yield str(address)
