"""The step loop. It and its role run on one event loop, so the scheduler needs no lock."""

import asyncio
from collections import deque
from collections.abc import Callable, Sequence

from baton.engine.engine import Engine, Samples
from baton.sampling import Sample, Sampling
from baton.scheduler.events import Event, StepLanded
from baton.scheduler.plan import Operation, RowKind
from baton.scheduler.scheduler import Refused, Scheduler

_DEPTH = 2  # One step runs while the next is prepared and queued behind it.


class StepLoop:
    def __init__(self, engine: Engine) -> None:
        self.engine = engine
        self.scheduler = Scheduler(engine.scheduler_config)
        self.sampling: dict[str, Sampling] = {}
        """The role keeps an entry here for each request that may sample."""
        self.prompt_tokens_computed = 0
        self._in_flight: deque[tuple[int, asyncio.Future[Samples]]] = deque()
        self._wake = asyncio.Event()

    def submit(
        self, request_id: str, prompt: Sequence[int], max_tokens: int | None, receive: bool = False
    ) -> None:
        limit, vocab_size = self.engine.sizes.max_model_len, self.engine.model.vocab_size
        if len(prompt) + (max_tokens or 1) > limit:
            raise Refused(f"the prompt and its output exceed this worker's {limit} tokens")
        if max(prompt, default=0) >= vocab_size:
            raise Refused(f"the prompt has a token outside the vocabulary of {vocab_size}")
        max_length = None if max_tokens is None else len(prompt) + max_tokens
        self.scheduler.submit(request_id, prompt, max_length, receive)
        self._wake.set()

    def report(self, *events: Event) -> None:
        self.scheduler.report(*events)
        self._wake.set()

    async def run(
        self, operate: Callable[[Operation], None], deliver: Callable[[str, Sample], None]
    ) -> None:
        while True:
            await self._wake.wait()
            while self._in_flight and self._in_flight[0][1].done():
                step, samples = self._in_flight.popleft()
                for request_id, sample in samples.result().items():
                    deliver(request_id, sample)
                self.scheduler.report(StepLanded(step))
            self._wake.clear()
            while len(self._in_flight) < _DEPTH and self._launch(operate):
                pass

    def _launch(self, operate: Callable[[Operation], None]) -> bool:
        plan = self.scheduler.plan()
        if plan.rows:
            samples = asyncio.wrap_future(self.engine.launch(plan.rows, self.sampling))
            samples.add_done_callback(lambda _: self._wake.set())
            self._in_flight.append((plan.step, samples))
            self.prompt_tokens_computed += sum(
                row.known for row in plan.rows if row.kind is not RowKind.DECODE
            )
        for operation in plan.operations:
            operate(operation)
        return bool(plan.rows)
