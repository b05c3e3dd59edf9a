"""Letting a burst of gRPC calls in, so that it is counted and refused rather than left waiting.

grpc.aio accepts one call in two turns of the event loop, and a turn that serves many streams is
long. So while calls come without a break, the links to the workers are held for most of the time.
"""

import asyncio
import time

MANY_STREAMS = 8
"""With fewer open, turns are short and nothing needs holding."""
_PROBE_SECONDS = 0.001
_PERIOD_SECONDS, _HOLD_SECONDS = 0.25, 0.2
_BACKLOG, _MOST = 8, 32
"""Scores. A probe that finds a new call adds 1, and one that doesn't takes off `_BACKLOG`."""
_ALLOWANCE_SECONDS, _LASTING_SHARE = 20.0, 0.1
"""A flood that goes on has the links held for so long, and then for this share of the time."""


async def favour_backlog(called: asyncio.Event, links_flow: asyncio.Event) -> None:
    """The server sets `called` at each new generation."""
    score, allowance, then = 0, _ALLOWANCE_SECONDS, time.monotonic()
    try:
        while score or await called.wait():
            now = time.monotonic()
            earned = (now - then) * (_LASTING_SHARE - (not links_flow.is_set()))
            allowance, then = min(allowance + earned, _ALLOWANCE_SECONDS), now
            score = min(score + 1, _MOST) if called.is_set() else max(score - _BACKLOG, 0)
            called.clear()
            if score >= _BACKLOG and allowance > 0 and now % _PERIOD_SECONDS < _HOLD_SECONDS:
                links_flow.clear()
            else:
                links_flow.set()
            for _ in range(2):  # However long the turns, enough of them for a waiting call.
                await asyncio.sleep(_PROBE_SECONDS)
    finally:
        links_flow.set()
