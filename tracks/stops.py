"""Reduces visits to stops, so that routes, flows and forecasts are not swamped by corridors.

`choose_stop_rule` checks the user's options against some visits, and fills in what they leave
unset. `find_stops` applies that rule, to those visits or to later ones, in three steps:

1. The cells of a group become one cell.
2. Flicker between a zone and its surroundings becomes one stay.
3. Skipped cells and short stays are passed over. What remains are the stops.
"""

from collections.abc import Sequence
from dataclasses import replace
from typing import Literal, NamedTuple

import numpy as np
import pyarrow as pa
import shapely
from numpy.typing import NDArray

from ..algorithms.cells import cell_key, match_cells, parse_cell, select_cells
from ..core.errors import WayfoldError
from ..core.options import Options
from .geometry.cells import Zones
from .ingest.sources import ELSEWHERE
from .options import StopOptions
from .visits import Visits

DWELL = "log_dwell"
ROUNDING = 1e-4  # of a log dwell as it is stored, which must not push an exact length over a limit
SURE_FLICKER = 5.0  # seconds. A longer absence is flicker only between longer visits.
LONG_ROUTE = 6  # visits. Tracks with no more than this are readable as they are.
SHORT_VISITS = (32.0, 8.0, 2.0)  # seconds: the limits that rounded dwell can tell


class StopRule(Options):
    """Which visits are stops. It may be stored, and the default changes no visit."""

    format: Literal[1] = 1
    group: tuple[str, ...] = ()
    """Each is PATTERN or NAME=PATTERN."""
    flicker: float = 0
    """The longest absence within one stay, in seconds."""
    skip: tuple[str, ...] = ()
    """The names or patterns of cells that are never stops."""
    min_stay: float = 0
    """A stop lasts for more seconds than this."""

    def in_words(self) -> str:
        """Return what is passed over, such as "elsewhere and visits of up to 8 s", or ""."""
        short = [f"visits of up to {self.min_stay:g} s"] * (self.min_stay > 0)
        return " and ".join(filter(None, [", ".join(self.skip), *short]))


class Stops(NamedTuple):
    """Stops or stays, and the visits that they were made of."""

    visits: Visits
    """A row for each, with the features of its longest visit and the dwell of them all.

    A track with none is absent. The gate still knows whose each row is.
    """
    of_visit: NDArray[np.int64]
    """For each of the original visits, the row that it became part of, or -1."""

    def begins(self) -> NDArray[np.bool_]:
        """Return whether each of the original visits is the first of its row."""
        return np.diff(np.maximum.accumulate(self.of_visit), prepend=-1) > 0


def choose_stop_rule(visits: Visits, options: StopOptions, *, for_report: bool = False) -> StopRule:
    """Check the options, and return their rule.

    `for_report` fills in an unset `skip` and `min_stay` with whatever would swamp the routes.
    """
    cells = visits.numbered_cells()[0].to_pylist()
    for group in options.group:
        select_cells(cells, _split_group(group, cells)[1], "`group=`")
    skip = () if options.skip == ("none",) else options.skip
    if skip:
        select_cells(group_names(cells, options.group), skip, "`skip=`")
    if options.min_stay and DWELL not in visits.features:
        raise WayfoldError(
            f"The visits have no {DWELL}, so a stay's length is unknown. "
            "Drop `min_stay=`, or summarise the tracks with features."
        )
    rule = StopRule(group=options.group, flicker=options.flicker, skip=skip)
    if for_report and not options.skip:
        rule = rule.model_copy(update={"skip": _corridors(group_cells(visits, rule.group))})
    min_stay = options.min_stay
    if for_report and min_stay is None:
        min_stay = _passing_seconds(join_stays(visits, rule).visits, rule)
    return rule.model_copy(update={"min_stay": min_stay or 0})


def find_stops(visits: Visits, rule: StopRule) -> Stops:
    """Return the stops. Two in one cell, with only visits that are passed over between, are one."""
    stays, stay_of_visit = join_stays(visits, rule)
    is_stop = ~is_skipped(stays, rule.skip)
    if rule.min_stay:
        is_stop &= dwell_seconds(stays) * (1 - ROUNDING) > rule.min_stay
    if is_stop.all():
        return Stops(stays, stay_of_visit)
    rows = np.flatnonzero(is_stop)
    begins = _changes(stays.numbered_cells()[1][rows]) | _changes(stays.tracks[rows])
    stop_of_stay = np.full(len(is_stop), -1)
    stop_of_stay[rows] = np.cumsum(begins) - 1
    return Stops(_merge(stays, stop_of_stay, is_stop), stop_of_stay[stay_of_visit])


def join_stays(visits: Visits, rule: StopRule) -> Stops:
    """Join the visits within a group, and those that flicker separates. None is passed over."""
    grouped = group_cells(visits, rule.group)
    cells, is_first = grouped.numbered_cells()[1], _changes(visits.tracks)
    begins = is_first | _changes(cells) | ~_changes(visits.numbered_cells()[1])
    stay_of_visit = np.cumsum(begins) - 1
    stays = _merge(grouped, stay_of_visit, np.ones(len(cells), bool))
    is_flicker = _is_flicker(stays, rule)
    joined_of_stay = np.cumsum(~(is_flicker | np.roll(is_flicker, 1))) - 1
    return Stops(_merge(stays, joined_of_stay, ~is_flicker), joined_of_stay[stay_of_visit])


def group_cells(visits: Visits, groups: Sequence[str]) -> Visits:
    """Return the same rows, with each cell of a group under the group's name."""
    if not groups:
        return visits
    names, cells = visits.numbered_cells()
    column = pa.array(group_names(names.to_pylist(), groups)).take(cells)
    table = visits.table.set_column(visits.table.column_names.index("cell"), "cell", column)
    return replace(visits, table=table, files=visits.gate(1).sources)


def group_names(cells: Sequence, groups: Sequence[str]) -> list[str]:
    """Return each cell's name as text, or that of the first group which it matches."""
    keys = [cell_key(cell) for cell in cells]
    names = np.array(keys, dtype=object)
    for group in reversed(groups):
        name, pattern = _split_group(group, keys)
        names[match_cells(keys, pattern)] = name
    return names.tolist()


def is_skipped(visits: Visits, skip: Sequence[str]) -> NDArray[np.bool_]:
    """Return whether each visit is to one of these cells, which may be patterns."""
    names, cells = visits.numbered_cells()
    return _matches_any(names.to_pylist(), skip)[cells]


def dwell_seconds(visits: Visits) -> NDArray[np.float64]:
    """Return each visit's length, or 1 for each if the visits have no dwell."""
    if DWELL not in visits.features:
        return np.ones(len(visits.table))
    return np.exp(visits.table[DWELL].to_numpy().clip(-50, 50))


def _split_group(group: str, cells: Sequence) -> tuple[str, str]:
    """Return a group's name and its pattern. A cell's own name may hold an equals sign."""
    name, _, pattern = group.partition("=")
    return (name.strip(), pattern) if name and pattern and group not in cells else (group, group)


def _matches_any(cells: Sequence, names: Sequence[str]) -> NDArray[np.bool_]:
    keys, matched = [cell_key(cell) for cell in cells], np.zeros(len(cells), bool)
    for name in names:
        matched |= match_cells(keys, name)
    return matched


def _changes(values: NDArray) -> NDArray[np.bool_]:
    return np.diff(values, prepend=-1) != 0


def _is_flicker(stays: Visits, rule: StopRule) -> NDArray[np.bool_]:
    """Return whether each row is a brief absence in the surroundings of the zone on both sides."""
    (names, cells), seconds, tracks = stays.numbered_cells(), dwell_seconds(stays), stays.tracks
    is_flicker = np.zeros(len(cells), bool)
    if DWELL not in stays.features or not rule.flicker:
        return is_flicker
    longest = (seconds[:-2] + seconds[2:]).clip(min=SURE_FLICKER).clip(max=rule.flicker)
    returns = (cells[:-2] == cells[2:]) & (tracks[:-2] == tracks[2:]) & (cells[1:-1] != cells[2:])
    rows = 1 + np.flatnonzero(returns & (seconds[1:-1] * (1 - ROUNDING) <= longest))
    is_outside = _matches_any(labels := names.to_pylist(), [ELSEWHERE, *rule.skip])
    away, zone = cells[rows], cells[rows - 1]
    surrounds = is_outside[away]
    if stays.spec and isinstance(zones := stays.spec.places, Zones) and zones.zones:
        shape_of = dict(zip((zone.name for zone in zones.zones), zones.shapes, strict=True))
        keys = map(cell_key, labels)
        shapes = np.array([shape_of.get(key, shape_of.get(key.rpartition("@")[0])) for key in keys])
        surrounds |= shapely.covers(shapes[away], shapes[zone])
    is_flicker[rows] = surrounds & ~is_outside[zone]
    return is_flicker


def _merge(visits: Visits, merged_of_row: NDArray, may_lead: NDArray) -> Visits:
    """Make one row of the rows with each number, which ascend, and drop the rows with -1.

    It has the values of the longest among those that `may_lead`, and the dwell of them all.
    """
    n_merged = int(merged_of_row.max(initial=-1)) + 1
    if n_merged == len(merged_of_row):
        return visits
    rows, seconds = np.flatnonzero(merged_of_row >= 0), dwell_seconds(visits)
    merged = merged_of_row[rows]
    leaders = rows[np.lexsort((-(seconds * may_lead)[rows], merged))][_changes(merged)]
    is_first, index = _changes(visits.tracks[leaders]), np.arange(n_merged)
    columns = {"step": index - np.maximum.accumulate(index * is_first)}
    if DWELL in visits.features:
        total, own = np.log(np.bincount(merged, seconds[rows])), visits.table[DWELL].to_numpy()
        columns[DWELL] = np.where(np.bincount(merged) > 1, total, own[leaders])
    table = visits.table.take(leaders)
    for name, column in columns.items():
        table = table.set_column(table.column_names.index(name), name, [column])
    sources = visits.gate(1).select(np.bincount(leaders, minlength=len(seconds)) > 0).sources
    paths = None if visits.paths is None else visits.paths[leaders]
    return replace(visits, table=table, paths=paths, files=sources)


def _corridors(visits: Visits) -> tuple[str, ...]:
    """Return the cells that most moves pass through: `elsewhere`, and any hub of brief visits."""
    (names, cells), seconds = visits.numbered_cells(), dwell_seconds(visits)
    labels, counts = names.to_pylist(), np.bincount(cells)
    is_elsewhere = _matches_any(labels, [ELSEWHERE])
    if np.count_nonzero(~is_elsewhere) < 2:
        return ()
    is_hub = (counts > 0.3 * len(cells)) & (counts > 1.5 * len(visits.lengths)) & ~is_elsewhere
    hubs = [
        cell_key(labels[cell])
        for cell in np.flatnonzero(is_hub)
        if 4 * np.median(seconds[cells == cell]) < np.median(seconds[cells != cell])
    ]
    return (*[ELSEWHERE] * bool(counts[is_elsewhere].sum() > 0.1 * len(cells)), *hubs)


def _passing_seconds(stays: Visits, rule: StopRule) -> float:
    """Return the length up to which a visit only passes through, or 0 if few visits do."""
    kept = ~is_skipped(stays, rule.skip)
    if DWELL not in stays.features or not kept.any():
        return 0
    if np.median(np.bincount(stays.tracks, kept)) <= LONG_ROUTE:
        return 0
    seconds, is_of_stays = dwell_seconds(stays)[kept], stays.spec and stays.spec.has_stays
    if not is_of_stays and any(map(parse_cell, stays.numbered_cells()[0].to_pylist())):
        # On a grid, the usual visit only crosses its cell.
        limit = float(f"{2 * np.median(seconds):.2g}")
        return limit if np.mean(seconds > limit) > 0.02 else 0
    for limit in SHORT_VISITS:
        is_short = seconds * (1 - ROUNDING) <= limit
        leaves_routes = np.count_nonzero(~is_short) >= 2 * len(stays.lengths)
        if leaves_routes and is_short.mean() > 0.25 and np.average(is_short, weights=seconds) < 0.6:
            return limit
    return 0
