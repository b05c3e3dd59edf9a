"""A worker of several ranks is a Serve gang: a replica for each rank, started and ended together.

The worker has its first rank's name. Only it counts as a worker, though the first rank of
each attention group registers.
"""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from ray import serve

from baton.errors import SetupError
from deploy.ray_compat.replica import replica_name
from deploy.ray_compat.store import Store

POLL_SECONDS = 0.1


@dataclass(frozen=True, slots=True)
class Gang:
    store: Store
    worker: str
    rank: int

    @classmethod
    async def join(cls, store: Store) -> "Gang | None":
        context = serve.get_replica_context()
        if (gang := context.gang_context) is None:
            return None
        members = [replica_name(context.deployment, tag) for tag in gang.member_replica_ids]
        await store.put(f"gang/{members[0]}", " ".join(members))
        return cls(store, members[0], gang.rank)

    async def publish(self, group: str, ports: list[int], ip: str, folder: Path) -> None:
        """Tell other ranks where this one waits for them, and which folder it loads."""
        await self.store.put(f"rendezvous/{group}", json.dumps([ip, ports, str(folder)]))

    async def find(self, group: str, ip: str, folder: Path) -> tuple[list[tuple[str, int]], Path]:
        """What a rank has published, and the folder for a rank at `ip` that has found `folder`.

        A symlink may have changed between two ranks' starts, so one node's ranks take the first's.
        Another node's may lead to another path: the engine compares what the ranks have loaded.
        """
        while not (entry := await self.store.get(f"rendezvous/{group}")):
            await asyncio.sleep(POLL_SECONDS)
        first_ip, ports, first_folder = json.loads(entry)
        return [(first_ip, port) for port in ports], Path(
            first_folder
        ) if first_ip == ip else folder

    async def follow(self, work: Callable[[], None], report_seconds: float) -> asyncio.Task[None]:
        """Returns once the worker serves, with a task that ends when the worker does.

        Until then this replica counts as starting, so that Serve ends the gang if any rank fails.
        """
        following = asyncio.create_task(asyncio.to_thread(work))
        while not await self.store.get(f"worker/{self.worker}"):
            if following.done():
                # The first rank knows the cause: let it report.
                await asyncio.sleep(report_seconds)
                following.result()
                raise SetupError(f"{self.worker} ended while its rank {self.rank} was starting.")
            await asyncio.sleep(POLL_SECONDS)
        return following
