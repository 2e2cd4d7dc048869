"""How commands report: records on the `wayfold` logger, which the CLI and notebooks show."""

import logging

log = logging.getLogger("wayfold")


def report_progress(stage: str, done: int, total: int, detail: str = "") -> None:
    """Log a step of a long stage. `total` is a budget, and the stage may stop short of it."""
    extra = {"stage": stage, "done": done, "total": total, "detail": detail}
    log.info("%s: %d of %d  %s", stage, done, total, detail, extra=extra)


def report_result(line: str) -> None:
    """Log a line of the command's result. The CLI prints only these on stdout."""
    log.info("%s", line, extra={"is_result": True})


def counted(number: int, noun: str) -> str:
    """Write a count with its noun, such as "1 track" or "1,200 tracks"."""
    return f"{number:,} {noun}{'' if number == 1 else 's'}"
