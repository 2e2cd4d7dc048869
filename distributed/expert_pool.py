"""The learner's side of its experts.

`ExpertPool` sends each request to all experts at once, and restarts, skips or drops one that fails.
It knows them only as `ExpertClient`s. `ExpertHandle` is the client for an expert in a Ray actor,
and `ServerHandle` for one on its owner's server.
"""

import math
import time
from abc import abstractmethod
from collections import defaultdict, deque
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager
from functools import lru_cache
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayError, RayTaskError

from ..algorithms.batches import SimilarityBatch
from ..core.errors import UserCodeError, WayfoldError
from ..core.progress import log
from ..envs.factory import EnvSource
from ..experts.client import (
    ComputeRewards,
    Connect,
    ExpertClient,
    ExpertFailure,
    ExpertLost,
    FindMemory,
    FollowEncoder,
    JudgeRollouts,
    Reply,
    Request,
    SampleBatch,
    StoredBatches,
)
from ..experts.expert import Expert
from ..experts.reward import RewardQuery
from ..serving.invitations import NotAdmitted, ServedExpert
from .cluster import SPREAD_ACTOR, Cluster, live_nodes, on_node
from .expert_actor import ExpertActor, Heartbeat, ServerActor
from .ray_private import delete_value, get_value
from .retries import Attempts
from .serialisation import PickledWithModules, fetch
from .versions import VersionError

MAX_FAILURES = 3
"""An expert is dropped after this many failures in a row."""
MAX_TIMEOUTS = 2
"""An expert is dropped once it has missed the deadline this often in all."""
POLL_SECONDS = 0.5
SECONDS_BEFORE_NOTICE = 10
"""A job that has waited this long for a server says so."""

RecordEvent = Callable[[dict[str, str]], None]
"""Takes a row with an `expert` and an `event`, and either a `host` or a `warning`."""

_OUTCOMES = {
    "restarted": "was restarted, and lost nothing",
    "skipped": "was skipped once, so this run may differ from others of its seed",
    "dropped": "was dropped, and the job went on without it",
}


class ExpertPool:
    """The experts of a job, by name. The job stops if the `required` one, or the last, is lost."""

    def __init__(self, cluster: Cluster, record: RecordEvent, required: str | None) -> None:
        self.clients: dict[str, ExpertClient] = {}
        self.fingerprints: dict[str, str] = {}
        """The fingerprint of the code of each expert that was given as `module:name`."""
        self.events: list[dict[str, str]] = []
        """Rows that wait to be recorded, in the experts' order, once the request is over."""
        self.cluster, self._record, self._required = cluster, record, required
        self._timeouts: dict[str, Attempts] = defaultdict(lambda: Attempts(MAX_TIMEOUTS))

    @property
    def live(self) -> list[str]:
        """The names of the experts that can judge new episodes."""
        return [name for name, client in self.clients.items() if client.is_live]

    def sample(self, steps: int, *, explore: bool = True) -> dict[str, SimilarityBatch]:
        """Return a new batch of at least `steps` steps from each expert."""
        return self.ask(SampleBatch(steps, explore))

    def stored_batches(self) -> list[tuple[str, SimilarityBatch]]:
        """Return the training batches that were judged in advance, each with its expert's name."""
        replies = self.ask(StoredBatches())
        return [(name, batch) for name, batches in replies.items() for batch in batches]

    def rewards(self, name: str, queries: list[RewardQuery]) -> list[np.ndarray]:
        """Return the rewards that one expert gives for each query."""
        return self.ask(ComputeRewards(queries), only=name)[name]

    def ask(self, request: Request[Reply], *, only: str | None = None) -> dict[str, Reply]:
        """Send a request to every expert that accepts it, and wait for the replies.

        They come in the experts' own order, whoever finishes first, so one seed gives one result.
        """
        order, replies = [*self.clients], dict[str, Reply]()
        asked = [name for name in order if only in (None, name)]
        asked = [name for name in asked if self.clients[name].accepts(request)]
        try:
            # If every live expert was skipped or dropped, the skipped ones are asked again.
            while busy := [name for name in asked if name in self.clients and name not in replies]:
                self._collect(request, busy, replies)
                if replies.keys() & self.live:
                    break
        finally:
            for row in sorted(self.events, key=lambda row: order.index(row["expert"])):
                self._record(row)
            self.events.clear()
        return {name: replies[name] for name in asked if name in replies}

    def stop(self, *, keep: str | None = None) -> None:
        """Stop the experts and remove them from the pool, except for the one to `keep`."""
        for name in [name for name in self.clients if name != keep]:
            self.clients.pop(name).stop()

    def _collect(self, request: Request[Reply], busy: list[str], replies: dict[str, Reply]) -> None:
        """Fill `replies` until each of the `busy` experts has replied, been skipped or dropped."""
        failures = {name: Attempts(MAX_FAILURES) for name in busy}
        restarted_for: dict[str, str] = {}
        deadline = self.cluster.options.deadline

        def restart(name: str, cause: str, may_retry: bool) -> None:
            self.clients[name].stop()
            if may_retry:
                try:
                    self.clients[name].send(request)
                    restarted_for[name] = cause
                    return
                except WayfoldError as error:  # Its node has gone.
                    cause = str(error)
            busy.remove(name)
            self._drop(name, cause)

        def poll(name: str, client: ExpertClient) -> None:
            try:
                # All of them must finish, so it is enough to block on the first.
                replies[name] = client.receive(POLL_SECONDS if name == busy[0] else 0)
            except ExpertFailure as failure:
                may_retry = failures[name].record_failure() and not isinstance(failure, ExpertLost)
                restart(name, client.explain(str(failure)), may_retry)
            except TimeoutError:
                if client.silent_seconds() > deadline:
                    time_out(name, client)
            except WayfoldError as error:
                raise WayfoldError(f"Expert {name}: {error}") from None
            else:
                busy.remove(name)
                if name in restarted_for:
                    self._warn(name, "restarted", restarted_for[name])

        def time_out(name: str, client: ExpertClient) -> None:
            cause = client.explain(
                f"it gave no sign of life for {deadline:g} s. If it is only slow, raise "
                "cluster.deadline in a `config=` file."
            )
            may_retry = self._timeouts[name].record_failure()
            has_others = len({*replies, *busy} & {*self.live}) > 1
            if may_retry and has_others and name != self._required and type(request) is not Connect:
                client.stop()
                busy.remove(name)
                self._warn(name, "skipped", cause)
            else:
                restart(name, cause, may_retry)

        for name in [*busy]:
            try:
                self.clients[name].send(request)
            except WayfoldError as error:
                if not self._timeouts[name].failures:
                    raise WayfoldError(f"Expert {name}: {error}") from None
                restart(name, str(error), may_retry=False)  # It was skipped, and cannot come back.
        while busy:
            for name in [*busy]:
                poll(name, self.clients[name])

    def _drop(self, name: str, cause: str) -> None:
        del self.clients[name]
        if name == self._required or not self.clients:
            raise WayfoldError(f"Expert {name}: {cause}")
        self._warn(name, "dropped", cause)

    def _warn(self, name: str, event: str, cause: str) -> None:
        warning = f"Expert {name} {_OUTCOMES[event]}: {cause}"
        log.warning("%s", warning)
        self.events.append({"expert": name, "event": event, "warning": warning})


@contextmanager
def start_expert_pool(
    experts: Mapping[str, Expert | str | ServedExpert | ExpertClient],
    source: EnvSource,
    seed: list[int],
    cluster: Cluster | None = None,
    record: RecordEvent = lambda _: None,
    required: str | None = None,
) -> Iterator[ExpertPool]:
    """Start a Ray actor for each expert and each server. A client joins as it is."""
    pool = ExpertPool(cluster or Cluster(), record, required)
    try:
        for index, (name, expert) in enumerate(experts.items()):
            if isinstance(expert, ServedExpert):
                expert = ServerHandle(name, expert, source, [*seed, index], pool)
            elif not isinstance(expert, ExpertClient):
                expert = ExpertHandle(name, expert, source, [*seed, index], pool)
            pool.clients[name] = expert
        pool.fingerprints = {name: code for name, code in pool.ask(Connect()).items() if code}
        yield pool
    finally:
        pool.stop()


# Rollouts may hold objects of the user's own classes. They are pickled once for all experts.
_pickle_once = lru_cache(maxsize=1)(PickledWithModules)


class ActorClient(ExpertClient):
    """A client that reaches its expert through a Ray actor.

    A restarted actor first replays all the requests that shaped the last one's state. So it goes
    on exactly as that one would have, and a restart changes no result.
    """

    _latest_start = 0.0
    """When any actor last gave its first sign of life."""

    def __init__(self, name: str, resource: str, pool: ExpertPool) -> None:
        self._name, self._resource = name, resource
        self._cluster, self._events = pool.cluster, pool.events
        self.actor: Any = None
        self._is_on_learners_node = False
        self._fingerprint: str | None = None
        self._request: Request[Any] | None = None
        """The request that has not been answered yet."""
        self._history: list[Any] = []
        """The messages that a new actor must replay."""
        self._pending: deque[Any] = deque()
        """References to the replies that are still to come, in order."""
        self._heartbeat = Heartbeat(pool.cluster.options.deadline)
        self._last_beat: bytes | None = None

    def accepts(self, request: Request[Any]) -> bool:
        return not isinstance(request, StoredBatches)

    def send(self, request: Request[Any]) -> None:
        if request is not self._request:
            if isinstance(self._request, JudgeRollouts | FollowEncoder):
                self._history.append(self._message)  # It was skipped, but later ones build on it.
            if isinstance(request, ComputeRewards):
                self._history.clear()  # Rewards do not depend on it, and no batch follows them.
            has_rollouts = type(request) is JudgeRollouts
            self._message: Any = _pickle_once(request) if has_rollouts else request
            self._request = request
        if self.actor is None:
            self._start_actor()
        if not isinstance(request, Connect):
            self._pending.append(self.actor.answer.remote(self._message))
        self._heard_at = time.monotonic()

    def receive(self, timeout: float) -> Any:
        while self._pending:
            if not ray.wait([self._pending[0]], timeout=timeout, fetch_local=False)[0]:
                raise TimeoutError
            reply, self._heard_at = self._fetch_next(), time.monotonic()
        if isinstance(self._request, SampleBatch | JudgeRollouts | FollowEncoder | FindMemory):
            self._history.append(self._message)
        self._request = None
        return reply

    def silent_seconds(self) -> float:
        now = time.monotonic()
        if (beat := get_value(self._heartbeat.key)) != self._last_beat:
            ActorClient._latest_start = self._latest_start if self._last_beat else now
            self._last_beat, self._heard_at = beat, now
        # Many processes on few cores start one after another, so another's start counts too.
        return now - max(self._heard_at, 0 if beat else self._latest_start)

    def stop(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
            delete_value(self._heartbeat.key)
        self.actor, self._last_beat = None, None
        self._pending.clear()

    def _start_actor(self) -> None:
        options = dict(SPREAD_ACTOR)
        if resource := self._resource:
            options["resources"] = {resource: 0.001}
            self._cluster.require(
                options["resources"],
                f"no node has the Ray resource {resource}. Start its node with the resources "
                f"""'{{"{resource}": 1}}', or leave out @{resource}.""",
            )
        elif self._is_on_learners_node:
            options["scheduling_strategy"] = on_node(ray.get_runtime_context().get_node_id())
        self.actor, self._started = self._launch(options)
        self._pending.extend([self._started, *map(self.actor.answer.remote, self._history)])

    @abstractmethod
    def _launch(self, options: dict[str, Any]) -> tuple[Any, Any]:
        """Make the actor. Returns it, and the reference to the reply of its `start`."""

    def _fetch_next(self) -> Any:
        """Return the next reply, or raise the kind of error that says whether to restart."""
        is_starting = (reference := self._pending.popleft()) is self._started
        try:
            reply = fetch(reference)
        except WayfoldError as error:
            may_move = not (self._resource or self._is_on_learners_node) and len(live_nodes()) > 1
            if is_starting and may_move and self._request and not isinstance(error, VersionError):
                self._is_on_learners_node = True  # That node may have what the other one lacks.
                self.stop()
                return self.send(self._request)
            # A restart helps neither an invalid reply nor an import that fails at the first start.
            if isinstance(error, UserCodeError) and not isinstance(self._request, Connect):
                raise ExpertFailure(str(error)) from None
            raise WayfoldError(self.explain(str(error))) from None
        except RayTaskError as error:
            # A refused first connection needs the user to act, so it stops the job.
            if isinstance(error.cause, NotAdmitted) and isinstance(self._request, Connect):
                raise WayfoldError(str(error.cause)) from None
            if isinstance(error.cause, ExpertFailure):
                raise error.cause from None
            raise
        except RayError:
            raise ExpertFailure(
                "its process ended. Check that its node is up, and that its module, its judge and "
                "the environment neither exit nor run out of memory."
            ) from None
        return self._note_start(*reply) if is_starting else reply

    def _note_start(self, host: str, fingerprint: str) -> str:
        if self._fingerprint not in (None, fingerprint):
            raise WayfoldError(
                "it was restarted, and its code has changed since the job began. Undo the change "
                "and add `resume=True`, or start afresh with `overwrite=True`."
            )
        self._fingerprint, ActorClient._latest_start = fingerprint, time.monotonic()
        self._events.append({"expert": self._name, "event": "started", "host": host})
        return fingerprint


class ExpertHandle(ActorClient):
    """The client for an expert that runs in an `ExpertActor`."""

    def __init__(
        self, name: str, expert: Expert | str, source: EnvSource, seed: list[int], pool: ExpertPool
    ) -> None:
        resource = ""
        if isinstance(expert, str):
            expert, _, resource = expert.partition("@")
        super().__init__(name, resource, pool)
        source = source.without_runners() if resource else source  # Its episodes stay on its node.
        self._arguments = PickledWithModules(expert), PickledWithModules(source), seed

    def explain(self, cause: str) -> str:
        try:
            return f"{cause} Its output and its errors are in {ray.get(self._log, timeout=0)}."
        except RayError:  # Its process never got as far as opening the log.
            return cause

    def _launch(self, options: dict[str, Any]) -> tuple[Any, Any]:
        actor: Any = ray.remote(ExpertActor).options(**options).remote()
        self._log = actor.open_log.remote(self._name)
        return actor, actor.start.remote(self._log, *self._arguments, self._heartbeat)


class ServerHandle(ActorClient):
    """The client for an expert on its owner's server. Each start of its actor is a new session."""

    def __init__(
        self, name: str, expert: ServedExpert, source: EnvSource, seed: list[int], pool: ExpertPool
    ) -> None:
        super().__init__(name, expert.resource, pool)
        # Ray does not encrypt what passes between nodes, so the secret stays on this one.
        self._is_on_learners_node = True
        self._address, self._notice_due = expert.invitation.address, math.inf
        self._arguments = expert, seed, source.max_episode_steps, pool.cluster.options.wait

    def receive(self, timeout: float) -> Any:
        if self._started in self._pending and time.monotonic() > self._notice_due:
            self._notice_due = math.inf
            log.info("Waiting for the server of %s, at %s.", self._name, self._address)
        request, reply = self._request, super().receive(timeout)
        if isinstance(request, JudgeRollouts) and not reply.group_count:
            log.warning(
                "Expert %s judged none of the learner's episodes. Its server plays them again from "
                "their seeds, so check that both sides have the same environment, and that a seed "
                "decides its episode.",
                self._name,
            )
        return reply

    def _launch(self, options: dict[str, Any]) -> tuple[Any, Any]:
        self._notice_due = time.monotonic() + SECONDS_BEFORE_NOTICE
        actor: Any = ray.remote(ServerActor).options(**options).remote()
        return actor, actor.start.remote(*self._arguments, self._heartbeat)
