"""From the user's `--expert` options to live experts and stored batches, each with a name."""

import re
from collections.abc import Sequence
from dataclasses import dataclass, field
from os import PathLike, fspath
from pathlib import Path
from typing import TypeAlias

import numpy as np

from ..algorithms.experts.batch import SimilarityBatch
from ..algorithms.experts.expert import Expert
from ..errors import WayfoldError
from ..storage.batch_files import Spaces, read_batches

OneExpert: TypeAlias = Expert | str | PathLike[str]
Experts: TypeAlias = OneExpert | Sequence[OneExpert]

HELD_OUT_EVERY = 6


@dataclass
class Roster:
    live: dict[str, Expert | str] = field(default_factory=dict)
    stored: list[tuple[str, SimilarityBatch]] = field(default_factory=list)
    """The folders' batches to train on."""
    held_out: dict[str, SimilarityBatch] = field(default_factory=dict)
    """Some episodes of each folder's largest batch, unless it has too few to spare."""

    def add(self, expert: OneExpert, spaces: Spaces) -> None:
        name = name_of(expert)
        if is_folder(expert):
            self._add_folder(name, spaces)
            return
        if not isinstance(expert, Expert):
            check_module_name(expert := name)
        self.live[self._free(name)] = expert

    def payer(self, expert: OneExpert, spaces: Spaces) -> str:
        """The name of the live expert of `--reward-of`, who joins if not there yet."""
        if is_folder(expert):
            raise WayfoldError(
                f"{name_of(expert)} is a folder of batches, and those hold no rewards. Train with "
                "--policy none, hand that run to the expert, and on the expert's side run "
                "`wayfold train --env ENV --encoder RUN --reward-of module:name --out AGENT`."
            )
        for name, one in self.live.items():
            if one is expert or expert in (name, name.partition("@")[0]):
                return name
        self.add(expert, spaces)
        return [*self.live][-1]

    def _free(self, name: str) -> str:
        taken = {*self.live, *dict(self.stored)}
        return f"{name} ({len(taken) + 1})" if name in taken else name

    def _add_folder(self, folder: str, spaces: Spaces) -> None:
        by_writer: dict[str | None, list[SimilarityBatch]] = {}
        for writer, batch in read_batches(Path(folder), spaces):
            by_writer.setdefault(writer, []).append(batch)
        if not by_writer:
            raise WayfoldError(f"{folder} holds no .parquet file. Fill it with `wayfold judge`.")
        for writer, batches in by_writer.items():
            name = self._free(f"{folder} ({writer})" if writer and len(by_writer) > 1 else folder)
            at = max(range(len(batches)), key=lambda at: (len(batches[at].groups), at))
            held = np.arange(1, len(batches[at].lengths) + 1) % HELD_OUT_EVERY == 0
            if held.sum() > 1:
                self.held_out[name], batches[at] = map(batches[at].episodes, (held, ~held))
            self.stored += [(name, batch) for batch in batches]


def is_folder(expert: OneExpert) -> bool:
    return not isinstance(expert, Expert) and Path(name_of(expert)).is_dir()


def name_of(expert: object) -> str:
    if not isinstance(expert, Expert | str | PathLike):
        raise WayfoldError(
            f"An expert is an Expert, a module:name or a folder, not a {type(expert).__name__}. "
            "Make one with wayfold.Expert.from_task(judge) or Expert.from_reward(reward)."
        )
    return expert.name if isinstance(expert, Expert) else fspath(expert)


def check_module_name(expert: str) -> None:
    if not re.fullmatch(r"[^:@/\\]+(?<!\.py):\w+(@.+)?", expert):
        raise WayfoldError(
            f"The expert {expert} is not of the form module:name, and is no folder of batches. "
            "For `alice` in my_experts.py, write my_experts:alice."
        )
