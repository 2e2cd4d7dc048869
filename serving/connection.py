"""The learner's connection to an owner's server. It trusts the server no more than a folder."""

import asyncio
import json
import re
import time
from collections.abc import Callable
from contextlib import suppress

import aiohttp

from ..algorithms.batches import SimilarityBatch
from ..algorithms.encoder.inputs import Spaces
from ..core.errors import WayfoldError
from ..experts.client import ExpertFailure, ExpertLost, JudgeRollouts, Reply, Request
from .invitations import Invitation, NotAdmitted
from .messages import (
    BEAT,
    MAX_REPLY_BYTES,
    MAX_REQUEST_BYTES,
    VERSION_HEADER,
    MessageFormat,
    OpenSession,
    Refusal,
    describe_space,
)

SECONDS_BETWEEN_TRIES, SECONDS_PER_TRY = 0.5, 5.0
MAX_REASON_LENGTH = 600
_ERRORS = {Refusal.FAILURE: ExpertFailure, Refusal.WITHDRAWN: ExpertLost}


class ServerConnection:
    """One session with a server. `on_beat` is called at each sign that waiting is worthwhile.

    The methods raise `ExpertFailure` if a new session may help, `ExpertLost` if none would, and
    `WayfoldError` if the job is at fault or the server breaks the rules.
    """

    def __init__(
        self,
        invitation: Invitation,
        env_spaces: Spaces,
        version: str,
        on_beat: Callable[[], None] = lambda: None,
    ) -> None:
        self._invitation, self._version, self._on_beat = invitation, version, on_beat
        self._format = MessageFormat(env_spaces)
        self._loop = asyncio.new_event_loop()
        self._http: aiohttp.ClientSession | None = None
        self._last_lengths: list[int] = []

    def open(self, seed: list[int], max_episode_steps: int, wait: float) -> str:
        """Connect, trying for `wait` seconds. Returns the fingerprint of the owner's code."""
        self._loop.run_until_complete(self._connect(wait))
        described = [*map(describe_space, self._format.spaces)]
        return _printable(self.ask(OpenSession(seed, max_episode_steps, described)))

    def ask(self, request: Request[Reply]) -> Reply:
        reply = self._format.read_reply(request, self.exchange(self._format.write_request(request)))
        if isinstance(reply, SimilarityBatch) and reply.group_count:
            if isinstance(request, JudgeRollouts):
                earlier = self._last_lengths if request.append else []
                sent = [rollout.steps + 1 for rollout in request.rollouts]
                if reply.lengths.tolist() != earlier + sent:
                    raise WayfoldError("Its server judged other episodes than it was sent.")
            self._last_lengths = reply.lengths.tolist()
        return reply

    def exchange(self, message: bytes) -> bytes:
        """Send one message, and return the server's."""
        if len(message) >= MAX_REQUEST_BYTES:
            raise WayfoldError(
                f"A request has {len(message):,} bytes, and a server takes {MAX_REQUEST_BYTES:,}. "
                "Use shorter episodes or smaller observations."
            )
        return self._loop.run_until_complete(self._exchange(message))

    def close(self) -> None:
        if self._http:
            self._loop.run_until_complete(self._http.close())
        self._loop.close()

    async def _connect(self, wait: float) -> None:
        invitation, until = self._invitation, time.monotonic() + wait
        headers = {"Authorization": f"Bearer {invitation.secret}", VERSION_HEADER: self._version}
        self._http = aiohttp.ClientSession(headers=headers, middlewares=[_only_upgrades])
        while True:
            try:
                async with asyncio.timeout(SECONDS_PER_TRY):
                    self._stream = await self._http.ws_connect(
                        f"wss://{invitation.address}/",
                        ssl=aiohttp.Fingerprint(invitation.certificate_digest),
                        compress=15,
                        max_msg_size=MAX_REPLY_BYTES,
                    )
                return
            except aiohttp.ServerFingerprintMismatch:
                raise NotAdmitted(
                    f"What answers at {invitation.address} does not have the invitation's "
                    "certificate, so it was sent nothing. Ask the owner for a new invitation."
                ) from None
            except (aiohttp.ClientError, OSError) as error:
                if time.monotonic() > until:
                    cause = str(error) if isinstance(error, _Busy) else "Check that it is up."
                    raise ExpertLost(
                        f"its server at {invitation.address} took no connection for {wait:g} s. "
                        f"{cause} To wait longer, raise cluster.wait in a `config=` file."
                    ) from None
            self._on_beat()
            await asyncio.sleep(SECONDS_BETWEEN_TRIES)

    async def _exchange(self, message: bytes) -> bytes:
        with suppress(aiohttp.ClientError, OSError):
            await self._stream.send_bytes(message)
            while (frame := await self._stream.receive()).type is aiohttp.WSMsgType.TEXT:
                if frame.data != BEAT:
                    raise _refusal(frame.data)
                self._on_beat()
            if frame.type is aiohttp.WSMsgType.BINARY:
                return frame.data
        raise ExpertFailure(f"the connection to its server at {self._invitation.address} broke.")


class _Busy(aiohttp.ClientError):
    """The invitation has all the sessions that it may have, and one of those may end soon."""


async def _only_upgrades(
    request: aiohttp.ClientRequest, send: aiohttp.ClientHandlerType
) -> aiohttp.ClientResponse:
    """Take any other response as a refusal. aiohttp would follow a redirect to another host."""
    response = await send(request)
    if response.status == 101:
        return response
    async with response:
        reason = _printable((await response.content.read(MAX_REASON_LENGTH)).decode("latin-1"))
    raise _Busy(reason) if response.status == 429 else NotAdmitted(reason)


def _refusal(text: str) -> Exception:
    try:
        kind, reason = json.loads(text[: 100 * MAX_REASON_LENGTH])
        return _ERRORS.get(kind, WayfoldError)(_printable(reason))
    except (ValueError, TypeError, RecursionError):
        return WayfoldError("Its server sent a malformed message.")


def _printable(text: str) -> str:
    """A server's words go to the learner's terminal, so they must hold no control characters."""
    return re.sub("[^ -~]", "?", text[:MAX_REASON_LENGTH])
