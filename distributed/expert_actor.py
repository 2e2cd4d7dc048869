"""One expert's process. It alone imports the expert's module, and it needs no torch."""

from importlib import import_module

import numpy as np

from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.desk import Desk, Walk
from ..algorithms.experts.expert import Expert
from ..envs.source import EnvSource, search_current_folder
from ..errors import WayfoldError, blaming
from .parcel import Parcel


class ExpertActor:
    """`judge` is the only method that returns anything."""

    def open(self, parcel: Parcel[tuple[Expert | str, EnvSource]], seed: list[int]) -> None:
        expert, source = parcel.open()
        expert = _import_expert(expert) if isinstance(expert, str) else expert
        self._desk = Desk(expert, source.make(), np.random.default_rng(seed))
        self._walks: list[Walk] = []

    def collect(self, steps: int, explore: bool) -> None:
        self._walks = self._desk.collect(steps, explore=explore)

    def judge(self) -> SimilarityBatch:
        return self._desk.judge(self._walks)


def _import_expert(name: str) -> Expert:
    module_name, _, attribute = name.partition(":")
    search_current_folder()
    with blaming("Importing it", "Its module must be installed or in the current folder."):
        module = import_module(module_name)
    found = getattr(module, attribute, None)
    if not isinstance(found, Expert):
        cause = "does not exist" if found is None else f"is a {type(found).__name__}"
        raise WayfoldError(
            f"{attribute} in {module_name} {cause}. Define it as "
            f"`{attribute} = wayfold.Expert.from_task(judge)`."
        )
    return found
