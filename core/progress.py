"""How jobs say what they are doing: records on the `wayfold` logger, which the CLI draws."""

import logging

log = logging.getLogger("wayfold")


def report_progress(stage: str, done: int, total: int, detail: str = "") -> None:
    """Log a step of a long stage. `total` is a budget, and the stage may stop short of it."""
    extra = {"stage": stage, "done": done, "total": total, "detail": detail}
    log.info("%s: %d of %d  %s", stage, done, total, detail, extra=extra)
