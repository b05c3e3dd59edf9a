"""The router's fleet and dispatcher over real workers, in the test's own event loop."""

import asyncio
import contextlib
import copy
import itertools
from dataclasses import dataclass, field

from baton.v1 import worker_pb2 as pb
from baton.vocabulary import vocabulary_hash
from baton.worker.metrics import WorkerMetrics
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.fleet import Fleet
from router.dispatch.jobs import Job
from router.dispatch.selection import PromptSource
from tests.support.oracle import assert_exact
from tests.support.workers import SECRET, exact_settings, start_worker

_numbers = itertools.count()
HELD = [
    "pages_in_use",
    "window_pages_in_use",
    "state_slots_in_use",
    "leases_held",
    "num_requests_waiting",
]


@dataclass
class Answer:
    tokens: list = field(default_factory=list)
    logprobs: list = field(default_factory=list)
    outputs: list = field(default_factory=list)
    scores: list = field(default_factory=list)

    def add(self, output):
        self.tokens += output.token_ids
        self.logprobs += [entry.logprob for entry in output.logprobs]
        self.outputs.append(output)

    @property
    def cached_tokens(self):
        return self.outputs[0].cached_tokens


def job(prompt, count=4, **fields):
    return pb.Generate(prompt=prompt, max_tokens=count, **dict(logprobs=0) | fields)


def as_jobs(messages, open_ended=False):
    """Neighbours that differ only in their seeds are the choices of one job."""

    def unseeded(message):
        message = copy.copy(message)
        message.ClearField("seed")
        return message

    groups = itertools.groupby(messages, unseeded)
    return [Job(message, [each.seed for each in same], open_ended) for message, same in groups]


async def until(condition):
    async with asyncio.timeout(30):
        while not condition():
            await asyncio.sleep(0.005)


class Cluster:
    def __init__(self, folder, **changes):
        self.folder, self.tokenizer = folder, vocabulary_hash(folder)
        self._changes = dict(enable_prefix_caching=True, lease_seconds=600) | changes
        self.fleet = Fleet(exact_settings(folder, **self._changes), SECRET)
        self.servers = []
        self.salt = b""
        """For `exact`. A new one makes every prompt cold again."""

    async def add(self, role, folder=None, **changes):
        settings = exact_settings(self.folder, **self._changes | changes)
        self.servers.append(server := await start_worker(role, folder or self.folder, settings))
        await self.use(*self.servers)
        return server

    async def use(self, *servers):
        await self.fleet.set_workers(address for each in servers for address in each.addresses)

    async def kill(self, server):
        self.servers.remove(server)
        await server.stop()

    def of(self, role):
        return [server for server in self.servers if server.role.name == role]

    def dispatcher(self, *messages):
        return self._dispatcher(as_jobs(messages))

    def _dispatcher(self, jobs):
        return Dispatcher(
            self.fleet, f"request-{next(_numbers)}", jobs, PromptSource(self.tokenizer)
        )

    async def run(self, *messages, after_output=None, open_ended=False):
        jobs = as_jobs(messages, open_ended)
        answers = [Answer(scores=each.scores) for each in jobs for _ in each.seeds]
        async with (
            asyncio.timeout(120),
            contextlib.aclosing(self._dispatcher(jobs).outputs()) as outputs,
        ):
            async for index, output in outputs:
                answers[index].add(output)
                if after_output:
                    await after_output(answers)
        return answers

    async def exact(self, prompt, count=4, **fields):
        (answer,) = await self.run(job(prompt, count, **dict(cache_salt=self.salt) | fields))
        assert_exact(self.folder, prompt, answer.tokens, answer.logprobs)
        return answer

    def metric(self, name, role=None, **labels):
        """Summed over the workers of a role, or over all."""
        found = [
            sample.value
            for server in (self.of(role) if role else self.servers)
            for family in WorkerMetrics(server.role).collect()
            for sample in family.samples
            if sample.name == f"baton_{name}" and labels.items() <= sample.labels.items()
        ]
        assert found, f"no series named {name}"
        return sum(found)

    def computed(self, role=None):
        return self.metric("prompt_tokens_computed_total", role)

    async def until_idle(self):
        await until(lambda: not any(map(self.metric, HELD)))


@contextlib.asynccontextmanager
async def cluster(folder, prefill=1, decode=1, **changes):
    started = Cluster(folder, prefill=prefill, decode=decode, **changes)
    try:
        for role in ["prefill"] * prefill + ["decode"] * decode:
            await started.add(role)
        yield started
    finally:
        await started.fleet.close()
        for server in started.servers:
            await server.stop()
            for process in server.followers if server.pipes else ():
                process.kill()
