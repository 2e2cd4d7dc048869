"""Which rows make one track, and whose each track is.

An id alone does not always tell a track. Ids may start again in each file, in each recording within
a file, or for each person. The rows of one id in one file, recording or person are a *part*.
"""

from collections.abc import Sequence
from dataclasses import dataclass, replace
from itertools import pairwise
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc
from numpy.typing import NDArray

from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import Connection, Relation, aggregate_row, quote_text
from ..options import ReadOptions
from .columns import is_device, is_named_after
from .rows import DAY, FIRST_DATE, KEYS, RECORDINGS, ParsedSource

COMPARED_IDS, COMPARED_ROWS = 50, 200_000  # that are read again, to see if parts are one path
METRES_PER_DEGREE = 1e5  # nearly enough


class People(NamedTuple):
    of_track: NDArray[np.int64]
    names: list[str]  # in order. Higher numbers are the people of tracks that name nobody.


@dataclass(frozen=True)
class Ownership:
    """What the sources' parts, as `load` gives them, show of their ids."""

    database: Connection
    parts: pa.Table
    every: Sequence[ParsedSource]
    settings: ReadOptions

    def told_apart(
        self, files: Sequence[str], *, reuses_tags: bool
    ) -> tuple[list[ParsedSource], bool]:
        """The sources with a name for each track, and whether tags pass from person to person."""
        keys, scopes, every = list[str](), ["source", *RECORDINGS], self.every
        for at, key in enumerate(scopes):
            if self._starts_again(key, ["track", "person", *keys, *scopes[at + 1 :]]):
                keys.append(key)
        within = ["track", *keys]
        has_owners = self._has_several_people(within)
        if has_owners and self._may_be_receiver() and not self._starts_again("person", within):
            has_owners, every = False, [_without_person(opened) for opened in every]
        changes_hands = has_owners and reuses_tags and self._take_turns(within)
        if has_owners and not changes_hands:
            keys.append("person")
        if keys:
            log.info(f"Ids start again for each {' and each '.join(map(self._scope, keys))}.")
        named = [_prefixed(it, keys, file) for it, file in zip(every, files, strict=True)]
        return named, changes_hands

    def _scope(self, key: str) -> str:
        """The column of that role, for messages."""
        return next(filter(None, (_column_of(opened, key) for opened in self.every)), "file")

    def _may_be_receiver(self) -> bool:
        return not self.settings.person_column and is_device(self._scope("person"))

    def _parts_by(self, key: str, within: Sequence[str]) -> Relation:
        """The parts of the ids that have several, each with the end of the part before it."""
        group = ", ".join(within)
        self.database.register("parts", self.parts)
        return self.database.sql(
            f"""SELECT *, max(ended) OVER (own ROWS UNBOUNDED PRECEDING EXCLUDE CURRENT ROW) AS seen
                FROM (SELECT track, hash({group}) AS id, {key} AS part, sum(rows) AS rows,
                             min(first) AS began, max(last) AS ended
                      FROM parts WHERE {key} IS NOT NULL GROUP BY {group}, {key})
                WINDOW own AS (PARTITION BY id ORDER BY began, ended)
                QUALIFY count(*) OVER (PARTITION BY id) > 1""",
        )

    def _starts_again(self, key: str, within: Sequence[str]) -> bool:
        if pc.count_distinct(self.parts[key]).as_py() < 2:
            return False
        is_named = key == RECORDINGS[0] and self.settings.recording_column
        if is_named or self.settings.ids:
            return bool(is_named) or self.settings.ids == "restart"
        parts = self._parts_by(key, within)
        ids, overlapping, example, pieces, joins, smooth_joins = aggregate_row(
            parts,
            """count(DISTINCT id), count(DISTINCT id) FILTER (began <= seen), min(track),
               count(*), count(seen), count(*) FILTER (
                   began > seen AND began - seen <= 5 * (ended - began) / greatest(rows - 1, 1))""",
        )
        is_per_row = key != "source" and 2 * pieces > pc.sum(self.parts["rows"]).as_py()
        if not ids or 2 * smooth_joins > joins or is_per_row:
            return False
        scope, latest = self._scope(key), pc.max(self.parts["last"]).as_py()
        is_dated, is_time_of_day = (
            latest > FIRST_DATE,
            is_named_after(scope, "day") and latest < 2 * DAY,
        )
        clock_restarts = is_time_of_day or (not is_dated and self._ranges_overlap(parts, key))
        if clock_restarts and (is_named_after(scope, "recording") or is_named_after(scope, "day")):
            return True
        # The files of a site's zones, or of its readers, may well cover the same time.
        is_open = key != "source" or not (is_dated and self.every[0].columns.by_zone)
        rows = self._overlapping_rows(parts, key, within) if overlapping and is_open else None
        apart = _distances_apart(rows, self.every[0]) if rows else []
        if len(apart) and np.mean(np.greater(apart, 1)) <= 0.1:
            return False
        if len(apart) and np.median(apart) > (3 if is_dated else 1):
            if not is_dated or overlapping > 0.3 * ids:
                return True
        elif key != "source" and not is_named_after(scope, "sensor"):
            if not overlapping:
                return not is_named_after(scope, "day")
        elif not (len(apart) or clock_restarts or self.every[0].columns.counts_frames):
            return False
        raise WayfoldError(
            f"Ids such as {example} occur in more than one {scope}. They could be the same tracks "
            f"throughout, or start again in each {scope}. Add `ids='shared'` or `ids='restart'`."
        )

    def _ranges_overlap(self, parts: Relation, key: str) -> bool:
        """Whether most of the files or recordings that share ids begin before another has ended."""
        sharing = parts.project("part").distinct().to_arrow_table()["part"]
        ranges = self.parts.filter(pc.is_in(self.parts[key], sharing)).group_by(key)
        ranges = ranges.aggregate([("first", "min"), ("last", "max")]).sort_by("first_min")
        first, last = ranges["first_min"].to_numpy(), ranges["last_max"].to_numpy()
        return bool(np.mean(first[1:] < np.maximum.accumulate(last)[:-1]) >= 0.5)

    def _has_several_people(self, within: Sequence[str]) -> bool:
        if pc.count_distinct(self.parts["person"]).as_py() < 2:
            return False
        parts = self._parts_by("person", within)
        track, people = aggregate_row(parts, "min(track), count(*)")
        is_per_row = 2 * people > pc.sum(self.parts["rows"]).as_py()
        if is_per_row and "held" not in self.every[0].roles and not self._may_be_receiver():
            own = parts.filter(f"track = {quote_text(track)}")
            one, other = aggregate_row(own, "min(part), max(part)")
            raise WayfoldError(
                f"Track {track} belongs to both {one} and {other}, and {self._scope('person')} "
                "changes on most rows. Name the column of people with `person_column=`."
            )
        return bool(people)

    def _take_turns(self, within: Sequence[str]) -> bool:
        """Whether the people who share an id have it one after another, as with a cart."""
        rows = self._overlapping_rows(self._parts_by("person", within), "person", within)
        ids, people = rows["id"].to_numpy(), _numbers(rows["part"])
        returns = (ids[2:] == ids[:-2]) & (people[2:] == people[:-2]) & (people[2:] != people[1:-1])
        return bool((returns & (people[2:] >= 0) & (people[1:-1] >= 0)).sum() <= 0.01 * len(ids))

    def _overlapping_rows(self, parts: Relation, key: str, within: Sequence[str]) -> pa.Table:
        """The rows, in order of time, of some ids whose parts overlap in time."""
        ids = parts.filter("began <= seen").project("track").distinct().order("hash(track)")
        listed = ", ".join(
            ["NULL", *(quote_text(it) for (it,) in ids.limit(COMPARED_IDS).fetchall())]
        )
        tables = []
        for number, opened in enumerate(self.every):
            absent = dict.fromkeys(KEYS, "NULL::VARCHAR") | {"held": "0::BIGINT"}
            more = [f"{sql} AS {role}" for role, sql in absent.items() if role not in opened.roles]
            rows = opened.rows(f"{number} AS source", *more)
            rows = rows.filter(f"fault = 0 AND track IN ({listed})").project(
                f"hash({', '.join(within)}) AS id, {key} AS part, time, held, east, north, floor"
            )
            tables.append(rows.limit(max(1000, COMPARED_ROWS // len(self.every))).to_arrow_table())
        return pa.concat_tables(tables).sort_by([("id", "ascending"), ("time", "ascending")])


def people_of_tracks(parts: pa.Table, tracks: Sequence[str]) -> People:
    """A track that names nobody is a person of its own. One that names several is the first's."""
    named = parts.filter(pc.is_valid(parts["person"]))
    names = named["person"].unique().sort()
    owners = named.group_by("track").aggregate([("person", "min")])
    owner = owners["person_min"].take(pc.index_in(pa.array(tracks), owners["track"]))
    people = pc.index_in(owner, names).fill_null(-1).to_numpy().astype(np.int64)
    people[people < 0] = len(names) + np.arange(np.count_nonzero(people < 0))
    return People(people, names.to_pylist())


def _column_of(opened: ParsedSource, key: str) -> str | None:
    columns = opened.columns
    return dict(zip(RECORDINGS, columns.recordings, strict=False), person=columns.person).get(key)


def _without_person(opened: ParsedSource) -> ParsedSource:
    roles = {role: sql for role, sql in opened.roles.items() if role != "person"}
    columns = replace(opened.columns, person=None, person_is_tag=False)
    return replace(opened, columns=columns, roles=roles)


def _prefixed(opened: ParsedSource, keys: Sequence[str], file: str) -> ParsedSource:
    columns, roles = opened.columns, opened.roles
    own = [key for key in keys if key in roles or (key == "source" and columns.track)]
    prefix = tuple(quote_text(file) if key == "source" else key for key in own)
    scopes = [_column_of(opened, key) or "file" for key in own]
    is_repeated = all(scope == "file" or is_named_after(scope, "day") for scope in scopes)
    if own and is_repeated and not (columns.person or columns.counts_frames):
        # Nothing says who is who, so count the fewest people that there may be: one for each
        # file of numbered trips, or else one for each id.
        has_trips = "source" in own and is_named_after(str(columns.track), "trip")
        roles = roles | {"person": quote_text(file) if has_trips else roles["track"]}
        columns = replace(columns, person_is_tag=True)
    return replace(opened, columns=columns, roles=roles, prefix=prefix)


def _distances_apart(rows: pa.Table, opened: ParsedSource) -> list[float]:
    """For each id that can be judged, how far its parts are from being one path. Over 1 is far."""
    columns, ids, parts = opened.columns, rows["id"].to_numpy(), _numbers(rows["part"])
    time, held = rows["time"].to_numpy(), rows["held"].to_numpy()
    place = rows["east"].to_numpy() + 1j * rows["north"].to_numpy()
    place = _numbers(rows["floor"]) if columns.by_zone else place
    place = place * (METRES_PER_DEGREE if columns.geographic else 1)
    found = []
    for start, end in pairwise([0, *(np.flatnonzero(np.diff(ids)) + 1), len(ids)]):
        own = np.arange(start, end)
        is_main = parts[own] == np.bincount(parts[own] + 1).argmax() - 1
        main, other = own[is_main], own[~is_main]
        if len(other) and ("held" in opened.roles or columns.by_zone):
            at = (np.searchsorted(time[main], time[other], "right") - 1).clip(min=0)
            before, after = main[at], main[(at + 1).clip(max=len(main) - 1)]
            since, differs = time[other] - time[before], place[other] != place[before]
            is_known = (since == 0) | ((since > 0) & (since < held[before]))
            if "held" not in opened.roles and 2 * np.count_nonzero(np.diff(place[main])) < len(
                main
            ):
                is_known |= (since > 0) & (after > before) & (place[before] == place[after])
            if is_known.any():
                found.append(np.inf if np.mean(differs[is_known]) > 0.3 else 0.0)
            elif "held" in opened.roles:  # the stays of each part fit between those of the other
                found.append(0.0)
        elif len(main) > 1 and len(other):
            distance = _distance_from_path(time[main], place[main], time[other], place[other])
            found += distance or [0.0] * _joins_smoothly(is_main, place[own])
    return found


def _distance_from_path(
    time: NDArray, place: NDArray, other_time: NDArray, other_place: NDArray
) -> list[float]:
    """In units of what noise and turns explain. Empty if the fixes fall outside or in gaps."""
    after = np.searchsorted(time, other_time).clip(1, len(time) - 1)
    is_within = (other_time >= time[0]) & (other_time <= time[-1])
    is_within &= time[after] - time[after - 1] <= 3 * np.median(np.diff(time))
    if not is_within.any():
        return []
    misses = np.abs(other_place - np.interp(other_time, time, place))[is_within]
    own_misses = np.abs(place[1:-1:2] - np.interp(time[1:-1:2], time[::2], place[::2]))
    explained = (
        3 * np.median(own_misses if len(own_misses) else 0)
        + np.median(np.abs(np.diff(place))) / 4
        + 0.01
    )
    return [float(np.median(misses) / explained)]


def _joins_smoothly(is_main: NDArray, place: NDArray) -> bool:
    """Whether the steps from one part to another are like the rest, as between two cameras."""
    steps, joins = np.abs(np.diff(place)), np.diff(is_main)
    return bool((~joins).any() and np.median(steps[joins]) <= 3 * np.quantile(steps[~joins], 0.9))


def _numbers(labels: pa.ChunkedArray) -> NDArray[np.int32]:
    """A number for each distinct label, and -1 for none."""
    return pc.index_in(labels, labels.unique().drop_null()).fill_null(-1).to_numpy()
