"""Telling a source with a few bad rows from one that was misread, or is too large."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from os import PathLike
from pathlib import Path

import numpy as np
import pyarrow.parquet as pq
from numpy.typing import NDArray

from ..errors import WayfoldError
from ..progress import log
from .database import identifier, one_row
from .opened import FAULTS, Opened
from .settings import ReadSettings

MOST_FIXES = 10**9


def stated_rows(sources: Sequence[object]) -> int:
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
            "some of the files at a time, the later ones with --grid and the first's visits."
        )


def check_usable(opened: Opened, faults: Counter[int]) -> None:
    """A few bad rows are dropped and counted. Mostly bad rows mean that a column was misread."""
    columns, rows, source = opened.columns, faults.total(), opened.name
    no_position, no_time, no_id, _, not_on_earth = (faults[code] for code in range(1, 6))

    def example(column: str) -> str:
        found = opened.sample.project(f"{identifier(column)}::VARCHAR").limit(1).fetchall()[0][0]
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
            "as 2024-01-31 09:30:00, or check --time-column and --date-order."
        )
    elif 2 * no_id > rows:
        raise WayfoldError(f"In {source}, {columns.track} is mostly empty. Set --id-column.")
    elif 2 * not_on_earth > rows:
        raise WayfoldError(
            f"In {source}, {columns.north} and {columns.east} are no latitude and longitude in "
            "degrees. If they are swapped or in metres, set --lat-column or --x-column."
        )
    elif 2 * faults[FAULTS.index("no_end") + 1] > rows:
        role, column = ("end", columns.end) if columns.end else ("duration", columns.duration)
        raise WayfoldError(
            f"In {source}, most rows have no readable {column}, or end before they begin."
            f"{example(str(column))} Check --{role}-column, or set it to none for ordinary fixes."
        )


def _unreadable_position(opened: Opened) -> str | None:
    """An example, if most rows have a position that is there and cannot be read."""
    text = f"{identifier(opened.columns.east)}::VARCHAR"
    is_bad = f"{opened.roles['east']} IS NULL AND regexp_matches({text}, '\\d')"
    return one_row(
        opened.sample,
        f"if(2 * count(*) FILTER ({is_bad}) > count(*), min({text}) FILTER ({is_bad}), NULL)",
    )[0]


def check_one_mover(opened: Opened, settings: ReadSettings) -> None:
    """Stop if a track goes back and forth between paths that an unused column tells apart."""
    columns = opened.columns
    if columns.by_zone or settings.ids == "shared" or "held" in opened.roles:
        return
    used = *vars(columns).values(), *columns.recordings
    unused = [name for name in opened.raw.columns if name not in used]
    hashes = [f"hash({identifier(name)}) AS unused{at}" for at, name in enumerate(unused)]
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
            remedy = f"--recording-column {name}" if columns.track else f"--id-column {name}"
            raise WayfoldError(
                f"In {opened.name}, a track goes back and forth between paths that {name} tells "
                f"apart. Add {remedy} if they are different tracks, or --ids shared if not."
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
