"""Changing a worker's role. Its engine, its cache and its links stay."""

import asyncio
import logging
from collections.abc import Mapping

from baton.settings import RoleName
from baton.worker.role import Role

logger = logging.getLogger(__name__)
POLL_SECONDS = 0.02


class RoleSwitch:
    def __init__(self, role: Role, classes: Mapping[RoleName, type[Role]]) -> None:
        self.role, self._classes = role, classes
        self._asked = asyncio.Event()

    def flip(self, name: RoleName) -> None:
        """Drain, and then take this role. Naming the present one calls a flip off."""
        self.role.next_role = name
        self.role.announce_status()
        self._asked.set()

    async def run(self) -> None:
        while await self._asked.wait():
            role, loop = self.role, self.role.loop
            if role.next_role == role.name:
                self._asked.clear()
            elif role.links or loop.in_flight or not loop.scheduler.is_empty:
                await asyncio.sleep(POLL_SECONDS)
            else:
                self.role = self._classes[role.next_role](loop, role.context, role)
                self.role.announce_status()
                logger.info("Now a %s worker", self.role.name)
