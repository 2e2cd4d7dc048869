"""The `wayfold` command. Each command imports its job only when it runs, to keep --help quick."""

import sys

import typer

from ..errors import WayfoldError
from .display import showing_progress

app = typer.Typer(no_args_is_help=True, add_completion=False, pretty_exceptions_enable=False)


@app.callback()
def describe() -> None:
    """Find the hidden state in trajectories without collecting what is private."""


def main() -> None:
    try:
        with showing_progress():
            app()
    except WayfoldError as error:
        print(f"wayfold: {error}", file=sys.stderr)
        sys.exit(2)
