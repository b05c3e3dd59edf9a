"""The gRPC server: baton.v1.Inference, with health checks and reflection."""

import asyncio
import contextlib
from collections.abc import Awaitable, Callable
from typing import Any

import grpc
from google.protobuf.message import Message
from grpc.aio import ServicerContext as Context
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.v1 import inference_pb2 as pb
from router.api.access import Certificate, check_key
from router.api.grpc_messages import decode, read_generate, read_tokenize, write_delta
from router.pipeline import Pipeline, new_request_id, offload
from router.protocol.errors import RequestError, Unauthenticated, for_client
from router.protocol.schema import MAX_REQUEST_BYTES

Method = Callable[[bytes, Context, str], Awaitable[Message | None]]

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_OPTIONS = [
    # By default a second server would share the port without a word, and get half the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
]


class GrpcServer(grpc.aio.ServerInterceptor):
    def __init__(self, pipeline: Pipeline) -> None:
        self._pipeline = pipeline
        self._key = pipeline.fleet.settings.api_key
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS, interceptors=[self] if self._key else [])
        streamed, unary = grpc.unary_stream_rpc_method_handler, grpc.unary_unary_rpc_method_handler
        methods = {
            "Generate": self._handler(streamed, self._generate),
            "Tokenize": self._handler(unary, self._tokenize),
            "Detokenize": self._handler(unary, self._detokenize),
            "GetModel": self._handler(unary, self._get_model),
        }
        service = grpc.method_handlers_generic_handler(SERVICE, methods)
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
        self._watcher = asyncio.create_task(self._publish_health())  # It runs before any call.
        await self._server.start()

    async def stop(self, grace_seconds: float) -> None:
        self._watcher.cancel()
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

            return self._handler(grpc.stream_stream_rpc_method_handler, refuse)
        return await proceed(call)

    async def _publish_health(self) -> None:
        fleet = self._pipeline.fleet
        states = health_pb2.HealthCheckResponse
        while True:
            changed = fleet.changed
            for name in ("", SERVICE):
                await self._health.set(name, states.SERVING if fleet.ready else states.NOT_SERVING)
            await changed.wait()

    def _handler(self, kind: Any, method: Method) -> grpc.RpcMethodHandler:
        async def handle(body: bytes, context: Context) -> Message | None:
            request_id = new_request_id()
            context.set_trailing_metadata([("x-request-id", request_id)])
            try:
                return await method(body, context, request_id)
            except grpc.aio.InternalError:
                # The client left during a write. gRPC cancels this task next, but would log first.
                raise asyncio.CancelledError from None
            except Exception as cause:
                error = for_client(cause, request_id)
            self._pipeline.metrics.failures[error.http_status] += 1
            await context.abort(error.grpc_status, str(error))
            return None

        # Requests arrive as bytes: gRPC would answer a malformed one with a logged traceback.
        return kind(handle, response_serializer=lambda message: message.SerializeToString())

    async def _generate(self, body: bytes, context: Context, request_id: str) -> None:
        request = await offload(len(body) // 50, read_generate, body)
        async with contextlib.aclosing(self._pipeline.generate(request, request_id)) as deltas:
            async for delta in deltas:
                if delta.echo:
                    await context.write(await offload(len(delta.echo.tokens), write_delta, delta))
                else:
                    await context.write(write_delta(delta))

    async def _tokenize(self, body: bytes, *_: object) -> pb.TokenizeResponse:
        prompt, special = await offload(len(body) // 50, read_tokenize, body)
        return pb.TokenizeResponse(token_ids=await self._pipeline.tokenize(prompt, special))

    async def _detokenize(self, body: bytes, *_: object) -> pb.DetokenizeResponse:
        tokens = (await offload(len(body) // 50, decode, pb.DetokenizeRequest, body)).token_ids
        return pb.DetokenizeResponse(text=await self._pipeline.detokenize(tokens, "token_ids"))

    async def _get_model(self, body: bytes, *_: object) -> pb.Model:
        decode(pb.GetModelRequest, body)
        pipeline = self._pipeline
        limits = pipeline.limits._asdict() if pipeline.limits else {}
        return pb.Model(name=pipeline.model_name, **limits, **pipeline.tokenizer.describe())
