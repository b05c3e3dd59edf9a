"""A router's fleet in a service whose counts change, and that can be told to finish."""

import asyncio
import contextlib
import logging

from baton.settings import RoleName, Settings
from router.dispatch.fleet import Fleet
from router.protocol.errors import Unavailable

logger = logging.getLogger(__name__)


class ManagedFleet(Fleet):
    def __init__(self, settings: Settings, secret: str) -> None:
        super().__init__(settings, secret)
        self.counts = settings.worker_counts()
        self.was_up = False
        """The service has been whole, so a new router needn't wait for that again."""
        self.finishing = False

    @property
    def ready(self) -> bool:
        return self.was_up and self.has("decode") and not self.finishing

    @property
    def whole(self) -> bool:
        return all(self.has(role) for role, count in self.counts.items() if count)

    @property
    def addresses(self) -> set[str]:
        return set(self._members)

    def serving(self, role: RoleName) -> set[str]:
        return {link.worker.id for link in self._serving(role)}

    def limits(self) -> tuple[int, int]:
        # Every new request asks this, and no stream that is moved does.
        if self.finishing:
            raise Unavailable("the service is stopping")
        return super().limits()

    def mark_up(self) -> None:
        self.was_up = True
        self._announce()

    async def finish(self, seconds: float) -> None:
        """Refuse new requests, and return when the others have ended or the time is up."""
        self.finishing = True
        self._announce()
        if self.open_requests:
            logger.info("Finishing the requests in flight, for up to %g seconds", seconds)
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                while self.open_requests:
                    await asyncio.sleep(0.1)
