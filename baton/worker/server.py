"""One worker, put together: an engine, a step loop, a role and a gRPC server."""

import asyncio
import gc
import logging
from pathlib import Path

import grpc

from baton.engine.engine import Engine
from baton.settings import Settings
from baton.v1 import worker_pb2_grpc
from baton.worker.loop import StepLoop
from baton.worker.preflight import Seat, engine_config
from baton.worker.role import Role
from baton.worker.service import WorkerService

__all__ = ["Seat", "WorkerServer"]

logger = logging.getLogger(__name__)
_OPTIONS = [("grpc.so_reuseport", 0), ("grpc.max_receive_message_length", -1)]


class WorkerServer:
    def __init__(self, role: Role, server: grpc.aio.Server) -> None:
        self.role, self.address = role, role.address
        self._server = server
        self._stepping = asyncio.create_task(self._step())

    @classmethod
    async def start(
        cls, role_class: type[Role], folder: Path, settings: Settings, seat: Seat
    ) -> "WorkerServer":
        server = grpc.aio.server(options=_OPTIONS)
        address = f"{seat.ip}:{server.add_insecure_port(f'{seat.ip}:0')}"

        def load() -> Role:
            engine = Engine(folder, engine_config(settings, role_class.name, seat))
            engine.warm_up()
            own_settings = settings.for_role(role_class.name)
            return role_class(StepLoop(engine), own_settings, seat.worker_id, address)

        role = await asyncio.to_thread(load)
        # A full collection would otherwise walk all of torch's objects in the middle of a stream.
        gc.freeze()
        worker_pb2_grpc.add_WorkerServicer_to_server(WorkerService(role, seat.ip), server)
        await server.start()
        return cls(role, server)

    def check_health(self) -> None:
        if self._stepping.done():
            raise RuntimeError(f"the step loop of {self.role.worker_id} has stopped")

    async def stop(self) -> None:
        await self._server.stop(grace=None)
        self._stepping.cancel()
        await asyncio.gather(self._stepping, return_exceptions=True)
        await self.role.close()
        await asyncio.to_thread(self.role.loop.engine.close)

    async def _step(self) -> None:
        try:
            await self.role.loop.run(self.role.operate, self.role.deliver)
        except Exception:
            # The cache can't be trusted now. Closing the links tells the routers at once.
            logger.exception("%s failed in a step", self.role.worker_id)
            await self._server.stop(grace=None)
