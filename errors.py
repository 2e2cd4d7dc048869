"""The exception for mistakes that the user can mend."""

import traceback
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path


class WayfoldError(ValueError):
    """Bad input. The message names the cause and the remedy, and the command exits with 2."""


class UserCodeError(WayfoldError):
    """The user's own code raised an exception. Unlike a broken rule, that may not happen again."""


@contextmanager
def blaming(what: str, remedy: str) -> Iterator[None]:
    """Turn an exception from the user's own code into a message that says where it arose."""
    try:
        yield
    except WayfoldError:
        raise
    except Exception as error:
        raise blame(what, error, remedy) from error


def blame(what: str, error: Exception, remedy: str) -> WayfoldError:
    frame = traceback.extract_tb(error.__traceback__)[-1]
    place = f" ({Path(frame.filename).name}, line {frame.lineno})"
    # An import error's last frame is the importer's, and a syntax error names its own place.
    place = "" if isinstance(error, ImportError | SyntaxError) else place
    cause = f"{type(error).__name__}: {error}".rstrip(".: ")
    return UserCodeError(f"{what} raised {cause}{place}. {remedy}")
