"""How commands report: records on the `wayfold` logger, which the CLI and notebooks show."""

import logging
import sys
from collections.abc import Iterator
from contextlib import contextmanager

log = logging.getLogger("wayfold")


@contextmanager
def shown_in_notebooks() -> Iterator[None]:
    """Show the logger during the block, if this is a notebook whose user has not set up logging."""
    if "ipykernel" not in sys.modules or log.level or log.hasHandlers():
        yield
        return
    from .display import showing_progress

    with showing_progress():
        yield


def report_progress(stage: str, done: int, total: int, detail: str = "") -> None:
    """Log a step of a long stage. `total` is a budget, and the stage may stop short of it."""
    extra = {"stage": stage, "done": done, "total": total, "detail": detail}
    log.info("%s: %d of %d  %s", stage, done, total, detail, extra=extra)


def report_result(line: str) -> None:
    """Log a line of the command's result. The CLI prints only these on stdout."""
    log.info("%s", line, extra={"is_result": True})
