"""Requests, the two ways of sending them, and the check of their answers."""

import asyncio
import contextlib
import json
import random
import sys
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field
from pathlib import Path

import grpc

import baton
from tests.support.oracle import assert_exact

PATIENCE_SECONDS = 600
TOKENS = range(3, 1000)


@dataclass
class Request:
    prompt: list[int]
    count: int
    seed: int | None = None
    """Without one, it is greedy."""
    cancel_after: float | None = None
    tokens: list[int] = field(default_factory=list)
    logprobs: list[float] = field(default_factory=list)
    times: list[float] = field(default_factory=list)
    outcome: str = "running"

    def end(self) -> None:
        self.outcome = "finished" if len(self.tokens) == self.count else "wrong length"


def requests(rng: random.Random, long_prompt: int) -> Iterator[Request]:
    """A third share one of four openings, so that the cache and reverse transfers take part."""
    openings = [rng.choices(TOKENS, k=40) for _ in range(4)]
    while True:
        prompt = rng.choices(TOKENS, k=long_prompt if rng.random() < 0.005 else rng.randint(1, 70))
        yield Request(
            prompt=rng.choice(openings) + prompt[:30] if rng.random() < 1 / 3 else prompt,
            count=rng.randint(1, 40),
            seed=rng.choice([None, rng.getrandbits(32)]),
            cancel_after=rng.expovariate(10) if rng.random() < 0.1 else None,
        )


async def call(client: baton.AsyncClient, request: Request) -> None:
    stream = client.stream(
        request.prompt, max_tokens=request.count, seed=request.seed, logprobs=0,
        temperature=int(request.seed is not None), ignore_eos=True, timeout=PATIENCE_SECONDS,
    )  # fmt: skip
    try:
        async with asyncio.timeout(request.cancel_after), contextlib.aclosing(stream):
            async for piece in stream:
                request.tokens += piece.token_ids
                request.logprobs += [entry.logprob for entry in piece.logprobs]
                request.times.append(time.monotonic())
        request.end()
    except TimeoutError:
        request.outcome = "cancelled"
    except grpc.RpcError as error:
        full = error.code() == grpc.StatusCode.RESOURCE_EXHAUSTED and "waiting" in error.details()
        request.outcome = "refused" if full else f"{error.code().name}: {error.details()}"
        request.times.append(time.monotonic())


async def post(port: int, request: Request) -> None:
    """On a connection of its own, greedy, and not streamed."""
    fields = dict(temperature=0, logprobs=0, ignore_eos=True, return_token_ids=True)
    fields |= dict(prompt=request.prompt, max_tokens=request.count)
    try:
        status, body = await complete(port, json.dumps(fields).encode())
    except OSError as error:
        status, body = 0, repr(error).encode()
    request.times.append(time.monotonic())
    if status == 200:
        (choice,) = json.loads(body)["choices"]
        request.tokens, request.logprobs = choice["token_ids"], choice["logprobs"]["token_logprobs"]
        request.end()
    else:
        request.outcome = "refused" if status == 429 else body.decode()


async def complete(port: int, body: bytes) -> tuple[int, bytes]:
    # One address has too few ports for the largest bursts.
    source = f"127.0.0.{random.randint(1, 200)}", 0
    reader, writer = await asyncio.open_connection("127.0.0.1", port, local_addr=source)
    with contextlib.closing(writer):
        head = b"POST /v1/completions HTTP/1.0\r\nContent-Length: %d\r\n\r\n" % len(body)
        writer.write(head + body)
        reply = await asyncio.wait_for(reader.read(), PATIENCE_SECONDS)
    head, _, body = reply.partition(b"\r\n\r\n")
    return int(head[9:12] or 0), body


def model_of(request: Request, folders: Sequence[Path]) -> Path | None:
    """The model whose answer this is, from its first token to its last."""
    errors = []
    for folder in folders:
        try:
            greedy = request.seed is None
            assert_exact(folder, request.prompt, request.tokens, request.logprobs, greedy)
            return folder
        except AssertionError as error:
            errors.append(error)
    print(*errors, file=sys.stderr)
    return None
