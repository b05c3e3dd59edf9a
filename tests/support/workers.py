"""Real workers, with gRPC and NIXL, in the test's own process and event loop."""

import asyncio
import contextlib
import itertools
import os
from collections import defaultdict

import grpc
from prometheus_client.parser import text_string_to_metric_families

from baton.engine.executor import Rendezvous
from baton.engine.lockstep import Hub
from baton.engine_config import Resources
from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from baton.v1 import worker_pb2_grpc
from baton.worker.server import WorkerServer, follow
from baton.worker.spec import WorkerSpec
from baton.worker.wire import credentials, group_id
from decode_worker.role import DecodeRole
from prefill_worker.role import PrefillRole
from tests.support.forks import forks

os.environ["UCX_NET_DEVICES"] = "lo"

ROLES = {"prefill": PrefillRole, "decode": DecodeRole}
SECRET = "of the tests"
_numbers = itertools.count()


def exact_settings(folder, **changes):
    defaults = dict(dtype="float32", num_blocks=512, max_num_seqs=20, local_prefill_tokens=0)
    defaults |= dict(enable_prefix_caching=False)
    return Settings(model=str(folder), **defaults | changes)


def _run(ucx, target, *arguments):
    """The fork server has the environment of the test that started it."""
    for name in [name for name in os.environ if name.startswith("UCX_")]:
        del os.environ[name]
    os.environ.update(ucx)
    target(*arguments)


def _spec(name, group, version):
    resources = Resources(sharers=2)
    return WorkerSpec(
        worker_id=group_id(name, group),
        ip="127.0.0.1",
        secret=SECRET,
        resources=resources,
        group=group,
        version=version,
    )


async def _spawn(target, *arguments):
    ucx = {name: value for name, value in os.environ.items() if name.startswith("UCX_")}
    process = forks.Process(target=_run, args=(ucx, target, *arguments), daemon=True)
    await asyncio.to_thread(process.start)
    return process


def _serve_group(role, folder, settings, spec, hub, parent):
    """An attention group after the first. It drains and stops when its parent says so."""

    async def serve():
        rendezvous = Rendezvous(spec.ip, SECRET) if settings.tensor_ranks(role) > 1 else None
        parent.send(rendezvous and rendezvous.address)
        server = await WorkerServer.start(role, ROLES, folder, settings, spec, rendezvous, hub)
        parent.send(server.address)
        await server.drain(await asyncio.to_thread(parent.recv))
        os._exit(0)

    asyncio.run(serve())


async def start_worker(role, folder, settings, version=0):
    """Returns the first attention group's WorkerServer; the caller awaits its `stop()`.

    Every further rank is a process among its `followers`, in order. `addresses` has each group's,
    and `pipes` lead to those after the first.
    """
    name, ranks, groups = (
        f"{role}-{next(_numbers)}",
        settings.tensor_ranks(role),
        settings.groups(role),
    )
    own = _spec(name, 0, version)
    hub = Hub(own.ip, SECRET, groups) if groups > 1 else None
    rendezvous = Rendezvous(own.ip, SECRET) if ranks > 1 else None
    followers, pipes, first = [], [], rendezvous and rendezvous.address
    for group in range(groups):
        spec = _spec(name, group, version)
        if group:
            ours, theirs = forks.Pipe()
            followers.append(
                await _spawn(_serve_group, role, folder, settings, spec, hub.address, theirs)
            )
            theirs.close()
            pipes.append(ours)
            first = await asyncio.to_thread(ours.recv)
        for rank in range(1, ranks):
            followers.append(await _spawn(follow, role, folder, settings, spec, rank, first))
    server = await WorkerServer.start(
        role, ROLES, folder, settings, own, rendezvous, hub and hub.address
    )
    server.followers, server.pipes, server.hub = followers, pipes, hub
    server.addresses = [server.address, *[await asyncio.to_thread(pipe.recv) for pipe in pipes]]
    return server


class WorkerClient:
    """Speaks to one worker as a router does."""

    def __init__(self, server):
        self.server = server
        self._channel = grpc.aio.insecure_channel(server.address)
        self._stub = worker_pb2_grpc.WorkerStub(self._channel)
        self._call = self._stub.Exchange(metadata=credentials(SECRET))
        self._writing = asyncio.Lock()
        self._inboxes = defaultdict(asyncio.Queue)
        self._reader = asyncio.create_task(self._read())
        self.message_sizes = []

    async def _read(self):
        with contextlib.suppress(grpc.aio.AioRpcError):
            async for message in self._call:
                self.message_sizes.append(len(message.updates))
                for update in message.updates:
                    self._inboxes[update.request_id].put_nowait(update)

    async def send(self, request_id, **kind):
        async with self._writing:
            await self._call.write(
                pb.Commands(commands=[pb.Command(request_id=request_id, **kind)])
            )

    async def expect(self, request_id, kind):
        update = await asyncio.wait_for(self._inboxes[request_id].get(), 60)
        assert update.WhichOneof("kind") == kind, update
        return getattr(update, kind)

    async def outputs(self, request_id):
        """The tokens and log-probabilities up to the request's end."""
        tokens, logprobs = [], []
        while True:
            output = await self.expect(request_id, "output")
            tokens += output.token_ids
            logprobs += [entry.logprob for entry in output.logprobs]
            if output.finish_reason:
                return tokens, logprobs

    async def metric(self, name, **labels):
        page = await self._stub.Scrape(pb.Empty(), metadata=credentials(SECRET))
        families = text_string_to_metric_families(page.text)
        samples = [sample for family in families for sample in family.samples]
        (value,) = [s.value for s in samples if s.name == f"baton_{name}" and s.labels == labels]
        return value

    async def until_idle(self):
        names = [
            "pages_in_use",
            "window_pages_in_use",
            "state_slots_in_use",
            "leases_held",
            "num_requests_waiting",
        ]
        async with asyncio.timeout(10):
            while any([await self.metric(name) for name in names]):
                await asyncio.sleep(0.01)

    async def close(self):
        await self._channel.close()
        await asyncio.gather(self._reader, return_exceptions=True)
