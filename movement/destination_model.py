"""An `embed` run's model, in one safetensors file."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.destinations.landmarks import Landmarks
from ..algorithms.destinations.model import Ensemble, Member, closest_steps, likeliest
from ..algorithms.phmm.sequences import Scaling
from ..core.errors import WayfoldError
from ..storage.tensors import reading_tensors, write_tensors
from ..tracks.geometry.window import unproject
from ..tracks.ingest.sources import Source
from ..tracks.options import ReadOptions
from ..tracks.trips import TripSpec
from ..tracks.visit_spec import VisitSpec
from ..tracks.visit_trips import VisitTripSpec
from .model_input import PredictionRows, fix_rows, visit_rows

# A learnt destination encoder in the user's terms: their tables, coordinates and cells.


@dataclass(frozen=True, eq=False)
class DestinationModel:
    """What `wayfold.load` gives for an `embed` run.

    Each method takes a file, an Arrow table or a data frame, of the kind that the run learnt from.
    What it says of a fix or a visit depends on that one and the earlier ones of its track alone.
    """

    _ensemble: Ensemble = field(repr=False)
    _reading: TripSpec | VisitTripSpec = field(repr=False)

    @property
    def columns(self) -> list[str]:
        """Those of `predict`."""
        key = "step" if isinstance(self._reading, VisitTripSpec) else "time"
        return ["track_id", key, *self._named(self._ensemble.atlas.centre[None])]

    @property
    def visit_spec(self) -> VisitSpec | None:
        return self._reading.visit_spec if isinstance(self._reading, VisitTripSpec) else None

    def predict(self, tracks: Source, **options: Any) -> pa.Table:
        """A row for each fix or visit with its destination, in order of track and time."""
        rows = self._rows(tracks, options)
        found = pa.table(self._named(self._ensemble.destinations(rows.steps)))
        return _beside(rows.keys, found.take(rows.step_of))

    def embed(self, tracks: Source, **options: Any) -> NDArray[np.float32]:
        """(rows of `predict`, blocks * dimension)."""
        rows = self._rows(tracks, options)
        return self._ensemble.embed(rows.steps)[rows.step_of]

    def likeliest(self, tracks: Source, count: int = 3, **options: Any) -> pa.Table:
        """As `predict`, with `count` rows for each, and their `rank` and `probability`."""
        _check_count(count)
        rows, model = self._rows(tracks, options), self._ensemble
        parts = [likeliest(it, model.atlas, model.cells, count) for it in model.beliefs(rows.steps)]
        spots, chances = (np.concatenate(it)[rows.step_of] for it in zip(*parts, strict=True))
        row, rank = np.indices(chances.shape).reshape(2, -1)
        named = self._named(model.atlas.metres(spots.reshape(-1, 3)))
        found = pa.table({"rank": rank + 1, **named, "probability": chances.ravel().clip(max=1)})
        return _beside(rows.keys.take(row), found)

    def similar(
        self,
        tracks: Source,
        among: Source | None = None,
        count: int = 5,
        **options: Any,
    ) -> pa.Table:
        """For each track as far as it goes, the tracks of `among` that once embedded most alike.

        Without `among`, they are the other ones of `tracks`. The columns are `track_id`, `rank`,
        `similar_track_id`, the `time` or `step` up to which that one is alike, and `distance`.
        """
        _check_count(count)
        asked = self._rows(tracks, options)
        others = asked if among is None else self._rows(among, options)
        own, embeddings = (self._ensemble.embed(it.steps) for it in (asked, others))
        first_row = np.unique(others.step_of, return_index=True)[1]
        owners = _numbered(others)[first_row]
        found = []
        for track, row in enumerate(np.flatnonzero(np.diff(_numbered(asked), append=-1))):
            steps, apart = closest_steps(own[asked.step_of[row]], embeddings, owners)
            kept = np.flatnonzero((owners[steps] != track) | (among is not None))[:count]
            ranks = np.arange(len(kept)) + 1
            found.append((np.full(len(kept), row), ranks, first_row[steps[kept]], apart[kept]))
        rows, ranks, matches, apart = map(np.concatenate, zip(*found, strict=True))
        names = ["track_id", "rank", "similar_track_id", others.keys.column_names[1], "distance"]
        ids = asked.keys["track_id"].take(rows)
        return pa.table([ids, ranks, *others.keys.take(matches).columns, apart], names=names)

    def _rows(self, source: Source, options: dict[str, Any]) -> PredictionRows:
        settings = ReadOptions.resolve(None, options)
        if isinstance(self._reading, VisitTripSpec):
            return visit_rows(source, self._reading, settings)
        return fix_rows(source, self._reading, settings)

    def _named(self, spots: NDArray) -> dict[str, NDArray | pa.Array]:
        reading = self._reading
        if isinstance(reading, VisitTripSpec):
            cells = pa.array(reading.cells, pa.type_for_alias(reading.cell_type))
            return {"to_cell": cells.take(reading.numbers(spots))}
        east, north = unproject(reading.crs, *spots[:, :2].round(3).T)
        named = {"to_lat": north, "to_lon": east} if reading.crs else {"to_x": east, "to_y": north}
        if any(reading.floors):
            levels = spots[:, 2].round().astype(int) % (len(reading.floors) + 1)
            named["to_floor"] = pa.array([*reading.floors, None]).take(levels)
        return named


def _beside(keys: pa.Table, values: pa.Table) -> pa.Table:
    return pa.table(keys.columns + values.columns, names=keys.column_names + values.column_names)


def _numbered(rows: PredictionRows) -> NDArray:
    """Each row's track, from 0."""
    return rows.keys["track_id"].combine_chunks().dictionary_encode().indices.to_numpy()


def _check_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise WayfoldError(f"The count cannot be {count!r}. Give a whole number from 1.")


FORMAT = 1
MODEL = "destinations.safetensors"


def write_destinations(folder: Path, ensemble: Ensemble, reading: TripSpec | VisitTripSpec) -> None:
    groups = {"atlas": ensemble.atlas._asdict(), "scaling": ensemble.scaling._asdict()}
    for number, member in enumerate(ensemble.members):
        groups |= {f"block{number}/{part}": own for part, own in member._asdict().items()}
    arrays = {f"{group}/{name}": it for group, own in groups.items() for name, it in own.items()}
    kind = "visits" if isinstance(reading, VisitTripSpec) else "tracks"
    description = {"blocks": len(ensemble.members), kind: reading.model_dump(by_alias=True)}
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
        ensemble = Ensemble(
            Landmarks(**groups["atlas"]), Scaling(**groups["scaling"]), cells, members
        )
        reading = VisitTripSpec(**about["visits"]) if cells else TripSpec(**about["tracks"])
        return DestinationModel(ensemble, reading)
