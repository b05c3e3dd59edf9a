"""The router's CPU time for each token and its memory for each stream, against bare `grpc.aio`.

Run `python -m benchmarks.router` from a checkout. Each server under test has a process of its own,
on uvloop as it would under Ray, and all of that process's threads are counted. This process plays
the decode worker and the clients, over real sockets: one gRPC channel, or an HTTP connection for
each stream. The requests are chats, and the answers English text in SmolLM2's tokens.

A step waits until every client has the last step's token, so no two tokens can share a write. It
also sweeps the CPU's caches, as a model's step would. The servers take turns.
"""

import argparse
import asyncio
import ctypes
import gc
import json
import multiprocessing
import os
import resource
import time
from collections.abc import AsyncIterator
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from pathlib import Path

import grpc
import numpy as np
import psutil
import uvloop

from baton.hub import fetch_tokenizer
from baton.settings import Settings
from baton.v1 import inference_pb2 as pb
from baton.v1 import inference_pb2_grpc, worker_pb2, worker_pb2_grpc
from baton.worker.wire import HEARTBEAT_SECONDS, open_channel
from benchmarks.spread import spread
from router.server import Router, tune_gc
from router.text.tokenizer import load_tokenizer
from tests.support.service import free_ports

MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"
PROTOCOLS = ("bare", "gRPC", "HTTP")
STEPS_A_TURN = {1: 40, 256: 12, 2560: 2}
STEP_SECONDS = 1 / 75
"""At least."""
SWEPT_BYTES = 64 * 2**20
OPENED_AT_ONCE = 128
TEXT = (Path(__file__).parents[1] / "docs/architecture.md").read_text()
CHAT = [{"role": "user", "content": TEXT[-500:]}]


def host(protocol: str, settings: Settings, worker_address: str, pipe: Connection) -> None:
    """A server's process. It answers "cpu" with its CPU time, and "step" with a bare step."""

    async def serve() -> None:
        bare = BareServer()
        router = Router(fetch_tokenizer(settings), settings, "secret")
        if protocol == "bare":
            await bare.start(settings.grpc_port)
        else:
            await router.start()
            await router.set_workers([worker_address])

        ctypes.CDLL(None).malloc_trim(0)  # Streams would otherwise fill what loading has freed.

        def obey() -> None:
            try:
                order = pipe.recv()
            except EOFError:
                os._exit(1)
            if order == "step":
                bare.step()
            else:
                pipe.send(time.process_time())

        asyncio.get_running_loop().add_reader(pipe, obey)
        await asyncio.Event().wait()

    uvloop.run(serve())


class BareServer(inference_pb2_grpc.InferenceServicer):
    """At each step, every stream writes the same ready-made message."""

    def __init__(self) -> None:
        self._stepped = asyncio.Event()

    async def start(self, port: int) -> None:
        self._server = grpc.aio.server()
        inference_pb2_grpc.add_InferenceServicer_to_server(self, self._server)
        self._server.add_insecure_port(f"127.0.0.1:{port}")
        await self._server.start()
        tune_gc()

    def step(self) -> None:
        stepped = self._stepped
        self._stepped = asyncio.Event()
        stepped.set()

    async def Generate(self, request: object, context: grpc.aio.ServicerContext) -> None:
        message = pb.GenerateResponse(text=" token", token_ids=[9624])
        while True:
            stepped = self._stepped
            await context.write(message)
            await stepped.wait()


class ScriptedWorker(worker_pb2_grpc.WorkerServicer):
    """A decode worker with no model. It gives a request a token at once, and one at each step."""

    def __init__(self, tokens: list[int]) -> None:
        self._tokens = tokens
        self._places = dict[str, int]()
        self._outbox = asyncio.Queue[worker_pb2.Updates]()
        self._server = grpc.aio.server()
        worker_pb2_grpc.add_WorkerServicer_to_server(self, self._server)
        self.address = f"127.0.0.1:{self._server.add_insecure_port('127.0.0.1:0')}"
        self.start, self.stop = self._server.start, self._server.stop

    def step(self, request_ids: list[str] | None = None) -> None:
        message = worker_pb2.Updates()
        for request_id in request_ids or self._places:
            self._places[request_id] = place = self._places.get(request_id, len(self._places)) + 1
            output = message.updates.add(request_id=request_id).output
            output.token_ids.append(self._tokens[place % len(self._tokens)])
        self._outbox.put_nowait(message)

    async def Describe(self, *_: object) -> worker_pb2.Description:
        sizes = dict(max_model_len=8192, vocab_size=49_152, page_size=16, page_bytes=368_640)
        sizes |= dict(seats=1024, pages=2**20)
        return worker_pb2.Description(id="scripted", role="decode", **sizes)

    async def Exchange(
        self, messages: AsyncIterator[worker_pb2.Commands], context: grpc.aio.ServicerContext
    ) -> None:
        async def admit() -> None:
            async for message in messages:
                if new := [c.request_id for c in message.commands if c.HasField("generate")]:
                    self.step(new)

        async def beat() -> None:
            while True:
                self._outbox.put_nowait(worker_pb2.Updates(status={}))
                await asyncio.sleep(HEARTBEAT_SECONDS)

        async with asyncio.TaskGroup() as tasks:
            tasks.create_task(admit())
            tasks.create_task(beat())
            while True:
                await context.write(await self._outbox.get())


@dataclass
class TokenCounter:
    tokens: int = 0
    messages: int = 0
    awaited: int = 0
    arrived: asyncio.Event = field(default_factory=asyncio.Event)

    def count(self, tokens: int) -> None:
        self.tokens, self.messages = self.tokens + tokens, self.messages + 1
        if self.tokens == self.awaited:
            self.arrived.set()

    async def expect(self, tokens: int) -> None:
        self.awaited += tokens
        self.arrived.clear()
        await asyncio.wait_for(self.arrived.wait(), 30)


class Subject:
    """One server, with its worker and its clients."""

    def __init__(self, protocol: str, streams: int, tokens: list[int]) -> None:
        self.protocol = protocol
        self.streams = streams
        self.counter = TokenCounter()
        self.microseconds: list[float] = []
        """Of CPU time for each token, turn by turn."""
        port, grpc_port = free_ports(2)
        self._settings = Settings(model=MODEL, prefill=0, port=port, grpc_port=grpc_port)
        self._worker = ScriptedWorker(tokens)
        self._readers = list[asyncio.Task[None]]()
        spawn = multiprocessing.get_context("spawn")
        self._pipe, theirs = spawn.Pipe()
        arguments = protocol, self._settings, self._worker.address, theirs
        self._process = spawn.Process(target=host, args=arguments, daemon=True)

    async def start(self) -> None:
        await self._worker.start()
        self._process.start()
        await self._cpu_seconds()
        self._channel = open_channel(f"127.0.0.1:{self._settings.grpc_port}")

    async def open_streams(self) -> None:
        """What only the first stream costs, such as compiling the template, isn't growth."""
        await self._open(1)
        self._first_bytes = psutil.Process(self._process.pid).memory_info().rss
        while left := self.streams - len(self._readers):
            await self._open(min(left, OPENED_AT_ONCE))

    @property
    def bytes_per_stream(self) -> float:
        growth = psutil.Process(self._process.pid).memory_info().rss - self._first_bytes
        return growth / (self.streams - 1)

    async def take_turn(self, swept: np.ndarray) -> None:
        steps = STEPS_A_TURN[self.streams]
        before = await self._cpu_seconds()
        for _ in range(steps):
            due = time.monotonic() + STEP_SECONDS
            if self.protocol == "bare":
                self._pipe.send("step")
            else:
                self._worker.step()
            await self.counter.expect(self.streams)
            swept.max()
            await asyncio.sleep(due - time.monotonic())
        self.microseconds.append(1e6 * (await self._cpu_seconds() - before) / steps / self.streams)

    async def stop(self) -> None:
        for reader in self._readers:
            reader.cancel()
        self._process.kill()
        await asyncio.gather(*self._readers, self._worker.stop(None), return_exceptions=True)

    async def _cpu_seconds(self) -> float:
        self._pipe.send("cpu")
        return await asyncio.to_thread(self._pipe.recv)

    async def _open(self, count: int) -> None:
        read = self._read_http if self.protocol == "HTTP" else self._read_grpc
        self._readers += [asyncio.create_task(read()) for _ in range(count)]
        await self.counter.expect(count)

    async def _read_grpc(self) -> None:
        stub = inference_pb2_grpc.InferenceStub(self._channel)
        async for response in stub.Generate(pb.GenerateRequest(messages=CHAT)):
            self.counter.count(len(response.token_ids))

    async def _read_http(self) -> None:
        body = json.dumps(dict(messages=CHAT, stream=True, return_token_ids=True))
        head = f"POST /v1/chat/completions HTTP/1.1\r\nHost: baton\r\nContent-Length: {len(body)}"
        reader, writer = await asyncio.open_connection("127.0.0.1", self._settings.port)
        writer.write(f"{head}\r\n\r\n{body}".encode())
        async for line in reader:
            if line.startswith(b"data: "):
                self.counter.count(len(json.loads(line[6:])["choices"][0]["token_ids"]))


def report(subjects: dict[tuple[str, int], Subject]) -> None:
    def ratio(over: tuple[str, int], under: tuple[str, int]) -> str:
        pairs = zip(subjects[over].microseconds, subjects[under].microseconds, strict=True)
        return spread([a / b for a, b in pairs], 2)

    print(f"{'Streams':>7}  {'Server':<8}{'CPU us a token':<24}Tokens a message  KiB a stream")
    for (protocol, streams), subject in subjects.items():
        cost = spread(subject.microseconds, 0)
        sharing = subject.counter.tokens / subject.counter.messages
        memory = f"{subject.bytes_per_stream / 1024:.0f}" if streams > 1 else ""
        print(f"{streams:>7}  {protocol:<8}{cost:<24}{sharing:<18.2f}{memory}")
    counts = sorted({streams for _, streams in subjects})
    for streams in counts:
        bare, over_grpc, over_http = ((protocol, streams) for protocol in PROTOCOLS)
        print(
            f"At {streams}: gRPC over bare {ratio(over_grpc, bare)}, "
            f"HTTP over gRPC {ratio(over_http, over_grpc)}"
        )
    if not {256, 2560} <= set(counts):
        return
    for protocol in PROTOCOLS:
        print(
            f"{protocol} at 2560 over {protocol} at 256: {ratio((protocol, 2560), (protocol, 256))}"
        )


async def measure(counts: list[int], turns: int) -> None:
    tokens = load_tokenizer(fetch_tokenizer(Settings(model=MODEL))).encode(TEXT)
    subjects = {
        (protocol, count): Subject(protocol, count, tokens)
        for count in counts
        for protocol in PROTOCOLS
    }
    swept = np.ones(SWEPT_BYTES // 8, np.int64)
    try:
        await asyncio.gather(*(subject.start() for subject in subjects.values()))
        for subject in subjects.values():
            await subject.open_streams()
        gc.freeze()  # The clients' pauses would only make the run longer.
        for _ in range(turns):
            for subject in subjects.values():
                await subject.take_turn(swept)
        print(f"Medians of {turns} turns, with quartiles")
        report(subjects)
    finally:
        await asyncio.gather(*(subject.stop() for subject in subjects.values()))


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    counts = list(STEPS_A_TURN)
    parser.add_argument("--streams", type=int, nargs="+", choices=counts, default=counts)
    parser.add_argument("--turns", type=int, default=5)
    arguments = parser.parse_args()
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (most_files, most_files))
    uvloop.run(measure(arguments.streams, arguments.turns))


if __name__ == "__main__":
    main()
