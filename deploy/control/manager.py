"""The loops that each router runs. One router, the leader, also acts on the service."""

import asyncio
import contextlib
import json
import logging
import time
from collections import Counter, deque
from collections.abc import Awaitable, Callable, Sequence

from baton.settings import RoleName, Settings
from baton.worker.wire import worker_of
from deploy.control import autoscale, flips, rollout
from deploy.control.follower import UpdateFollower
from deploy.control.meter import Meter, load_of
from deploy.control.snapshot import PoolMember, Snapshot
from deploy.control.update_state import Update, UpdateStore, model_of
from deploy.control.updater import Updater
from deploy.ray_compat.controller import Controller, spare_workers
from router.server import Router

logger = logging.getLogger(__name__)
DISCOVERY_SECONDS = 0.25
TICK_SECONDS = 1.0
_WORKERS_FOLDERS = ("worker", "gang", "rendezvous", "replace", "version", "waiting")


class Manager:
    def __init__(self, service: str, router_id: str, router: Router, updates: UpdateStore) -> None:
        self.service, self.fleet, self.updates = service, router.fleet, updates
        self.store = updates.store
        self.controller = Controller(service, self.settings.worker_counts())
        self.meters: dict[str, Meter] = {}
        self.flips = Counter[RoleName]()
        """That this router has ordered, by the new role."""
        self.latest: Snapshot | None = None
        self.wake = asyncio.Event()
        """Set it to act on a change at once."""
        self._generation, self._id = updates.generation, router_id
        self._follower = UpdateFollower(router, router_id, updates)
        self._updater = Updater(router, updates, self.controller)
        self._histories: dict[RoleName, tuple[tuple[int, int], deque[autoscale.RoleLoad]]] = {}
        self._published_up = False

    @property
    def settings(self) -> Settings:
        return self.fleet.settings

    async def run(self) -> None:
        await asyncio.gather(
            _repeat(self._discover, DISCOVERY_SECONDS, asyncio.Event()),
            _repeat(self._tick, TICK_SECONDS, self.wake),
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
        stored = await self.store.under()
        state = {key.removeprefix(f"{self._generation}/"): value for key, value in stored.items()}
        counts = self.settings.worker_counts()
        routers = await self.controller.deployment("router")
        pools = {pool: await self.controller.deployment(pool) for pool in counts}
        sizes = {
            pool: int(state.get(f"pinned/{pool}", state.get(f"auto/{pool}", count)))
            for pool, count in counts.items()
        }
        flipped, _, first = state.get("flipped", "0").partition(" ")
        pinned = {pool for pool in counts if f"pinned/{pool}" in state}
        update = Update.model_validate_json(state.get("update", "{}"))
        return Snapshot(routers, pools, sizes, int(flipped), first, pinned, update, stored)

    async def scale(self, snapshot: Snapshot, pins: dict[RoleName, int], release: bool) -> None:
        """Pin these roles' counts. With `release`, the others go back to the autoscaler."""
        wanted = snapshot.wanted | pins
        # A pool can't lend more workers than the other role is to have.
        flipped = min(max(snapshot.flipped, -wanted.get("prefill", 0)), wanted["decode"])
        if flipped != snapshot.flipped:
            await self.store.put(f"{self._generation}/flipped", flipped)
        for role, count in wanted.items():
            gained = flipped if role == "decode" else -flipped
            if role in pins or (role in snapshot.pinned and not release):
                await self.store.put(f"{self._generation}/pinned/{role}", count - gained)
            else:
                allowed = autoscale.decide(role, count, [], self.settings, gained)
                await self.store.put(f"{self._generation}/auto/{role}", allowed - gained)
                await self.store.delete(f"{self._generation}/pinned/{role}")

    async def flip(self, snapshot: Snapshot, to: RoleName, worker: str = "") -> None:
        """Have one more worker in that role, and one fewer in the other."""
        flipped = snapshot.flipped + (1 if to == "decode" else -1)
        await self.store.put(f"{self._generation}/flipped", f"{flipped} {worker}")
        self.wake.set()

    def meters_of(self, worker: str) -> list[Meter]:
        """One for each attention group."""
        return [meter for group, meter in self.meters.items() if worker_of(group) == worker]

    def _is_steady(self) -> bool:
        """While this holds, we spare the workers' cores the cost of asking again and again."""
        met = self.latest is not None and self.latest.is_met_by(self.fleet)
        return met and self._published_up and self._follower.is_current

    async def _current_snapshot(self) -> Snapshot:
        changed = self.controller.replicas_changed() or self.store.dirty or not self._is_steady()
        # An admin request may have come to another router.
        if not changed and self.latest and self.settings.routers > 1:
            changed = await self.store.under() != self.latest.stored
        if changed or self.latest is None:
            self.store.dirty = False
            try:
                self.latest = await self.snapshot()
            except BaseException:
                self.store.dirty = True
                raise
        return self.latest

    async def _discover(self) -> None:
        if self._is_steady():
            return
        # While a changed Serve config is deployed, a router keeps to the workers with its model.
        found = {
            entry["address"]
            for entry in map(json.loads, (await self.store.under("worker/")).values())
            if entry["generation"] == self._generation or entry["model"] == model_of(self.settings)
        }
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

        snapshot = await self._current_snapshot()
        self.fleet.counts = snapshot.wanted
        await self._follower.follow(snapshot.update)
        if snapshot.leader != self._id:
            self._histories.clear()
            return
        members = snapshot.members(self.fleet)
        await self._tidy(snapshot, members)
        if await self._updater.advance(snapshot):
            self._histories.clear()
            return
        await self._balance_roles(snapshot, members)
        for pool in snapshot.pools:
            retired = await self._reconcile(pool, snapshot, members)
            members = [each for each in members if each.id != retired]
        await self._autoscale(snapshot)

    async def _tidy(self, snapshot: Snapshot, members: Sequence[PoolMember]) -> None:
        alive = {member.id for member in members}
        for key in snapshot.stored:
            folder, _, worker = key.partition("/")
            if folder in _WORKERS_FOLDERS and worker_of(worker) not in alive:
                await self.store.delete(key)
        for member in members:  # An attention group may have missed the order to flip.
            if len({link.next_role for link in self.fleet.groups_of(member.id)}) > 1:
                await self.fleet.flip(member.id, member.role)
        # Serve would let one that it stops finish its start first.
        for pool in snapshot.pools.values():
            for worker in pool.ids("stopping"):
                if f"worker/{worker}" not in snapshot.stored:
                    await self.store.put(f"replace/{worker}", "now")

    async def _balance_roles(self, snapshot: Snapshot, members: Sequence[PoolMember]) -> None:
        requests = {
            each.id: sum(link.view.all_requests for link in self.fleet.groups_of(each.id))
            for each in members
        }
        sizes, wanted, first = snapshot.sizes, snapshot.wanted, snapshot.flip_first
        if chosen := flips.worker_to_flip(members, sizes, wanted, first, requests):
            role = flips.OTHER[chosen.role]
            logger.info("Flipping %s to %s", chosen.id, role)
            self.flips[role] += 1
            await self.fleet.flip(chosen.id, role)

    async def _reconcile(
        self, pool: RoleName, snapshot: Snapshot, members: Sequence[PoolMember]
    ) -> str | None:
        """Returns the worker that it has told to go."""
        deployment, size, replace = snapshot.pools[pool], snapshot.sizes[pool], snapshot.replace
        running = set(deployment.ids("running"))
        old = [each for each in members if each.id in running and each.id in replace]
        # The last worker of a role has nobody to stand in for it.
        spare = any(snapshot.wanted[each.role] == 1 for each in old)
        if spare and deployment.target <= size:
            room = await asyncio.to_thread(spare_workers, snapshot.pools, {pool: 1})
            spare = room[pool] > 0
        serving = {each.id for each in members if each.state == "serving"}
        held = rollout.of_short_roles(members, snapshot.wanted, replace)
        count, next_old = rollout.next_step(size, running, serving, replace, spare, held)
        if count != deployment.target:
            await self.controller.scale(pool, count * deployment.ranks)
        if next_old:
            logger.info("Replacing %s", next_old)
            await self.store.put(f"replace/{next_old}", "now")
        return next_old

    async def _autoscale(self, snapshot: Snapshot) -> None:
        wanted, settings = snapshot.wanted, self.settings
        histories = {role: self._record_load(role, count) for role, count in wanted.items()}
        if snapshot.replace:
            return
        may_flip = settings.flip_roles and not snapshot.pinned
        if may_flip and (role := flips.role_to_grow(wanted, histories, settings)):
            await self.flip(snapshot, role)
            return
        for role in wanted.keys() - snapshot.pinned:
            gained = snapshot.gained(role)
            decided = autoscale.decide(role, wanted[role], histories[role], settings, gained)
            if decided != wanted[role]:
                logger.info("Scaling %s from %d to %d", role, wanted[role], decided)
                await self.store.put(f"{self._generation}/auto/{role}", decided - gained)

    def _record_load(self, role: RoleName, count: int) -> list[autoscale.RoleLoad]:
        """Returns the loads since the count or the workers in service changed."""
        load = self._load(role)
        since, history = self._histories.get(role, (None, deque()))
        if since != (count, load.workers):
            history = deque(maxlen=autoscale.SHRINK_AFTER)
            self._histories[role] = (count, load.workers), history
        history.append(load)
        return list(history)

    def _load(self, role: RoleName) -> autoscale.RoleLoad:
        meters = list(filter(None, map(self.meters_of, self.fleet.serving(role))))
        prefill = self._load("prefill") if role == "decode" else None
        return load_of(meters, starved=bool(prefill and prefill.requests > prefill.workers))


async def _repeat(job: Callable[[], Awaitable[None]], seconds: float, wake: asyncio.Event) -> None:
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
        with contextlib.suppress(TimeoutError):
            await asyncio.wait_for(wake.wait(), seconds)
        wake.clear()
