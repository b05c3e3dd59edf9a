"""The source's promise not to reuse a cache while a peer reads it."""

import asyncio
import secrets
import time
from collections.abc import Callable
from dataclasses import dataclass

from kv_transfer.board import LeaseBoard


@dataclass(slots=True)
class _Lease:
    granted_at: float
    on_end: Callable[[bool], None]
    timer: asyncio.TimerHandle | None = None


class LeaseManager:
    """Each lease ends once: when it is released, or when a term passes with no renewal."""

    def __init__(self, seconds: float, board: LeaseBoard) -> None:
        self.seconds = seconds
        self._board = board
        self._held: dict[str, _Lease] = {}

    def __len__(self) -> int:
        return len(self._held)

    @property
    def oldest_seconds(self) -> float:
        return next((time.monotonic() - lease.granted_at for lease in self._held.values()), 0.0)

    def grant(self, on_end: Callable[[bool], None] | None = None) -> str:
        """`on_end` is told whether it expired. Without one, it lasts until it is released."""
        lease_id = secrets.token_hex(16)
        self._held[lease_id] = lease = _Lease(time.monotonic(), on_end or (lambda _: None))
        self._board.post(lease_id)
        if on_end:
            self._start_term(lease_id, lease)
        return lease_id

    def renew(self, lease_id: str) -> bool:
        """Whether the lease still holds."""
        if (lease := self._held.get(lease_id)) and lease.timer:
            lease.timer.cancel()
            self._start_term(lease_id, lease)
        return lease is not None

    def release(self, lease_id: str, expired: bool = False) -> bool:
        """Whether the lease had held until now."""
        if lease := self._held.pop(lease_id, None):
            self._board.erase(lease_id)  # First, since `on_end` lets the pages be reused.
            if lease.timer:
                lease.timer.cancel()
            lease.on_end(expired)
        return lease is not None

    def _start_term(self, lease_id: str, lease: _Lease) -> None:
        loop = asyncio.get_running_loop()
        lease.timer = loop.call_later(self.seconds, self.release, lease_id, True)
