"""The `wayfold` command. Each command imports its job only when it runs, to keep --help quick."""

import gc
import os
import sys
from pathlib import Path

import typer

from ..core.errors import WayfoldError
from .audit import audit
from .diff import diff
from .display import showing_progress
from .embed import embed
from .fit import fit
from .flows import flows
from .judge import export, judge
from .predict import predict
from .problem import problem_command
from .summarise import summarise
from .supervisor import supervise

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)

app.command("train", help="Learn an encoder from private experts, then a policy on it.")(
    problem_command("train")
)
app.command("compare", help="Train DQN with and without the embedding, on equal budgets.")(
    problem_command("compare")
)
app.command("sweep", help="Try margins, dimensions and the like with Tune, and keep the best.")(
    problem_command("sweep")
)
for command in (judge, export, summarise, audit, fit, embed, predict, flows, diff):
    app.command()(command)


@app.callback()
def describe() -> None:
    """Find the hidden state in trajectories without collecting what is private."""


def main() -> None:
    supervise()
    if "MPLCONFIGDIR" not in os.environ:
        os.environ["MPLCONFIGDIR"] = _matplotlib_folder()
    # Imports make a million objects that all stay, and the collector would go over them many times.
    gc.set_threshold(100_000)
    try:
        with showing_progress():
            app()
    except WayfoldError as error:
        print(f"wayfold: {error}", file=sys.stderr)
        sys.exit(2)
    finally:
        gc.freeze()  # And once more at the exit.


def _matplotlib_folder() -> str:
    """Matplotlib would make one in ~/.config, and warn where it cannot."""
    cache = os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")  # noqa: PTH111
    folder = Path(cache, "matplotlib").absolute()
    nearest = next(one for one in (folder, *folder.parents) if os.path.lexists(one))
    if os.access(nearest, os.W_OK | os.X_OK) and not cache.startswith("~"):
        return str(folder)
    return str(Path(os.environ.get("TMPDIR", "/tmp"), "matplotlib"))
