"""Long work on an event loop, in slices. Importing this loads no torch."""

import asyncio
import time
from collections.abc import AsyncIterator, Iterable
from typing import TypeVar

T = TypeVar("T")

SLICE_SECONDS = 0.005


async def paced(items: Iterable[T]) -> AsyncIterator[T]:
    """The items, with a turn for the loop's other work whenever they have taken a slice."""
    began = time.monotonic()
    for item in items:
        yield item
        if time.monotonic() - began > SLICE_SECONDS:
            await asyncio.sleep(0)
            began = time.monotonic()
