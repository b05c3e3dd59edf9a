"""A failure as one line, which suits a terminal and survives the trip through Serve's status."""

import traceback

from baton.errors import SetupError


def one_line(error: BaseException) -> str:
    return str(error) if isinstance(error, SetupError) else describe(error)


def describe(error: BaseException) -> str:
    """An unexpected error and where it came from."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message} ({frame.filename}:{frame.lineno})"
