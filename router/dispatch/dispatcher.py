"""A request's choices, each carried to its end through as many attempts as that takes.

A choice is its tokens. So whatever ends an attempt, the next starts from the prompt and the output
received so far, on a worker with the same model, and gives what the first would have.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import AsyncGenerator, Callable, Iterator, Sequence

from baton.v1 import worker_pb2 as pb
from baton.worker.pacing import paced
from router.dispatch import placement, selection
from router.dispatch.attempt import Assignment, Attempt, Retryable
from router.dispatch.fleet import Fleet
from router.dispatch.jobs import Job
from router.dispatch.link import WorkerLink
from router.dispatch.retries import Retries
from router.dispatch.timeline import Timeline
from router.protocol.errors import RequestError, Unavailable

logger = logging.getLogger(__name__)

MAX_UNREAD = 1024
"""Outputs kept for each choice of a slow reader. Past that, its workers let go of it."""


class Choice:
    def __init__(self, dispatcher: "Dispatcher", index: int, job: Job, seed: int) -> None:
        self.index, self.job, self.seed = index, job, seed
        self.tokens: list[int] = []
        self.siblings: list[Choice] = []
        """The choices of its job, itself among them."""
        self.attempt: Attempt | None = None
        self.retries = Retries()
        self.timeline = Timeline()
        self.progressed = asyncio.Event()
        """Its attempt has given a token, or has ended."""
        self._dispatcher = dispatcher

    @property
    def length(self) -> int:
        return len(self.job.message.prompt) + len(self.tokens)

    @property
    def done(self) -> bool:
        return self not in self._dispatcher.unfinished

    @property
    def lacks_scores(self) -> bool:
        message = self.job.message
        missing = len(message.prompt) - 1 - len(self.job.scores)
        return message.HasField("prompt_logprobs") and missing > 0

    @property
    def forks(self) -> list["Choice"]:
        """Choices that have no token yet start together, from one cache."""
        others = [] if self.tokens else self.siblings
        return [each for each in others if not (each is self or each.done or each.tokens)]

    def add_output(self, output: pb.Output) -> None:
        if not self.tokens:
            self._dispatcher.on_first_token(self.index)
        self.tokens += output.token_ids[:]
        if self.retries.streak:
            self.retries.count_token()
            self._dispatcher.fleet.survivors.discard(self)
        self.progressed.set()
        self._dispatcher.queue_output(self, output)

    def add_scores(self, scores: pb.Scores) -> None:
        # A prompt that is computed again is scored again.
        self.job.scores.extend(scores.logprobs[len(self.job.scores) + 1 - scores.position :])
        self._dispatcher.answered = True

    def fail(self, cause: Retryable | RequestError) -> None:
        self._dispatcher.recover(self, cause)

    def consider_moving(self) -> None:
        """A stream stays on a draining worker until there is somewhere else to go."""
        assert self.attempt is not None
        if any(link.in_service for link in self._dispatcher.decoders(self)):
            self.fail(Retryable("migration", self.attempt.decode.worker.id, "is draining"))

    def close_attempt(self) -> None:
        if self.attempt is not None:
            self.attempt.close()
        self.attempt = None
        self.progressed.set()

    def end(self) -> None:
        self._dispatcher.unfinished.discard(self)
        self._dispatcher.fleet.survivors.discard(self)
        self.close_attempt()


class Dispatcher:
    def __init__(
        self, fleet: Fleet, request_id: str, jobs: Sequence[Job], source: selection.PromptSource
    ) -> None:
        """Choices are numbered job by job."""
        self.fleet, self._id, self._source = fleet, request_id, source
        self._choices: list[Choice] = []
        self._to_start: deque[Choice] = deque()
        for job in jobs:
            numbered = enumerate(job.seeds, len(self._choices))
            siblings = [Choice(self, index, job, seed) for index, seed in numbered]
            for choice in siblings:
                choice.siblings = siblings
            self._choices += siblings
            self._to_start.append(siblings[0])
        self.unfinished = set(self._choices)
        self.timelines = [choice.timeline for choice in self._choices]
        self.answered = False
        """A worker has sent a token or a score."""
        self.on_first_token: Callable[[int], None] = lambda _: None
        """Called with a choice's index, whether or not its outputs are being read."""
        self._identity: str | None = None
        self._attempts = itertools.count()
        self._unread: deque[tuple[int, pb.Output]] = deque()
        self._stopped: set[int] = set()
        self._paused: list[Choice] = []
        self._error: RequestError | None = None
        self._wakeup = asyncio.Event()
        self._starter: asyncio.Task[None] | None = None
        self._trials: set[asyncio.Task[None]] = set()

    async def outputs(self) -> AsyncGenerator[tuple[int, pb.Output]]:
        """Each choice's outputs, with its index. Closing the generator frees every worker."""
        try:
            if self.fleet.updating:
                await self._await_workers(self._to_start[0])
            self._start(self._to_start.popleft())
            self._start_later()
            while True:
                while self._unread:
                    index, output = self._unread.popleft()
                    if index not in self._stopped:
                        yield index, output
                if self._error:
                    raise self._error
                if not self.unfinished:
                    return
                while self._paused:
                    self._start_later(self._paused.pop())
                self._wakeup.clear()
                await self._wakeup.wait()
        finally:
            self._end_all()

    def stop(self, index: int) -> None:
        """End one choice, after an output of its own. No more of them will come."""
        self._stopped.add(index)
        self._choices[index].end()

    def decoders(self, choice: Choice) -> list[WorkerLink]:
        return selection.decoders(self.fleet.links.values(), self._need(choice))

    def queue_output(self, choice: Choice, output: pb.Output) -> None:
        self.answered = True
        self._unread.append((choice.index, output))
        self._wakeup.set()
        if output.finish_reason == pb.LENGTH and self._may_have_room_elsewhere(choice):
            output.finish_reason = pb.UNFINISHED
            self.recover(choice, Retryable("migration", "its worker", "has no more room for it"))
        elif output.finish_reason:
            choice.end()
        elif len(self._unread) > MAX_UNREAD * len(self._choices):
            choice.close_attempt()
            self._paused.append(choice)

    def recover(self, choice: Choice, cause: Retryable | RequestError) -> None:
        if isinstance(cause, RequestError):
            self._give_up(cause)
            return
        attempt, retries = choice.attempt, choice.retries
        assert attempt is not None
        level = logging.WARNING if cause.stage == "handoff" else logging.INFO
        logger.log(level, "request %s: %s %s", attempt.id, cause.worker_id, cause.reason)
        for member in [*choice.forks, choice]:  # A fork that outlived its leader would start.
            member.close_attempt()
        if cause.crash and not retries.count_crash(cause.crash, attempt.has_output):
            problem = f"{retries.crashes} workers were lost while serving this request"
            self._give_up(RequestError(f"{problem}, so it won't be tried again"))
            return
        if cause.stage == "handoff":
            retries.failed_prefills.append(cause.worker_id)
        self.fleet.retries[cause.stage] += 1
        choice.timeline.moving(cause.stage, f"{cause.worker_id} {cause.reason}")
        if retries.suspect:
            self.fleet.survivors.discard(choice)
            self._trials.add(trial := asyncio.create_task(self._try_apart(choice)))
            trial.add_done_callback(self._trials.discard)
            return
        if cause.crash and attempt.has_output:
            self.fleet.survivors.add(choice)
        self._start_later(choice)

    def _need(self, choice: Choice) -> selection.Need:
        begun = self.answered or any(each.attempt for each in self.unfinished)
        message = choice.job.message
        total = 0 if choice.job.open_ended else len(message.prompt) + message.max_tokens
        identity = self._identity if begun else None
        return selection.Need(self._source, identity, choice.length, total)

    def _may_have_room_elsewhere(self, choice: Choice) -> bool:
        if len(choice.tokens) >= choice.job.message.max_tokens:
            return False
        return bool(self.decoders(choice)) or self.fleet.awaits_decoder(self._source)

    def _start_later(self, *choices: Choice) -> None:
        self._to_start += choices
        if self._to_start and (self._starter is None or self._starter.done()):
            self._starter = asyncio.create_task(self._start_in_turn())

    async def _start_in_turn(self) -> None:
        def waiting() -> Iterator[Choice]:
            while self._to_start:
                yield self._to_start.popleft()

        async for choice in paced(waiting()):
            await self._await_workers(choice)
            self._start(choice)

    async def _try_apart(self, choice: Choice) -> None:
        """Beside no other request that might have killed a worker."""
        async with self.fleet.isolation_lock:
            await self.fleet.await_calm()
            await self._await_workers(choice)
            self._start(choice)
            await choice.progressed.wait()

    async def _await_workers(self, choice: Choice) -> None:
        def is_decided() -> bool:
            return bool(self.decoders(choice)) or not self.fleet.awaits_decoder(self._source)

        await self.fleet.until(is_decided)

    def _start(self, choice: Choice) -> None:
        if choice.done or choice.attempt is not None:  # A sibling may have restarted it.
            return
        fleet, need = self.fleet, self._need(choice)
        if fleet.closed:
            self._give_up(Unavailable("the service is stopping"))
        elif able := selection.decoders(fleet.links.values(), need):
            self._send(choice, able)
        elif choice.tokens and selection.of_model(fleet.links.values(), need):
            self._unread.append((choice.index, pb.Output(finish_reason=pb.LENGTH)))
            self._wakeup.set()
            choice.end()
        else:
            self._give_up(fleet.lack(need))

    def _send(self, choice: Choice, able: list[WorkerLink]) -> None:
        fleet, retries = self.fleet, choice.retries
        job = pb.Generate(output=choice.tokens, group=self._id, seed=choice.seed)
        job.MergeFrom(choice.job.message)
        job.resumed = bool(choice.tokens) or retries.suspect
        if not choice.lacks_scores:
            job.ClearField("prompt_logprobs")
        tokens, page_size = job.prompt[:] + choice.tokens, able[0].worker.page_size
        prompt = placement.Prompt(tokens, job.cache_salt, page_size, hits=not choice.lacks_scores)
        decode = fleet.pick_decode(able, prompt)
        self._identity = decode.worker.identity
        job.max_tokens = min(job.max_tokens, decode.worker.max_model_len - len(job.prompt))
        avoid = retries.failed_prefills
        prefills = selection.prefills(fleet.links.values(), decode.worker, len(tokens), avoid)
        job.receive = retries.may_hand_off and bool(prefills)
        assignment = Assignment(job, prompt, decode, avoid)
        for member in [choice, *choice.forks]:
            member.close_attempt()  # With two, it would get each token twice.
            member.progressed.clear()
            attempt_id = f"{self._id}.{next(self._attempts)}"
            load = len(tokens) if member is choice else 0
            member.attempt = Attempt(fleet, attempt_id, assignment, member, load)
            if member is not choice:
                job.forks.add(request_id=attempt_id, seed=member.seed)
        assert choice.attempt is not None
        logger.info("request %s: sent to %s", choice.attempt.id, decode.worker.id)
        decode.send(pb.Command(request_id=choice.attempt.id, generate=job))

    def _give_up(self, error: RequestError) -> None:
        self._error = self._error or error
        self._end_all()
        self._wakeup.set()

    def _end_all(self) -> None:
        self._to_start.clear()
        for task in filter(None, [self._starter, *self._trials]):
            task.cancel()
        for choice in reversed(self._choices):  # A fork that outlived its leader would start.
            choice.end()
