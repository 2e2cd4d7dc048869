"""A source whose columns are known (`ParsedSource`), as rows of one shape for every format.

Each column of those rows has a *role*, such as `track` or `time`, and is computed from the
source's own columns by an SQL expression. A row that cannot be a fix is marked with a *fault*.
"""

from dataclasses import dataclass
from datetime import datetime
from typing import NamedTuple, Self

from ...algorithms.cells import pattern_regex
from ...core.errors import WayfoldError
from ..database import Connection, Relation, quote_text
from ..options import ReadOptions
from ..readers.base import TrackReader
from .columns import Columns
from .time_zones import DAY_SECONDS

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
"""The reasons to drop a row. A row's `fault` is the position here, from 1, or 0 for a fix."""
EXCLUDED = FAULTS.index("excluded") + 1
RECORDING_ROLES = "recording1", "recording2", "recording3"
KEY_ROLES = "track", "person", *RECORDING_ROLES
"""The roles that may tell tracks apart."""
DAY_MS = 1000 * DAY_SECONDS
FIRST_DATE_MS = 3e11  # Times before 1979 count from the start of a recording or of a day.
MAX_STAY_MS = 366 * DAY_MS  # An end such as 9999-12-31 means that there is none.


class RowFilter(NamedTuple):
    """SQL that is true of the rows which `exclude=`, and `since=` or `before=`, leave out."""

    excluded: str
    outside_period: str

    @classmethod
    def from_options(cls, database: Connection, options: ReadOptions) -> Self:
        """Build the filter. The database must already be set to the options' time zone."""
        since, before = (_parse_limit(database, options, name) for name in ("since", "before"))
        if since is not None and before is not None and since >= before:
            raise WayfoldError(
                f"No time is both since {options.since} and before {options.before}. "
                "For one whole day, give `before=` the day after."
            )
        ids = [name.strip().lower() for name in options.exclude]
        by_id = [f"lower(track) IN ({', '.join(map(quote_text, ids))})"] if ids else []
        patterns = [quote_text(pattern_regex(name)) for name in ids if set(name) & set("*?[")]
        by_id += [f"regexp_full_match(lower(track), {pattern})" for pattern in patterns]
        limits = ("<", since), (">=", before)
        by_time = [f"time {side} {limit}" for side, limit in limits if limit is not None]
        return cls(" OR ".join(by_id) or "false", " OR ".join(by_time) or "false")


@dataclass(frozen=True)
class ParsedSource:
    """An opened source, and the SQL that turns its rows into fixes."""

    name: str  # for messages
    reader: TrackReader
    header: tuple[str, ...]
    raw: Relation  # as the reader gave it
    sample: Relation  # of `raw`
    columns: Columns
    roles: dict[str, str]
    """SQL on `raw` for `track`, `time`, `east`, `north` and `floor`, and perhaps for the other
    `KEY_ROLES` and the `duration` of a stay. Times and durations are in milliseconds."""
    row_filter: RowFilter
    is_own_recording: bool = False  # whether none of its tracks continues in another source
    id_prefix: tuple[str, ...] = ()  # SQL for what else tells the tracks of one id apart
    corrected_time: str = "time"  # SQL that corrects a faulty clock
    clock_reset: str = "false"  # SQL that is true where the clock cannot be corrected

    @property
    def has_stays(self) -> bool:
        return "duration" in self.roles

    @property
    def keys_sql(self) -> str:
        """The `KEY_ROLES` that this source has, as a list in SQL."""
        return ", ".join(key for key in KEY_ROLES if key in self.roles)

    def rows(self, *extra: str) -> Relation:
        """Return a column for each role, then the `extra` expressions on `raw`, then `fault`."""
        geographic, duration = self.columns.geographic, "duration" if self.has_stays else "0"
        faults = [  # in the order of FAULTS
            "NOT coalesce(abs(east) < 1e15 AND abs(north) < 1e15, false)",
            "time IS NULL",
            "track IS NULL",
            f"{geographic} AND east = 0 AND north = 0",
            f"{geographic} AND (abs(north) > 90 OR east < -180 OR east > 360)",
            *self.row_filter,
            f"NOT coalesce({duration} BETWEEN 0 AND {MAX_STAY_MS}, false)",
            self.clock_reset,
        ]
        cases = " ".join(f"WHEN {test} THEN {code}" for code, test in enumerate(faults, start=1))
        roles = [f"{sql} AS {role}" for role, sql in self.roles.items()]
        rows = self.raw.project(", ".join([*roles, *extra]))
        rows = rows.project(f"* REPLACE ({self.corrected_time} AS time)")
        rows = rows.project(f"*, CASE {cases} ELSE 0 END::TINYINT AS fault")
        if not self.id_prefix:
            return rows
        # `exclude=` may name the id as the source has it, or with its prefix.
        full_id = f"concat_ws(':', {', '.join(self.id_prefix)}, track)"
        rows = rows.project(f"* REPLACE (if(fault = 0, {full_id}, track) AS track)")
        fault = f"if(fault = 0 AND ({self.row_filter.excluded}), {EXCLUDED}, fault)::TINYINT"
        return rows.project(f"* REPLACE ({fault} AS fault)")


def _parse_limit(database: Connection, options: ReadOptions, option: str) -> int | None:
    """Return the time of `since=` or `before=` in milliseconds since 1970, if it is given."""
    if (text := getattr(options, option)) is None:
        return None
    try:
        moment = datetime.fromisoformat(text.strip())
    except ValueError:
        raise WayfoldError(
            f"`{option}=` cannot be {text}. Give a day or a time, such as 2024-03-04 or "
            "2024-03-04T08:00."
        ) from None
    if not (moment.tzinfo or options.time_zone):
        raise WayfoldError(
            f"`{option}={text!r}` is on no stated clock. Add `time_zone=`, such as Europe/Helsinki."
        )
    return database.sql(f"SELECT epoch_ms('{moment.isoformat()}'::TIMESTAMPTZ)").fetchall()[0][0]
