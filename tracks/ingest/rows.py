"""Telling a source with a few bad rows from one that was misread, or is too large."""

import re
from collections import Counter
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from datetime import datetime
from os import PathLike
from pathlib import Path
from typing import NamedTuple, Self

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ...algorithms.cells import pattern_regex
from ...core.errors import WayfoldError
from ...core.progress import log
from ..database import Connection, Relation, aggregate_row, quote_name, quote_text
from ..options import ReadOptions
from .columns import Columns
from .time_zones import zone_named

# Leaving out some tags, and the fixes outside a period.


class Selection(NamedTuple):
    """SQL that is true of the rows to leave out."""

    excluded: str
    outside_period: str

    @classmethod
    def of(cls, database: Connection, settings: ReadOptions) -> Self:
        """Also sets the database's clock to the time zone."""
        if settings.time_zone:
            database.execute(f"SET TimeZone = {quote_text(zone_named(settings.time_zone))}")
        since, before = (_milliseconds(database, settings, name) for name in ("since", "before"))
        if since is not None and before is not None and since >= before:
            raise WayfoldError(
                f"No time is both since {settings.since} and before {settings.before}. "
                "For one whole day, give `before=` the day after."
            )
        names = [name.strip().lower() for name in settings.exclude]
        tags = [f"lower(track) IN ({', '.join(map(quote_text, names))})"] if names else []
        patterns = [pattern_regex(name) for name in names if set(name) & set("*?[")]
        tags += [f"regexp_full_match(lower(track), {quote_text(it)})" for it in patterns]
        limits = ("<", since), (">=", before)
        times = [f"time {side} {limit}" for side, limit in limits if limit is not None]
        return cls(*(" OR ".join(tests) or "false" for tests in (tags, times)))


def tell_unmatched(names: Sequence[str], excluded: Collection[str]) -> None:
    """Also stops at a name that is both a tag, such as `cart?`, and a pattern for others."""
    tags, given = {tag.lower() for tag in excluded}, [name.strip().lower() for name in names]
    for name, plain in zip(names, given, strict=True):
        matched = set(filter(re.compile(pattern_regex(plain)).fullmatch, tags))
        if plain in tags and (others := matched.difference(given)):
            alone = re.sub(r"[*?]", r"[\g<0>]", name)
            raise WayfoldError(
                f"`exclude={name}` is a tag, and also a pattern for others such as {min(others)}. "
                f"For that tag alone give '{alone}'. Give the others their own `exclude=`."
            )
        if plain not in tags and not matched:
            log.warning(f"`exclude={name}` matches no id. Give each its own `exclude=`.")


def _milliseconds(database: Connection, settings: ReadOptions, flag: str) -> int | None:
    if (text := getattr(settings, flag)) is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise WayfoldError(
            f"--{flag} cannot be {text}. Give a day or a time, such as 2024-03-04 or "
            "2024-03-04T08:00."
        ) from None
    if not (moment.tzinfo or settings.time_zone):
        raise WayfoldError(
            f"--{flag} {text} is on no stated clock. Add `time_zone=`, such as Europe/Helsinki."
        )
    return database.sql(f"SELECT epoch_ms('{moment.isoformat()}'::TIMESTAMPTZ)").fetchall()[0][0]


# A source whose columns are known, as rows of one shape.

FAULTS = (
    "no_position",
    "no_time",
    "no_id",
    "no_lock",
    "not_on_earth",
    "excluded",
    "outside_period",
    "no_end",
    "clock_reset",
)
"""Why a row is no fix. A row's `fault` is its place here, from 1, or 0."""
RECORDINGS = "recording1", "recording2", "recording3"
KEYS = "track", "person", *RECORDINGS
"""The roles that may tell tracks apart."""
EXCLUDED = FAULTS.index("excluded") + 1
DAY = 86_400_000  # milliseconds
FIRST_DATE = 3e11  # milliseconds. Times before 1979 count from the start of a recording or a day.
LONGEST_ROW = 366 * DAY  # An end such as 9999-12-31 stands for none.


@dataclass(frozen=True)
class ParsedSource:
    name: str  # of the source, for messages
    header: tuple[str, ...]
    raw: Relation  # the source as it is
    sample: Relation  # of that
    columns: Columns
    roles: dict[str, str]
    """SQL for `track`, `time`, `east`, `north` and `floor`, and perhaps for the other `KEYS`
    and `held`, which is how long a row lasts. Times are milliseconds."""
    selection: Selection
    prefix: tuple[str, ...] = ()  # SQL for what else tells the tracks of one id apart
    true_time: str = "time"  # SQL that mends a faulty clock
    clock_reset: str = "false"  # SQL that is true where it cannot be mended

    @property
    def keys(self) -> str:
        """SQL that lists those of the `KEYS` that this source has."""
        return ", ".join(key for key in KEYS if key in self.roles)

    def rows(self, *more: str) -> Relation:
        """The roles, then `more` expressions on the source's own columns, then the fault."""
        geographic, held = self.columns.geographic, "held" if "held" in self.roles else "0"
        faults = [
            "NOT coalesce(abs(east) < 1e15 AND abs(north) < 1e15, false)",
            "time IS NULL",
            "track IS NULL",
            f"{geographic} AND east = 0 AND north = 0",
            f"{geographic} AND (abs(north) > 90 OR east < -180 OR east > 360)",
            *self.selection,
            f"NOT coalesce({held} BETWEEN 0 AND {LONGEST_ROW}, false)",
            self.clock_reset,
        ]
        cases = " ".join(f"WHEN {test} THEN {code}" for code, test in enumerate(faults, start=1))
        roles = [f"{sql} AS {role}" for role, sql in self.roles.items()]
        rows = self.raw.project(", ".join([*roles, *more]))
        rows = rows.project(f"* REPLACE ({self.true_time} AS time)")
        rows = rows.project(f"*, CASE {cases} ELSE 0 END::TINYINT AS fault")
        if not self.prefix:
            return rows
        # `exclude=` may name the id as the source has it, or the whole name of the track.
        whole = f"concat_ws(':', {', '.join(self.prefix)}, track)"
        rows = rows.project(f"* REPLACE (if(fault = 0, {whole}, track) AS track)")
        fault = f"if(fault = 0 AND ({self.selection.excluded}), {EXCLUDED}, fault)::TINYINT"
        return rows.project(f"* REPLACE ({fault} AS fault)")


MOST_FIXES = 10**9


def count_parquet_rows(sources: Sequence[object]) -> int:
    """Of the Parquet files among them, which say so without being read."""
    rows = 0
    for source in sources:
        if isinstance(source, str | PathLike):
            with suppress(OSError, ValueError):  # reading it will say what is wrong
                rows += pq.read_metadata(Path(source)).num_rows
    return rows


def check_count(fixes: int) -> None:
    if fixes > MOST_FIXES:
        raise WayfoldError(
            f"There are over {MOST_FIXES:,} fixes, the most that one command takes. Summarise "
            "some of the files at a time, the later ones with `grid=` and the first's visits."
        )


def check_usable(opened: ParsedSource, faults: Counter[int]) -> None:
    """A few bad rows are dropped and counted. Mostly bad rows mean that a column was misread."""
    columns, rows, source = opened.columns, faults.total(), opened.name
    no_position, no_time, no_id, _, not_on_earth = (faults[code] for code in range(1, 6))

    def example(column: str) -> str:
        found = opened.sample.project(f"{quote_name(column)}::VARCHAR").limit(1).fetchall()[0][0]
        return f" The first is {found[:60]!r}." if found else ""

    if not rows:
        log.warning("%s has no rows.", source)
    elif no_position == rows:
        raise WayfoldError(
            f"{source} has no readable position in {columns.east} and {columns.north}."
            f"{example(columns.east)} Give plain numbers: metres or decimal degrees."
        )
    elif 2 * no_position > rows and (unreadable := _unreadable_position(opened)):
        raise WayfoldError(
            f"{source} has readable positions on only {rows - no_position:,} of {rows:,} rows. "
            f"One of the others is {unreadable[:60]!r}. Give plain numbers: metres or degrees."
        )
    elif 2 * no_time > rows - no_position:
        raise WayfoldError(
            f"{source} has readable times on only {rows - no_position - no_time:,} of {rows:,} "
            f"points, and a visit needs them.{example(columns.time)} Export it with times such "
            "as 2024-01-31 09:30:00, or check `time_column=` and `date_order=`."
        )
    elif 2 * no_id > rows:
        raise WayfoldError(f"In {source}, {columns.track} is mostly empty. Set `id_column=`.")
    elif 2 * not_on_earth > rows:
        raise WayfoldError(
            f"In {source}, {columns.north} and {columns.east} are no latitude and longitude in "
            "degrees. If they are swapped or in metres, set `lat_column=` or `x_column=`."
        )
    elif 2 * faults[FAULTS.index("no_end") + 1] > rows:
        role, column = ("end", columns.end) if columns.end else ("duration", columns.duration)
        raise WayfoldError(
            f"In {source}, most rows have no readable {column}, or end before they begin."
            f"{example(str(column))} Check --{role}-column, or set it to none for ordinary fixes."
        )


def _unreadable_position(opened: ParsedSource) -> str | None:
    """An example, if most rows have a position that is there and cannot be read."""
    text = f"{quote_name(opened.columns.east)}::VARCHAR"
    is_bad = f"{opened.roles['east']} IS NULL AND regexp_matches({text}, '\\d')"
    return aggregate_row(
        opened.sample,
        f"if(2 * count(*) FILTER ({is_bad}) > count(*), min({text}) FILTER ({is_bad}), NULL)",
    )[0]


def check_one_mover(opened: ParsedSource, settings: ReadOptions) -> None:
    """Stop if a track goes back and forth between paths that an unused column tells apart."""
    columns = opened.columns
    if columns.by_zone or settings.ids == "shared" or "held" in opened.roles:
        return
    used = *vars(columns).values(), *columns.recordings
    unused = [name for name in opened.raw.columns if name not in used]
    hashes = [f"hash({quote_name(name)}) AS unused{at}" for at, name in enumerate(unused)]
    rows = replace(opened, raw=opened.sample).rows(*hashes).filter("fault = 0")
    found = rows.project(f"hash({opened.keys}) AS mover, *").order("mover, time").fetchnumpy()
    mover, place = found["mover"], found["east"] + 1j * found["north"]
    follows = mover[1:] == mover[:-1]
    if not follows.any() or np.median(np.diff(found["time"])[follows]) > 60_000:
        return
    walked = np.abs(np.diff(place))[follows].sum()
    for at, name in enumerate(unused):
        values = found[f"unused{at}"]
        takes_turns = np.mean((values[1:] != values[:-1])[follows]) > 0.1
        if takes_turns and _separates(mover ^ values, place, walked):
            remedy = f"`recording_column={name}`" if columns.track else f"`id_column={name}`"
            raise WayfoldError(
                f"In {opened.name}, a track goes back and forth between paths that {name} tells "
                f"apart. Add {remedy} if they are different tracks, or `ids='shared'` if not."
            )


def _separates(group: NDArray, place: NDArray, walked: float) -> bool:
    """Whether each group's places make a path, and the paths are far shorter than `walked`."""
    order = np.argsort(group, kind="stable")
    follows, place = np.diff(group[order]) == 0, place[order]
    starts = np.flatnonzero(np.append(True, ~follows))
    if 5 * len(starts) > len(place):
        return False
    steps = np.abs(np.diff(place))[follows]
    # The fixes in one cell or near one beacon are close together too, but get nowhere.
    sizes = np.diff(starts, append=len(place))
    reach = np.maximum.reduceat(np.abs(place - place[starts].repeat(sizes)), starts)
    return bool(5 * steps.sum() < walked and np.median(reach) > 4 * steps.mean())
