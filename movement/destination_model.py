"""The model of an `embed` run in the user's tables, coordinates and cells, and its file."""

from dataclasses import dataclass, field
from os import PathLike
from pathlib import Path
from typing import Any

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.destinations.features import SiteMap
from ..algorithms.destinations.model import BlockWeights, Ensemble, closest_steps
from ..algorithms.phmm.sequences import Scaling
from ..core.errors import WayfoldError
from ..storage.tensors import reading_tensors, write_tensors
from ..tracks.geometry.window import unproject
from ..tracks.options import ReadOptions
from ..tracks.readers.base import Source
from ..tracks.trips import TripSpec
from ..tracks.visit_spec import VisitSpec
from ..tracks.visit_trips import VisitTripSpec
from ..tracks.visits import number_labels
from .model_input import PredictionRows, fix_rows, visit_rows


@dataclass(frozen=True, eq=False)
class DestinationModel:
    """A model of where trips are heading, which `wayfold.load` returns for an `embed` run.

    It needs neither Ray nor torch. Each method takes a file, an Arrow table or a data frame. A
    model that learnt from raw tracks takes raw tracks. One that learnt from visits takes visits, or
    raw tracks if it has a grid. What it says of a fix or a visit depends on that one and the
    earlier ones of its track alone.

    Examples
    --------
    >>> import pyarrow as pa
    >>> cells, tracks = ["north", "hall", "cafe", "south", "hall", "gym"] * 10, [*range(20)] * 3
    >>> visits = pa.table({"track_id": sorted(tracks), "step": range(60), "cell": cells})
    >>> config = {"learner": {"blocks": 1, "updates": 60}}
    >>> model = wayfold.load(wayfold.embed(visits, out="run", config=config))
    >>> model.columns
    ['track_id', 'step', 'to_cell']
    """

    _ensemble: Ensemble = field(repr=False)
    _spec: TripSpec | VisitTripSpec = field(repr=False)

    @property
    def columns(self) -> list[str]:
        """The names of the columns that `predict` returns."""
        key = "step" if isinstance(self._spec, VisitTripSpec) else "time"
        return ["track_id", key, *self._to_columns(self._ensemble.site.centre[None])]

    @property
    def visit_spec(self) -> VisitSpec | None:
        """How the visits that it learnt from were made, or None if that is unknown."""
        return self._spec.visit_spec if isinstance(self._spec, VisitTripSpec) else None

    def predict(self, tracks: Source, **options: Any) -> pa.Table:
        """Forecast the destination at each fix or visit.

        Parameters
        ----------
        tracks
            Raw tracks or visits.
        **options
            How to read raw tracks, as in `wayfold.predict`: `id_column` and the like.

        Returns
        -------
        pyarrow.Table
            A row for each fix or visit, in order of track and time. From raw tracks it has
            `track_id`, `time`, then `to_x` and `to_y` or `to_lat` and `to_lon`, and with floors
            `to_floor`. From visits it has `track_id`, `step` and `to_cell`.

        Examples
        --------
        >>> import pyarrow as pa
        >>> cells, tracks = ["north", "hall", "cafe", "south", "hall", "gym"] * 10, [*range(20)] * 3
        >>> visits = pa.table({"track_id": sorted(tracks), "step": range(60), "cell": cells})
        >>> config = {"learner": {"blocks": 1, "updates": 60}}
        >>> model = wayfold.load(wayfold.embed(visits, out="run", config=config))
        >>> model.predict(visits[:2])["to_cell"].to_pylist()
        ['cafe', 'cafe']
        """
        rows = self._read(tracks, options)
        forecasts = pa.table(self._to_columns(self._ensemble.predict(rows.steps)))
        return _side_by_side(rows.keys, forecasts.take(rows.step_of))

    def embed(self, tracks: Source, **options: Any) -> NDArray[np.float32]:
        """Return the embedding of the track so far, at each fix or visit.

        Parameters
        ----------
        tracks
            Raw tracks or visits.
        **options
            How to read raw tracks, as in `predict`.

        Returns
        -------
        numpy.ndarray
            Of shape (rows of `predict`, blocks * dimension).

        Examples
        --------
        >>> import pyarrow as pa
        >>> cells, tracks = ["north", "hall", "cafe", "south", "hall", "gym"] * 10, [*range(20)] * 3
        >>> visits = pa.table({"track_id": sorted(tracks), "step": range(60), "cell": cells})
        >>> config = {"learner": {"blocks": 1, "updates": 60}}
        >>> model = wayfold.load(wayfold.embed(visits, out="run", config=config))
        >>> model.embed(visits[:2]).shape
        (2, 32)
        """
        rows = self._read(tracks, options)
        return self._ensemble.embed(rows.steps)[rows.step_of]

    def likeliest(self, tracks: Source, count: int = 3, **options: Any) -> pa.Table:
        """List the likeliest destinations at each fix or visit, with their probabilities.

        From raw tracks, destinations within a 20th of the site of each other count as one.

        Parameters
        ----------
        tracks
            Raw tracks or visits.
        count
            How many destinations to list. The model may know fewer.
        **options
            How to read raw tracks, as in `predict`.

        Returns
        -------
        pyarrow.Table
            `count` rows for each row of `predict`, with its columns, `rank` and `probability`.

        Examples
        --------
        >>> import pyarrow as pa
        >>> cells, tracks = ["north", "hall", "cafe", "south", "hall", "gym"] * 10, [*range(20)] * 3
        >>> visits = pa.table({"track_id": sorted(tracks), "step": range(60), "cell": cells})
        >>> config = {"learner": {"blocks": 1, "updates": 60}}
        >>> model = wayfold.load(wayfold.embed(visits, out="run", config=config))
        >>> model.likeliest(visits[3:4], count=1).select(["rank", "to_cell"]).to_pylist()
        [{'rank': 1, 'to_cell': 'gym'}]
        """
        _check_count(count)
        rows = self._read(tracks, options)
        positions, probabilities = self._ensemble.likeliest(rows.steps, count)
        positions, probabilities = positions[rows.step_of], probabilities[rows.step_of]
        row, rank = np.indices(probabilities.shape).reshape(2, -1)
        columns = {"rank": rank + 1, **self._to_columns(positions.reshape(-1, 3))}
        columns["probability"] = probabilities.ravel().clip(max=1)
        return _side_by_side(rows.keys.take(row), pa.table(columns))

    def similar(
        self, tracks: Source, among: Source | None = None, count: int = 5, **options: Any
    ) -> pa.Table:
        """Find, for each track as far as it goes, the tracks that at some moment embedded alike.

        Parameters
        ----------
        tracks
            Raw tracks or visits. Each track is taken at its last row.
        among
            The tracks to search, since the model keeps none. Default: the others of `tracks`.
        count
            How many to find for each track.
        **options
            How to read raw tracks, as in `predict`.

        Returns
        -------
        pyarrow.Table
            `track_id`, `rank`, `similar_track_id`, the `time` or `step` up to which that track is
            alike, and the `distance` between the embeddings.

        Examples
        --------
        >>> import pyarrow as pa
        >>> cells, tracks = ["north", "hall", "cafe", "south", "hall", "gym"] * 10, [*range(20)] * 3
        >>> visits = pa.table({"track_id": sorted(tracks), "step": range(60), "cell": cells})
        >>> config = {"learner": {"blocks": 1, "updates": 60}}
        >>> model = wayfold.load(wayfold.embed(visits, out="run", config=config))
        >>> model.similar(visits[9:11], among=visits[:6], count=2)["similar_track_id"].to_pylist()
        [1, 0]
        """
        _check_count(count)
        queries = self._read(tracks, options)
        others = queries if among is None else self._read(among, options)
        query_embeddings, embeddings = (self._ensemble.embed(r.steps) for r in (queries, others))
        first_row = np.unique(others.step_of, return_index=True)[1]
        track_of_step = number_labels(others.keys["track_id"])[first_row]
        track_of_query, matches = number_labels(queries.keys["track_id"]), []
        for track, row in enumerate(np.flatnonzero(np.diff(track_of_query, append=-1))):
            query = query_embeddings[queries.step_of[row]]
            steps, distance = closest_steps(query, embeddings, track_of_step)
            kept = np.flatnonzero((track_of_step[steps] != track) | (among is not None))[:count]
            ranks = np.arange(len(kept)) + 1
            matches.append((np.full(len(kept), row), ranks, first_row[steps[kept]], distance[kept]))
        rows, ranks, other_rows, distance = map(np.concatenate, zip(*matches, strict=True))
        names = ["track_id", "rank", "similar_track_id", others.keys.column_names[1], "distance"]
        ids = queries.keys["track_id"].take(rows)
        return pa.table([ids, ranks, *others.keys.take(other_rows).columns, distance], names=names)

    def _read(self, source: Source, arguments: dict[str, Any]) -> PredictionRows:
        options = ReadOptions.resolve(None, arguments)
        if isinstance(self._spec, VisitTripSpec):
            return visit_rows(source, self._spec, options)
        return fix_rows(source, self._spec, options)

    def _to_columns(self, positions: NDArray) -> dict[str, NDArray | pa.Array]:
        """Express (N, 3) positions as the user's cells, or coordinates and floors."""
        spec = self._spec
        if isinstance(spec, VisitTripSpec):
            cells = pa.array(spec.cells, pa.type_for_alias(spec.cell_type))
            return {"to_cell": cells.take(spec.cell_indices(positions))}
        east, north = unproject(spec.crs, *positions[:, :2].round(3).T)
        columns = {"to_lat": north, "to_lon": east} if spec.crs else {"to_x": east, "to_y": north}
        if any(spec.floors):
            levels = positions[:, 2].round().astype(int) % (len(spec.floors) + 1)
            columns["to_floor"] = pa.array([*spec.floors, None]).take(levels)
        return columns


def _side_by_side(keys: pa.Table, values: pa.Table) -> pa.Table:
    return pa.table(keys.columns + values.columns, names=keys.column_names + values.column_names)


def _check_count(count: int) -> None:
    if not isinstance(count, int | np.integer) or count < 1:
        raise WayfoldError(f"The count cannot be {count!r}. Give a whole number from 1.")


MODEL_FILE, FORMAT = "destinations.safetensors", 1
STORED_ARRAYS = {
    "atlas": ("centre", "extent", "landmarks", "reach", "places", "spread", "trips"),
    "scaling": ("knee", "mean", "deviation", "blur"),
}
"""The file's format: its names for the fields of `SiteMap` and of `Scaling`, in their order.

An array's key is "GROUP/NAME". Block b adds the groups "block{b}/cell" and "block{b}/head", with
torch's names. The description has the number of "blocks", and the spec as "tracks" or "visits".
"""


def write_destinations(folder: Path, ensemble: Ensemble, spec: TripSpec | VisitTripSpec) -> None:
    """Write the model's file into a run's folder."""
    groups: dict[str, Any] = {}
    for group, values in ("atlas", ensemble.site), ("scaling", ensemble.scaling):
        groups[group] = dict(zip(STORED_ARRAYS[group], values, strict=True))
    for number, block in enumerate(ensemble.blocks):
        groups |= {f"block{number}/cell": block.cell, f"block{number}/head": block.head}
    arrays = {f"{group}/{name}": groups[group][name] for group in groups for name in groups[group]}
    kind = "visits" if isinstance(spec, VisitTripSpec) else "tracks"
    description = {"blocks": len(ensemble.blocks), kind: spec.model_dump(by_alias=True)}
    write_tensors(folder / MODEL_FILE, FORMAT, description, arrays)


def read_destinations(run: str | PathLike[str]) -> DestinationModel:
    """Read the model of the `embed` run in the folder `run`."""
    with reading_tensors(Path(run) / MODEL_FILE, FORMAT) as (description, arrays):
        groups: dict[str, dict] = {}
        for key, array in arrays.items():
            group, _, name = key.rpartition("/")
            groups.setdefault(group, {})[name] = array
        site, scaling = ([groups[g][name] for name in names] for g, names in STORED_ARRAYS.items())
        blocks = tuple(
            BlockWeights(groups[f"block{number}/cell"], groups[f"block{number}/head"])
            for number in range(description["blocks"])
        )
        by_cell = "visits" in description
        ensemble = Ensemble(SiteMap(*site), Scaling(*scaling), by_cell, blocks)
        if by_cell:
            return DestinationModel(ensemble, VisitTripSpec(**description["visits"]))
        return DestinationModel(ensemble, TripSpec(**description["tracks"]))
