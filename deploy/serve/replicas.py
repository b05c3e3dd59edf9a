"""What runs in each replica's process: a worker's server, or a router and its manager."""

import asyncio
import contextlib
import functools
import logging
import os
import pkgutil
from collections.abc import Iterator
from dataclasses import astuple, replace
from pathlib import Path
from typing import NoReturn

import ray
from ray import serve

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.hub import fetch_model, fetch_tokenizer
from baton.settings import RoleName, Settings
from baton.worker.spec import WorkerSpec
from baton.worker.wire import group_id
from deploy.control.update_state import UpdateStore, worker_entry
from deploy.failures import describe, one_line
from deploy.ray_compat.replica import configure_logs, confine_serve_port, replica_name
from deploy.ray_compat.session import keep_from_cleaners
from deploy.ray_compat.store import Store
from deploy.resources import ROLE_LABEL, gpu_ordinal, has_gangs, on_node
from deploy.serve.gang import Gang
from deploy.serve.keys import delete_keys_if_ended, update_key, with_keys
from deploy.serve.watchdog import watch

logger = logging.getLogger(__name__)

ROLES: dict[RoleName, str] = {
    "prefill": "prefill_worker.role:PrefillRole",
    "decode": "decode_worker.role:DecodeRole",
}
THREAD_POOLS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "NUMBA_NUM_THREADS")
ROUTER_HANG_SECONDS = 30
HEALTH_HOLD_SECONDS = 10
REPLACE_POLL_SECONDS = 2


class Replica:
    _watchdog: asyncio.Task[NoReturn]
    _checked = _holding = False

    async def check_health(self) -> None:
        """Answers late: with a check always open, Serve sees a death without asking often."""
        if self._watchdog.done() and not self._watchdog.cancelled():
            self._watchdog.result()  # Raises what ended it.
        # The first check is part of the start. One beside another is from a new controller, which
        # takes us to be starting until we answer.
        if self._checked and not self._holding:
            self._holding = True
            try:
                await asyncio.sleep(HEALTH_HOLD_SECONDS)
            finally:
                self._holding = False
        self._checked = True


class WorkerReplica(Replica):
    """A worker, or one rank of one."""

    _stopping = False

    async def __init__(  # type: ignore[misc]
        self, role: RoleName, settings: Settings, resources: Resources, generation: str
    ) -> None:
        """`role` is its pool's, and `settings` are those that the service began with."""
        with _starting() as (service, self._id):
            self._store = Store(service)
            self._updates = updates = UpdateStore(self._store, generation, settings)
            gang = await Gang.join(self._store)
            self._worker = gang.worker if gang else self._id
            # Already, so that a worker that is no longer wanted needn't finish its start.
            self._replacement = asyncio.create_task(self._exit_when_replaced())
            version = await updates.version_of(self._worker)
            try:
                self._settings = await updates.settings(version)
                await self._start(role, resources, gang, version)
            except Exception as error:
                if self._stopping:  # Serve has closed our thread pool, and ends the process next.
                    await asyncio.Future()
                cause = f"{self._worker} can't start: {one_line(error)}"
                await updates.set_once(f"failure/{version}", cause)
                raise

    async def __del__(self) -> None:
        self._stopping = True
        if hasattr(self, "_following"):
            await asyncio.wait([self._following])  # The first rank needs this one for its drain.
        if hasattr(self, "_server"):
            self._replacement.cancel()
            await self._server.drain(self._settings.drain_seconds)
            self._watchdog.cancel()
            await self._server.stop()

    async def _start(
        self, role: RoleName, resources: Resources, gang: Gang | None, version: int
    ) -> None:
        settings = self._settings
        resources = _on_this_node(resources, role, settings)
        os.environ.update(dict.fromkeys(THREAD_POOLS, str(resources.threads)))
        group, rank = divmod(gang.rank if gang else 0, settings.tensor_ranks(role))
        spec = WorkerSpec(
            worker_id=group_id(self._worker, group),
            ip=ray.util.get_node_ip_address(),
            secret=await self._store.secret(),
            resources=resources,
            group=group,
            version=version,
        )
        folder = await asyncio.to_thread(fetch_model, settings)
        if gang and rank:
            await self._follow(role, folder, spec, gang, rank)
        else:
            await self._serve(role, folder, spec, gang)

    async def _serve(
        self, role: RoleName, folder: Path, spec: WorkerSpec, gang: Gang | None
    ) -> None:
        # Imported here, so that the driver, the controller and the router load no model code.
        from baton.engine.executor import Rendezvous
        from baton.engine.lockstep import Hub, HubAddress
        from baton.worker.server import WorkerServer

        settings = self._settings
        rendezvous = hub = None
        if gang and (groups := settings.groups(role)) > 1:
            name = f"{gang.worker}.hub"
            if spec.group == 0:
                self._hub = Hub(spec.ip, spec.secret, groups)
                ports = [port for _, port in astuple(self._hub.address)]
                await gang.publish(name, ports, spec.ip, folder)
            addresses, folder = await gang.find(name, spec.ip, folder)
            hub = HubAddress(*addresses)
        if gang and settings.tensor_ranks(role) > 1:
            rendezvous = Rendezvous(spec.ip, spec.secret)
            await gang.publish(spec.worker_id, [rendezvous.address[1]], spec.ip, folder)
        classes = {name: pkgutil.resolve_name(path) for name, path in ROLES.items()}
        server = await WorkerServer.start(role, classes, folder, settings, spec, rendezvous, hub)
        self._watchdog = asyncio.create_task(watch(settings.hang_seconds, server.check_health))
        self._server = server
        entry = worker_entry(settings, self._updates.generation, server.address)
        await self._store.put(f"worker/{spec.worker_id}", entry)
        logger.info("Serving at %s, with %d CPU threads", server.address, spec.resources.threads)

    async def _follow(
        self, role: RoleName, folder: Path, spec: WorkerSpec, gang: Gang, rank: int
    ) -> None:
        from baton.worker.server import follow

        settings = self._settings
        (first,), folder = await gang.find(spec.worker_id, spec.ip, folder)
        work = functools.partial(follow, role, folder, settings, spec, rank, first)
        self._following = await gang.follow(work, settings.hang_seconds)
        self._replacement.cancel()  # It ends with its first rank now.
        threads = spec.resources.threads
        logger.info("Rank %d of %s, with %d CPU threads", gang.rank, gang.worker, threads)
        # Any other fault is the first rank's to find. It then ends, and Serve ends the gang.
        self._watchdog = asyncio.create_task(watch(settings.hang_seconds))

    async def _exit_when_replaced(self) -> None:
        when = None
        while when != "now":
            await asyncio.sleep(REPLACE_POLL_SECONDS)
            with contextlib.suppress(ray.exceptions.RayError):
                when = await self._store.get(f"replace/{self._worker}")
        if hasattr(self, "_server"):
            await self._server.drain(self._settings.drain_seconds)
        os._exit(0)  # Serve can't be asked to remove one replica, but it replaces one that ends.


class RouterReplica(Replica):
    async def __init__(self, settings: Settings, generation: str, *_roles: object) -> None:  # type: ignore[misc]
        """The roles are arguments only because Serve deploys what its entry point depends on."""
        with _starting() as (service, router_id):
            store = Store(service)
            updates = UpdateStore(store, generation, settings)
            update = await updates.latest()
            version = min(update.open, default=update.version)
            settings = await with_keys(await updates.settings(version), store, generation)
            folder = await asyncio.to_thread(fetch_tokenizer, settings)
            key = await update_key(settings, store, generation)

            # Imported here, so that the driver and the workers load none of the router.
            from deploy.control.manager import Manager
            from deploy.control.report import service_metrics
            from deploy.control.routes import control_routes
            from router.server import Router

            router = Router(folder, settings, await store.secret(), version, key)
            manager = Manager(service, router_id, router, updates)
            router.admin_routes += control_routes(manager)
            router.pipeline.metrics.collectors.append(
                lambda: service_metrics(manager.latest, router.fleet, manager.flips)
            )
            await router.start()
        self._router, self._manager, self._generation = router, manager, generation
        self._watchdog = asyncio.create_task(watch(ROUTER_HANG_SECONDS))
        self._managing = asyncio.create_task(manager.run())

    async def __del__(self) -> None:
        if hasattr(self, "_managing"):
            manager = self._manager
            deleting = delete_keys_if_ended(manager.controller, manager.store, self._generation)
            await asyncio.gather(manager.finish(), deleting)
            self._managing.cancel()  # Only now, since its streams may need to find new workers.
            await self._router.stop()


def _on_this_node(resources: Resources, role: RoleName, settings: Settings) -> Resources:
    nodes = {node["NodeID"]: node for node in ray.nodes() if node["Alive"]}
    here = nodes[ray.get_runtime_context().get_node_id()]
    label = here["Labels"].get(ROLE_LABEL)
    alike = sum(node["Labels"].get(ROLE_LABEL) == label for node in nodes.values())
    cores = int(here["Resources"].get("CPU", 1))
    ranks = settings.most_ranks(role if label == role else None)
    resources = on_node(resources, ranks, alike, cores, gang=settings.ranks(role))
    if resources.gpu is not None:
        visible = os.environ.get("CUDA_VISIBLE_DEVICES")
        return replace(resources, gpu=gpu_ordinal(ray.get_gpu_ids()[0], visible))
    return resources if has_gangs(settings) else replace(resources, cores=cores)


@contextlib.contextmanager
def _starting() -> Iterator[tuple[str, str]]:
    """Prepare this process, and give its service's name and its own.

    Any failure to start becomes one line for the driver to find.
    """
    context = serve.get_replica_context()
    name = replica_name(context.deployment, context.replica_tag)
    configure_logs(name)
    confine_serve_port()
    keep_from_cleaners()
    node = ray.util.get_node_ip_address()
    where = "" if node == "127.0.0.1" else f"On {node}, {name} can't start: "
    try:
        yield context.app_name, name
    except SetupError as error:
        raise SetupError(f"{where}{error}") from error
    except Exception as error:
        prefix = where or f"{name} failed to start: "
        raise SetupError(prefix + describe(error)) from error
