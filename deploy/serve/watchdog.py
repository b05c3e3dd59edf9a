"""Ends this process if its event loop stops turning.

The timer is the kernel's, so it works on a process that is stopped or holds the GIL. Serve would
leave a hung replica its GPU, and its peers their unfinished transfers, for the whole drain time.
"""

import asyncio
import ctypes
import logging
import os
import signal
import time
from collections.abc import Callable
from typing import NoReturn

logger = logging.getLogger(__name__)
BEAT_SECONDS = 0.25
SIGEV_SIGNAL = 0


async def watch(seconds: float, check: Callable[[], object] = lambda: None) -> NoReturn:
    """Die after `seconds` without a turn of the loop, or as soon as `check` raises."""
    library = ctypes.CDLL("librt.so.1", use_errno=True)
    event = (ctypes.c_int * 16)(0, 0, signal.SIGKILL, SIGEV_SIGNAL)  # struct sigevent
    timer = ctypes.c_void_p()
    if library.timer_create(time.CLOCK_MONOTONIC, event, ctypes.byref(timer)):
        raise OSError(ctypes.get_errno(), "can't make the watchdog's timer")
    whole, part = divmod(seconds + BEAT_SECONDS, 1)
    deadline = (ctypes.c_long * 4)(0, 0, int(whole), int(part * 1e9))  # struct itimerspec
    try:
        while True:
            library.timer_settime(timer, 0, deadline, None)
            check()
            await asyncio.sleep(BEAT_SECONDS)
    except Exception as error:
        logger.error("Ending, to be replaced: %s", error)
        os._exit(1)
    finally:
        library.timer_delete(timer)
