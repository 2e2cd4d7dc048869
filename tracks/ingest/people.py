"""Deciding which rows make one track, and which person each track belongs to.

An id alone does not always identify a track. Ids may start again in each *scope*: each file, each
recording within a file, or each person. The rows of one id in one scope are a *part*. Parts that
continue one another are one track, and parts in different places at the same time are several.
Where the data cannot decide, the error asks for `ids=`.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import Connection, Relation, aggregate_row, quote_text
from ..options import ReadOptions
from .columns import is_device, is_named_after
from .rows import DAY_MS, FIRST_DATE_MS, KEY_ROLES, RECORDING_ROLES, ParsedSource

COMPARED_IDS, COMPARED_ROWS = 50, 200_000  # the most that are read again to compare parts
ROUGH_METRES_PER_DEGREE = 1e5


@dataclass(frozen=True)
class IdResolver:
    """Finds the scopes in which ids start again.

    `parts` has the `first` and `last` time and the number of `rows`, by `source` and `KEY_ROLES`.
    In the methods, `key` is the one of those columns that is in question as a scope, and `within`
    lists the columns whose values are held fixed.
    """

    database: Connection
    parts: pa.Table
    sources: Sequence[ParsedSource]
    options: ReadOptions

    def resolve(self, files: Sequence[str], splits_trips: bool) -> tuple[list[ParsedSource], bool]:
        """Return the sources with a unique id for each track, and whether people share tags.

        `files` has a name for each source. If `splits_trips`, a tag that passes from one person
        to the next stays one track, since a later stage will cut it into trips.
        """
        keys, scopes, sources = list[str](), ["source", *RECORDING_ROLES], self.sources
        for index, key in enumerate(scopes):
            if self._ids_restart(key, ["track", "person", *keys, *scopes[index + 1 :]]):
                keys.append(key)
        within = ["track", *keys]
        has_people = self._has_several_people(within)
        if has_people and self._person_may_be_receiver():
            has_people = self._ids_restart("person", within)
            sources = sources if has_people else [_without_person(source) for source in sources]
        tags_are_shared = has_people and splits_trips and self._people_take_turns(within)
        if has_people and not tags_are_shared:
            keys.append("person")
        if keys:
            log.info(f"Ids start again for each {' and each '.join(map(self._scope_name, keys))}.")
        pairs = zip(sources, files, strict=True)
        return [_with_id_prefix(source, keys, file) for source, file in pairs], tags_are_shared

    def _ids_restart(self, key: str, within: Sequence[str]) -> bool:
        """Return whether the same id under two values of `key` means two tracks."""
        if pc.count_distinct(self.parts[key]).as_py() < 2:
            return False
        is_given = key == RECORDING_ROLES[0] and self.options.recording_column
        if is_given or self.options.ids:
            return bool(is_given) or self.options.ids == "restart"
        parts = self._parts_by(key, within)
        # A join is smooth if a part begins within five sampling intervals of the previous one.
        n_ids, n_overlapping, example, n_parts, n_joins, n_smooth_joins = aggregate_row(
            parts,
            """count(DISTINCT id), count(DISTINCT id) FILTER (began <= earlier_end), min(track),
               count(*), count(earlier_end), count(*) FILTER (began > earlier_end
                   AND began - earlier_end <= 5 * (ended - began) / greatest(rows - 1, 1))""",
        )
        is_per_row = key != "source" and 2 * n_parts > pc.sum(self.parts["rows"]).as_py()
        if not n_ids or 2 * n_smooth_joins > n_joins or is_per_row:
            return False

        scope, latest = self._scope_name(key), pc.max(self.parts["last"]).as_py()
        is_dated, is_day = latest > FIRST_DATE_MS, is_named_after(scope, "day")
        is_time_of_day = is_day and latest < 2 * DAY_MS
        clock_restarts = is_time_of_day or (not is_dated and self._scopes_overlap(parts, key))
        if clock_restarts and (is_named_after(scope, "recording") or is_day):
            return True

        # The files of a site's zones, or of its receivers, may well cover the same time.
        first, distances = self.sources[0], []
        if n_overlapping and (key != "source" or not (is_dated and first.columns.by_zone)):
            rows = self._overlapping_rows(parts, key, within)
            distances = _distances_between_parts(rows, first) if rows else []
        if distances and np.mean(np.greater(distances, 1)) <= 0.1:
            return False
        if distances and np.median(distances) > (3 if is_dated else 1):
            if not is_dated or n_overlapping > 0.3 * n_ids:
                return True
        elif key != "source" and not is_named_after(scope, "sensor"):
            if not n_overlapping:
                return not is_day
        elif not (distances or clock_restarts or first.columns.counts_frames):
            return False
        raise WayfoldError(
            f"Ids such as {example} occur in more than one {scope}. They could be the same tracks "
            f"throughout, or start again in each {scope}. Add `ids='shared'` or `ids='restart'`."
        )

    def _has_several_people(self, within: Sequence[str]) -> bool:
        """Return whether some id belongs to more than one person."""
        if pc.count_distinct(self.parts["person"]).as_py() < 2:
            return False
        parts = self._parts_by("person", within)
        track, n_parts = aggregate_row(parts, "min(track), count(*)")
        is_per_row = 2 * n_parts > pc.sum(self.parts["rows"]).as_py()
        if is_per_row and not self.sources[0].has_stays and not self._person_may_be_receiver():
            of_track = parts.filter(f"track = {quote_text(track)}")
            one, other = aggregate_row(of_track, "min(part), max(part)")
            raise WayfoldError(
                f"Track {track} belongs to both {one} and {other}, and {self._scope_name('person')}"
                " changes on most rows. Name the column of people with `person_column=`."
            )
        return bool(n_parts)

    def _person_may_be_receiver(self) -> bool:
        """Return whether the column taken for people could name the device that saw the tag."""
        return not self.options.person_column and is_device(self._scope_name("person"))

    def _people_take_turns(self, within: Sequence[str]) -> bool:
        """Return whether the people who share an id have it one after another, as with a cart."""
        rows = self._overlapping_rows(self._parts_by("person", within), "person", within)
        ids, people = rows["id"].to_numpy(), _encode(rows["part"])
        returns = (ids[2:] == ids[:-2]) & (people[2:] == people[:-2]) & (people[2:] != people[1:-1])
        return bool((returns & (people[2:] >= 0) & (people[1:-1] >= 0)).sum() <= 0.01 * len(ids))

    def _scope_name(self, key: str) -> str:
        """Return the name of the key's column in the sources, or "file"."""
        return next(filter(None, (_column_of(source, key) for source in self.sources)), "file")

    def _parts_by(self, key: str, within: Sequence[str]) -> Relation:
        """Return the parts of each id that has several, with the end of its earlier parts."""
        group = ", ".join(within)
        self.database.register("parts", self.parts)
        return self.database.sql(
            f"""SELECT *, max(ended) OVER (own ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW)
                          AS earlier_end
                FROM (SELECT track, hash({group}) AS id, {key} AS part, sum(rows) AS rows,
                             min(first) AS began, max(last) AS ended
                      FROM parts WHERE {key} IS NOT NULL GROUP BY {group}, {key})
                WINDOW own AS (PARTITION BY id ORDER BY began, ended)
                QUALIFY count(*) OVER (PARTITION BY id) > 1"""
        )

    def _scopes_overlap(self, parts: Relation, key: str) -> bool:
        """Return whether most files or recordings that share ids begin before another ends."""
        sharing = parts.project("part").distinct().to_arrow_table()["part"]
        groups = self.parts.filter(pc.is_in(self.parts[key], sharing)).group_by(key)
        ranges = groups.aggregate([("first", "min"), ("last", "max")]).sort_by("first_min")
        first, last = ranges["first_min"].to_numpy(), ranges["last_max"].to_numpy()
        return bool(np.mean(first[1:] < np.maximum.accumulate(last)[:-1]) >= 0.5)

    def _overlapping_rows(self, parts: Relation, key: str, within: Sequence[str]) -> pa.Table:
        """Return the rows, sorted by id and time, of some ids whose parts overlap in time."""
        ids = parts.filter("began <= earlier_end").project("track").distinct().order("hash(track)")
        listed = ["NULL", *(quote_text(track) for (track,) in ids.limit(COMPARED_IDS).fetchall())]
        defaults = dict.fromkeys(KEY_ROLES, "NULL::VARCHAR") | {"duration": "0::BIGINT"}
        labels = f"hash({', '.join(within)}) AS id, {key} AS part"
        tables, limit = [], max(1000, COMPARED_ROWS // len(self.sources))
        for index, source in enumerate(self.sources):
            absent = [f"{sql} AS {r}" for r, sql in defaults.items() if r not in source.roles]
            rows = source.rows(f"{index} AS source", *absent)
            rows = rows.filter(f"fault = 0 AND track IN ({', '.join(listed)})")
            rows = rows.project(f"{labels}, time, duration, east, north, floor")
            tables.append(rows.limit(limit).to_arrow_table())
        return pa.concat_tables(tables).sort_by([("id", "ascending"), ("time", "ascending")])


def people_of_tracks(parts: pa.Table, tracks: Sequence[str]) -> tuple[NDArray[np.int64], list[str]]:
    """Return each track's person, of shape (n_tracks,), and the people's sorted names.

    A track that names several people belongs to the first by name. One that names nobody is a
    person of its own, with a number after those of the named people.
    """
    named = parts.filter(pc.is_valid(parts["person"]))
    names = named["person"].unique().sort()
    owners = named.group_by("track").aggregate([("person", "min")])
    owner = owners["person_min"].take(pc.index_in(pa.array(tracks), owners["track"]))
    people = pc.index_in(owner, names).fill_null(-1).to_numpy().astype(np.int64)
    people[people < 0] = len(names) + np.arange(np.count_nonzero(people < 0))
    return people, names.to_pylist()


def _column_of(source: ParsedSource, key: str) -> str | None:
    recordings = zip(RECORDING_ROLES, source.columns.recordings, strict=False)
    return dict(recordings, person=source.columns.person).get(key)


def _without_person(source: ParsedSource) -> ParsedSource:
    roles = {role: sql for role, sql in source.roles.items() if role != "person"}
    columns = replace(source.columns, person=None, person_is_tag=False)
    return replace(source, columns=columns, roles=roles)


def _with_id_prefix(source: ParsedSource, keys: Sequence[str], file: str) -> ParsedSource:
    """Return the source with the values of those `keys` that it has put before its ids."""
    columns, roles = source.columns, source.roles
    keys = [key for key in keys if key in roles or (key == "source" and columns.track)]
    prefix = tuple(quote_text(file) if key == "source" else key for key in keys)
    scopes = [_column_of(source, key) or "file" for key in keys]
    people_may_return = all(scope == "file" or is_named_after(scope, "day") for scope in scopes)
    if keys and people_may_return and not (columns.person or columns.counts_frames):
        # Nothing says who is who, so count the fewest people that there may be: one for each
        # file of numbered trips, or else one for each id.
        has_trips = "source" in keys and is_named_after(str(columns.track), "trip")
        roles = roles | {"person": quote_text(file) if has_trips else roles["track"]}
        columns = replace(columns, person_is_tag=True)
    return replace(source, columns=columns, roles=roles, id_prefix=prefix)


def _distances_between_parts(rows: pa.Table, source: ParsedSource) -> list[float]:
    """Return, for each id that can be judged, how far its parts are from being one path.

    The other parts are compared with the largest. A distance above 1 is far.
    """
    columns, ids, parts = source.columns, rows["id"].to_numpy(), _encode(rows["part"])
    time, duration = rows["time"].to_numpy(), rows["duration"].to_numpy()
    position = rows["east"].to_numpy() + 1j * rows["north"].to_numpy()
    position = _encode(rows["floor"]) if columns.by_zone else position
    position = position * (ROUGH_METRES_PER_DEGREE if columns.geographic else 1)
    distances = []
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(ids)) + 1), len(ids)]):
        of_id = np.arange(start, end)
        is_main = parts[of_id] == np.bincount(parts[of_id] + 1).argmax() - 1
        main, other = of_id[is_main], of_id[~is_main]
        if len(other) and (source.has_stays or columns.by_zone):
            # Compare the rows at whose time the main part's position is known.
            index = (np.searchsorted(time[main], time[other], "right") - 1).clip(min=0)
            before, after = main[index], main[(index + 1).clip(max=len(main) - 1)]
            elapsed, differs = time[other] - time[before], position[other] != position[before]
            is_known = (elapsed == 0) | ((elapsed > 0) & (elapsed < duration[before]))
            if not source.has_stays and 2 * np.count_nonzero(np.diff(position[main])) < len(main):
                is_known |= (elapsed > 0) & (after > before) & (position[before] == position[after])
            if is_known.any():
                distances.append(np.inf if np.mean(differs[is_known]) > 0.3 else 0.0)
            elif source.has_stays:  # the stays of each part fit between those of the other
                distances.append(0.0)
        elif len(main) > 1 and len(other):
            distance = _distance_from_path(time[main], position[main], time[other], position[other])
            if distance is not None or _joins_smoothly(is_main, position[of_id]):
                distances.append(distance or 0.0)
    return distances


def _distance_from_path(
    time: NDArray, position: NDArray, other_time: NDArray, other_position: NDArray
) -> float | None:
    """Return the other fixes' median distance from the path, over what noise and turns explain.

    Return None if they all fall before it, after it or in its gaps. Positions are x + iy.
    """
    after = np.searchsorted(time, other_time).clip(1, len(time) - 1)
    is_within = (other_time >= time[0]) & (other_time <= time[-1])
    is_within &= time[after] - time[after - 1] <= 3 * np.median(np.diff(time))
    if not is_within.any():
        return None
    errors = np.abs(other_position - np.interp(other_time, time, position))[is_within]
    own_errors = np.abs(position[1:-1:2] - np.interp(time[1:-1:2], time[::2], position[::2]))
    noise = np.median(own_errors if len(own_errors) else 0)
    explained = 3 * noise + np.median(np.abs(np.diff(position))) / 4 + 0.01
    return float(np.median(errors) / explained)


def _joins_smoothly(is_main: NDArray, position: NDArray) -> bool:
    """Return whether the steps between parts are like the rest, as between two cameras."""
    steps, joins = np.abs(np.diff(position)), np.diff(is_main)
    return bool((~joins).any() and np.median(steps[joins]) <= 3 * np.quantile(steps[~joins], 0.9))


def _encode(labels: pa.ChunkedArray) -> NDArray[np.int32]:
    """Return a code for each distinct label, and -1 for a missing one."""
    return pc.index_in(labels, labels.unique().drop_null()).fill_null(-1).to_numpy()
