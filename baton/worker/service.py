"""A worker's gRPC service, and the part of it that other workers call."""

import asyncio
import os
from collections.abc import AsyncIterator
from typing import Any, TypeAlias

import grpc
from prometheus_client import generate_latest

from baton.scheduler.scheduler import Refused
from baton.v1 import worker_pb2 as pb
from baton.v1 import worker_pb2_grpc
from baton.worker.metrics import WorkerMetrics
from baton.worker.role import Link, Role

Context: TypeAlias = grpc.aio.ServicerContext
_PEER_TIMEOUT_SECONDS = 10


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, role: Role, node: str) -> None:
        self._role, self._node = role, node

    async def Describe(self, request: pb.Empty, context: Context) -> pb.Description:
        role, engine = self._role, self._role.loop.engine
        return pb.Description(
            id=role.worker_id,
            role=role.name,
            node=self._node,
            pid=os.getpid(),
            max_model_len=engine.sizes.max_model_len,
            vocab_size=engine.model.vocab_size,
            page_size=engine.config.block_size,
            page_bytes=engine.model.layout.entry_bytes("kv"),
            slot_bytes=engine.model.layout.entry_bytes("state"),
        )

    async def Exchange(self, messages: AsyncIterator[pb.Commands], context: Context) -> None:
        link, role = Link(), self._role

        async def write() -> None:
            while True:
                await context.write(await link.next_message())

        writer = asyncio.create_task(write())
        try:
            async for message in messages:
                for command in message.commands:
                    self._obey(command, link)
        finally:
            writer.cancel()
            for request_id in [key for key, owner in role.links.items() if owner is link]:
                role.abort(request_id)
            await asyncio.gather(writer, return_exceptions=True)

    async def Scrape(self, request: pb.Empty, context: Context) -> pb.Metrics:
        return pb.Metrics(text=generate_latest(WorkerMetrics(self._role)).decode())

    async def Handshake(self, request: pb.Empty, context: Context) -> pb.Peer:
        if (card := self._role.handshake()) is None:
            await context.abort(grpc.StatusCode.FAILED_PRECONDITION, "this worker offers no cache")
        return pb.Peer(card=card)

    async def Release(self, request: pb.Lease, context: Context) -> pb.LeaseOutcome:
        return pb.LeaseOutcome(held=self._role.release(request.id))

    def _obey(self, command: pb.Command, link: Link) -> None:
        role, request_id = self._role, command.request_id
        if command.HasField("abort"):
            if role.links.get(request_id) is link:
                role.abort(request_id)
            return
        try:
            role.command(command, link)
        except Refused as error:
            link.send(pb.Update(request_id=request_id, failure=pb.Failure(message=str(error))))


class PeerClient:
    """Calls another worker. Raises ConnectionError if it doesn't answer."""

    def __init__(self, address: str) -> None:
        self._address = address
        self._channel = grpc.aio.insecure_channel(address, [("grpc.enable_http_proxy", 0)])
        self._stub = worker_pb2_grpc.WorkerStub(self._channel)

    async def handshake(self) -> bytes:
        return (await self._call(self._stub.Handshake, pb.Empty())).card

    async def release(self, lease_id: str) -> bool:
        return (await self._call(self._stub.Release, pb.Lease(id=lease_id))).held

    async def close(self) -> None:
        await self._channel.close()

    async def _call(self, method: Any, request: object) -> Any:
        try:
            return await method(request, timeout=_PEER_TIMEOUT_SECONDS)
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"{self._address} gave {error.code().name}") from error
