"""Streams completions and notes when each chunk arrives.

The client shares the server's cores, so a stream is parsed only once it has ended.
"""

import contextlib
import itertools
import json
import time
from collections.abc import AsyncIterator, Iterator
from dataclasses import dataclass, field
from typing import Any

import aiohttp

SILENCE_SECONDS = 600


class BenchmarkError(Exception):
    """The server didn't do the work that was asked for, so its times would mislead."""


@dataclass
class Stream:
    """One request and, once it is sent, its times in seconds of `perf_counter`."""

    prompt: list[int]
    output_tokens: int
    sent: float = 0.0
    reads: list[tuple[float, bytes]] = field(default_factory=list)
    chunks: list[float] = field(default_factory=list)
    usage: dict[str, Any] | None = None

    @property
    def first_token_seconds(self) -> float:
        return self.chunks[0] - self.sent

    def gaps(self, start: float = 0, end: float = float("inf")) -> list[float]:
        """The seconds between chunks, for each gap that overlaps the window."""
        return [b - a for a, b in itertools.pairwise(self.chunks) if b > start and a < end]

    def parse(self) -> None:
        for arrival, event in _events(self.reads):
            if "error" in event:
                raise BenchmarkError(f"The stream ended with {event['error']}")
            self.usage = event.get("usage") or self.usage
            # A chunk with no text can still be a token, but some servers end with an extra one.
            if event.get("choices") and len(self.chunks) < self.output_tokens:
                self.chunks.append(arrival)

    def verify(self) -> None:
        usage = self.usage or {}
        cached = (usage.get("prompt_tokens_details") or {}).get("cached_tokens") or 0
        found = usage.get("prompt_tokens"), usage.get("completion_tokens"), cached
        if found != (wanted := (len(self.prompt), self.output_tokens, 0)):
            hint = " A server that has seen these prompts needs another --seed." if cached else ""
            raise BenchmarkError(f"Prompt, output and cached tokens: {found}, not {wanted}.{hint}")


def _events(reads: list[tuple[float, bytes]]) -> Iterator[tuple[float, dict[str, Any]]]:
    rest = b""
    for arrival, data in reads:
        *lines, rest = (rest + data).split(b"\n")
        for line in lines:
            if line.startswith(b"data:") and (payload := line[5:].strip()) != b"[DONE]":
                yield arrival, json.loads(payload)


@dataclass(frozen=True)
class Client:
    session: aiohttp.ClientSession
    model: str

    async def send(self, stream: Stream) -> None:
        body = {
            "model": self.model,
            "prompt": stream.prompt,
            "max_tokens": stream.output_tokens,
            "temperature": 0,
            "ignore_eos": True,
            "stream": True,
            "stream_options": {"include_usage": True},
        }
        stream.sent = time.perf_counter()
        async with self.session.post("v1/completions", json=body) as response:
            if not response.ok:
                raise BenchmarkError(f"HTTP {response.status}: {await response.text()}")
            async for data in response.content.iter_any():
                stream.reads.append((time.perf_counter(), data))
        stream.parse()
        stream.verify()


@contextlib.asynccontextmanager
async def connect(url: str) -> AsyncIterator[Client]:
    async with aiohttp.ClientSession(
        url.rstrip("/").removesuffix("/v1") + "/",
        # A server may close an idle connection just as it is reused.
        connector=aiohttp.TCPConnector(force_close=True, limit=0),
        timeout=aiohttp.ClientTimeout(sock_read=SILENCE_SECONDS),
    ) as session:
        async with session.get("v1/models", raise_for_status=True) as response:
            model = (await response.json())["data"][0]["id"]
        yield Client(session, model)
