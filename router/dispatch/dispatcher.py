"""A request's choices, each carried to its end through as many attempts as that takes.

A choice is its tokens. So whatever ends an attempt, the next starts from the prompt and the output
received so far, and gives what the first would have.
"""

import asyncio
import itertools
import logging
from collections import deque
from collections.abc import AsyncGenerator, Sequence

from baton.v1 import worker_pb2 as pb
from router.dispatch import placement
from router.dispatch.attempt import Attempt, Retryable
from router.dispatch.fleet import Fleet
from router.protocol.errors import RequestError, Unavailable

logger = logging.getLogger(__name__)

MAX_HANDOFFS = 2
"""After this many have failed, the decode worker computes the prompt."""
MAX_CRASH_STREAK = 3
"""Workers lost under a choice with no token between them. The last try is made alone."""
MAX_CRASHES = 10
"""Workers lost under a choice in all."""
MAX_UNREAD = 1024
"""Outputs kept for each choice of a slow reader. Past that, its workers let go of it."""


class Choice:
    def __init__(self, dispatcher: "Dispatcher", index: int, job: pb.Generate) -> None:
        self.index, self.job = index, job
        self.tokens: list[int] = []
        self.scores: list[pb.Logprobs] = []
        self.attempt: Attempt | None = None
        self.forks: list[Choice] = []
        self.failed_prefills: list[str] = []
        self.crash_streak = self.crashes = 0
        self.progressed = asyncio.Event()
        """Its attempt has given a token, or has ended."""
        self._dispatcher = dispatcher

    def add_output(self, output: pb.Output) -> None:
        if not self.tokens:
            output.prompt_logprobs.extend(self.scores)
        self.tokens += output.token_ids[:]
        self.crash_streak = 0
        self.progressed.set()
        if output.finish_reason:
            self.end()
        self._dispatcher.queue_output(self, output)

    def add_scores(self, scores: pb.Scores) -> None:
        # A prompt that is computed again is scored again.
        self.scores += scores.logprobs[len(self.scores) + 1 - scores.position :]

    def fail(self, cause: Retryable | RequestError) -> None:
        self._dispatcher.recover(self, cause)

    def close_attempt(self) -> None:
        if self.attempt is not None:
            self.attempt.close()
        self.attempt = None
        self.progressed.set()

    def end(self) -> None:
        self._dispatcher.unfinished.discard(self)
        self.close_attempt()

    @property
    def done(self) -> bool:
        return self not in self._dispatcher.unfinished

    @property
    def group(self) -> list["Choice"]:
        """Those that start together: until a leader has a token, its forks wait for its cache."""
        forks = [] if self.tokens else self.forks
        return [self, *(fork for fork in forks if not (fork.done or fork.tokens))]


class Dispatcher:
    def __init__(self, fleet: Fleet, request_id: str, jobs: Sequence[pb.Generate]) -> None:
        """Neighbouring jobs with the same prompt have it computed once."""
        self._fleet, self._id = fleet, request_id
        self._choices = [Choice(self, index, job) for index, job in enumerate(jobs)]
        self._leaders: list[Choice] = []
        for _, (leader, *forks) in itertools.groupby(self._choices, lambda each: each.job.prompt):
            self._leaders.append(leader)
            leader.forks = forks
            for fork in forks:
                fork.scores = leader.scores  # One list, since only the leader's prompt is scored.
        self.unfinished = set(self._choices)
        self._attempts = itertools.count()
        self._unread: deque[tuple[int, pb.Output]] = deque()
        self._stopped: set[int] = set()
        self._paused: list[Choice] = []
        self._error: RequestError | None = None
        self._wakeup = asyncio.Event()
        self._restarts: set[asyncio.Task[None]] = set()

    async def outputs(self) -> AsyncGenerator[tuple[int, pb.Output]]:
        """Each job's outputs, with its index. Closing the generator frees every worker."""
        try:
            for leader in self._leaders:
                self._start(leader)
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
                    self._resume(self._paused.pop())
                self._wakeup.clear()
                if not self._error:
                    await self._wakeup.wait()
        finally:
            self._end_all()

    def stop(self, index: int) -> None:
        """End one job, after an output of its own. No more of them will come."""
        self._stopped.add(index)
        self._choices[index].end()

    def queue_output(self, choice: Choice, output: pb.Output) -> None:
        self._unread.append((choice.index, output))
        self._wakeup.set()
        if len(self._unread) > MAX_UNREAD * len(self._choices) and not choice.done:
            choice.close_attempt()
            self._paused.append(choice)

    def recover(self, choice: Choice, cause: Retryable | RequestError) -> None:
        if isinstance(cause, RequestError):
            self._give_up(cause)
            return
        assert choice.attempt is not None
        level = logging.WARNING if cause.stage == "handoff" else logging.INFO
        logger.log(level, "request %s: %s %s", choice.attempt.id, cause.worker_id, cause.reason)
        for member in reversed(choice.group):
            member.close_attempt()
        if cause.died:
            choice.crash_streak += 1
            choice.crashes += 1
        if choice.crash_streak >= MAX_CRASH_STREAK or choice.crashes >= MAX_CRASHES:
            problem = f"{choice.crashes} workers were lost while serving this request"
            self._give_up(RequestError(f"{problem}, so it won't be tried again"))
            return
        if cause.stage == "handoff":
            choice.failed_prefills.append(cause.worker_id)
        if cause.died and choice.crash_streak == MAX_CRASH_STREAK - 1:
            choice.failed_prefills = []  # The last try is for a prefill worker.
        self._fleet.retries[cause.stage] += 1
        self._resume(choice)

    def _resume(self, choice: Choice) -> None:
        task = asyncio.create_task(self._start_when_possible(choice))
        self._restarts.add(task)
        task.add_done_callback(self._restarts.discard)

    async def _start_when_possible(self, choice: Choice) -> None:
        fleet = self._fleet
        try:
            if choice.crash_streak < MAX_CRASH_STREAK - 1:
                await fleet.until(lambda: fleet.has("decode"))
                self._start(choice)
                return
            # One at a time, so that no other request shares a worker with the one that crashes it.
            # And on a prefill worker if there should be one, where a crash interrupts no stream.
            await fleet.await_heartbeats()  # Workers that die together are found one by one.
            async with fleet.isolation_lock:
                await fleet.until(lambda: fleet.has_every_role)
                self._start(choice)
                await choice.progressed.wait()
        except Unavailable as error:
            self._give_up(error)

    def _start(self, choice: Choice) -> None:
        """Raises Unavailable."""
        if choice.done or choice.attempt is not None:  # Its leader may have restarted it.
            return
        fleet, job = self._fleet, choice.job
        if fleet.closed:
            raise Unavailable("the service is stopping")
        scoring = job.HasField("prompt_logprobs") and not choice.tokens and choice in self._leaders
        tokens = [*job.prompt, *choice.tokens]
        prompt = placement.Prompt(tokens, job.cache_salt, fleet.settings.block_size, not scoring)
        decode = fleet.pick_decode(prompt)
        avoid = choice.failed_prefills
        for member in choice.group:
            member.close_attempt()  # With two, it would get each token twice.
            sent = pb.Generate(output=member.tokens)
            sent.MergeFrom(member.job)
            sent.receive = len(avoid) < MAX_HANDOFFS and bool(fleet.prefills(avoid))
            if member is not choice:
                assert choice.attempt is not None
                sent.fork_of = choice.attempt.id
            if member is not choice or not scoring:
                sent.ClearField("prompt_logprobs")
            attempt_id = f"{self._id}.{next(self._attempts)}"
            member.progressed.clear()
            member.attempt = Attempt(fleet, attempt_id, sent, prompt, decode, avoid, member)

    def _give_up(self, error: RequestError) -> None:
        self._error = self._error or error
        self._end_all()
        self._wakeup.set()

    def _end_all(self) -> None:
        for task in self._restarts:
            task.cancel()
        for choice in reversed(self._choices):  # A fork that outlived its leader would start.
            choice.end()
