"""A source whose columns are known, as rows of one shape."""

from dataclasses import dataclass

from .columns import Columns
from .database import Relation
from .selection import Selection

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
class Opened:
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
        # --exclude may name the id as the source has it, or the whole name of the track.
        whole = f"concat_ws(':', {', '.join(self.prefix)}, track)"
        rows = rows.project(f"* REPLACE (if(fault = 0, {whole}, track) AS track)")
        fault = f"if(fault = 0 AND ({self.selection.excluded}), {EXCLUDED}, fault)::TINYINT"
        return rows.project(f"* REPLACE ({fault} AS fault)")
