"""A worker of several ranks is a Serve gang: a replica for each rank, started and ended together.

The worker has its first rank's name. Only that rank registers, and only it counts as a worker.
"""

import asyncio
import json
from collections.abc import Callable
from dataclasses import dataclass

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

    async def publish(self, address: tuple[str, int]) -> None:
        """Tell the other ranks where the first waits for them."""
        await self.store.put(f"rendezvous/{self.worker}", json.dumps(address))

    async def follow(
        self, work: Callable[[tuple[str, int]], None], report_seconds: float
    ) -> asyncio.Task[None]:
        """Returns once the worker serves, with a task that ends when the worker does.

        Until then this replica counts as starting, so that Serve ends the gang if any rank fails.
        """
        while not (address := await self.store.get(f"rendezvous/{self.worker}")):
            await asyncio.sleep(POLL_SECONDS)
        following = asyncio.create_task(asyncio.to_thread(work, tuple(json.loads(address))))
        while not await self.store.get(f"worker/{self.worker}"):
            if following.done():
                # The first rank knows the cause: let it report.
                await asyncio.sleep(report_seconds)
                following.result()
                raise SetupError(f"{self.worker} ended while its rank {self.rank} was starting.")
            await asyncio.sleep(POLL_SECONDS)
        return following
