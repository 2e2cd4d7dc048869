"""The owner's server: it admits learners, hands their messages to sessions, and lets replies leave.

It never reads a learner's message itself. Every reply and refusal passes `ExpertServer._record`
before it is sent, and that is also where revocation and the cap on steps are enforced.
"""

import asyncio
import hashlib
import json
import logging
import os
import socket
import ssl
import sys
import threading
import time
from collections import Counter
from concurrent.futures import Future
from contextlib import closing, suppress
from dataclasses import dataclass
from itertools import count
from typing import Any, Self

import cloudpickle
from aiohttp import WebSocketError, WSMsgType, web
from aiohttp.http import HttpProcessingError

from ..core.errors import WayfoldError, blaming
from ..core.progress import log
from .messages import BEAT, MAX_REPLY_BYTES, MAX_REQUEST_BYTES, VERSION_HEADER, Refusal
from .server_folder import ServerFolder
from .session import FAILED, HEADER, Note, SessionSettings

MAX_SESSIONS = 8
"""For each invitation, at one time."""
REQUESTS_PER_SECOND, REQUEST_BURST = 100, 1_000
"""For each invitation. A faster learner is made to wait."""
REFUSALS_PER_SECOND, REFUSAL_BURST = 1, 50
"""For all refused connections together. Further ones are closed in silence, to spare the log."""
SECONDS_TO_AUTHENTICATE = 10
SECONDS_PER_TICK = 0.5
"""Beats leave on this clock, so that they do not show when the owner's code returns."""

_REVOKED = "Its owner has revoked the invitation. Ask for a new one."
_SESSION_PROGRAM = """
import signal, sys
signal.signal(signal.SIGINT, signal.SIG_IGN)  # The server ends it.
from wayfold.serving.session import run_session
run_session(int(sys.argv[1]))
"""


@dataclass
class RateLimit:
    """A token bucket."""

    per_second: float
    burst: int
    _full_at: float = 0.0

    def admit(self) -> bool:
        now = time.monotonic()
        if (full_at := max(self._full_at, now)) - now > (self.burst - 1) / self.per_second:
            return False
        self._full_at = full_at + 1 / self.per_second
        return True


class SessionProcess:
    """The server's handle on the process of `session.run_session`."""

    def __init__(self) -> None:
        self.has_progressed = False
        """Set at each beat of the process, for the server to clear."""
        self._process: asyncio.subprocess.Process | None = None

    @property
    def is_started(self) -> bool:
        return self._process is not None

    async def start(self, settings: bytes) -> Note:
        """Start the process, and wait until it has imported the expert."""
        own, theirs = socket.socketpair()
        self._reader, self._writer = await asyncio.open_unix_connection(sock=own)
        with theirs:
            self._process = await asyncio.create_subprocess_exec(
                *(sys.executable, "-uPc", _SESSION_PROGRAM, str(theirs.fileno())),
                stdin=asyncio.subprocess.DEVNULL,
                stdout=2,  # What the owner's code prints is no result of the command.
                pass_fds=[theirs.fileno()],
                env={**os.environ, "PYTHONPATH": os.pathsep.join(sys.path)},
            )
        return (await self.ask(settings))[0]

    async def ask(self, message: bytes) -> tuple[Note, bytes]:
        """Return the note and the reply. A fault of the owner's code raises WayfoldError."""
        note: Note = {}
        try:
            self._writer.writelines([HEADER.pack(0, len(message)), message])
            while not note:
                sizes = HEADER.unpack(await self._reader.readexactly(HEADER.size))
                note = json.loads(await self._reader.readexactly(sizes[0]))  # Empty for a beat.
                self.has_progressed = True
            reply = await self._reader.readexactly(sizes[1])
        except (EOFError, OSError):
            raise WayfoldError(
                "The expert's process ended. Check that its module, its judge and the environment "
                "neither exit nor run out of memory."
            ) from None
        if "error" in note:
            raise WayfoldError(note["error"])
        if "refusal" in note:
            raise Refusal(*note["refusal"])
        return note, reply

    async def stop(self) -> None:
        if self._process:
            self._writer.close()
            with suppress(ProcessLookupError):
                self._process.kill()
            await self._process.wait()


class ExpertServer:
    """A server that runs in a thread of its own, from its making until `stop`.

    It takes over the listening socket and the folder, and closes them when it stops.
    """

    def __init__(
        self,
        listener: socket.socket,
        folder: ServerFolder,
        settings: SessionSettings,
        version: str,
        max_steps: int | None,
    ) -> None:
        self._listener, self._folder, self._version = listener, folder, version
        self._max_steps, self.log_file = max_steps, folder.log_file
        with blaming("Starting the expert's process", "Give it and `env=` as module:name."):
            self._settings = cloudpickle.dumps(settings)
        self._tls = ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER)
        self._tls.minimum_version = ssl.TLSVersion.TLSv1_3
        try:
            self._tls.load_cert_chain(folder.key_file)
        except ssl.SSLError:
            raise WayfoldError(
                f"{folder.key_file} is damaged. Delete it, and hand out the new invitations."
            ) from None
        self._sessions, self._numbers = Counter[str](), count(1)
        self._request_rates: dict[str, RateLimit] = {}
        self._refusal_rate = RateLimit(REFUSALS_PER_SECOND, REFUSAL_BURST)
        self._admitted: set[web.RequestHandler] = set()
        self._first_process: SessionProcess | None = SessionProcess()

        self._started, self._stopping = Future[Note](), Future[None]()
        self._thread = threading.Thread(target=lambda: asyncio.run(self._run()), daemon=True)
        self._thread.start()
        try:
            self.has_reward: bool = self._started.result()["has_reward"]
        except BaseException:
            self.stop()
            raise

    def wait(self) -> None:
        """Block until the server is stopped."""
        self._thread.join()

    def stop(self) -> None:
        """End every session, and free the port."""
        if not self._stopping.done():
            self._stopping.set_result(None)
        self._thread.join()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.stop()

    async def _run(self) -> None:
        accepting = asyncio.create_task(self._accept())
        await asyncio.wrap_future(self._stopping)
        accepting.cancel()
        await asyncio.wait([accepting])
        self._listener.close()
        self._folder.close()

    async def _accept(self) -> None:
        """Try out the expert in the process that the first learner will get. Then listen."""
        loop, first_process = asyncio.get_running_loop(), self._first_process
        assert first_process is not None
        # aiohttp would print a traceback for every stranger who sends nonsense.
        logger = logging.Logger("aiohttp", logging.ERROR)
        logger.addFilter(
            lambda row: not (row.exc_info and isinstance(row.exc_info[1], HttpProcessingError))
        )
        http = web.Server(self._handle, logger=logger, access_log=None, auto_decompress=False)

        def new_connection() -> web.RequestHandler:
            loop.call_later(SECONDS_TO_AUTHENTICATE, close_unless_admitted, connection := http())
            return connection

        def close_unless_admitted(connection: web.RequestHandler) -> None:
            if connection not in self._admitted:
                connection.force_close()

        try:
            note = await first_process.start(self._settings)
            tls: Any = {"ssl": self._tls, "ssl_handshake_timeout": SECONDS_TO_AUTHENTICATE}
            with closing(await loop.create_server(new_connection, sock=self._listener, **tls)):
                self._started.set_result(note)
                await asyncio.Event().wait()
        except Exception as error:
            self._started.set_exception(error)
        finally:
            await http.shutdown(timeout=0.01)
            await first_process.stop()

    async def _handle(self, request: web.BaseRequest) -> web.StreamResponse:
        """Check a new connection, and hold its session if it passes."""
        secret = request.headers.get("Authorization", "").removeprefix("Bearer ")
        name = self._folder.holder_of(secret)
        who: Note = {"peer": request.remote, "invitation": name}
        stream = web.WebSocketResponse(max_msg_size=MAX_REQUEST_BYTES, timeout=1)
        if refusal := self._reason_to_refuse(name, request, stream):
            return self._refuse_connection(request, who, *refusal)
        assert name is not None
        self._sessions[name] += 1
        self._admitted.add(request.protocol)
        who["session"] = next(self._numbers)
        try:
            with suppress(ConnectionError):
                await stream.prepare(request)
                await self._hold_session(stream, who)
        finally:
            self._sessions[name] -= 1
            self._admitted.discard(request.protocol)
        return stream

    def _reason_to_refuse(
        self, name: str | None, request: web.BaseRequest, stream: web.WebSocketResponse
    ) -> tuple[int, str] | None:
        """Return the HTTP status and the reason, unless the connection may go on."""
        if name is None:
            return 401, "The invitation's secret is wrong, or was revoked. Ask for a new one."
        if self._folder.is_revoked(name):
            return 403, _REVOKED
        if (theirs := request.headers.get(VERSION_HEADER, "unknown")) != self._version:
            return 409, (
                f"The server runs wayfold version {self._version}, and the learner runs version "
                f"{ascii(theirs)[1:-1]:.50}. Install the same on both sides."
            )
        if self._max_steps is not None and self._folder.steps >= self._max_steps:
            return 403, self._past_cap()
        if self._sessions[name] >= MAX_SESSIONS:
            return 429, f"The invitation is in use by {MAX_SESSIONS} learners, which is the limit."
        return None if stream.can_prepare(request) else (400, "This is no wayfold learner.")

    def _refuse_connection(
        self, request: web.BaseRequest, who: Note, status: int, reason: str
    ) -> web.Response:
        response = web.Response(status=status, text=reason, headers={"Server": "wayfold"})
        response.force_close()
        if self._refusal_rate.admit():
            self._folder.record({**who, "refused": reason})
            log.warning("Refused %s. %s", request.remote, reason)
        else:
            request.protocol.force_close()
        return response

    async def _hold_session(self, stream: web.WebSocketResponse, who: Note) -> None:
        """Answer one learner until it leaves or is refused."""
        title = "Session {session} ({invitation}, from {peer})".format(**who)
        log.info("%s began.", title)
        process, self._first_process = self._first_process or SessionProcess(), None
        try:
            try:
                await self._converse(stream, process, who)
            except WayfoldError as error:
                log.warning("%s failed. %s", title, error)
                raise Refusal(Refusal.FAILURE, FAILED) from None
        except Refusal as refusal:
            self._folder.record({**who, "refused": refusal.reason})
            log.warning("%s was told: %s", title, ascii(refusal.reason)[1:-1])
            await stream.send_json([refusal.kind, refusal.reason])
        except OSError as error:
            log.warning("%s was cut off: %s.", title, error.strerror or error)
        finally:
            await process.stop()
            log.info("%s ended. In all, %s steps have left.", title, f"{self._folder.steps:,}")
        await stream.close()

    async def _converse(
        self, stream: web.WebSocketResponse, process: SessionProcess, who: Note
    ) -> None:
        rate = RateLimit(REQUESTS_PER_SECOND, REQUEST_BURST)
        rate = self._request_rates.setdefault(who["invitation"], rate)

        async def answer(message: bytes) -> tuple[Note, bytes]:
            while not rate.admit():
                await asyncio.sleep(1 / REQUESTS_PER_SECOND)
            if not process.is_started:
                await process.start(self._settings)
            return await process.ask(message)

        # The next message is awaited during the work too. If it comes then, the learner has left.
        incoming = asyncio.create_task(stream.receive())
        tasks: list[asyncio.Task[Any]] = [incoming]
        try:
            while (frame := await incoming).type is WSMsgType.BINARY:
                self._check_allowed(who, steps=0)
                incoming = asyncio.create_task(stream.receive())
                work = asyncio.create_task(answer(frame.data))
                tasks, beats = [incoming, work], 0
                while not await _any_done(tasks, SECONDS_PER_TICK):
                    if process.has_progressed:
                        process.has_progressed, beats = False, beats + 1
                        await stream.send_str(BEAT)
                if not work.done():
                    return
                note, reply = work.result()
                self._record(who, {**note, "beats": beats}, reply)
                await stream.send_bytes(reply)
        finally:
            for task in tasks:
                task.cancel()
        if frame.type is WSMsgType.TEXT or isinstance(frame.data, WebSocketError):
            raise Refusal(
                Refusal.MISTAKE, f"A message is malformed, or has over {MAX_REQUEST_BYTES:,} bytes."
            )

    def _record(self, who: Note, note: Note, reply: bytes) -> None:
        """Log a reply that is about to leave, or raise `Refusal` if it may not."""
        self._check_allowed(who, note.get("steps", 0))
        if len(reply) >= MAX_REPLY_BYTES:
            reason = f"A reply would have over {MAX_REPLY_BYTES:,} bytes. Ask for fewer steps."
            raise Refusal(Refusal.MISTAKE, reason)
        digest = hashlib.sha256(reply).hexdigest()
        self._folder.record({**who, **note, "bytes": len(reply), "sha256": digest})

    def _check_allowed(self, who: Note, steps: int) -> None:
        if self._folder.is_revoked(who["invitation"]):
            raise Refusal(Refusal.WITHDRAWN, _REVOKED)
        if self._max_steps is not None and self._folder.steps + steps > self._max_steps:
            raise Refusal(Refusal.WITHDRAWN, self._past_cap())

    def _past_cap(self) -> str:
        return (
            f"Its owner allows {self._max_steps:,} steps in all, and too few are left. The owner "
            "can raise `max_steps=`."
        )


async def _any_done(tasks: list[asyncio.Task[Any]], seconds: float) -> bool:
    done, _ = await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
    return bool(done)
