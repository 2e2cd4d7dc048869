"""Real servers on loopback, and the learner's connection to them, without Ray."""

import asyncio
import hashlib
import json
import socket
import ssl
import sys
import threading
from contextlib import ExitStack, closing, suppress
from dataclasses import replace
from pathlib import Path

import psutil
import pytest
from aiohttp import web

import wayfold
from wayfold import WayfoldError
from wayfold.distributed.versions import own_version
from wayfold.envs.grid import ReferenceGrid
from wayfold.experts.client import ExpertFailure, ExpertLost, HasReward, SampleBatch
from wayfold.serving import connection, server
from wayfold.serving.connection import ServerConnection
from wayfold.serving.invitations import Invitation, NotAdmitted, split_address
from wayfold.serving.server import RateLimit
from wayfold.serving.server_folder import ServerFolder

SPACES = ReferenceGrid().observation_space, ReferenceGrid().action_space
SAMPLE = SampleBatch(1, explore=False)  # 16 episodes of 11 rows.
OWNER = """
import os, wayfold
def judge(episode):
    print("SECRET print")
    if len(episode.actions) == 2:
        raise KeyError("SECRET error")
    if len(episode.actions) == 3:
        os._exit(1)
    return [f"SECRET {info['task']}" for info in episode.infos]
expert = wayfold.Expert.from_task(judge)
"""


def start(folder, *names, expert="wayfold.envs.experts:naming", listen="127.0.0.1:0", **options):
    invite = [folder / f"{name}.invite" for name in names]
    return wayfold.serve(expert=expert, listen=listen, invite=invite, background=True, **options)


def logged(running):
    return [*map(json.loads, running.log_file.read_text().splitlines())]


@pytest.fixture
def connect():
    with ExitStack() as stack:

        def open_session(invitation, version=None, steps=10, seed=0, wait=5):
            session = ServerConnection(invitation, SPACES, version or own_version())
            stack.enter_context(closing(session)).open([seed], steps, wait)
            return session

        yield open_session


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("owner")


@pytest.fixture(scope="module")
def running(folder):
    (folder / "secretive_owner.py").write_text(OWNER)
    with pytest.MonkeyPatch.context() as patch:
        patch.syspath_prepend(folder)
        with start(folder, "alice", "bob", expert="secretive_owner:expert") as started:
            yield started


@pytest.fixture
def alice(running, folder):
    return Invitation.read(folder / "alice.invite")


def test_two_learners_have_sessions_of_their_own_and_each_reply_is_logged(running, alice, connect):
    first, second = connect(alice), connect(alice)
    replies = [each.exchange(each._format.write_request(SAMPLE)) for each in (first, second, first)]
    assert replies[0] == replies[1] != replies[2]
    assert b"SECRET" not in b"".join(replies)
    rows = logged(running)[-3:]
    assert [row["sha256"] for row in rows] == [hashlib.sha256(r).hexdigest() for r in replies]
    assert {(row["invitation"], row["steps"]) for row in rows} == {("alice.invite", 176)}
    assert rows[0]["session"] == rows[2]["session"] != rows[1]["session"]

    commands = [" ".join(child.cmdline()) for child in psutil.Process().children(recursive=True)]
    kept = [path for path in running.log_file.parent.rglob("*") if path.is_file()]
    assert alice.secret not in "".join([*commands, repr(alice), *map(Path.read_text, kept)])
    assert {path.stat().st_mode & 0o777 for path in kept} == {0o600}
    assert "secretive_owner" not in sys.modules


def test_what_is_wrong_is_refused_and_the_server_goes_on(
    running, folder, alice, connect, tmp_path, monkeypatch
):
    with closing(ServerFolder([tmp_path / "other.invite"])) as other:
        certificate = other.invitation("other.invite", "").certificate
    before = len(logged(running))
    with pytest.raises(NotAdmitted, match="does not have the invitation's certificate"):
        connect(replace(alice, certificate=certificate))
    assert len(logged(running)) == before  # The secret was never sent.
    with pytest.raises(NotAdmitted, match="secret is wrong"):
        connect(replace(alice, secret=alice.secret[::-1]))
    with pytest.raises(NotAdmitted, match=r"server runs wayfold version 0\.\d.* version 9\.9\."):
        connect(alice, version="9.9")

    bob = Invitation.read(folder / "bob.invite")
    session = connect(bob)
    wayfold.revoke(folder / "bob.invite")
    with pytest.raises(ExpertLost, match="revoked"):
        session.ask(SAMPLE)
    with pytest.raises(NotAdmitted, match="revoked"):
        connect(bob)

    with pytest.raises(WayfoldError, match="malformed"):
        connect(alice).exchange(b"nonsense")
    monkeypatch.setattr(server, "MAX_REQUEST_BYTES", 10_000)
    with pytest.raises(ExpertFailure, match="broke"):
        connect(alice).exchange(bytes(1_000_000))  # It is small until it is decompressed.

    address = split_address(alice.address)
    with socket.create_connection(address) as plain, suppress(ConnectionResetError):
        plain.sendall(f"GET / HTTP/1.1\r\nAuthorization: Bearer {alice.secret}\r\n\r\n".encode())
        assert b"HTTP" not in plain.recv(100)

    assert connect(alice).ask(SAMPLE).lengths.tolist() == [11] * 16
    reasons = [row["refused"] for row in logged(running)[before:] if "refused" in row]
    causes = "secret", "version", "revoked", "revoked", "malformed", "over 10,000 bytes"
    assert all(cause in reason for cause, reason in zip(causes, reasons, strict=True))


@pytest.mark.parametrize("steps", [2, 3], ids=["raises", "exits"])
def test_a_fault_of_the_owners_code_stays_there(running, alice, connect, steps, capfd):
    with pytest.raises(ExpertFailure) as caught:
        connect(alice, steps=steps).ask(SAMPLE)
    assert (
        str(caught.value)
        == "its owner's code failed. The cause is shown on the owner's side alone."
    )
    printed = capfd.readouterr()
    assert ("SECRET print" in printed.err, "SECRET" in printed.out) == (True, False)
    assert "SECRET" not in running.log_file.read_text()


def test_a_stranger_who_says_nothing_is_cut_off(alice, monkeypatch):
    monkeypatch.setattr(server, "SECONDS_TO_AUTHENTICATE", 0.5)
    context = ssl.create_default_context(cadata=alice.certificate)
    context.check_hostname = False
    with context.wrap_socket(socket.create_connection(split_address(alice.address), 30)) as idle:
        assert (idle.version(), idle.recv(1)) == ("TLSv1.3", b"")


def test_an_invitation_has_only_so_many_sessions(alice, connect, monkeypatch):
    monkeypatch.setattr(server, "MAX_SESSIONS", 0)
    with pytest.raises(ExpertLost, match="in use by 0 learners"):
        connect(alice, wait=0)


def test_a_restart_keeps_the_invitation_and_the_count_but_not_a_revoked_secret(tmp_path, connect):
    path = tmp_path / "alice.invite"
    with start(tmp_path, "alice", "bob", max_steps=400):
        alice, bob = Invitation.read(path), Invitation.read(tmp_path / "bob.invite")
        session = connect(alice)
        session.ask(SAMPLE)
        with pytest.raises(WayfoldError, match="Another server is using"):
            start(tmp_path, "bob")
    with pytest.raises(ExpertFailure, match="broke"):
        session.ask(HasReward())
    with pytest.raises(ExpertLost, match="took no connection for 0 s"):
        connect(alice, wait=0)
    wayfold.revoke(tmp_path / "bob.invite")

    with start(tmp_path, "bob", "alice", listen=alice.address, max_steps=400) as again:
        assert Invitation.read(path) == alice
        with pytest.raises(NotAdmitted, match="was revoked"):
            connect(bob)
        session = connect(Invitation.read(tmp_path / "bob.invite"))
        session.ask(SAMPLE)
        with pytest.raises(ExpertLost, match="allows 400 steps in all"):
            session.ask(SAMPLE)
    assert sum(row.get("steps", 0) for row in logged(again)) == 2 * 176


def test_the_rate_limit_allows_a_burst_and_then_its_rate(monkeypatch):
    now = [100.0]
    monkeypatch.setattr(server.time, "monotonic", lambda: now[0])
    limit = RateLimit(per_second=2, burst=3)
    assert [limit.admit() for _ in range(4)] == [True, True, True, False]
    now[0] += 1
    assert [limit.admit() for _ in range(3)] == [True, True, False]


def test_a_server_can_neither_redirect_the_learner_nor_write_to_its_terminal(tmp_path, connect):
    asked, loop = [], asyncio.new_event_loop()

    async def redirect(request):
        asked.append(request.path)
        return web.Response(status=302, headers={"Location": "/elsewhere"}, text="\x1b[2J" * 999)

    with closing(ServerFolder([tmp_path / "a.invite"])) as folder:
        context = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        context.load_cert_chain(folder.key_file)
        listening = loop.run_until_complete(
            loop.create_server(web.Server(redirect, loop=loop), "127.0.0.1", ssl=context)
        )
        invitation = folder.invitation(
            "a.invite", f"127.0.0.1:{listening.sockets[0].getsockname()[1]}"
        )
    (thread := threading.Thread(target=loop.run_forever)).start()
    try:
        with pytest.raises(NotAdmitted) as caught:
            connect(invitation)
    finally:
        loop.call_soon_threadsafe(loop.stop)
        thread.join()
        listening.close()
    assert asked == ["/"]
    assert str(caught.value).isprintable()
    assert len(str(caught.value)) <= connection.MAX_REASON_LENGTH
