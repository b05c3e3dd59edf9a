"""The source's promise not to reuse a cache while a peer reads it."""

import asyncio
import secrets
from collections.abc import Callable


class Leases:
    """Each lease ends once: when it is released, or when its time is up."""

    def __init__(self, seconds: float) -> None:
        self._seconds = seconds
        self._held: dict[str, tuple[asyncio.TimerHandle, Callable[[], None]]] = {}

    def __len__(self) -> int:
        return len(self._held)

    def grant(self, on_end: Callable[[], None]) -> str:
        lease_id = secrets.token_hex(16)
        timer = asyncio.get_running_loop().call_later(self._seconds, self.end, lease_id)
        self._held[lease_id] = (timer, on_end)
        return lease_id

    def end(self, lease_id: str) -> bool:
        """Whether the lease had held until now."""
        if lease_id not in self._held:
            return False
        timer, on_end = self._held.pop(lease_id)
        timer.cancel()
        on_end()
        return True
