"""One expert's actor, as the learner holds it: started, watched, and started again."""

import time
from collections import deque
from collections.abc import Callable
from typing import Any

import ray
from ray.exceptions import RayError

from ..algorithms.experts.expert import Expert
from ..envs.source import EnvSource
from .cluster import Cluster, on_node
from .expert_actor import ExpertActor
from .parcel import Parcel
from .pulse import Pulse

Send = Callable[[Any], Any]
"""Calls one method of an actor, and gives the reply's reference."""


class Seat:
    """A new actor first repeats all that the last one did, and so goes on just as it would have."""

    def __init__(
        self, name: str, expert: Expert | str, source: EnvSource, seed: list[int], cluster: Cluster
    ) -> None:
        self.name, self.resource, self._cluster = name, "", cluster
        if isinstance(expert, str):
            expert, _, self.resource = expert.partition("@")
        self._parcels, self._seed = (Parcel(expert), Parcel(source)), seed
        self.actor: Any = None
        self._log: Any = None
        self.fingerprint: str | None = None
        """Of its code, as its first actor found it."""
        self.is_pinned = False
        """To the learner's node, where it finds what the others lack."""
        self.past: list[Send] = []
        self.pending: deque[Any] = deque()
        self.is_opening = False
        self.failures = self.misses = 0
        self._pulse = Pulse(cluster.settings.deadline)
        self._last_beat: bytes | None = None
        self.heard_at = 0.0

    @property
    def has_begun(self) -> bool:
        return self._last_beat is not None

    def send(self, send: Send | None) -> None:
        if self.actor is None:
            self._start()
        if send:
            self.pending.append(send(self.actor))
        self.heard_at = time.monotonic()

    def listen(self) -> None:
        if (beat := self._pulse.read()) != self._last_beat:
            self._last_beat, self.heard_at = beat, time.monotonic()

    def with_log(self, cause: str) -> str:
        """The cause of a fault, and where the expert's owner finds out more."""
        try:
            return f"{cause} Its output and its errors are in {ray.get(self._log, timeout=0)}."
        except RayError:  # Its process never got as far as opening the log.
            return cause

    def stop(self) -> None:
        if self.actor is not None:
            ray.kill(self.actor)
            self._pulse.forget()
        self.actor, self._last_beat = None, None
        self.pending.clear()

    def _start(self) -> None:
        # No CPU is reserved, or more experts than cores would wait for ever.
        options: dict[str, Any] = {"num_cpus": 0, "scheduling_strategy": "SPREAD"}
        if self.resource:
            options["resources"] = {self.resource: 0.001}
            self._cluster.require(
                options["resources"],
                f"no node has the Ray resource {self.resource}. Start its node with "
                f"""--resources='{{"{self.resource}": 1}}', or leave out @{self.resource}.""",
            )
        elif self.is_pinned:
            options["scheduling_strategy"] = on_node(ray.get_runtime_context().get_node_id())
        self.actor = ray.remote(ExpertActor).options(**options).remote()
        self._log = self.actor.open_log.remote(self.name)
        opened = self.actor.open.remote(self._log, *self._parcels, self._seed, self._pulse)
        self.pending.append(opened)
        self.is_opening = True
        self.pending.extend(send(self.actor) for send in self.past)
