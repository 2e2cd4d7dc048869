"""The learner's side of its experts: it starts their actors, and asks them for batches."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager
from typing import Any

import numpy as np
import ray
from ray.exceptions import RayActorError

from ..algorithms.encoder.encoder import Encoder
from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.episode import Walk
from ..algorithms.experts.expert import Expert
from ..algorithms.experts.reward import Claim
from ..envs.source import EnvSource
from ..errors import WayfoldError
from .expert_actor import ExpertActor
from .parcel import Parcel, fetch


class Panel:
    def __init__(self) -> None:
        self.actors: dict[str, Any] = {}

    def ask(self, steps: int, *, explore: bool = True) -> dict[str, SimilarityBatch]:
        """A fresh batch of at least `steps` steps from each expert."""
        self.call(lambda actor: actor.collect.remote(steps, explore))
        return self.call(lambda actor: actor.judge.remote())

    def judge(self, walks: Sequence[Walk], *, adding: bool) -> dict[str, SimilarityBatch]:
        """Each expert's batch of these walks, and with `adding` also of those sent before."""
        parcel = Parcel([*walks])
        self.call(lambda actor: actor.receive.remote(parcel, adding))
        return self.call(lambda actor: actor.judge.remote())

    def guide(self, encoder: Encoder) -> None:
        self.call(lambda actor: actor.follow.remote(encoder))

    def holds_reward(self) -> dict[str, bool]:
        return self.call(lambda actor: actor.holds_reward.remote())

    def pay(self, name: str, claims: list[Claim]) -> list[np.ndarray]:
        return _reply(name, self.actors[name].pay.remote(claims))

    def dismiss(self, *, but: str | None = None) -> None:
        for name, actor in self.actors.items():
            if name != but:
                ray.kill(actor)

    def call(self, send: Callable[[Any], Any]) -> dict[str, Any]:
        """The experts work at once. Their replies keep one order, so one seed gives one result."""
        pending = {name: send(actor) for name, actor in self.actors.items()}
        return {name: _reply(name, reference) for name, reference in pending.items()}


@contextmanager
def convened(
    experts: Mapping[str, Expert | str], source: EnvSource, seed: list[int]
) -> Iterator[Panel]:
    """An actor for each expert, given as an object or as `module:name[@RESOURCE]`."""
    panel = Panel()
    try:
        opening = {}
        for number, (name, expert) in enumerate(experts.items()):
            resource = ""
            if isinstance(expert, str):
                expert, _, resource = expert.partition("@")
            # No CPU is reserved, or more experts than cores would wait for ever.
            options = {"num_cpus": 0, "resources": _placement(name, resource)}
            panel.actors[name] = ray.remote(ExpertActor).options(**options).remote()
            opening[name] = panel.actors[name].open.remote(
                Parcel((expert, source)), [*seed, number]
            )
        for name, reference in opening.items():
            _reply(name, reference)
        yield panel
    finally:
        panel.dismiss()


def _placement(name: str, resource: str) -> dict[str, float]:
    if resource and resource not in ray.cluster_resources():
        raise WayfoldError(
            f"Expert {name}: no node has the Ray resource {resource}. Start its node with "
            f"""--resources='{{"{resource}": 1}}', or leave out @{resource}."""
        )
    return {resource: 0.001} if resource else {}


def _reply(name: str, reference: Any) -> Any:
    try:
        return fetch(reference)
    except WayfoldError as error:
        raise WayfoldError(f"Expert {name}: {error}") from None
    except RayActorError as error:
        raise WayfoldError(
            f"Expert {name}: its process ended. Check that its module, its judge and the "
            "environment neither exit nor run out of memory."
        ) from error
