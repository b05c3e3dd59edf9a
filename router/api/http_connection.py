"""What keeps an HTTP connection from being held for ever, or from being cut while it waits."""

import asyncio
from typing import Any

from starlette.types import Send
from uvicorn.protocols.http.httptools_impl import HttpToolsProtocol

MAX_HEAD_BYTES = 2**20
_STREAM_HEADERS = [
    (b"content-type", b"text/event-stream; charset=utf-8"),
    (b"cache-control", b"no-cache"),
    (b"x-accel-buffering", b"no"),
]


class Connection(HttpToolsProtocol):
    """uvicorn's own timer stops at a request's first byte. This one runs until its headers end."""

    _timer: asyncio.TimerHandle | None = None
    _head_bytes: int | None = None
    """While a head is being read."""

    def connection_made(self, transport: Any) -> None:
        super().connection_made(transport)
        self._time(waiting=True)

    def data_received(self, data: bytes) -> None:
        super().data_received(data)
        if self._head_bytes is not None:
            self._head_bytes += len(data)
            if self._head_bytes > MAX_HEAD_BYTES and not self.transport.is_closing():
                self.send_400_response(f"The headers are larger than {MAX_HEAD_BYTES} bytes.")

    def on_message_begin(self) -> None:
        super().on_message_begin()
        self._head_bytes = 0

    def on_headers_complete(self) -> None:
        self._head_bytes = None
        self._time(waiting=False)
        super().on_headers_complete()

    def on_response_complete(self) -> None:
        super().on_response_complete()
        self._time(waiting=self.cycle.response_complete)  # If not, the next request has come.

    def connection_lost(self, exc: Exception | None) -> None:
        self._time(waiting=False)
        super().connection_lost(exc)

    def _time(self, waiting: bool) -> None:
        if self._timer:
            self._timer.cancel()
        if waiting:
            self._timer = self.loop.call_later(self.timeout_keep_alive, self.transport.close)


class EventStream:
    """Its status waits for the first thing to send, so that it can still tell of an error."""

    def __init__(self, send: Send) -> None:
        self._send = send
        self._started = False
        self._busy = False
        """A write is under way, or was the last."""
        self._silent = False

    async def write(self, events: bytes, last: bool = False) -> None:
        self._silent, self._busy = False, True
        if not self._started:
            self._started = True
            start = {"type": "http.response.start", "status": 200, "headers": _STREAM_HEADERS}
            await self._send(start)
        await self._send({"type": "http.response.body", "body": events, "more_body": not last})
        self._busy = last

    async def keep_alive(self) -> None:
        """Sends a comment if nothing was sent since the last call. Proxies cut a silent stream."""
        if self._silent and not self._busy:
            await self.write(b": waiting\n\n")
        self._silent = True
