"""Drives an engine with the real scheduler, below the worker."""

from collections import defaultdict, deque
from concurrent.futures import Future

from baton.engine.engine import Engine
from baton.engine_config import EngineConfig
from baton.sampling.params import SamplingParams
from baton.scheduler.events import Finish, OffloadDone, StepCompleted, TokensProduced, TransferDone
from baton.scheduler.plan import Load, Offload, Plan
from baton.scheduler.scheduler import Scheduler

GREEDY = SamplingParams(logprobs=0)


def make_engine(folder, **changes):
    """Exact, with small pools, unless `changes` say otherwise."""
    defaults = dict(dtype="float32", num_blocks=256, max_num_seqs=20)
    defaults |= dict(enable_prefix_caching=False, local_prefill_tokens=0)
    return Engine(folder, EngineConfig(**defaults | changes))


class Driver:
    """Keeps two steps in flight, as a worker does."""

    def __init__(self, engine):
        self.engine = engine
        self.scheduler = Scheduler(engine.scheduler_config)
        self.samples = defaultdict(list)
        self.operations, self.cached_tokens, self._copies = [], {}, deque()
        self.drafted = self.accepted = 0
        self._settings, self._counts = {}, {}
        self._in_flight: deque[tuple[Plan, Future]] = deque()

    def submit(self, request_id, prompt, count, sampling=GREEDY, **options):
        sampling = sampling if sampling.drafts else self.engine.with_drafts(sampling, prompt)
        self._settings[request_id], self._counts[request_id] = sampling, count
        self.scheduler.submit(request_id, prompt, len(prompt) + count, **options)

    def step(self):
        """Land one step. False if there was nothing to do."""
        while width := self.engine.next_width(self.scheduler.running, len(self._in_flight)):
            plan = self.scheduler.plan(width)
            for operation in plan.operations:
                self._operate(operation)
            if not plan.has_step:
                break
            self._in_flight.append((plan, self.engine.launch(plan, self._settings)))
        if self._copies and (self._copies[0][1].done() or not self._in_flight):
            event, future = self._copies.popleft()
            future.result()
            self.scheduler.report(event)
            return True
        if not self._in_flight:
            return False
        plan, future = self._in_flight.popleft()
        self.drafted += future.result().drafted
        self.accepted += future.result().accepted
        for request_id, samples in future.result().samples.items():
            if samples := samples[: self._counts[request_id] - len(self.samples[request_id])]:
                if not self.samples[request_id]:
                    self.cached_tokens[request_id] = self.scheduler.cached_tokens(request_id)
                self.samples[request_id] += samples
                self.scheduler.report(TokensProduced(request_id, tuple(s.token for s in samples)))
                if len(self.samples[request_id]) == self._counts[request_id]:
                    self.scheduler.report(Finish(request_id))
        self.scheduler.report(StepCompleted(plan.step))
        return True

    def _operate(self, operation):
        self.operations.append(operation)
        if isinstance(operation, Load | Offload):
            done = TransferDone if isinstance(operation, Load) else OffloadDone
            self._copies.append(
                (done(operation.request_id, True), self.engine.copy(operation.copies))
            )

    def drain(self):
        while self.step():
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
