"""The gRPC server: baton.v1.Inference, with health checks and reflection."""

import asyncio
import contextlib
import math
from collections.abc import Awaitable, Callable
from functools import partial
from typing import Any, TypeVar

import grpc
from google.protobuf.message import Message
from grpc.aio import ServicerContext as Context
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.v1 import inference_pb2 as pb
from router.api.access import Certificate, check_key
from router.api.arrivals import grpc_record
from router.api.grpc_backlog import MANY_STREAMS, favour_backlog
from router.api.grpc_messages import decode, read_generate, read_tokenize, write_delta
from router.pipeline import Pipeline, new_request_id, offload
from router.protocol.errors import (
    InvalidRequest,
    Overloaded,
    RequestError,
    TooSlow,
    Unauthenticated,
    for_client,
)
from router.protocol.schema import MAX_REQUEST_BYTES

T = TypeVar("T")
Method = Callable[[Context, str], Awaitable[Message | None]]

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_PENDING_CALLS = 2**20
_SLOW_READ_SECONDS = 1.0
_SLOW_READ_BYTES = MAX_REQUEST_BYTES // 8
"""gRPC tells a message's size only when it is whole. One that takes long counts as this."""


def _options(keep_alive_seconds: float) -> list[tuple[str, int]]:
    patience_ms = math.ceil(1000 * keep_alive_seconds)
    return [
        # By default a second server would share the port without a word, and get half the calls.
        ("grpc.so_reuseport", 0),
        ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
        # Past these, gRPC cancels calls that we haven't seen yet, and gives no reason.
        ("grpc.server.max_pending_requests", _PENDING_CALLS),
        ("grpc.server.max_pending_requests_hard_limit", _PENDING_CALLS),
        ("grpc.server_max_unrequested_time_in_server", _PENDING_CALLS),
        # Clients may ping as often as they like.
        ("grpc.keepalive_permit_without_calls", 1),
        ("grpc.http2.max_ping_strikes", 0),
        # Our own pings keep proxies from cutting a connection, and find one whose client is gone.
        ("grpc.keepalive_time_ms", math.ceil(patience_ms / 5)),
        ("grpc.keepalive_timeout_ms", patience_ms),
        ("grpc.http2.ping_timeout_ms", patience_ms),
        ("grpc.http2.max_pings_without_data", 0),
        ("grpc.server_handshake_timeout_ms", patience_ms),
    ]


class GrpcServer(grpc.aio.ServerInterceptor):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._key = pipeline.fleet.settings.api_key
        self._called = asyncio.Event()
        self._health = health.aio.HealthServicer()
        options = _options(pipeline.fleet.settings.keep_alive_seconds)
        self._server = grpc.aio.server(options=options, interceptors=[self] if self._key else [])
        # Each takes one request. Declared as a stream, it is read only when we ask for it.
        streamed = grpc.stream_stream_rpc_method_handler
        unary = grpc.stream_unary_rpc_method_handler
        methods: dict[str, tuple[Any, Method]] = {
            "Generate": (streamed, self._generate),
            "Tokenize": (unary, self._tokenize),
            "Detokenize": (unary, self._detokenize),
            "GetModel": (unary, self._get_model),
        }
        handlers = {name: self._handler(f"/{SERVICE}/{name}", *methods[name]) for name in methods}
        service = grpc.method_handlers_generic_handler(SERVICE, handlers)
        self._server.add_generic_rpc_handlers([service])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def start(self, address: str, certificate: Certificate | None) -> None:
        if certificate is None:
            self._server.add_insecure_port(address)
        else:
            pairs = [(certificate.key, certificate.chain)]
            self._server.add_secure_port(address, grpc.ssl_server_credentials(pairs))
        # These run before any call.
        jobs = (
            self._publish_health(),
            favour_backlog(self._called, self._pipeline.fleet.links_flow),
        )
        self._tasks = [asyncio.create_task(job) for job in jobs]
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        for task in self._tasks:
            task.cancel()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)

    async def intercept_service(self, proceed: Any, call: grpc.HandlerCallDetails) -> Any:
        """Asks for the key in every call but a health check, before the request is read."""
        try:
            if not call.method.startswith(f"/{health.SERVICE_NAME}/"):
                given = dict(call.invocation_metadata).get("authorization", "")
                check_key(self._key, given.encode())
        except Unauthenticated as error:

            async def refuse(*_: object, error: RequestError = error) -> None:
                raise error

            return self._handler(call.method, grpc.stream_stream_rpc_method_handler, refuse)
        return await proceed(call)

    async def _publish_health(self) -> None:
        fleet = self._pipeline.fleet
        states = health_pb2.HealthCheckResponse
        while True:
            changed = fleet.changed
            for name in ("", SERVICE):
                await self._health.set(name, states.SERVING if fleet.ready else states.NOT_SERVING)
            await changed.wait()

    def _handler(self, path: str, kind: Any, method: Method) -> grpc.RpcMethodHandler:
        async def handle(_: object, context: Context) -> Message | None:
            request_id = new_request_id()
            record = self._pipeline.log.begin(grpc_record(request_id, path, context))
            try:
                context.set_trailing_metadata(record.id_headers)
                reply = await method(context, request_id)
                record.sent_status = 200
                return reply
            except grpc.aio.InternalError:
                # The client left during a write. gRPC cancels this task next, but would log first.
                raise asyncio.CancelledError from None
            except Exception as cause:
                record.error = error = for_client(cause, request_id)
            finally:
                self._pipeline.queue.release(request_id)
                self._pipeline.log.end(record)
            self._pipeline.metrics.failures[error.http_status] += 1
            await context.abort(error.grpc_status, str(error))
            return None

        # Requests arrive as bytes: gRPC would answer a malformed one with a logged traceback.
        return kind(handle, response_serializer=lambda message: message.SerializeToString())

    async def _read(self, context: Context, request_id: str) -> bytes:
        budget = self._pipeline.queue.bytes
        seconds = self._pipeline.fleet.settings.keep_alive_seconds
        refusal: RequestError = TooSlow("request", f"didn't arrive within {seconds:g} seconds")

        def count_as_slow() -> None:
            nonlocal refusal
            try:
                budget.hold(_SLOW_READ_BYTES, request_id)
            except Overloaded as error:
                refusal = error
                if not deadline.expired():
                    deadline.reschedule(0)

        timer = asyncio.get_running_loop().call_later(_SLOW_READ_SECONDS, count_as_slow)
        try:
            async with asyncio.timeout(seconds) as deadline:
                body = await context.read()
        except TimeoutError:
            raise refusal from None
        finally:
            timer.cancel()
        if body is grpc.aio.EOF:
            raise InvalidRequest("request", "is missing")
        budget.hold(len(body), request_id)
        return body

    async def _parse(self, context: Context, request_id: str, reader: Callable[[bytes], T]) -> T:
        body = await self._read(context, request_id)
        return await offload(len(body) // 50, reader, body)

    async def _generate(self, context: Context, request_id: str) -> None:
        pipeline = self._pipeline
        if pipeline.fleet.open_requests >= MANY_STREAMS:
            self._called.set()
        pipeline.queue.choices.check(1)
        request = await self._parse(context, request_id, read_generate)
        assets = await pipeline.assets_for(request, request_id)
        async with contextlib.aclosing(pipeline.generate(request, request_id, assets)) as deltas:
            async for delta in deltas:
                if delta.echo:
                    await context.write(await offload(len(delta.echo.tokens), write_delta, delta))
                else:
                    await context.write(write_delta(delta))

    async def _tokenize(self, context: Context, request_id: str) -> pb.TokenizeResponse:
        prompt, special = await self._parse(context, request_id, read_tokenize)
        return pb.TokenizeResponse(token_ids=await self._pipeline.tokenize(prompt, special))

    async def _detokenize(self, context: Context, request_id: str) -> pb.DetokenizeResponse:
        request = await self._parse(context, request_id, partial(decode, pb.DetokenizeRequest))
        text = await self._pipeline.detokenize(request.token_ids, "token_ids")
        return pb.DetokenizeResponse(text=text)

    async def _get_model(self, context: Context, request_id: str) -> pb.Model:
        await self._parse(context, request_id, partial(decode, pb.GetModelRequest))
        pipeline = self._pipeline
        limits = pipeline.limits._asdict() if pipeline.limits else {}
        return pb.Model(name=pipeline.model_name, **limits, **pipeline.tokenizer.describe())
