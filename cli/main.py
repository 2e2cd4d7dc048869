"""The entry point of the `wayfold` command."""

import gc
import os
import sys
from pathlib import Path

from ..core.errors import WayfoldError
from .supervisor import supervise


def main() -> None:
    supervise()
    # Imported only now, so that signals are handled meanwhile.
    from ..core.display import showing_progress
    from ..core.options import spell_as_flags
    from ..envs.deadline import exit_when_stuck
    from .commands import app

    exit_when_stuck()
    if "MPLCONFIGDIR" not in os.environ:
        os.environ["MPLCONFIGDIR"] = _matplotlib_folder()
    # Imports make a million objects that all stay, and the collector would go over them many times.
    gc.set_threshold(100_000)
    try:
        with showing_progress(spell_as_flags):
            app()
    except WayfoldError as error:
        print(f"wayfold: {spell_as_flags(str(error))}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # So that the collector skips them at exit too.


def _matplotlib_folder() -> str:
    """A folder for Matplotlib's cache. It would make one in ~/.config, and warn if it cannot."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(cache, "matplotlib").absolute()
    nearest = next(filter(os.path.lexists, (folder, *folder.parents)))
    if os.access(nearest, os.W_OK | os.X_OK) and not cache.startswith("~"):
        return str(folder)
    return str(Path(os.environ.get("TMPDIR", "/tmp"), "matplotlib"))
