"""The HTTP server: each dialect's route, the tokenizer's routes, health and metrics."""

import asyncio
import contextlib
import socket
import time
from collections.abc import AsyncIterator, Awaitable, Sequence
from typing import TypeVar

import uvicorn
from prometheus_client import CONTENT_TYPE_PLAIN_0_0_4
from starlette.exceptions import HTTPException
from starlette.requests import ClientDisconnect, Request
from starlette.responses import HTMLResponse, Response
from starlette.routing import Mount, Route, Router
from starlette.types import Message, Receive, Scope, Send

from router.api import openapi
from router.api.access import Certificate, HttpAccess
from router.api.arrivals import http_record
from router.api.dialects.base import BYTES_PER_SIZE, Dialect, Json, encode
from router.api.dialects.messages import error_response
from router.api.dialects.messages_body import MessagesBody
from router.api.http_connection import Connection, EventStream
from router.api.openai_replies import error_object
from router.api.openai_requests import Body, DetokenizeBody, TokenizeBody
from router.pipeline import Pipeline, new_request_id, offload
from router.protocol.errors import (
    InvalidRequest,
    RequestError,
    TooLarge,
    TooSlow,
    Unavailable,
    for_client,
)
from router.protocol.request import MAX_ANSWER_VALUES, Delta
from router.protocol.schema import MAX_REQUEST_BYTES

B = TypeVar("B", bound=Body)

_ERROR_HEADERS = {401: {"www-authenticate": "Bearer"}, 429: {"retry-after": "1"}}
_CHECKS_PER_KEEP_ALIVE = 10


class HttpServer:
    def __init__(self, pipeline: Pipeline, access: HttpAccess, admin: Sequence[Route]) -> None:
        self._pipeline, self._fleet = pipeline, pipeline.fleet
        self._access = access
        self._created = int(time.time())
        self._routes = Router(
            [
                *(
                    Route(path, _GenerationEndpoint(pipeline, dialect), methods=["POST"])
                    for path, dialect in openapi.DIALECTS.items()
                ),
                Route("/v1/messages/count_tokens", self._count_tokens, methods=["POST"]),
                Route("/v1/models", self._models),
                Route("/v1/models/", self._models),
                Route("/v1/models/{name:path}", self._model),
                Route("/tokenize", self._tokenize, methods=["POST"]),
                Route("/detokenize", self._detokenize, methods=["POST"]),
                Route("/tokenizer_info", self._tokenizer_info),
                Route("/health", self._health),
                Route("/-/healthz", self._healthz),
                Route("/metrics", self._metrics),
                Route("/version", lambda _: _json({"version": openapi.version()})),
                Route("/openapi.json", lambda _: _json(openapi.description())),
                Route("/docs", lambda _: HTMLResponse(openapi.page())),
                Mount("/admin", routes=admin),
            ]
        )

    def start(self, listener: socket.socket, certificate: Certificate | None) -> None:
        config = uvicorn.Config(
            self._access.with_cors(self._serve),
            interface="asgi3",
            lifespan="off",
            http=Connection,
            ws="none",
            proxy_headers=False,
            log_config=None,
            log_level="warning",
            access_log=False,
            timeout_keep_alive=self._fleet.settings.keep_alive_seconds,  # type: ignore[arg-type]
            ssl_context_factory=(lambda *_: certificate.context) if certificate else None,
        )
        self._server = _Server(config)
        self._serving = asyncio.create_task(self._server.serve([listener]))

    async def stop(self, grace_seconds: int) -> None:
        self._server.config.timeout_graceful_shutdown = grace_seconds
        self._server.should_exit = True
        await self._serving

    async def _serve(self, scope: Scope, receive: Receive, send: Send) -> None:
        """Every request passes here, so no route can lack the key or the shape of errors."""
        scope["app"] = self  # With one, Starlette raises its 404 and 405 instead of sending them.
        scope["request_id"] = request_id = new_request_id()
        record = self._pipeline.log.begin(http_record(request_id, scope))
        streaming = False

        def send_with_id(message: Message) -> Awaitable[None]:
            nonlocal streaming
            if not streaming:
                streaming, record.sent_status = True, message["status"]
                ids = [(name.encode(), value.encode()) for name, value in record.id_headers]
                message["headers"] = [*message["headers"], *ids]
            return send(message)

        try:
            self._access.check(scope["method"], scope["path"], dict(scope["headers"]))
            await self._routes(scope, receive, send_with_id)
        except ClientDisconnect:
            pass
        except HTTPException as refusal:
            await _refusal(scope, refusal)(scope, receive, send_with_id)
        except Exception as cause:
            record.error = error = for_client(cause, request_id)
            self._pipeline.metrics.failures[error.http_status] += 1
            if streaming:
                last = scope["dialect"].error_events(error)
                await send({"type": "http.response.body", "body": last})
            else:
                await _error(scope, error)(scope, receive, send_with_id)
        finally:
            self._pipeline.queue.release(request_id)
            self._pipeline.log.end(record)

    def _model_object(self, name: str) -> Json:
        limits = self._pipeline.limits
        return {
            "id": name,
            "object": "model",
            "created": self._created,
            "owned_by": "baton",
            "max_model_len": limits and limits.max_model_len,
        }

    async def _models(self, _: Request) -> Response:
        names = self._pipeline.assets.latest.names
        return _json({"object": "list", "data": [*map(self._model_object, names)]})

    async def _model(self, request: Request) -> Response:
        self._pipeline.check_model(name := request.path_params["name"])
        return _json(self._model_object(name))

    async def _tokenize(self, request: Request) -> Response:
        body = await _parse(await _read(request, self._pipeline), TokenizeBody)
        self._pipeline.check_model(body.model)
        special = body.add_special_tokens is not False
        tokens = await self._pipeline.tokenize(body.to_prompt(), special)
        limits = self._pipeline.limits
        context = limits and limits.max_model_len
        return _json({"tokens": tokens, "count": len(tokens), "max_model_len": context})

    async def _count_tokens(self, request: Request) -> Response:
        content = await _read(request, self._pipeline)
        body = await _parse(content, MessagesBody)
        self._pipeline.check_model(body.model)
        chat = await offload(len(content) // BYTES_PER_SIZE, body.to_chat)
        return _json({"input_tokens": len(await self._pipeline.tokenize(chat))})

    async def _detokenize(self, request: Request) -> Response:
        body = await _parse(await _read(request, self._pipeline), DetokenizeBody)
        self._pipeline.check_model(body.model)
        return _json({"prompt": await self._pipeline.detokenize(body.tokens, "tokens")})

    async def _tokenizer_info(self, _: Request) -> Response:
        return _json(self._pipeline.tokenizer.describe())

    async def _health(self, request: Request) -> Response:
        if self._fleet.ready:
            return _json({"status": "ok"})
        return _error(request.scope, Unavailable("waiting for workers"))

    async def _healthz(self, request: Request) -> Response:
        """KubeRay takes us for Serve's proxy, and its probes look for this word."""
        return Response("success") if self._fleet.ready else await self._health(request)

    async def _metrics(self, _: Request) -> Response:
        page = await self._pipeline.metrics.page()
        return Response(page, media_type=CONTENT_TYPE_PLAIN_0_0_4)


class _Server(uvicorn.Server):
    def capture_signals(self) -> contextlib.nullcontext[None]:  # type: ignore[override]
        """Signals belong to the process that hosts the router."""
        return contextlib.nullcontext()


class _GenerationEndpoint:
    """An ASGI endpoint that answers for only as long as its client stays, streamed or not."""

    def __init__(self, pipeline: Pipeline, dialect_class: type[Dialect]) -> None:
        self._pipeline, self._dialect_class = pipeline, dialect_class

    async def __call__(self, scope: Scope, receive: Receive, send: Send) -> None:
        scope["dialect"] = dialect = await self._accept(Request(scope, receive))
        events = EventStream(send) if dialect.stream else None
        answer = asyncio.create_task(self._answer(dialect, events, send))
        # With the body read, the next event is the end of the response or of the connection.
        tasks = [answer, asyncio.ensure_future(receive())]
        seconds = self._pipeline.fleet.settings.keep_alive_seconds / _CHECKS_PER_KEEP_ALIVE
        try:
            while True:
                await asyncio.wait(tasks, timeout=seconds, return_when=asyncio.FIRST_COMPLETED)
                if any(task.done() for task in tasks):
                    break
                if events:
                    await events.keep_alive()
        finally:
            for task in tasks:
                task.cancel()
        with contextlib.suppress(asyncio.CancelledError):
            await answer

    async def _accept(self, request: Request) -> Dialect:
        content = await _read(request, self._pipeline)
        self._pipeline.queue.choices.check(1)
        names = request.scope["request_id"], self._pipeline.model_name
        size = len(content) // BYTES_PER_SIZE
        return await offload(size, self._dialect_class.read, content, *names)

    async def _answer(self, dialect: Dialect, events: EventStream | None, send: Send) -> None:
        request = dialect.request
        assets = await self._pipeline.assets_for(request, dialect.request_id)
        dialect.model = assets.names[0]
        dialect.begin(assets.tokenizer)
        generation = self._pipeline.generate(request, dialect.request_id, assets)
        async with contextlib.aclosing(generation) as deltas:
            if events:
                await _stream(deltas, dialect, events)
                return
            whole = await _collect(deltas, request.logprobs or 0)
        pieces = await offload(len(whole) + sum(map(dialect.size, whole)), dialect.whole, whole)
        length = str(sum(map(len, pieces))).encode()
        headers = [(b"content-type", b"application/json"), (b"content-length", length)]
        await send({"type": "http.response.start", "status": 200, "headers": headers})
        for left, piece in zip(reversed(range(len(pieces))), pieces, strict=True):
            await send({"type": "http.response.body", "body": piece, "more_body": left > 0})


async def _collect(deltas: AsyncIterator[Delta], candidates: int) -> list[Delta]:
    whole, tokens = [], 0
    async for delta in deltas:
        whole.append(delta)
        tokens += len(delta.token_ids)
        if tokens * (1 + candidates) > MAX_ANSWER_VALUES:
            problem = f"is needed for an answer of over {MAX_ANSWER_VALUES} tokens and candidates"
            raise InvalidRequest("stream", problem)
    return whole


async def _read(request: Request, pipeline: Pipeline) -> bytes:
    too_large = TooLarge("body", f"is larger than {MAX_REQUEST_BYTES} bytes")
    if int(request.headers.get("content-length", 0)) > MAX_REQUEST_BYTES:
        raise too_large
    content = bytearray()
    seconds = pipeline.fleet.settings.keep_alive_seconds
    try:
        async with asyncio.timeout(seconds):
            async for piece in request.stream():
                content += piece
                if len(content) > MAX_REQUEST_BYTES:
                    raise too_large
                pipeline.queue.bytes.hold(len(content), request.scope["request_id"])
        return bytes(content)
    except TimeoutError:
        raise TooSlow("body", f"didn't arrive within {seconds:g} seconds") from None
    finally:
        content.clear()  # An error's traceback would keep it.


async def _parse(content: bytes, body_class: type[B]) -> B:
    return await offload(len(content) // BYTES_PER_SIZE, body_class.from_json, content)


async def _stream(deltas: AsyncIterator[Delta], dialect: Dialect, stream: EventStream) -> None:
    async for delta in deltas:
        size = dialect.size(delta)
        events = await offload(size, dialect.events, delta) if size else dialect.events(delta)
        if events:
            await stream.write(events, delta.last)


def _json(content: object, status: int = 200) -> Response:
    return Response(encode(content), status, _ERROR_HEADERS.get(status), "application/json")


def _is_anthropic(scope: Scope) -> bool:
    by_header = b"anthropic-version" in dict(scope["headers"])
    return by_header or scope["path"].startswith("/v1/messages")


def _error(scope: Scope, error: RequestError) -> Response:
    if _is_anthropic(scope):
        return _json(error_response(error, scope["request_id"]), error.http_status)
    return _json(error_object(error), error.http_status)


def _refusal(scope: Scope, refusal: HTTPException) -> Response:
    error = InvalidRequest(f"{scope['method']} {scope['path']}", refusal.detail)
    error.http_status = refusal.status_code
    if _is_anthropic(scope):
        content = error_response(error, scope["request_id"])
    else:
        content = error_object(error)
        content["error"] |= {"param": None, "code": None}
    response = _json(content, refusal.status_code)
    response.headers.update(refusal.headers or {})
    return response
