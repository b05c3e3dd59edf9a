"""One worker, put together: an engine, a step loop, a role and a gRPC server."""

import asyncio
import contextlib
import gc
import logging
from collections.abc import Mapping
from concurrent import futures
from pathlib import Path

import grpc

from baton.engine.engine import Engine
from baton.engine.executor import RankLost, Rendezvous, serve_rank
from baton.engine.lockstep import HubAddress, Lockstep
from baton.engine.rank import Rank
from baton.network import endpoint
from baton.settings import RoleName, Settings
from baton.v1 import worker_pb2 as pb
from baton.v1 import worker_pb2_grpc
from baton.vocabulary import vocabulary_hash
from baton.worker.flip import RoleSwitch
from baton.worker.loop import StepLoop
from baton.worker.role import Role, WorkerContext
from baton.worker.service import RequireSecret, WorkerService
from baton.worker.spec import WorkerSpec, engine_config
from baton.worker.watchdog import Stuck, watch, watch_groups, watch_ranks
from baton.worker.wire import HEARTBEAT_SECONDS

logger = logging.getLogger(__name__)
_OPTIONS = [
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", -1),
    # A router whose machine loses power closes no connection, and its requests would run on.
    ("grpc.keepalive_time_ms", 10_000),
    ("grpc.http2.max_pings_without_data", 0),
]


class WorkerServer:
    def __init__(self, switch: RoleSwitch, server: grpc.aio.Server) -> None:
        self.address = switch.role.context.address
        self._switch, self._server = switch, server
        self._fault: str | None = None
        self._arrivals_over = False
        self._stepping = asyncio.create_task(self._step())

    @classmethod
    async def start(
        cls,
        role: RoleName,
        classes: Mapping[RoleName, type[Role]],
        folder: Path,
        settings: Settings,
        spec: WorkerSpec,
        rendezvous: Rendezvous | None = None,
        hub: HubAddress | None = None,
    ) -> "WorkerServer":
        """Each attention group of a worker is served by itself, and keeps in step at `hub`."""
        server = grpc.aio.server(options=_OPTIONS, interceptors=[RequireSecret(spec.secret)])
        address = endpoint(spec.ip, server.add_insecure_port(endpoint(spec.ip, 0)))

        def load() -> Role:
            config = engine_config(settings, role, spec.resources, spec.group)
            tokenizer = vocabulary_hash(folder)
            lockstep = Lockstep(hub, spec.ip, spec.secret, spec.group) if hub else None
            engine = Engine(folder, config, rendezvous, lockstep)
            engine.warm_up()
            own_settings = settings.for_role(role)
            context = WorkerContext(
                spec.worker_id, address, folder, tokenizer, own_settings, spec.secret, spec.version
            )
            return classes[role](StepLoop(engine, settings.itl_slo_ms / 1000), context, None)

        switch = RoleSwitch(await asyncio.to_thread(load), classes)
        # A full collection would otherwise walk all of torch's objects in the middle of a stream.
        gc.freeze()
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(switch, spec.ip), server)
        await server.start()
        return cls(switch, server)

    @property
    def role(self) -> Role:
        return self._switch.role

    def status(self) -> pb.Status:
        return self.role.status()

    def check_health(self) -> None:
        if self._fault or self._stepping.done():
            worker = self.role.context.worker_id
            cause = self._fault or "it was shut down"
            raise RuntimeError(f"the step loop of {worker} has stopped: {cause}")

    async def drain(self, seconds: float) -> None:
        """Have the routers take their work elsewhere. Returns when none is left, or time is up."""
        self.role.draining = True
        self.role.announce_status()
        with contextlib.suppress(TimeoutError):
            async with asyncio.timeout(seconds):
                await asyncio.sleep(HEARTBEAT_SECONDS)  # For requests that are on their way.
                self._arrivals_over = True
                while not (self._fault or self._are_all_drained()):
                    await asyncio.sleep(0.05)

    def _is_drained(self) -> bool:
        return self._arrivals_over and not self.role.links

    def _are_all_drained(self) -> bool:
        """The other attention groups need this one's experts for as long as they have requests."""
        lockstep = self.role.loop.engine.lockstep
        others = lockstep.beats if lockstep and not lockstep.lost.done() else []
        return self._is_drained() and all(beat.drained for beat in others)

    async def stop(self) -> None:
        await self._server.stop(grace=None)
        self._stepping.cancel()
        await asyncio.gather(self._stepping, return_exceptions=True)
        await self.role.transfers.close()
        if not self._fault:  # A stuck step would never end.
            await asyncio.to_thread(self.role.loop.engine.close)

    async def _step(self) -> None:
        loop, context = self.role.loop, self.role.context
        executor = loop.engine.executor
        try:
            async with asyncio.TaskGroup() as tasks:
                tasks.create_task(loop.run(lambda: self.role))
                tasks.create_task(self._switch.run())
                tasks.create_task(
                    watch_ranks(executor, context.settings.hang_seconds, self._is_drained)
                )
                tasks.create_task(
                    watch_groups(loop.engine, context.settings.hang_seconds, self._is_drained)
                )
                tasks.create_task(watch(loop, context.settings.hang_seconds))
        except ExceptionGroup as errors:
            if loop.engine.model.mesh.size > 1:  # A collective may fail before its cause is known.
                await asyncio.to_thread(futures.wait, [executor.lost], HEARTBEAT_SECONDS)
            cause = executor.lost.exception() if executor.lost.done() else None
            error = cause if isinstance(cause, RankLost) else errors.exceptions[0]
            self._fault = str(error) if isinstance(error, Stuck | RankLost) else repr(error)
            trace = None if isinstance(error, Stuck | RankLost) else error
            logger.error("%s has failed: %s", context.worker_id, self._fault, exc_info=trace)
            # The cache can't be trusted now. Closing the links tells the routers at once.
            await self._server.stop(grace=None)
            executor.close()
            if loop.engine.lockstep:
                loop.engine.lockstep.close()


def follow(
    role: RoleName,
    folder: Path,
    settings: Settings,
    spec: WorkerSpec,
    rank: int,
    first: tuple[str, int],
) -> None:
    """Be a rank with no scheduler, until the worker ends. `first` is rank 0's `Rendezvous`."""
    config = engine_config(settings, role, spec.resources, spec.group)
    serve_rank(Rank(folder, config, rank, spec.ip), first, spec.secret)
