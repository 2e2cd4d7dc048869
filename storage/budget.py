"""The budget record: what all the private releases of one visits file have spent.

It is JSON, beside the visits, and is for their owner alone. Epsilons add up, and so do deltas.
"""

import math
import os
from collections.abc import Iterator, Sequence
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

from pydantic import NonNegativeFloat, PositiveFloat

from ..core.errors import WayfoldError
from ..core.options import Options
from .files import check_format, whole_file

FORMAT = 1
SUFFIX = ".budget.json"
ROUNDING = 1e-9  # so that 0.1 and 0.2 fit a budget of 0.3


class Spending(Options):
    """One release. The field names are part of the record's format."""

    epsilon: PositiveFloat
    delta: NonNegativeFloat
    unit: str
    out: str
    time: str


class BudgetRecord(Options):
    """The field names are the format."""

    format: int
    budget: PositiveFloat | None = None
    """The limit that was given last. It holds until another is given."""
    releases: tuple[Spending, ...]

    @property
    def epsilon(self) -> float:
        return math.fsum(release.epsilon for release in self.releases)

    @property
    def delta(self) -> float:
        return math.fsum(release.delta for release in self.releases)


def record_beside(visits: Path) -> Path:
    """Return the path of a visits file's record. A symbolic link shares that of its target."""
    return Path(os.path.realpath(visits) + SUFFIX)


def check_budget(path: Path, epsilon: float, budget: float | None) -> BudgetRecord:
    """Return the record under its new `budget`, or refuse if `epsilon` more would pass that."""
    record = _read(path)
    record = record.model_copy(update={"budget": budget or record.budget})
    if record.budget and record.epsilon + epsilon > record.budget * (1 + ROUNDING):
        left = record.budget - record.epsilon
        remedy = f"Give `epsilon={left:g}` or less, or" if left > ROUNDING else "To allow more,"
        raise WayfoldError(
            f"Epsilon {epsilon:g} would pass the budget of {record.budget:g}, since {path} records "
            f"{record.epsilon:g} as spent. {remedy} raise `budget=`, which weakens the guarantee."
        )
    return record


def spend(paths: Sequence[Path], spending: Spending, budget: float | None) -> list[BudgetRecord]:
    """Add a release to each record, or to none if any budget refuses. Return the new records."""
    try:
        with _locked({path.parent for path in paths}), ExitStack() as writes:
            records = [check_budget(path, spending.epsilon, budget) for path in paths]
            records = [r.model_copy(update={"releases": (*r.releases, spending)}) for r in records]
            for path, record in zip(paths, records, strict=True):
                scratch = writes.enter_context(whole_file(path, personal=True))
                scratch.write_text(record.model_dump_json(indent=2) + "\n", encoding="utf-8")
    except OSError as error:
        raise WayfoldError(
            f"Cannot write the budget record {', '.join(map(str, paths))}: {error.strerror}. "
            "Name a file that you can write with `budget_record=`."
        ) from None
    return records


def _read(path: Path) -> BudgetRecord:
    try:
        record = BudgetRecord.model_validate_json(path.read_text(encoding="utf-8-sig"))
    except FileNotFoundError:
        return BudgetRecord(format=FORMAT, releases=())
    except OSError as error:
        raise WayfoldError(
            f"Cannot read the budget record {path}: {error.strerror}. Ask its owner for access."
        ) from None
    except ValueError:
        raise WayfoldError(
            f"{path} is damaged or no budget record, so what has been spent is unknown. Restore "
            "it, or name another with `budget_record=`."
        ) from None
    check_format(path, record.format, FORMAT)
    return record


@contextmanager
def _locked(folders: set[Path]) -> Iterator[None]:
    """Wait for other releases. The folders are locked, since a record is replaced when written."""
    import fcntl  # Windows has none.

    with ExitStack() as stack:
        for folder in sorted(folders):
            stack.callback(os.close, descriptor := os.open(folder, os.O_RDONLY))
            with suppress(OSError):  # Some clusters' file systems have no locks.
                fcntl.flock(descriptor, fcntl.LOCK_EX)
        yield
