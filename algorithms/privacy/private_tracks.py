"""`PrivateTracks`: the real tracks of a release, which can be read only through the curator."""

from collections.abc import Collection, Sequence

import numpy as np
from numpy.typing import NDArray
from scipy.sparse import csr_array, hstack

from . import tables
from .curator import Curator, Noisy
from .tables import NONE, CellTracks, Classifier, RouteLevel, Rule, count_items, look_up, pair


class PrivateTracks:
    """Makes each person's counts for a question, and returns the curator's answer.

    No method returns anything else, and every public attribute is public knowledge.

    Parameters
    ----------
    names
        The name of each cell of `tracks`.
    people
        (tracks,) the number of each track's person, from 0. With None, each track is a person.
    symbols
        (visits,) each visit's features, as an index into an array of `shape`.
    shape
        The number of levels of dwell, and then that of each other feature.
    """

    def __init__(
        self,
        names: Sequence[str],
        tracks: CellTracks,
        people: NDArray | None,
        symbols: NDArray,
        shape: Sequence[int],
        budget: tuple[float, float],
    ) -> None:
        self._has_people = people is not None
        self._people = np.arange(tracks.n_tracks) if people is None else people
        self._n_people = int(self._people.max()) + 1
        self._names, self._tracks, self._symbols = names, tracks, symbols
        self._bounds = {"tracks": 1.0}
        self.curator = Curator(self._n_people, *budget)
        self.n_symbols, self.n_dwell_levels = int(np.prod(shape)), shape[0]

    def count_people(self, share: float) -> Noisy:
        return self.curator.sums("people", csr_array(np.ones((self._n_people, 1))), 1, share)

    def select_cells(self, known: Collection[str], share: float, of_delta: float) -> set[str]:
        """Return cells that many people visit, beside those that are `known`."""
        is_new = np.array([name not in known for name in self._names])
        cells = np.where(is_new[self._tracks.cells], self._tracks.cells, NONE)
        counts = self._count(cells, len(self._names))
        return {self._names[i] for i in self.curator.select("selection", counts, share, of_delta)}

    def keep_cells(self, cells: Sequence[str], share: float) -> Noisy:
        """Number the cells as in `cells` from now on, and pass over the visits to all others.

        Returns the sum over the people of the share of their visits that are to those cells.
        """
        number_of = {name: number for number, name in enumerate(cells)}
        numbers = np.array([number_of.get(name, NONE) for name in self._names])
        owners, is_kept = self._people[self._tracks.tracks], numbers[self._tracks.cells] != NONE
        kept_shares = np.bincount(owners, is_kept) / np.bincount(owners)
        self._tracks, kept = self._tracks.renumbered(numbers, len(cells))
        self._names, self._symbols = cells, self._symbols[kept]
        return self.curator.sums("people", csr_array(kept_shares[:, None]), 1, share)

    def choose_bounds(self, n_people: float, share: float) -> dict[str, float]:
        """Choose how much one person may add to a table of "tracks", of "visits" or of "moves".

        The bounds leave most people whole. `n_people` is the noisy number.
        """
        tracks = self._tracks
        moves = RouteLevel(np.unique(tracks.moves[1]), tracks.n_cells + 1)
        counts = {
            "visits": tables.count_visits(tracks),
            "moves": tables.count_routes([moves], tracks),
        }
        if self._has_people:
            counts["tracks"] = tables.count_lengths(np.array([1]), tracks)
        n_over = min(n_people / 4, 8 * self.curator.deviation(share))
        for kind, of_tracks in counts.items():
            of_people = self._by_person(of_tracks)
            self._bounds[kind] = self.curator.choose_bound("bounds", of_people, n_over, share)
        return dict(self._bounds)

    def select_moves(self, known: NDArray, share: float, of_delta: float) -> NDArray[np.int64]:
        """Return the `pair` of moves that many people make, beside those that are `known`."""
        moves = RouteLevel(np.setdiff1d(self._tracks.moves[1], known), self._tracks.n_cells + 1)
        counts = self._by_person(tables.count_routes([moves], self._tracks))
        return moves.keys[self.curator.select("selection", counts, share, of_delta)]

    def measure(self, subject: str, rule: Rule, kind: str, share: float) -> Noisy:
        """Return the table that `rule` counts. `kind` names the bound on one person's part."""
        counts = self._by_person(rule(self._tracks))
        return self.curator.sums(subject, counts, self._bounds[kind], share)

    def measure_values(self, share: float) -> Noisy:
        """Count the people who have each level of dwell, and then each combination of the rest.

        Everybody's row is scaled to a norm of 1, so that a rare value is not lost beside others.
        """
        per_dwell = self.n_symbols // self.n_dwell_levels
        dwell, rest = np.divmod(self._symbols, per_dwell)
        counts = hstack(
            [self._count(dwell, self.n_dwell_levels), self._count(rest, per_dwell)], "csr"
        )
        return self.curator.sums("features", counts.sign(), 1, share)

    def measure_dwell(self, levels: range, share: float) -> Noisy:
        """Count the visits by (cells, levels) of dwell. The outer levels hold all beyond them."""
        dwell = self._symbols // (self.n_symbols // self.n_dwell_levels)
        items = pair(self._tracks.cells, dwell.clip(levels[0], levels[-1]) - levels[0], len(levels))
        counts = self._count(items, self._tracks.n_cells * len(levels))
        noisy = self.curator.sums("dwell", counts, self._bounds["visits"], share)
        return Noisy(noisy.values.reshape(-1, len(levels)), noisy.deviation)

    def measure_symbols(self, classify: Classifier, keys: NDArray, share: float) -> Noisy:
        """Count the visits that have each of `keys`: the `pair` of a class and a symbol."""
        classes = classify(self._tracks)
        items = look_up(keys, pair(classes, self._symbols, self.n_symbols))
        counts = self._count(np.where(classes == NONE, NONE, items), len(keys))
        return self.curator.sums("features", counts, self._bounds["moves"], share)

    def _count(self, items: NDArray, size: int) -> csr_array:
        """Return each person's counts, given an item for each visit."""
        return count_items(self._people[self._tracks.tracks], items, (self._n_people, size))

    def _by_person(self, of_tracks: csr_array) -> csr_array:
        n_tracks = len(self._people)
        owns = count_items(self._people, np.arange(n_tracks), (self._n_people, n_tracks))
        return owns @ of_tracks
