"""A replica's failure, as one line that survives the trip through Serve's status."""

import re
import traceback


def describe(error: BaseException) -> str:
    """An unexpected error and where it came from."""
    frame = traceback.extract_tb(error.__traceback__)[-1]
    message = " ".join(str(error).split())
    return f"{type(error).__name__}: {message} ({frame.filename}:{frame.lineno})"


def explain_status(deployment: str, message: str) -> str | None:
    """The cause, if Serve's message about a deployment reports a failure to start."""
    if lines := re.findall(r"^baton\.errors\.SetupError: (.*)", message, re.MULTILINE):
        return lines[-1]
    if "failed to start" not in message:
        return None
    if "ActorDiedError" in message:
        return f"A {deployment} process died while starting: it crashed, or ran out of memory."
    return f"A {deployment} process failed to start: {message.strip().splitlines()[-1]}"
