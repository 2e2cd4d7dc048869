"""Telling a source with a few bad rows from one that was misread, or is too large."""

from collections import Counter
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path

import pyarrow.parquet as pq

from ..errors import WayfoldError
from ..progress import log
from .database import identifier
from .sources import Opened, Source, is_path

MOST_FIXES = 10**9


def stated_rows(sources: Sequence[Source]) -> int:
    """Of the Parquet files among them, which say so without being read."""
    rows = 0
    for source in filter(is_path, sources):
        with suppress(OSError, ValueError):  # reading it will say what is wrong
            rows += pq.read_metadata(Path(source)).num_rows
    return rows


def check_count(fixes: int) -> None:
    if fixes > MOST_FIXES:
        raise WayfoldError(
            f"There are over {MOST_FIXES:,} fixes, the most that one command takes. Summarise "
            "some of the files at a time, the later ones with --grid and the first's visits."
        )


def check_usable(opened: Opened, faults: Counter[int], source: str) -> None:
    """A few bad rows are dropped and counted. Mostly bad rows mean that a column was misread."""
    columns, rows = opened.columns, faults.total()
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
