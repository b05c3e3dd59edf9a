"""Drives an engine with the real scheduler, below the worker."""

from collections import defaultdict, deque
from concurrent.futures import Future

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.sampling import Sampling
from baton.scheduler.events import Finish, StepLanded, TokensProduced
from baton.scheduler.plan import Plan
from baton.scheduler.scheduler import Scheduler

GREEDY = Sampling(logprobs=0)


def make_engine(folder, **changes):
    """Exact, with small pools, unless `changes` say otherwise."""
    defaults = dict(dtype="float32", num_blocks=256, max_num_seqs=20)
    return Engine(folder, EngineConfig(**defaults | changes))


class Driver:
    """Keeps two steps in flight, as a worker does."""

    def __init__(self, engine):
        self.engine = engine
        self.scheduler = Scheduler(engine.scheduler_config)
        self.samples = defaultdict(list)
        self.operations = []
        self._settings, self._counts = {}, {}
        self._in_flight: deque[tuple[Plan, Future]] = deque()

    def submit(self, request_id, prompt, count, sampling=GREEDY, receive=False):
        self._settings[request_id], self._counts[request_id] = sampling, count
        self.scheduler.submit(request_id, prompt, len(prompt) + count, receive)

    def step(self):
        """Land one step. False if there was nothing to do."""
        while len(self._in_flight) < 2:
            plan = self.scheduler.plan()
            self.operations += plan.operations
            if not plan.rows:
                break
            self._in_flight.append((plan, self.engine.launch(plan.rows, self._settings)))
        if not self._in_flight:
            return False
        plan, future = self._in_flight.popleft()
        for request_id, sample in future.result().items():
            self.samples[request_id].append(sample)
            self.scheduler.report(TokensProduced(request_id, (sample.token,)))
            if len(self.samples[request_id]) == self._counts[request_id]:
                self.scheduler.report(Finish(request_id))
        self.scheduler.report(StepLanded(plan.step))
        return True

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
