"""The loops that each router runs. One router, the leader, also acts on the service."""

import asyncio
import json
import logging
import time
from collections import deque
from collections.abc import Awaitable, Callable
from dataclasses import dataclass

from baton.settings import RoleName, Settings
from baton.worker.wire import worker_of
from deploy.control import autoscale, rollout
from deploy.control.meter import Meter, load_of
from deploy.ray_compat.controller import Controller, Deployment, can_place
from deploy.ray_compat.store import Store
from router.dispatch.fleet import Fleet

logger = logging.getLogger(__name__)
DISCOVERY_SECONDS = 0.25
TICK_SECONDS = 1.0


def worker_entry(settings: Settings, address: str) -> str:
    return json.dumps({"address": address, "model": _model(settings)})


def _model(settings: Settings) -> str:
    return f"{settings.model}@{settings.revision}"


@dataclass(frozen=True, slots=True)
class Snapshot:
    routers: Deployment
    roles: dict[RoleName, Deployment]
    wanted: dict[RoleName, int]
    pinned: set[RoleName]
    replace: dict[str, str]

    @property
    def leader(self) -> str | None:
        return min(self.routers.ids("running"), default=None)

    def is_met_by(self, serving: Callable[[RoleName], set[str]]) -> bool:
        """Whether the wanted workers all serve, and none is to come or go."""
        return not self.replace and all(
            self.wanted[role] == deployment.target == len(deployment.replicas)
            and serving(role) == set(deployment.ids("running"))
            and len(serving(role)) == deployment.target
            for role, deployment in self.roles.items()
        )


class Manager:
    def __init__(self, service: str, generation: str, router_id: str, fleet: Fleet) -> None:
        self.service, self.fleet = service, fleet
        self.settings = fleet.settings
        self.store = Store(service)
        self.controller = Controller(service, self.settings.worker_counts())
        self.meters: dict[str, Meter] = {}
        self._generation, self._id = generation, router_id
        self._histories: dict[RoleName, tuple[tuple[int, int], deque[autoscale.RoleLoad]]] = {}
        self._snapshot: Snapshot | None = None
        self._stored: dict[str, str] = {}
        self._published_up = False

    async def run(self) -> None:
        await asyncio.gather(
            _repeat(self._discover, DISCOVERY_SECONDS), _repeat(self._tick, TICK_SECONDS)
        )

    async def remove_service(self) -> None:
        await self.controller.delete()

    async def finish(self) -> None:
        seconds = self.settings.drain_seconds
        if self.fleet.open_requests:
            logger.info("Finishing the requests in flight, for up to %g seconds", seconds)
        await self.fleet.finish(seconds)

    async def snapshot(self) -> Snapshot:
        # The store first: a worker that it names and Serve then doesn't is gone, not new.
        replace = await self.store.under("replace/")
        state = await self.store.under(f"{self._generation}/")
        counts = self.settings.worker_counts()
        routers = await self.controller.deployment("router")
        roles = {role: await self.controller.deployment(role) for role in counts}
        wanted = {
            role: int(state.get(f"pinned/{role}", state.get(f"auto/{role}", count)))
            for role, count in counts.items()
        }
        pinned = {role for role in counts if f"pinned/{role}" in state}
        return Snapshot(routers, roles, wanted, pinned, replace)

    async def pin(self, role: RoleName, count: int) -> None:
        await self.store.put(f"{self._generation}/pinned/{role}", count)

    async def release(self, role: RoleName, count: int) -> None:
        """Hand a role that has `count` workers back to the autoscaler."""
        allowed = autoscale.decide(role, count, [], self.settings)
        await self.store.put(f"{self._generation}/auto/{role}", allowed)
        await self.store.delete(f"{self._generation}/pinned/{role}")

    def meters_of(self, worker: str) -> list[Meter]:
        """One for each attention group."""
        return [meter for group, meter in self.meters.items() if worker_of(group) == worker]

    def _is_steady(self) -> bool:
        """While this holds, we spare the workers' cores the cost of asking again and again."""
        met = self._snapshot is not None and self._snapshot.is_met_by(self.fleet.serving)
        return met and self._published_up

    async def _may_have_changed(self) -> bool:
        if self.controller.replicas_changed() or self.store.dirty or not self._is_steady():
            return True
        # An admin request may have come to another router.
        return self.settings.routers > 1 and await self.store.under() != self._stored

    async def _discover(self) -> None:
        if self._is_steady():
            return
        entries = map(json.loads, (await self.store.under("worker/")).values())
        # While an update changes the model, a router keeps to the workers that match its tokenizer.
        found = {entry["address"] for entry in entries if entry["model"] == _model(self.settings)}
        # No worker is ever unlisted: it says when it drains, and its link closes when it ends.
        await self.fleet.set_workers(found | self.fleet.links.keys())
        up = f"{self._generation}/up"
        if not self._published_up and (self.fleet.was_up or await self.store.get(up)):
            self.fleet.mark_up()
            await self.store.put(up, True)
            self._published_up = True

    async def _tick(self) -> None:
        links = {link.worker.id: link for link in self.fleet.links.values()}
        self.meters = {worker: self.meters.get(worker) or Meter() for worker in links}
        for worker, link in links.items():
            self.meters[worker].read(time.monotonic(), link.status)

        if await self._may_have_changed():
            self._snapshot = None
            self.store.dirty = False
            self._stored = await self.store.under()
        snapshot = self._snapshot = self._snapshot or await self.snapshot()
        self.fleet.counts = snapshot.wanted
        if snapshot.leader != self._id:
            self._histories.clear()
            return
        alive = {replica.id for role in snapshot.roles.values() for replica in role.replicas}
        for key in self._stored:
            folder, _, worker = key.partition("/")
            if (
                folder in ("worker", "gang", "rendezvous", "replace")
                and worker_of(worker) not in alive
            ):
                await self.store.delete(key)
        for role in snapshot.roles:
            await self._reconcile(role, snapshot)
            await self._autoscale(role, snapshot)

    async def _reconcile(self, role: RoleName, snapshot: Snapshot) -> None:
        deployment = snapshot.roles[role]
        wanted = snapshot.wanted[role]
        running = set(deployment.ids("running"))
        # Only the last decode worker has nobody to stand in for it.
        spare = role == "decode" and wanted == 1 and bool(running & snapshot.replace.keys())
        if spare and deployment.target <= wanted:
            spare = await asyncio.to_thread(can_place, role, deployment.gpus, deployment.ranks)
        serving = self.fleet.serving(role)
        count, old = rollout.next_step(wanted, running, serving, snapshot.replace, spare)
        if count != deployment.target:
            await self.controller.scale(role, count * deployment.ranks)
        if old:
            logger.info("Replacing %s", old)
            await self.store.put(f"replace/{old}", "now")

    async def _autoscale(self, role: RoleName, snapshot: Snapshot) -> None:
        count = snapshot.wanted[role]
        load = self._load(role)
        since, history = self._histories.get(role, (None, deque()))
        if since != (count, load.workers):
            history = deque(maxlen=autoscale.SHRINK_AFTER)
            self._histories[role] = (count, load.workers), history
        history.append(load)
        replacing = any(each.id in snapshot.replace for each in snapshot.roles[role].replicas)
        if role in snapshot.pinned or replacing:
            return
        decided = autoscale.decide(role, count, list(history), self.settings)
        if decided != count:
            logger.info("Scaling %s from %d to %d", role, count, decided)
            await self.store.put(f"{self._generation}/auto/{role}", decided)

    def _load(self, role: RoleName) -> autoscale.RoleLoad:
        meters = list(filter(None, map(self.meters_of, self.fleet.serving(role))))
        prefill = self._load("prefill") if role == "decode" else None
        return load_of(meters, starved=bool(prefill and prefill.requests > prefill.workers))


async def _repeat(job: Callable[[], Awaitable[None]], seconds: float) -> None:
    """Requests don't depend on Ray's head, so a fault there only delays the job."""
    failures = 0
    while True:
        try:
            await job()
            failures = 0
        except Exception as error:
            failures += 1
            if failures == 2:  # One can be a race with the service's removal.
                reason = str(error).strip().split("\n")[-1] or type(error).__name__
                logger.warning("Can't manage the workers for now: %s", reason)
        await asyncio.sleep(seconds)
