"""Loading every source of a command into one `FixStore`.

Each source is opened (`sources`), and its usable rows are written to a sorted scratch file
(`spool`). That pass may show that some dates are faulty (`checks`), or that an id stands for
several tracks (`people`). The sources are then corrected and read again.
"""

from collections import Counter
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

import numpy as np
import pyarrow as pa
import pyarrow.compute as pc

from ...core.errors import WayfoldError
from ...core.progress import report_progress
from ..database import SAMPLE_ROWS, Connection, explain_read_errors, read_batches
from ..options import ReadOptions, SummaryOptions
from ..readers.base import Source, is_path, source_name
from ..readers.parquet import count_parquet_rows
from . import checks
from .columns import Columns, PositionKind, is_named_after
from .fixes import FixStore
from .people import IdResolver, people_of_tracks
from .rows import EXCLUDED, FAULTS, KEY_ROLES, ParsedSource
from .sources import open_source
from .spool import Spool

ROWS_PER_READ = 250_000


def load_fixes(
    database: Connection,
    sources: Sequence[Source],
    options: ReadOptions,
    position_kind: PositionKind = "coordinates",
) -> FixStore:
    """Read the sources' fixes into a store, which is valid for as long as the database is open."""
    checks.check_fix_count(count_parquet_rows(sources))
    stems = [Path(source).stem if is_path(source) else "table" for source in sources]
    uses = Counter(stems)  # Files with the same stem are numbered.
    names = [stem if uses[stem] == 1 else f"{stem}-{n}" for n, stem in enumerate(stems, start=1)]
    parsed = _open_sources(database, sources, names, options, position_kind)
    loaded = _spool_sources(parsed)
    if corrected := checks.correct_clock_faults(database, loaded.spool, parsed):
        parsed, loaded = corrected, _spool_sources(corrected)

    resolver = IdResolver(database, loaded.parts, parsed, options)
    splits_trips, is_cart = False, is_named_after(parsed[0].columns.track or "", "cart")
    if isinstance(options, SummaryOptions):  # A tag's trips may belong to different people.
        splits_trips = bool(is_cart or options.split_idle or options.end_zone)
    resolved, tags_are_shared = resolver.resolve(names, splits_trips)
    pairs = zip(resolved, parsed, strict=True)
    if tags_are_shared or any(new.id_prefix or new.roles != old.roles for new, old in pairs):
        users = loaded.parts["person"].unique().drop_null().sort() if tags_are_shared else None
        loaded = _spool_sources(resolved, users)
    checks.check_exclusions(options.exclude, loaded.excluded_ids)

    spool = loaded.spool
    database.execute(f"CREATE VIEW fixes AS SELECT east, north FROM read_parquet('{spool.path}')")
    tracks, (sizes, began, ended) = sorted(spool.tracks.names), spool.track_spans()
    people, person_names = people_of_tracks(loaded.parts, tracks)
    first_sources = loaded.parts.group_by("track").aggregate([("source", "min")]).sort_by("track")
    return FixStore(
        database=database,
        spool=spool,
        sources=resolved,
        geographic=resolved[0].columns.geographic,
        by_zone=resolved[0].columns.by_zone,
        tracks=tracks,
        sizes=sizes,
        began=began,
        ended=ended,
        source_of=first_sources["source_min"].to_numpy().astype(np.int32),
        people=people if person_names else None,
        person_names=person_names,
        floors=sorted(spool.floors.names),
        rows_read=loaded.rows_read,
        dropped=loaded.dropped,
    )


def _open_sources(
    database: Connection,
    sources: Sequence[Source],
    names: Sequence[str],
    options: ReadOptions,
    position_kind: PositionKind,
) -> list[ParsedSource]:
    """Open each source. Those with the same header get the same choice of columns."""
    result, chosen, first = list[ParsedSource](), dict[tuple[str, ...], Columns](), None
    is_only = len(sources) == 1
    for index, (source, name) in enumerate(zip(sources, names, strict=True)):
        report_progress("Opening", index, len(sources), source_name(source))
        with explain_read_errors(source_name(source)):
            parsed = open_source(database, source, options, name, is_only, position_kind, chosen)
            has_rows = bool(parsed.sample.limit(1).fetchall())
        if has_rows:
            chosen.setdefault(parsed.header, parsed.columns)
            checks.check_same_kind(first := first or parsed, parsed)
        # The samples of many files would fill memory, and only the first is used much again.
        result.append(replace(parsed, sample=parsed.raw.limit(SAMPLE_ROWS)) if index else parsed)
    return result


class _SpooledSources(NamedTuple):
    spool: Spool
    rows_read: int
    dropped: Counter[str]  # rows, by fault
    excluded_ids: set[str]  # those that `exclude=` matched
    parts: pa.Table  # see `IdResolver`


def _spool_sources(
    sources: Sequence[ParsedSource], person_names: pa.Array | None = None
) -> _SpooledSources:
    """Make one pass over the sources, which spools their fixes and counts the other rows.

    With `person_names`, each fix also stores the index of its person among them.
    """
    total, excluded_ids, parts = Counter[str](), set[str](), []
    has_stays = any(source.has_stays for source in sources)
    with Spool(["end"] * has_stays + ["person"] * bool(person_names)) as spool:
        for index, source in enumerate(sources):
            report_progress("Reading", index, len(sources), source.name)
            faults = Counter[str]()
            with explain_read_errors(source.name):
                for rows in read_batches(source.rows(), ROWS_PER_READ):
                    counts = np.bincount(rows["fault"], minlength=len(FAULTS) + 1)
                    faults.update(dict(zip(("none", *FAULTS), counts.tolist(), strict=True)))
                    checks.check_fix_count(total.total() + faults.total())
                    if counts[EXCLUDED]:
                        ids = rows["track"].filter(pc.equal(rows["fault"], EXCLUDED))
                        excluded_ids |= set(ids.unique().tolist())
                    if counts[0] < len(rows):
                        rows = rows.filter(pc.equal(rows["fault"], 0))
                    if counts[0]:
                        parts.append(_summarise_parts(rows, index))
                        spool.add(_with_extra_columns(rows, person_names))
                checks.check_usable(source, faults)
            total += faults
    dropped = +Counter({fault: total[fault] for fault in FAULTS})
    if not total["none"] and (dropped["excluded"] or dropped["outside_period"]):
        raise WayfoldError(
            "No fix is left. Check `exclude=`, `since=`, `before=` and `time_zone=`."
        )
    if not total["none"]:
        raise WayfoldError(f"There are no fixes in {sources[0].name}. Export it again.")
    return _SpooledSources(spool, total.total(), dropped, excluded_ids, pa.concat_tables(parts))


def _summarise_parts(rows: pa.RecordBatch, source_index: int) -> pa.Table:
    """Return the number of rows and their first and last time, by the values of the key roles."""
    keys = [name for name in KEY_ROLES if name in rows.schema.names]
    aggregates = [("time", "min"), ("time", "max"), ("time", "count")]
    groups = pa.table(rows).group_by(keys, use_threads=False).aggregate(aggregates)
    absent = pa.nulls(len(groups), pa.string())
    columns = {name: groups[name] if name in keys else absent for name in KEY_ROLES}
    columns |= {"source": np.full(len(groups), source_index), "rows": groups["time_count"]}
    return pa.table(columns | {"first": groups["time_min"], "last": groups["time_max"]})


def _with_extra_columns(rows: pa.RecordBatch, person_names: pa.Array | None) -> pa.RecordBatch:
    """Add the end of each stay, and replace each person's name by its index or -1."""
    columns = dict(zip(rows.schema.names, rows.columns, strict=True))
    if "duration" in columns:
        columns["end"] = pc.add(rows["time"], rows["duration"])
    if person_names:
        people = columns.get("person", pa.nulls(len(rows), pa.string()))
        columns["person"] = pc.index_in(people, person_names).fill_null(-1)
    return pa.record_batch(columns)
