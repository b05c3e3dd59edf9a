"""The step loop. It and its role run on one event loop, so the scheduler needs no lock."""

import asyncio
import logging
import time
from collections import deque
from collections.abc import Callable, Sequence
from functools import partial
from typing import Any, NamedTuple, Protocol

from baton.engine.engine import Engine
from baton.engine.step import RequestState, Scores, StepOutput
from baton.sampling.params import Sample, SamplingParams
from baton.scheduler.events import Abort, Event, Finish, OffloadDone, StepCompleted, TransferDone
from baton.scheduler.plan import Load, Offload, Plan, Publish, Receive
from baton.scheduler.scheduler import Refused, Scheduler
from baton.worker.slack import Slack
from baton.worker.stats import StepStats

logger = logging.getLogger(__name__)


class Host(Protocol):
    """The role, as its loop sees it."""

    def admitted(self, request_id: str) -> None: ...

    def operate(self, operation: Publish | Receive) -> None: ...

    def deliver(self, request_id: str, samples: Sequence[Sample]) -> None: ...

    def deliver_scores(self, scores: Scores) -> None: ...

    def announce_cache(self) -> None: ...


class Launched(NamedTuple):
    step: int
    output: asyncio.Future[StepOutput]


class StepLoop:
    def __init__(self, engine: Engine, itl_slo_seconds: float = 0) -> None:
        self.engine = engine
        self._slack = Slack(itl_slo_seconds, self._can_lend_cores)
        self.scheduler = Scheduler(engine.scheduler_config)
        self.requests: dict[str, RequestState] = {}
        self._unadmitted: dict[str, tuple[SamplingParams, Sequence[int]]] = {}
        """A request's state can take megabytes, so it is made only at admission."""
        self.stats = StepStats()
        self.in_flight: deque[Launched] = deque()
        self._busy_since = 0.0
        self._wake = asyncio.Event()

    def submit(
        self,
        request_id: str,
        tokens: Sequence[int],
        max_tokens: int | None,
        params: SamplingParams,
        **options: Any,
    ) -> None:
        """The options are the scheduler's."""
        limit, vocab_size = self.engine.sizes.max_model_len, self.engine.model.vocab_size
        if len(tokens) + (max_tokens or 1) > limit:
            raise Refused(f"the prompt and its output exceed this worker's {limit} tokens")
        if not options.get("fork_of") and max(tokens, default=0) >= vocab_size:
            raise Refused(f"the prompt has a token outside the vocabulary of {vocab_size}")
        max_length = None if max_tokens is None else len(tokens) + max_tokens
        self.scheduler.submit(
            request_id, tokens, max_length, cold=params.prompt_logprobs is not None, **options
        )
        self._unadmitted[request_id] = params, tokens
        self._wake.set()

    def report(self, event: Event) -> None:
        if isinstance(event, Finish | Abort):
            self.requests.pop(event.request_id, None)
            self._unadmitted.pop(event.request_id, None)
        self.scheduler.report(event)
        self._wake.set()

    async def run(self, host: Callable[[], Host]) -> None:
        """The host may change while the loop has no request."""
        if lockstep := self.engine.lockstep:
            lockstep.on_round = partial(
                asyncio.get_running_loop().call_soon_threadsafe, self._wake.set
            )
            self._wake.set()
        while True:
            await self._wake.wait()
            while self.in_flight and self.in_flight[0].output.done():
                self.complete_step(host())
            self.launch_steps(host())

    def launch_steps(self, host: Host) -> None:
        """As many as the engine takes."""
        self._wake.clear()
        while width := self._next_width():
            if not self._launch_plan(host, self.scheduler.plan(width)):
                break
        if not self.in_flight:  # Or that step's tokens may yet give us rows of our own.
            self.engine.keep_in_step()
        self.engine.cores.set_busy(bool(self.in_flight), self.scheduler.prefill_only)
        host.announce_cache()

    def complete_step(self, host: Host) -> None:
        """The oldest, which is done."""
        step, future = self.in_flight.popleft()
        output = future.result()
        now = time.monotonic()
        self.stats.steps += 1
        self.stats.step_seconds.observe(now - self._busy_since)
        self._slack.step_completed(now, now - self._busy_since)
        self._busy_since = now
        self.stats.drafted += output.drafted
        self.stats.accepted += output.accepted
        for scores in output.scores:
            host.deliver_scores(scores)
        for request_id, samples in output.samples.items():
            host.deliver(request_id, samples)
        self.scheduler.report(StepCompleted(step))

    def _next_width(self) -> int | None:
        decodes = not self.scheduler.prefill_only
        width = self.engine.next_width(self.scheduler.running, len(self.in_flight), decodes)
        return None if width and decodes and self._pauses() else width

    def _can_lend_cores(self) -> bool:
        return self.engine.cores.prompts_wait() and not self.scheduler.has_request_to_start

    def _pauses(self) -> bool:
        seconds = self._slack.pause(time.monotonic(), bool(self.in_flight))
        if seconds and not self.in_flight:
            asyncio.get_running_loop().call_later(seconds, self._wake.set)
        return seconds > 0

    def _launch_plan(self, host: Host, plan: Plan) -> bool:
        for request_id in plan.admitted:
            if first_time := self._unadmitted.pop(request_id, None):
                self.requests[request_id] = self.engine.request_state(*first_time)
        for operation in plan.operations:  # First, so that they don't wait for this step.
            if isinstance(operation, Load | Offload):
                copying = asyncio.wrap_future(self.engine.copy(operation.copies))
                copying.add_done_callback(partial(self._copied, operation))
        if plan.has_step:
            if not self.in_flight:
                self._busy_since = time.monotonic()
            output = asyncio.wrap_future(self.engine.launch(plan, self.requests))
            output.add_done_callback(lambda _: self._wake.set())
            self.in_flight.append(Launched(plan.step, output))
            self.stats.count_rows(plan.rows)
        for request_id in plan.admitted:
            host.admitted(request_id)
        for operation in plan.operations:
            if isinstance(operation, Publish | Receive):
                host.operate(operation)
        return plan.has_step

    def _copied(self, operation: Load | Offload, copying: asyncio.Future[None]) -> None:
        if error := copying.exception():
            logger.warning("A copy to or from the host tier failed: %s", error)
        done = TransferDone if isinstance(operation, Load) else OffloadDone
        self.report(done(operation.request_id, success=error is None))
