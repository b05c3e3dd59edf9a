"""Lets the main thread of an async Ray actor sleep.

That thread only hands on calls, but Ray wakes it every 10 ms to take the GIL and run Python's
signal handlers, and has no setting for that. So we give it a handler that sleeps.
"""

import signal
import time

NAP_SECONDS = 0.2  # The most that a call through Ray waits. No request comes that way.
AWAKE_SECONDS = 0.005
_dozing = False


def install() -> None:
    """The set-up hook of a private Ray's processes, since only the main thread may do this."""
    signal.signal(signal.SIGALRM, _nap)


def allow(dozing: bool) -> None:
    """From any thread. Without `install`, it does nothing."""
    global _dozing
    if dozing != _dozing and signal.getsignal(signal.SIGALRM) is _nap:
        _dozing = dozing
        signal.setitimer(signal.ITIMER_REAL, AWAKE_SECONDS if dozing else 0)


def _nap(*_: object) -> None:
    if _dozing:
        time.sleep(NAP_SECONDS)
        signal.setitimer(signal.ITIMER_REAL, AWAKE_SECONDS)
