"""Drives an engine with the real step loop and scheduler, and no gRPC."""

import asyncio
import weakref
from collections import defaultdict

from baton.engine.engine import Engine
from baton.engine_config import EngineConfig
from baton.sampling.params import SamplingParams
from baton.scheduler.events import Finish, TokensProduced
from baton.worker.loop import StepLoop

GREEDY = SamplingParams(logprobs=0)


def make_engine(folder, **changes):
    """Exact, with small pools, unless `changes` say otherwise."""
    defaults = dict(dtype="float32", num_blocks=256, max_num_seqs=20)
    defaults |= dict(enable_prefix_caching=False, local_prefill_tokens=0)
    return Engine(folder, EngineConfig(**defaults | changes))


class Driver:
    """Stands in for a worker's role, and collects what the step loop hands to it."""

    def __init__(self, engine):
        self.loop = StepLoop(engine)
        self.scheduler, self.stats = self.loop.scheduler, self.loop.stats
        self.samples = defaultdict(list)
        self.operations, self.cached_tokens, self._counts = [], {}, {}
        self._events = asyncio.new_event_loop()
        weakref.finalize(self, self._events.close)

    def submit(self, request_id, prompt, count, sampling=GREEDY, **options):
        self.loop.submit(request_id, prompt, count, sampling, **options)
        self._counts[request_id] = count

    def step(self):
        """Complete one step."""
        assert self._events.run_until_complete(self._step()), "there was nothing to do"

    def drain(self):
        async def steps():
            while await self._step():
                pass

        self._events.run_until_complete(steps())

    async def _step(self):
        self.loop.launch_steps(self)
        while not self.loop.in_flight:
            await asyncio.wrap_future(self.loop.engine.copy([]))  # It ends after any earlier copy.
            if not self.loop._wake.is_set():
                return False
            self.loop.launch_steps(self)
        await self.loop.in_flight[0].output
        self.loop.complete_step(self)
        return True

    def deliver(self, request_id, samples):
        earlier = self.samples[request_id]
        if samples := samples[: self._counts[request_id] - len(earlier)]:
            if not earlier:
                self.cached_tokens[request_id] = self.scheduler.cached_tokens(request_id)
            earlier += samples
            self.loop.report(TokensProduced(request_id, tuple(s.token for s in samples)))
            if len(earlier) == self._counts[request_id]:
                self.loop.report(Finish(request_id))

    def operate(self, operation):
        self.operations.append(operation)

    def admitted(self, request_id):
        pass

    def announce_cache(self):
        pass

    def result(self, request_id):
        """The tokens and their log-probabilities."""
        samples = self.samples[request_id]
        return [sample.token for sample in samples], [sample.logprob for sample in samples]


def generate(engine, prompts, count, sampling=GREEDY):
    """Run the prompts together. Returns (tokens, log-probabilities) for each."""
    driver = Driver(engine)
    for index, prompt in enumerate(prompts):
        driver.submit(str(index), prompt, count, sampling)
    driver.drain()
    return [driver.result(str(index)) for index in range(len(prompts))]
