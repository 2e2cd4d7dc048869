"""Shows the `wayfold` logger, in a terminal, a log or a notebook.

Results go to stdout, and progress to stderr as bars or plain lines.
"""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from typing import Any

from rich.console import Console
from rich.progress import BarColumn, Progress, TaskID, TextColumn, TimeElapsedColumn

from .progress import log

SECONDS_BETWEEN_LINES = 5.0


class _Display(logging.Handler):
    def __init__(self, rewrite: Callable[[str], str]) -> None:
        super().__init__()
        self._rewrite = rewrite
        plain: dict[str, Any] = {"markup": False, "highlight": False, "emoji": False}
        self._console = Console(stderr=True, force_jupyter=False, **plain)
        self._bars = Progress(
            TextColumn("{task.description}", markup=False),
            BarColumn(bar_width=24),
            TimeElapsedColumn(),
            TextColumn("{task.fields[detail]}", markup=False),
            console=self._console,
            transient=True,
        )
        self._bar_of: dict[str, TaskID] = {}
        self._printed_at: dict[str, float] = {}

    def emit(self, record: logging.LogRecord) -> None:
        fields = vars(record)
        if "stage" not in fields:
            self.clear_bars()
            if "is_result" in fields:
                print(self._rewrite(record.getMessage()), flush=True)
            else:
                prefix = "Warning: " if record.levelno >= logging.WARNING else ""
                self._console.out(prefix + self._rewrite(record.getMessage()))
            return
        stage = fields["stage"]
        if self._console.is_terminal:
            if stage not in self._bar_of:
                self._bar_of[stage] = self._bars.add_task(stage, detail="")
                self._bars.start()
            bar, detail = self._bar_of[stage], fields["detail"]
            self._bars.update(bar, completed=fields["done"], total=fields["total"], detail=detail)
        elif time.monotonic() >= self._printed_at.get(stage, 0) + SECONDS_BETWEEN_LINES:
            self._printed_at[stage] = time.monotonic()
            self._console.out(record.getMessage())

    def clear_bars(self) -> None:
        if self._bar_of:
            self._bars.stop()
        while self._bar_of:
            self._bars.remove_task(self._bar_of.popitem()[1])


@contextmanager
def showing_progress(rewrite: Callable[[str], str] = str) -> Iterator[None]:
    """Show the logger for the length of the block. `rewrite` is applied to each message."""
    display, level, propagates = _Display(rewrite), log.level, log.propagate
    log.addHandler(display)
    log.setLevel(logging.INFO)
    log.propagate = False
    try:
        yield
    finally:
        display.clear_bars()
        log.removeHandler(display)
        log.setLevel(level)
        log.propagate = propagates


def shown_in_notebooks() -> AbstractContextManager[None]:
    """Show the logger during the block, if this is a notebook whose user has not set up logging."""
    is_wanted = "ipykernel" in sys.modules and not (log.level or log.hasHandlers())
    return showing_progress() if is_wanted else nullcontext()
