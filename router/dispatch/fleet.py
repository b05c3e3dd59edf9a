"""Which workers are in service."""

import asyncio
import contextlib
import logging
import time
from collections import Counter
from collections.abc import Callable, Collection, Iterable
from typing import Literal, NamedTuple

from baton.settings import RoleName, Settings
from baton.worker.wire import HEARTBEAT_SECONDS
from router.dispatch import placement
from router.dispatch.link import WorkerLink, WorkerLoss
from router.protocol.errors import Unavailable

logger = logging.getLogger(__name__)


class Limits(NamedTuple):
    max_model_len: int
    vocab_size: int


class Fleet:
    def __init__(self, settings: Settings, secret: str) -> None:
        self.settings = settings
        self.changed = asyncio.Event()
        """Set at the next change, and then replaced."""
        self.counts = settings.worker_counts()
        """The workers that each role should have. Scaling changes this."""
        self.was_up = False
        """Every role has had its full count, here or at another router of the service."""
        self.finishing = False
        self.closed = False
        self.open_requests = 0
        """From their arrival to their last output, also while they are on no worker."""
        self.retries = Counter[Literal["migration", "handoff"]]()
        self.isolation_lock = asyncio.Lock()
        """Held by the one request that is being tried although it may be what kills workers."""
        self._secret = secret
        self.links: dict[str, WorkerLink] = {}
        """By address."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._updating = asyncio.Lock()
        self._lost_at = time.monotonic()

    @property
    def ready(self) -> bool:
        """True once every worker first came up, then while a decode worker is in service."""
        return self.was_up and self.has("decode") and not self.finishing

    @property
    def has_every_role(self) -> bool:
        return all(self.has(role) for role, count in self.counts.items() if count)

    def serving(self, role: RoleName) -> set[str]:
        return {link.worker.id for link in self._serving(role)}

    def has(self, role: RoleName) -> bool:
        return bool(self._candidates(role))

    def limits(self) -> Limits:
        """Those that hold on every decode worker."""
        if self.finishing:  # Every new request asks for the limits, and no migrating one does.
            raise Unavailable("the service is stopping")
        workers = [link.worker for link in self._decoders()]
        return Limits(min(w.max_model_len for w in workers), min(w.vocab_size for w in workers))

    def pick_decode(self, prompt: placement.Prompt) -> WorkerLink:
        links = {link.view: link for link in _prefer_responsive(self._decoders())}
        prefills = [link.view for link in self._candidates("prefill")]
        return links[placement.pick_decode(list(links), prefills, prompt)]

    def prefills(self, avoid: Collection[str]) -> list[WorkerLink]:
        links = self._candidates("prefill")
        return _prefer_responsive([link for link in links if link.worker.id not in avoid])

    async def until(self, condition: Callable[[], bool]) -> None:
        """Returns when it holds, when the time for a recovery is up, or when the router stops.

        That time runs from the latest loss, so that callers who queue don't each wait it out.
        """
        left = self._lost_at + self.settings.recovery_seconds - time.monotonic()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(left):
                while not (self.closed or condition()):
                    await self.changed.wait()

    async def await_heartbeats(self) -> None:
        """Returns when each worker has either sent another message or been given up."""
        now = time.monotonic()
        while any(link.last_message_at < now for link in self.links.values()):
            await asyncio.sleep(HEARTBEAT_SECONDS / 5)

    async def set_workers(self, addresses: Iterable[str]) -> None:
        """Link the new workers. An unlisted one takes no more requests, and loses its streams."""
        listed = set(addresses)
        async with self._updating:
            if self.closed:
                return
            for address, link in self.links.items():
                link.listed = address in listed
            await asyncio.gather(*map(self._join, listed - self.links.keys()))
            self.was_up |= all(len(self._serving(role)) >= n for role, n in self.counts.items())
            self._notify()
            for address, link in self.links.items():
                if not link.listed and not link.requests:
                    self._tasks[address].cancel()
            self._migrate_streams()

    def mark_up(self) -> None:
        self.was_up = True
        self._notify()

    async def finish(self, seconds: float) -> None:
        """Refuse new requests, and return when the others have ended or the time is up."""
        self.finishing = True
        self._notify()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.open_requests:
                    await asyncio.sleep(0.1)

    async def close(self) -> None:
        self.closed = True
        async with self._updating:
            tasks = list(self._tasks.values())
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)
        self._notify()

    async def _join(self, address: str) -> None:
        link = await WorkerLink.connect(address, self._secret)
        if link is None:
            return

        def leave() -> None:
            del self.links[address], self._tasks[address]
            if link.in_service and not task.cancelling():
                logger.warning("Lost the link to %s worker %s", link.worker.role, link.worker.id)
            self._lost_at = time.monotonic()
            self._notify()

        running = link.run(self.settings.hang_seconds, self._migrate_streams, leave)
        self._tasks[address] = task = asyncio.create_task(running)
        self.links[address] = link
        await asyncio.sleep(0)  # A task that is cancelled before it starts would never leave.
        self._notify()  # Now, since a hung worker may hold up the others' joining.

    def _notify(self) -> None:
        self.changed.set()
        self.changed = asyncio.Event()

    def _migrate_streams(self) -> None:
        """A stream stays on a draining worker until there is somewhere else to go."""
        if self._serving("decode"):
            for link in list(self.links.values()):
                if link.worker.role == "decode" and not link.in_service:
                    link.notify_all(WorkerLoss.LEAVING)

    def _serving(self, role: RoleName) -> list[WorkerLink]:
        return [
            link for link in self.links.values() if link.in_service and link.worker.role == role
        ]

    def _candidates(self, role: RoleName) -> list[WorkerLink]:
        links = self._serving(role)
        if links or role == "prefill":
            return links
        return [link for link in self.links.values() if link.listed and link.worker.role == role]

    def _decoders(self) -> list[WorkerLink]:
        if links := self._candidates("decode"):
            return links
        raise Unavailable("no decode worker is in service")


def _prefer_responsive(links: list[WorkerLink]) -> list[WorkerLink]:
    """A machine that fails silences all of its workers, so don't move from one to another."""
    return [link for link in links if not link.unresponsive] or links
