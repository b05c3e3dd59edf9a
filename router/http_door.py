"""The HTTP front door: OpenAI's API, health and metrics."""

import asyncio
import contextlib
import json
import socket
import time
from collections.abc import AsyncIterator

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.applications import Starlette
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import Response
from starlette.routing import Mount, Route
from starlette.types import Receive, Scope, Send

from router.errors import InvalidRequest, RequestError, Unavailable
from router.fleet import Fleet
from router.openai_replies import ChatReply, CompletionReply, Reply, error_object
from router.openai_requests import Body, ChatBody, CompletionBody
from router.pipeline import Pipeline, new_request_id
from router.request import MAX_REQUEST_BYTES, Delta

_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]
# ASCII only: some clients split an event stream at U+2028 and its kin.
_encode = json.JSONEncoder(separators=(",", ":")).encode


class HttpDoor:
    def __init__(self, pipeline: Pipeline, fleet: Fleet, admin: list[Route]) -> None:
        self._pipeline = pipeline
        self._fleet = fleet
        self._created = int(time.time())
        completions = _Generation(pipeline, CompletionBody, CompletionReply)
        chat = _Generation(pipeline, ChatBody, ChatReply)
        routes = [
            Route("/v1/completions", completions, methods=["POST"]),
            Route("/v1/chat/completions", chat, methods=["POST"]),
            Route("/v1/models", self._models),
            Route("/health", self._health),
            Route("/metrics", self._metrics),
            Mount("/admin", routes=admin),
        ]
        config = uvicorn.Config(
            Starlette(routes=routes, exception_handlers={HTTPException: _refusal}),
            lifespan="off",
            ws="none",
            log_config=None,
            log_level="warning",
            access_log=False,
            # Longer than clients keep an idle connection, so none is closed under a new request.
            timeout_keep_alive=75,
        )
        self._server = _Server(config)

    def start(self, listener: socket.socket) -> None:
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def stop(self, grace_seconds: int) -> None:
        self._server.config.timeout_graceful_shutdown = grace_seconds
        self._server.should_exit = True
        await self._serving

    async def _models(self, _: Request) -> Response:
        model = {
            "id": self._pipeline.model_name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": self._fleet.limits()[0] if self._fleet.has("decode") else None,
        }
        return _json({"object": "list", "data": [model]})

    async def _health(self, _: Request) -> Response:
        if self._fleet.ready:
            return _json({"status": "ok"})
        return _error(Unavailable("waiting for workers"))

    async def _metrics(self, _: Request) -> Response:
        page = await self._pipeline.metrics.page(self._fleet)
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """Signals belong to the process that hosts the router."""
        return contextlib.nullcontext()


class _Generation:
    """An ASGI endpoint that answers for only as long as its client stays, streamed or not."""

    def __init__(self, pipeline: Pipeline, body: type[Body], reply: type[Reply]) -> None:
        self._pipeline = pipeline
        self._body_class = body
        self._reply_class = reply

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            content = await _read(Request(scope, receive))
        except ClientDisconnect:
            return
        async with asyncio.TaskGroup() as tasks:
            answer = tasks.create_task(self._answer(content, scope, receive, send))
            # With the body read, the next event is the end of the response or of the connection.
            await receive()
            answer.cancel()

    async def _answer(self, content: bytes, scope: Scope, receive: Receive, send: Send) -> None:
        try:
            body = self._body_class.from_json(content)
            request_id = new_request_id()
            reply = self._reply_class(body, request_id, self._pipeline)
            deltas = self._pipeline.generate(body.to_request(), request_id)
            async with contextlib.aclosing(deltas):
                if body.stream:
                    # The status waits for the first token, so that it can still tell of an error.
                    await _stream(await anext(deltas), deltas, reply, send)
                    return
                response = _json(reply.whole([delta async for delta in deltas]))
        except RequestError as error:
            response = _error(error)
        await response(scope, receive, send)


async def _read(request: Request) -> bytes:
    content = bytearray()
    async for piece in request.stream():
        content += piece
        if len(content) > MAX_REQUEST_BYTES:
            raise HTTPException(413, f"the body is larger than {MAX_REQUEST_BYTES} bytes")
    return bytes(content)


async def _stream(delta: Delta, rest: AsyncIterator[Delta], reply: Reply, send: Send) -> None:
    await send({"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS})
    try:
        while True:
            events = b"".join(map(_event, reply.chunks(delta)))
            if delta.finish_reason:
                break
            await send({"type": "http.response.body", "body": events, "more_body": True})
            delta = await anext(rest)
    except RequestError as error:
        events = _event(error_object(error))
    await send({"type": "http.response.body", "body": events + b"data: [DONE]\n\n"})


def _event(content: object) -> bytes:
    return f"data: {_encode(content)}\n\n".encode()


def _json(content: object, status: int = 200) -> Response:
    return Response(_encode(content), status, media_type="application/json")


def _error(error: RequestError) -> Response:
    return _json(error_object(error), error.http_status)


async def _refusal(request: Request, error: Exception) -> Response:
    assert isinstance(error, HTTPException)
    content = error_object(
        InvalidRequest(f"{request.method} {request.scope['path']}", error.detail)
    )
    content["error"] |= {"param": None, "code": None}
    response = _json(content, error.status_code)
    response.headers.update(error.headers or {})
    return response
