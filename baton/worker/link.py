"""What a worker sends to one router."""

import asyncio

from baton.scheduler.cache import CacheEvents
from baton.scheduler.keys import Key
from baton.v1 import worker_pb2 as pb


class RouterLink:
    """Whatever is sent in one turn of the loop is one message."""

    def __init__(self) -> None:
        self._updates: list[pb.Update] = []
        self._changes = CacheEvents({}, {})
        self._status: pb.Status | None = None
        self._pending = asyncio.Event()

    def send(self, update: pb.Update) -> None:
        self._updates.append(update)
        self._pending.set()

    def send_status(self, status: pb.Status) -> None:
        self._status = status
        self._pending.set()

    def add_changes(self, changes: CacheEvents) -> None:
        """They go with the next message."""
        self._changes.pages.update(changes.pages)
        self._changes.checkpoints.update(changes.checkpoints)

    async def next_message(self) -> pb.Updates:
        await self._pending.wait()
        self._pending.clear()
        message = pb.Updates(
            updates=self._updates,
            pages=_listed(self._changes.pages),
            checkpoints=_listed(self._changes.checkpoints),
            status=self._status,
        )
        self._updates, self._status = [], None
        self._changes = CacheEvents({}, {})
        return message


def _listed(changes: dict[Key, bool]) -> pb.CacheChanges | None:
    if not changes:
        return None
    return pb.CacheChanges(
        stored=[key for key, there in changes.items() if there],
        removed=[key for key, there in changes.items() if not there],
    )
