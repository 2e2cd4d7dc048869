"""The errors that users can correct, and turning an exception of their code into one."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from importlib import import_module
from pathlib import Path
from typing import Any


class WayfoldError(ValueError):
    """Bad input. The message names the cause and the remedy, and the command exits with 2.

    Examples
    --------
    >>> try:
    ...     wayfold.load("nowhere")
    ... except wayfold.WayfoldError as error:
    ...     print(str(error).split(":")[0])
    nowhere is not a finished run
    """


class UserCodeError(WayfoldError):
    """The user's own code raised an exception. Unlike bad input, that may be worth a retry."""


class ExpertCodeError(UserCodeError):
    """An expert's code raised an exception. The message is for its owner alone."""

    public = ""
    """The message for the learner, without the exception's text or location."""


def import_extra(module: str, extra: str) -> Any:
    """Import a library that only some users need, or say which extra of wayfold brings it."""
    try:
        return import_module(module)
    except ImportError as error:
        raise WayfoldError(
            f"This needs the extra wayfold[{extra}], and {error.name or module} is not installed. "
            f'In a checkout of wayfold, run: pip install ".[{extra}]"'
        ) from error


@contextmanager
def blaming(what: str, remedy: str) -> Iterator[None]:
    """Turn an exception from the user's own code into a message that says where it arose."""
    try:
        yield
    except WayfoldError:
        raise
    except (Exception, SystemExit) as error:
        raise blame(what, error, remedy) from error


@contextmanager
def blaming_expert(what: str, remedy: str) -> Iterator[None]:
    """`blaming` for private code, where even a WayfoldError may hold a private value."""
    try:
        yield
    except (Exception, SystemExit) as error:
        raise blame_expert(what, error, remedy) from error


def blame(what: str, error: BaseException, remedy: str) -> WayfoldError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    location = f" ({Path(frame.filename).name}, line {frame.lineno})"
    # An import error's last frame is the importer's, and a syntax error names its own location.
    location = "" if isinstance(error, ImportError | SyntaxError) else location
    cause = f"{type(error).__name__}: {error}".rstrip(".: ")
    return UserCodeError(f"{what} raised {cause}{location}. {remedy}")


def blame_expert(what: str, error: BaseException, remedy: str) -> ExpertCodeError:
    private = ExpertCodeError(str(blame(what, error, remedy)))
    private.public = f"{what} raised {public_type(error)}. {remedy}"
    return private


def public_type(value: object) -> str:
    """The name of the nearest built-in or NumPy type, since an expert's own classes are private."""
    kinds = type(value).__mro__
    return next(kind.__name__ for kind in kinds if kind.__module__ in ("builtins", "numpy"))
