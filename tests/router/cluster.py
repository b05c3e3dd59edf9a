"""A router and real workers on an event loop in a thread, so that tests can block on clients."""

import asyncio
import contextlib
import functools
import json
import threading
import time
import urllib.error
import urllib.request
from typing import NamedTuple

import grpc
from prometheus_client.parser import text_string_to_metric_families

import baton
from baton.settings import Settings
from baton.v1 import worker_pb2, worker_pb2_grpc
from baton.worker.wire import credentials
from router.server import Router
from tests.support.service import free_ports
from tests.support.workers import SECRET, start_worker

MODEL = "tiny"
MAX_MODEL_LEN = 4096
PATIENCE_SECONDS = 30
NO_PROXY = ("grpc.enable_http_proxy", 0)
HELD = ("baton_pages_in_use", "baton_state_slots_in_use", "baton_leases_held")
# Leases outlast the tests' patience, so one that is gone was released.
SETTINGS = dict(
    model=MODEL, device="cpu", dtype="float32", max_model_len=MAX_MODEL_LEN, num_blocks=1200,
    max_num_seqs=16, lease_seconds=600, local_prefill_tokens=0,
)  # fmt: skip


def wait_until(condition):
    deadline = time.monotonic() + PATIENCE_SECONDS
    while not condition():
        assert time.monotonic() < deadline, "the condition never came true"
        time.sleep(0.01)


def samples(text):
    return [sample for family in text_string_to_metric_families(text) for sample in family.samples]


def open_channel(address):
    return grpc.insecure_channel(address, [NO_PROXY])


class HttpResponse(NamedTuple):
    status: int
    text: str


class Loop:
    def __init__(self):
        self._loop = asyncio.new_event_loop()
        self._thread = threading.Thread(target=self._loop.run_forever, daemon=True)
        self._thread.start()

    def run(self, coroutine):
        return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result(timeout=120)

    def close(self):
        self._loop.call_soon_threadsafe(self._loop.stop)
        self._thread.join()
        self._loop.close()


class Worker:
    def __init__(self, loop, role, folder, **changes):
        self._loop = loop
        self._server = loop.run(start_worker(role, folder, Settings(**SETTINGS | changes)))
        self.address = self._server.address
        self._channel = open_channel(self.address)

    def total(self, *names, **labels):
        """Asked directly, since the router may have lost its link."""
        stub = worker_pb2_grpc.WorkerStub(self._channel)
        text = stub.Scrape(worker_pb2.Empty(), metadata=credentials(SECRET)).text
        found = [
            sample.value
            for sample in samples(text)
            if sample.name in names and labels.items() <= sample.labels.items()
        ]
        assert found, f"no series named {names}"
        return sum(found)

    def computed(self):
        return self.total("baton_prompt_tokens_computed_total")

    def held(self):
        return self.total(*HELD)

    @contextlib.contextmanager
    def gate(self):
        """Yields a semaphore, from which each step takes one. At the exit they go on freely."""
        runner = self._server.role.loop.engine.runner
        gate, run = threading.Semaphore(0), runner.run
        runner.run = lambda *batch: gate.acquire() and run(*batch)
        try:
            yield gate
        finally:
            del runner.run
            gate.release(10)

    def drain(self):
        self._loop.run(self._server.drain(seconds=0))

    def stop(self):
        self._channel.close()
        self._loop.run(self._server.stop())


class Wire:
    """The network between the router and one worker, which a test can stall or cut."""

    def __init__(self, loop, worker):
        self._loop = loop
        self._target = worker.address.rsplit(":", 1)
        self._flowing = asyncio.Event()
        self._flowing.set()
        self._writers = []
        self._server = loop.run(asyncio.start_server(self._connect, "127.0.0.1", 0))
        self.address = f"127.0.0.1:{self._server.sockets[0].getsockname()[1]}"

    async def _connect(self, reader, writer):
        far_reader, far_writer = await asyncio.open_connection(*self._target)
        self._writers += [writer, far_writer]
        await asyncio.gather(
            self._carry(reader, far_writer, stalls=False),
            self._carry(far_reader, writer, stalls=True),
            return_exceptions=True,
        )

    async def _carry(self, reader, writer, stalls):
        while data := await reader.read(2**16):
            if stalls:
                await self._flowing.wait()
            writer.write(data)
        writer.close()

    def _call(self, *functions):
        async def call():
            for function in functions:
                function()

        self._loop.run(call())

    def stall(self):
        """The worker still hears the router, but its answers wait."""
        self._call(self._flowing.clear)

    def resume(self):
        self._call(self._flowing.set)

    def cut(self):
        aborts = [writer.transport.abort for writer in self._writers]
        self._call(self._server.close, *aborts, self._flowing.set)


class Service:
    """A started router, with clients for HTTP and gRPC."""

    def __init__(self, loop, folder, **changes):
        port, grpc_port = free_ports(2)
        self.loop = loop
        self.settings = Settings(**SETTINGS | dict(port=port, grpc_port=grpc_port) | changes)
        self.router = Router(folder, self.settings, SECRET)
        loop.run(self.router.start())
        self.url, self.address = f"http://127.0.0.1:{port}", f"127.0.0.1:{grpc_port}"
        self.client = baton.Client(self.address)
        self.channel = open_channel(self.address)
        self._clients = contextlib.ExitStack()

    @functools.cached_property
    def openai(self):
        import openai  # An offline GPU host lacks it.

        http = openai.DefaultHttpxClient(trust_env=False)
        options = dict(api_key="unused", max_retries=0, http_client=http)
        return self._clients.enter_context(openai.OpenAI(base_url=f"{self.url}/v1", **options))

    @functools.cached_property
    def anthropic(self):
        import anthropic

        http = anthropic.DefaultHttpxClient(trust_env=False)
        options = dict(api_key="unused", max_retries=0, http_client=http)
        return self._clients.enter_context(anthropic.Anthropic(base_url=self.url, **options))

    def set_workers(self, *workers):
        self.loop.run(self.router.set_workers([worker.address for worker in workers]))

    def http(self, path, body=None):
        """A body that isn't bytes is sent as JSON."""
        if body is not None and not isinstance(body, bytes):
            body = json.dumps(body).encode()
        opener = urllib.request.build_opener(urllib.request.ProxyHandler({}))
        try:
            with opener.open(self.url + path, body, PATIENCE_SECONDS) as response:
                return HttpResponse(response.status, response.read().decode())
        except urllib.error.HTTPError as error:
            return HttpResponse(error.code, error.read().decode())

    def workers(self):
        return json.loads(self.http("/admin/workers").text)

    def total(self, name, **labels):
        found = samples(self.http("/metrics").text)
        return sum(s.value for s in found if s.name == name and labels.items() <= s.labels.items())

    def stop(self):
        self.client.close()
        self.channel.close()
        self._clients.close()
        self.loop.run(self.router.stop())
