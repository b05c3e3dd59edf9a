"""The gRPC front door: baton.v1.Inference, with health checks and reflection."""

import asyncio
import contextlib

import grpc
from google.protobuf.message import DecodeError
from google.protobuf.message import Message as Proto
from google.protobuf.unknown_fields import UnknownFieldSet
from grpc_health.v1 import health, health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha import reflection

from baton.v1 import inference_pb2 as pb
from router.errors import InvalidRequest, RequestError
from router.fleet import Fleet
from router.pipeline import Pipeline, new_request_id
from router.request import (
    MAX_REQUEST_BYTES,
    CandidateCount,
    Chat,
    Delta,
    Message,
    Prompt,
    Request,
    Sampling,
    Schema,
)

SERVICE = pb.DESCRIPTOR.services_by_name["Inference"].full_name
_OPTIONS = [
    # By default a second server would share the port without a word, and get half the calls.
    ("grpc.so_reuseport", 0),
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
]
_REASONS = {"stop": pb.FINISH_REASON_STOP, "length": pb.FINISH_REASON_LENGTH}


class GrpcDoor:
    def __init__(self, pipeline: Pipeline, fleet: Fleet) -> None:
        self._pipeline = pipeline
        self._fleet = fleet
        self._health = health.aio.HealthServicer()
        self._server = grpc.aio.server(options=_OPTIONS)
        # Requests arrive as bytes: gRPC would answer a malformed one with a logged traceback.
        generate = grpc.unary_stream_rpc_method_handler(
            self._generate, response_serializer=pb.GenerateResponse.SerializeToString
        )
        service = grpc.method_handlers_generic_handler(SERVICE, {"Generate": generate})
        self._server.add_generic_rpc_handlers([service])
        health_pb2_grpc.add_HealthServicer_to_server(self._health, self._server)
        names = [SERVICE, health.SERVICE_NAME, reflection.SERVICE_NAME]
        reflection.enable_server_reflection(names, self._server)

    async def start(self, address: str) -> None:
        self._server.add_insecure_port(address)
        await self._publish_health()
        await self._server.start()
        self._watcher = asyncio.create_task(self._watch_fleet())

    async def stop(self, grace_seconds: float) -> None:
        self._watcher.cancel()
        await self._health.enter_graceful_shutdown()
        await self._server.stop(grace_seconds)

    async def _watch_fleet(self) -> None:
        while await self._fleet.changed.wait():
            self._fleet.changed.clear()
            await self._publish_health()

    async def _publish_health(self) -> None:
        states = health_pb2.HealthCheckResponse
        for name in ("", SERVICE):
            await self._health.set(
                name, states.SERVING if self._fleet.ready else states.NOT_SERVING
            )

    async def _generate(self, body: bytes, context: grpc.aio.ServicerContext) -> None:
        try:
            deltas = self._pipeline.generate(_parse(body), new_request_id())
            async with contextlib.aclosing(deltas):
                async for delta in deltas:
                    await context.write(_response(delta))
        except RequestError as error:
            await context.abort(error.grpc_status, str(error))
        except grpc.aio.InternalError:
            # The client left during a write. gRPC cancels this task next, but would log first.
            raise asyncio.CancelledError from None


class _Sampling(Sampling):
    logprobs: CandidateCount | None = None


class _Fields(Schema):
    """The parts of a request that protobuf's types don't check."""

    sampling: _Sampling
    messages: list[Message]


def _parse(body: bytes) -> Request:
    try:
        message = pb.GenerateRequest.FromString(body)
    except DecodeError:
        raise InvalidRequest("request", "isn't a valid GenerateRequest") from None
    given = _known_fields(message, "request")
    fields = _Fields.parse(
        {
            "sampling": _known_fields(message.sampling, "sampling")
            | {"stop": list(message.sampling.stop)},
            "messages": [
                {"content": ""} | _known_fields(turn, "messages") for turn in message.messages
            ],
        }
    )
    prompts: dict[str, Prompt] = {
        "prompt": message.prompt,
        "token_ids": message.token_ids,
        "messages": Chat(fields.messages),
    }
    names = prompts.keys() & given
    if len(names) != 1:
        raise InvalidRequest("prompt", "give exactly one of prompt, token_ids and messages")
    (name,) = names
    sampling = fields.sampling
    return Request(
        message.model, prompts[name], name, sampling, sampling.logprobs, "sampling.max_tokens"
    )


def _known_fields(message: Proto, name: str) -> dict[str, object]:
    if unknown := UnknownFieldSet(message):
        raise InvalidRequest(name, f"field number {unknown[0].field_number} isn't supported")
    return {field.name: value for field, value in message.ListFields()}


def _response(delta: Delta) -> pb.GenerateResponse:
    response = pb.GenerateResponse(text=delta.text, token_ids=delta.token_ids)
    for entry in delta.logprobs:
        top = response.logprobs.add(logprob=entry.logprob).top
        for token, logprob in zip(entry.top_token_ids, entry.top_logprobs, strict=True):
            top.add(token_id=token, logprob=logprob)
    if delta.finish_reason:
        response.finish_reason = _REASONS[delta.finish_reason]
        response.usage.prompt_tokens = delta.prompt_tokens
        response.usage.completion_tokens = delta.completion_tokens
    return response
