"""What a release takes from visits: whose each track is, and what counts as public about them.

Everything that `ReleaseInput` holds beside the arrays is public by the user's word. So nothing
that `summarise` measured or counted may be copied there: no window, cleaning, tally or support.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Literal, Self

import numpy as np
import pyarrow as pa
from numpy.typing import NDArray

from ..algorithms.cells import cell_key, parse_cell
from ..algorithms.phmm.habits import DWELL
from ..algorithms.privacy.mechanism import CellNames, Release
from ..algorithms.privacy.private_tracks import PrivateTracks
from ..algorithms.privacy.tables import CellTracks
from ..core.errors import WayfoldError
from ..core.progress import log
from ..tracks.geometry.cells import Grid
from ..tracks.geometry.window import Box, pad_window
from ..tracks.ingest.sources import ELSEWHERE
from ..tracks.stages import segmentation
from ..tracks.stages.calibration import UNMEASURED
from ..tracks.visit_spec import VisitSpec
from ..tracks.visits import PERSON, Visits, number_labels

Unit = Literal["person", "track"]
LOG2_DWELL = range(-2, 21)  # from a quarter of a second to 12 days
OTHER_LEVELS = {"pauses": (0, 1, 2), "heading_x": (-1, 0, 1), "heading_y": (-1, 0, 1)}
DISTANCES = ("right", "left", "up", "down")
MAX_PIECES = 1.1  # tracks for each id. Fewer are taken for trips that a few gaps have split.


@dataclass(frozen=True)
class ReleaseInput:
    """Real visits as arrays, with the public facts that a release may state about them."""

    names: list[str]
    tracks: CellTracks
    people: NDArray | None  # (tracks,) or None if the unit is a track
    symbols: NDArray[np.int64]  # (visits,) an index into an array of `shape`
    levels: dict[str, NDArray]  # public: the values to which each feature is rounded
    spec: VisitSpec | None  # public, but for its window unless that was given

    @classmethod
    def of(cls, parts: Sequence[Visits], unit: Unit | None) -> Self:
        """Take the visits of one or more files, and refuse those that no release could protect."""
        people = None if unit == "track" else _people(parts, is_required=unit == "person")
        spec = next((part.spec for part in parts if part.spec), None)
        if spec and spec.places.kind not in ("grid", "zones"):
            raise WayfoldError(
                "These cells were found from the tracks, so each tells where somebody stayed, and "
                "no noise on its count would hide that. Summarise with `cell=` or `zones=`."
            )
        visits = Visits.of_files(parts)
        names, cells = visits.numbered_cells()
        tracks = CellTracks(cells.astype(np.int64), visits.tracks, len(names), len(visits.lengths))
        is_rough = spec is not None and spec.features in ("rough", "paper")
        levels, symbols = _round_features(visits, dwell_step=2 if is_rough else 1)
        keys = [*map(cell_key, names.to_pylist())]
        return cls(keys, tracks, people, symbols, levels, spec and _public_spec(spec))

    @property
    def unit(self) -> Unit:
        return "track" if self.people is None else "person"

    @property
    def shape(self) -> tuple[int, ...]:
        """The number of levels of each feature. Dwell comes first, even where there is none."""
        return (1,) * (DWELL not in self.levels) + tuple(map(len, self.levels.values()))

    def private(self, epsilon: float, delta: float) -> PrivateTracks:
        arrays = self.names, self.tracks, self.people, self.symbols
        return PrivateTracks(*arrays, self.shape, (epsilon, delta))

    def public_cells(self, listed: Sequence[str]) -> CellNames:
        """Return the user's list of cells or, without one, the names in their zones file."""
        if listed or not self.spec or isinstance(self.spec.places, Grid):
            return CellNames(listed, is_complete=bool(listed))
        names = [zone.name for zone in self.spec.places.zones]
        return CellNames(names + [ELSEWHERE] * bool(names and not self.spec.by_zone))

    def synthetic_visits(self, release: Release) -> Visits:
        """Return a release's synthetic tracks as visits, which take only public facts from here."""
        tracks = release.synthetic
        steps = np.arange(len(tracks.cells)) - np.searchsorted(tracks.tracks, tracks.tracks)
        cells = typed_cells(release.cells).take(tracks.cells)
        columns = {"track_id": tracks.tracks, "step": steps, "cell": cells}
        indices = np.unravel_index(release.symbols, self.shape)[DWELL not in self.levels :]
        for (name, values), index in zip(self.levels.items(), indices, strict=True):
            columns[name] = values[index]
        spec = self.spec
        if spec and not spec.is_window_given:
            spec = spec.model_copy(update={"window": _window_around(release.cells, spec)})
        return Visits(pa.table(columns), spec, noise=release.visits.deviation)


def typed_cells(names: Sequence[str]) -> pa.Array:
    """Return the names as integers if they all are. A hidden cell may decide the input's type."""
    digits = [name.removeprefix("-") for name in names]
    if all(len(text) < 19 and text.isdecimal() for text in digits):
        numbers = [int(name) for name in names]
        if [*map(str, numbers)] == [*names]:
            return pa.array(numbers, pa.int64())
    return pa.array(names, pa.string())


def _people(parts: Sequence[Visits], *, is_required: bool) -> NDArray | None:
    """Return the number of each track's person, or None if the visits name nobody."""
    if not all(PERSON in part.table.column_names for part in parts):
        _check_unlinked(parts, is_required)
        return None
    if len(parts) > 1 and not any(part.support for part in parts):
        parts = [Visits.joined(parts)]  # The user's own labels mean the same in every file.
    elif len(parts) > 1 and not all(p.support and not p.support.names_people for p in parts):
        raise WayfoldError(
            "One person may be in several of these files, under a different number in each. "
            "Summarise all the tracks in one command, with `keep_people=True`."
        )
    people, n_before = [], 0
    for part in parts:
        of_visits, lengths = number_labels(part.table[PERSON]), part.lengths
        of_tracks = of_visits[np.cumsum(lengths) - 1]
        if (of_tracks.repeat(lengths) != of_visits).any():
            raise WayfoldError(
                "A track has more than one person. Give each person's visits a track_id of its own."
            )
        people.append(n_before + of_tracks.astype(np.int64))
        n_before += int(of_visits.max()) + 1
    return np.concatenate(people)


def _check_unlinked(parts: Sequence[Visits], is_required: bool) -> None:
    """Refuse to protect tracks where people are known to have several."""
    named = [part for part in parts if part.support and part.support.names_people]
    repeated = [part for part in parts if part.support and part.support.counts is not None]
    if (
        is_required
        or any(PERSON in part.table.column_names for part in parts)
        or len(named) > 1
        or any(part.support and part.support.names_people for part in repeated)
        or any(len(part.lengths) > MAX_PIECES * part.gate(1).people for part in repeated)
    ):
        raise WayfoldError(
            "One person can have several of these tracks, and the visits do not say which, so a "
            "release would protect a track and not a person. Summarise all the tracks in one "
            "command with `keep_people=True`, or add `unit='track'` if that weaker promise will do."
        )
    if repeated:
        log.warning(
            "Gaps have split a few ids into several tracks, and each track is protected by itself. "
            "To protect whole ids, summarise with `keep_people=True`."
        )


def _round_features(visits: Visits, dwell_step: int) -> tuple[dict[str, NDArray], NDArray]:
    """Return the levels of the features that are released, and each visit's symbol."""
    columns = {name: visits.table[name].to_numpy() for name in visits.features}
    if {DWELL, "pauses", *DISTANCES} <= columns.keys():  # Exact distances become a direction.
        measures = np.ones((len(visits.table), segmentation.N_MEASURES))
        measures[:, segmentation.RIGHT : segmentation.DOWN + 1] = visits.feature_matrix(DISTANCES)
        measures[:, segmentation.PAUSES] = columns["pauses"]
        rough = segmentation.chosen_features("rough", measures, np.ones(len(measures)))
        columns |= {name: rough[name] for name in OTHER_LEVELS}
    known = {DWELL: np.array(LOG2_DWELL[::dwell_step]) * np.log(2)}
    known |= {name: np.array(values, np.int32) for name, values in OTHER_LEVELS.items()}
    levels = {name: values for name, values in known.items() if name in columns}
    if dropped := [name for name in columns if name not in levels]:
        log.info(f"A release does not hold these features: {', '.join(dropped)}.")
    symbols = np.zeros(len(visits.table), np.int64)
    for name, values in levels.items():
        nearest = np.searchsorted((values[1:] + values[:-1]) / 2, columns[name])
        symbols = symbols * len(values) + nearest
    return levels, symbols


def _public_spec(spec: VisitSpec) -> VisitSpec:
    """Copy the fields that say what a cell and a feature mean, and no others."""
    return VisitSpec(
        places=spec.places,
        crs=spec.crs,
        window=spec.window if spec.is_window_given else (0, 0, 0, 0),
        is_window_given=spec.is_window_given,
        cleaning=UNMEASURED,
        features="rough" if spec.features == "paper" else spec.features,
        by_zone=spec.by_zone,
        has_stays=spec.has_stays,
    )


def _window_around(cells: Sequence[str], spec: VisitSpec) -> Box:
    """Return a window for later tracks, from the zones or else from the released cells."""
    places = spec.places
    if not isinstance(places, Grid):
        return pad_window(places.bounds, places.scale) if places.zones else places.bounds
    corners = [found[:2] for cell in cells if (found := parse_cell(cell))] or [(0, 0)]
    centres = (np.array(corners) + 0.5) * places.side
    west, south, east, north = np.r_[centres.min(axis=0), centres.max(axis=0)].tolist()
    return pad_window((west, south, east, north), places.side)
