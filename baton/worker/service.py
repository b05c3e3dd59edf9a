"""A worker's gRPC service, which routers and other workers call."""

import asyncio
import hashlib
import hmac
import json
import os
from collections.abc import AsyncIterator, Awaitable, Callable
from typing import Any, TypeAlias

import grpc
from prometheus_client import generate_latest

from baton.engine.sizing import window_of
from baton.scheduler.scheduler import Refused
from baton.v1 import worker_pb2 as pb
from baton.v1 import worker_pb2_grpc
from baton.worker.flip import RoleSwitch
from baton.worker.link import RouterLink
from baton.worker.messages import handoff_of
from baton.worker.metrics import WorkerMetrics
from baton.worker.pacing import paced
from baton.worker.role import Role, WrongRole
from baton.worker.wire import HEARTBEAT_SECONDS, SECRET_HEADER

Context: TypeAlias = grpc.aio.ServicerContext


class RequireSecret(grpc.aio.ServerInterceptor):
    def __init__(self, secret: str) -> None:
        if not secret:
            raise ValueError("a worker needs its cluster's secret")
        self._secret = secret.encode()

    async def intercept_service(
        self, proceed: Callable[[Any], Awaitable[Any]], call: grpc.HandlerCallDetails
    ) -> Any:
        given = str(dict(call.invocation_metadata).get(SECRET_HEADER, ""))
        if hmac.compare_digest(given.encode(), self._secret):
            return await proceed(call)

        async def refuse(_: object, context: Context) -> None:
            await context.abort(grpc.StatusCode.UNAUTHENTICATED, "this needs the cluster's secret")

        return grpc.stream_stream_rpc_method_handler(refuse)


class WorkerService(worker_pb2_grpc.WorkerServicer):
    def __init__(self, switch: RoleSwitch, node: str) -> None:
        self._switch, self._node = switch, node

    @property
    def _role(self) -> Role:
        return self._switch.role

    async def Describe(self, request: pb.Empty, context: Context) -> pb.Description:
        role, engine = self._role, self._role.loop.engine
        sizes, rows = engine.sizes, engine.config.max_rows
        window = window_of(engine.config, engine.model.layout)
        pages_in_window = window.most_pages(engine.config.width) if window else 0
        return pb.Description(
            id=role.context.worker_id,
            role=role.name,
            node=self._node,
            pid=os.getpid(),
            max_model_len=sizes.max_model_len,
            vocab_size=engine.model.vocab_size,
            page_size=engine.config.block_size,
            page_bytes=engine.model.layout.entry_bytes("kv"),
            slot_bytes=engine.model.layout.entry_bytes("state"),
            seats=min(rows, sizes.slots - 1) if sizes.slots else rows,
            pages=sizes.pages - 1,
            groups=engine.config.groups,
            window_pages=sizes.window_pages - 1,
            pages_in_window=pages_in_window,
            window_bytes=pages_in_window * engine.model.layout.entry_bytes("window"),
            identity=hashlib.sha256(json.dumps(engine.identity).encode()).hexdigest()[:12],
            tokenizer=role.context.tokenizer,
            version=role.context.version,
        )

    async def Exchange(self, messages: AsyncIterator[pb.Commands], context: Context) -> None:
        link = RouterLink()

        async def write() -> None:
            while True:
                await context.write(await link.next_message())

        async def beat() -> None:
            while True:
                link.send_status(self._role.status(link))
                await asyncio.sleep(HEARTBEAT_SECONDS)

        link.add_changes(self._role.loop.scheduler.cache_changes(everything=True))
        self._role.routers.add(link)
        tasks = [asyncio.create_task(job()) for job in (write, beat)]
        try:
            async for message in messages:
                async for command in paced(message.commands):
                    self._obey(command, link)
        finally:
            self._role.routers.remove(link)
            for task in tasks:
                task.cancel()
            for request_id in [key for key, owner in self._role.links.items() if owner is link]:
                self._role.abort(request_id)
            await asyncio.gather(*tasks, return_exceptions=True)

    async def Flip(self, request: pb.NextRole, context: Context) -> pb.Empty:
        self._switch.flip("prefill" if request.role == "prefill" else "decode")
        return pb.Empty()

    async def Scrape(self, request: pb.Empty, context: Context) -> pb.Metrics:
        return pb.Metrics(text=generate_latest(WorkerMetrics(self._role)).decode())

    async def Handshake(self, request: pb.Empty, context: Context) -> pb.Peer:
        return pb.Peer(metadata=self._role.transfers.metadata)

    async def Checksum(self, request: pb.Reading, context: Context) -> pb.Sum:
        checksum = self._role.transfers.checksum
        extent = handoff_of(request.handoff).extent
        return pb.Sum(value=await asyncio.to_thread(checksum, request.reader.metadata, extent))

    async def Renew(self, request: pb.Lease, context: Context) -> pb.LeaseOutcome:
        return pb.LeaseOutcome(held=self._role.transfers.leases.renew(request.id))

    async def Release(self, request: pb.Lease, context: Context) -> pb.LeaseOutcome:
        return pb.LeaseOutcome(held=self._role.transfers.leases.release(request.id))

    def _obey(self, command: pb.Command, link: RouterLink) -> None:
        role, request_id = self._role, command.request_id
        if command.HasField("abort"):
            if role.links.get(request_id) is link:
                role.abort(request_id)
            return
        try:
            role.command(command, link)
        except Refused as error:
            cause = pb.Failure.ROLE if isinstance(error, WrongRole) else pb.Failure.FINAL
            failure = pb.Failure(message=str(error), cause=cause)
            link.send(pb.Update(request_id=request_id, failure=failure))
