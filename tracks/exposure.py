"""Measuring what one way of summarising gives away, and what it is good for."""

from typing import NamedTuple, get_args

import numpy as np
import shapely
from numpy.typing import NDArray

from ..algorithms.phmm.sequences import Sequences, sample_tracks
from ..algorithms.privacy.advice import Option
from ..algorithms.privacy.attacks import Errors, Route, Secret, attack
from ..algorithms.privacy.uniqueness import Uniqueness, uniqueness
from ..algorithms.privacy.usefulness import next_cell_accuracy
from ..algorithms.squares import addresses
from ..errors import WayfoldError
from ..progress import report_progress
from .features import DOWN, LEFT, MEAN_X, PAUSES, RIGHT, UP, chosen_features
from .fixes import FixStore
from .grid import Grid
from .measuring import Measured, Measuring, name_cells
from .recipe import Recipe
from .settings import Features
from .tally import Tally

MOST_ATTACKED = 12_000  # visits
FEWEST_VISITS = 40
HELD_OUT = 0.3


class Exposure(NamedTuple):
    """Of one set of cells."""

    cell: float | None
    cells: int
    visits: int
    people: NDArray  # of each trip
    tally: Tally
    uniqueness: Uniqueness
    options: list[Option]


def measure_exposure(store: FixStore, recipe: Recipe, fewest: int, seed: int) -> Exposure:
    rng = np.random.default_rng(seed)
    measuring = Measuring(store, recipe, with_paths=True)
    visits = Measured(*map(np.concatenate, zip(*measuring, strict=True)))
    people, tally = measuring.people(), measuring.tally()
    names, cells = name_cells(visits, store, recipe)
    side = recipe.places.side if isinstance(recipe.places, Grid) else None
    if len(cells) < FEWEST_VISITS:
        raise WayfoldError(
            f"An audit needs {FEWEST_VISITS} visits, and there are {len(cells)}. "
            "Add tracks, or use a smaller --cell."
        )
    pieces = np.cumsum(visits.first) - 1
    singled_out = uniqueness(cells, pieces, people[pieces], fewest, rng)

    kept = sample_tracks(pieces, MOST_ATTACKED, rng)
    visits, numbers = Measured._make(column[kept] for column in visits), cells[kept]
    route, secret = _route_and_secret(visits, numbers, recipe)
    lengths = np.diff(np.flatnonzero(visits.first), append=len(numbers))

    def sequences(features: dict[str, NDArray]) -> Sequences:
        matrix = np.reshape(list(features.values()), (len(features), len(numbers))).T
        return Sequences.of_tracks(numbers, matrix, lengths, len(names))

    held = sequences({}).held_out(HELD_OUT, rng)
    if not held.any():
        raise WayfoldError("The tracks are too short to attack. Use a smaller --cell.")
    found: dict[str, tuple[Errors, float]] = {}
    sizes, kinds = recipe.places.frames(visits.code)[:, 2], get_args(Features)
    for kind in kinds:
        report_progress(
            f"Attacking {f'{side:g} m cells' if side else 'zones'}", len(found), len(kinds)
        )
        features = chosen_features(kind, visits.measures, sizes)
        top1 = next_cell_accuracy(sequences(features), held, addresses(names), rng)
        found[kind] = attack(route, features, secret, held, seed % 2**32), top1
    alone, markov = found["none"]
    options = [
        Option(side, kind, errors, errors.share_of(alone), top1, top1 - markov)
        for kind, (errors, top1) in found.items()
    ]
    return Exposure(side, len(names), len(cells), people, tally, singled_out, options)


def _route_and_secret(visits: Measured, cells: NDArray, recipe: Recipe) -> tuple[Route, Secret]:
    places, measures = recipe.places, visits.measures
    corners = places.frames(visits.code)[:, :2]
    if isinstance(places, Grid):
        low, high = corners, corners + places.side
    else:  # elsewhere comes last, and may be anywhere
        bounds = np.vstack([shapely.bounds(places.shapes), recipe.window])[visits.code]
        low, high = bounds[:, :2], bounds[:, 2:]
    moves = measures[:, [RIGHT, UP]] - measures[:, [LEFT, DOWN]]
    first = np.maximum.accumulate(np.arange(len(moves)) * visits.first)
    walked = np.cumsum(moves, axis=0) - moves
    entries = (corners + visits.paths[:, 0] - walked)[first] + walked
    secret = Secret(entries, corners + measures[:, MEAN_X:PAUSES], entries + moves)
    return Route(cells, visits.first, np.ascontiguousarray(low), np.ascontiguousarray(high)), secret
