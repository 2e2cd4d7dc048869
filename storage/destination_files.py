"""An `embed` run's model, in one safetensors file."""

from os import PathLike
from pathlib import Path

from ..algorithms.destinations.atlas import Atlas
from ..algorithms.destinations.ensemble import Ensemble, Member
from ..algorithms.phmm.scaling import Scaling
from ..tracks.preparation import Preparation
from ..tracks.visit_trips import CellChart
from .destination_model import DestinationModel
from .tensors import reading_tensors, write_tensors

FORMAT = 1
MODEL = "destinations.safetensors"


def write_destinations(folder: Path, ensemble: Ensemble, reading: Preparation | CellChart) -> None:
    groups = {"atlas": ensemble.atlas._asdict(), "scaling": ensemble.scaling._asdict()}
    for number, member in enumerate(ensemble.members):
        groups |= {f"block{number}/{part}": own for part, own in member._asdict().items()}
    arrays = {f"{group}/{name}": it for group, own in groups.items() for name, it in own.items()}
    kind = "visits" if isinstance(reading, CellChart) else "tracks"
    description = {"blocks": len(ensemble.members), kind: reading.model_dump()}
    write_tensors(folder / MODEL, FORMAT, description, arrays)


def read_destinations(run: str | PathLike[str]) -> DestinationModel:
    with reading_tensors(Path(run) / MODEL, FORMAT) as (about, arrays):
        groups: dict[str, dict] = {}
        for key, array in arrays.items():
            group, _, name = key.rpartition("/")
            groups.setdefault(group, {})[name] = array
        members = tuple(
            Member(*(groups[f"block{number}/{part}"] for part in Member._fields))
            for number in range(about["blocks"])
        )
        cells = "visits" in about
        ensemble = Ensemble(Atlas(**groups["atlas"]), Scaling(**groups["scaling"]), cells, members)
        reading = CellChart(**about["visits"]) if cells else Preparation(**about["tracks"])
        return DestinationModel(ensemble, reading)
