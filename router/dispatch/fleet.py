"""Which workers are in service."""

import asyncio
import contextlib
import logging
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Iterable
from typing import Literal, NamedTuple

from baton.settings import RoleName, Settings
from baton.worker.wire import HEARTBEAT_SECONDS, worker_of
from router.dispatch import placement, selection
from router.dispatch.link import WorkerLink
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
        self.watchers: list[Callable[[], None]] = []
        """Called at each change."""
        self.counts = settings.worker_counts()
        """The workers that each role should have. Scaling changes this."""
        self.was_up = False
        """Every role has had its full count, here or at another router of the service."""
        self.finishing = False
        self.closed = False
        self.retries = Counter[Literal["migration", "handoff"]]()
        self.isolation_lock = asyncio.Lock()
        """Held by the one request that is being tried although it may be what kills workers."""
        self.survivors: set[object] = set()
        """Choices that lost a worker in mid-answer, and have had no token since."""
        self.sources: list[selection.PromptSource] = []
        """Of the versions that take new requests."""
        self.updating = False
        """Workers of one version are giving way to another's, so a missing one is on its way."""
        self.requests_of = Counter[int]()
        """By version, from their arrival to their last output, also while on no worker."""
        self.losses = Counter[str]()
        """Of workers that weren't draining, by role."""
        self.links_flow = asyncio.Event()
        """While it is clear, messages to and from the workers wait."""
        self.links_flow.set()
        self._secret = secret
        self._warned: set[str] = set()
        self.links: dict[str, WorkerLink] = {}
        """By address."""
        self._tasks: dict[str, asyncio.Task[None]] = {}
        self._updating = asyncio.Lock()
        self._lost_at = time.monotonic()

    @property
    def ready(self) -> bool:
        """True once every worker first came up, then while a decode worker is in service."""
        return self.was_up and any(map(self.decoders_of, self.sources)) and not self.finishing

    @property
    def open_requests(self) -> int:
        return self.requests_of.total()

    def decoders_of(self, source: selection.PromptSource) -> list[WorkerLink]:
        return selection.of_model(self.links.values(), selection.Need(source))

    def in_service(self, role: RoleName) -> list[WorkerLink]:
        return [
            link for link in self.links.values() if link.in_service and link.worker.role == role
        ]

    def in_service_of(self, version: int) -> list[WorkerLink]:
        """Its decode workers."""
        return [link for link in self.in_service("decode") if link.worker.version == version]

    async def flip(self, worker: str, role: RoleName) -> None:
        await asyncio.gather(*(link.flip(role) for link in self.groups_of(worker)))

    def groups_of(self, worker: str) -> list[WorkerLink]:
        return [link for link in self.links.values() if worker_of(link.worker.id) == worker]

    def serving(self, role: RoleName) -> set[str]:
        return {worker_of(link.worker.id) for link in self.in_service(role)}

    def is_whole(self, role: RoleName) -> bool:
        """Whether there is no worker to wait for."""
        return len(self.serving(role)) >= self.counts.get(role, 0)

    def awaits_decoder(self, source: selection.PromptSource) -> bool:
        """Whether another decode worker may yet come for such prompts."""
        if self.updating:
            return not self.decoders_of(source)
        return not self.is_whole("decode")

    def limits(self, source: selection.PromptSource) -> Limits:
        """For a new request: the longest that a decode worker takes, and the ids that all take."""
        if self.finishing:
            raise Unavailable("the service is stopping")
        if not (links := self.decoders_of(source)):
            raise self.lack(selection.Need(source))
        workers = [link.worker for link in links]
        return Limits(max(w.max_model_len for w in workers), min(w.vocab_size for w in workers))

    def lack(self, need: selection.Need) -> Unavailable:
        """Why no decode worker meets it."""
        if not any(link.worker.version == need.source.version for link in self._listed_decoders()):
            return Unavailable("no decode worker is in service")
        if selection.of_model(self.links.values(), need):
            return Unavailable(
                f"no decode worker in service has room for {need.known_tokens} tokens"
            )
        if need.identity:
            return Unavailable(
                "the model was replaced while this request ran, and no worker has the one that "
                "began it; send it again"
            )
        return Unavailable("the router's tokenizer differs from that of every decode worker")

    def pick_decode(self, able: Iterable[WorkerLink], prompt: placement.Prompt) -> WorkerLink:
        links = {link.view: link for link in able}
        version = next(iter(links)).worker.version
        prefills = [p.view for p in self.in_service("prefill") if p.worker.version == version]
        return links[placement.pick_decode(list(links), prefills, prompt)]

    async def until(self, condition: Callable[[], bool]) -> None:
        """Returns when it holds, when the time for a recovery is up, or when the router stops.

        That time runs from the latest loss, so that callers who queue don't each wait it out.
        During an update it is each caller's own, since the wait may begin with no loss.
        """
        if condition():
            return
        with contextlib.suppress(TimeoutError):
            seconds = self.settings.recovery_seconds if self.updating else self._recovery_left
            async with asyncio.timeout(seconds):
                while not (self.closed or condition()):
                    await self.changed.wait()

    async def await_calm(self) -> None:
        """Returns when the latest loss has no more victims, and no survivor is still to resume.

        Workers that die together are found one by one, so each must have been heard since.
        """
        while any(link.last_message_at < self._lost_at for link in self.links.values()) or (
            self.survivors and self._recovery_left > 0 and not self.closed
        ):
            await asyncio.sleep(HEARTBEAT_SECONDS / 10)

    @property
    def _recovery_left(self) -> float:
        return self._lost_at + self.settings.recovery_seconds - time.monotonic()

    async def set_workers(self, addresses: Iterable[str]) -> None:
        """Link the new workers. An unlisted one takes no more requests, and loses its streams."""
        listed = set(addresses)
        async with self._updating:
            if self.closed:
                return
            for address, link in self.links.items():
                link.listed = address in listed
            await asyncio.gather(*map(self._join, listed - self.links.keys()))
            self.was_up |= all(map(self.is_whole, self.counts))
            self._notify()
            for warning in set(now := self.mismatches()) - self._warned:
                logger.warning(warning)
            self._warned = set(now)
            for address, link in self.links.items():
                if not link.listed and not link.requests:
                    self._tasks[address].cancel()

    def mismatches(self) -> list[str]:
        workers = [link.worker for link in self.links.values()]
        return [each for source in self.sources for each in selection.mismatches(workers, source)]

    def set_sources(self, sources: list[selection.PromptSource], updating: bool) -> None:
        if (sources, updating) != (self.sources, self.updating):
            self.sources, self.updating = sources, updating
            self._notify()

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
        link = await WorkerLink.connect(address, self._secret, self.links_flow)
        if link is None:
            return

        def leave() -> None:
            del self.links[address], self._tasks[address]
            if link.in_service and not task.cancelling():
                logger.warning("Lost the link to %s worker %s", link.worker.role, link.worker.id)
                self.losses[link.worker.role] += 1
            self._lost_at = time.monotonic()
            self._notify()

        running = link.run(self.settings.hang_seconds, self._notify, leave)
        self._tasks[address] = task = asyncio.create_task(running)
        self.links[address] = link
        await asyncio.sleep(0)  # A task that is cancelled before it starts would never leave.
        self._notify()  # Now, since a hung worker may hold up the others' joining.

    def _notify(self) -> None:
        workers = defaultdict[str, list[WorkerLink]](list)
        for link in self.links.values():
            link.groups = workers[worker_of(link.worker.id)]
            link.groups.append(link)
        self.changed.set()
        self.changed = asyncio.Event()
        for watcher in self.watchers:
            watcher()
        for link in list(self.links.values()):
            if link.worker.role == "decode" and not link.in_service:
                link.announce_drain()

    def _listed_decoders(self) -> list[WorkerLink]:
        return [
            link for link in self.links.values() if link.usable and link.worker.role == "decode"
        ]
