"""Two workers behind the real dispatcher, and a link to each for tests of the protocol itself."""

import contextlib
import itertools

from baton.v1 import worker_pb2 as pb
from tests.support.fleet import cluster, job
from tests.support.workers import WorkerClient

_numbers = itertools.count()


class Pair:
    """A prefill and a decode worker, with each stage of a hand-off as its own call."""

    def __init__(self, service):
        self._service = service
        self.prefill, self.decode = map(WorkerClient, service.servers)

    async def reserve(self, prompt, count):
        request_id = f"staged-{next(_numbers)}"
        request = pb.Generate(prompt=prompt, max_tokens=count, logprobs=0, receive=len(prompt) > 1)
        await self.decode.send(request_id, generate=request)
        if request.receive:
            await self.decode.expect(request_id, "reserved")
        return request_id

    async def compute(self, request_id, prompt):
        """The last hand-off, which names the whole cache."""
        await self.prefill.send(request_id, prefill=pb.Prefill(prompt=prompt))
        while (handoff := await self.prefill.expect(request_id, "handoff")).partial:
            pass
        return handoff

    async def resume(self, request_id, handoff):
        await self.decode.send(request_id, pull=handoff)
        return await self.decode.outputs(request_id)

    async def refusal(self, request_id, handoff):
        await self.decode.send(request_id, pull=handoff)
        failure = await self.decode.expect(request_id, "failure")
        assert failure.cause == pb.Failure.TRANSFER
        return failure.message

    async def generate(self, prompt, count):
        (answer,) = await self._service.run(job(prompt, count))
        assert not self._service.fleet.retries, "the hand-off failed, and the router got past that"
        return answer.tokens, answer.logprobs

    async def until_idle(self):
        await self.prefill.until_idle()
        await self.decode.until_idle()


@contextlib.asynccontextmanager
async def worker_pair(folder, **changes):
    defaults = dict(enable_prefix_caching=False, lease_seconds=30)
    async with cluster(folder, **defaults | changes) as service:
        pair = Pair(service)
        async with contextlib.AsyncExitStack() as stack:
            stack.push_async_callback(pair.prefill.close)
            stack.push_async_callback(pair.decode.close)
            yield pair
