"""One try at one choice: reserve on a decode worker, prefill, hand off, stream."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Protocol

from baton.v1 import worker_pb2 as pb
from router.dispatch import placement, selection
from router.dispatch.fleet import Fleet
from router.dispatch.link import Crash, DrainNotice, WorkerLink
from router.dispatch.timeline import Timeline
from router.protocol.errors import InvalidRequest, RequestError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Retryable:
    """An end that another attempt may get past."""

    stage: Literal["handoff", "migration"]
    worker_id: str
    reason: str
    crash: Crash | None = None


@dataclass(frozen=True, slots=True)
class Assignment:
    """What the attempts of a choice and its forks share."""

    job: pb.Generate
    """As it was sent."""
    prompt: placement.Prompt
    decode: WorkerLink
    avoid: Collection[str]
    """Prefill workers."""


class Owner(Protocol):
    tokens: list[int]
    """The output so far, of this attempt and earlier ones."""
    timeline: Timeline

    @property
    def lacks_scores(self) -> bool: ...

    def add_output(self, output: pb.Output) -> None: ...

    def add_scores(self, scores: pb.Scores) -> None: ...

    def fail(self, cause: Retryable | RequestError) -> None:
        """The owner closes the attempt."""

    def consider_moving(self) -> None:
        """Its decode worker is draining."""


class Attempt:
    """Runs on its links' messages alone, so no reader of the output can hold it up."""

    def __init__(
        self, fleet: Fleet, attempt_id: str, assignment: Assignment, owner: Owner, load: int
    ) -> None:
        """The caller sends the job."""
        self.id = attempt_id
        self.decode = assignment.decode
        self.has_output = False
        self._fleet, self._owner = fleet, owner
        self._job, self._prompt, self._avoid = assignment.job, assignment.prompt, assignment.avoid
        self._prefill: WorkerLink | None = None
        self._finished = False
        owner.timeline.sent(attempt_id, self.decode.worker.id)
        self.decode.listen(attempt_id, self._on_decode_update, load)

    def close(self) -> None:
        """At any stage, this frees the request on both workers."""
        self._owner.timeline.closed()
        if self._finished:
            self.decode.forget(self.id)
        else:
            self.decode.abort(self.id)
        if self._prefill is not None:  # Its lease is still held if the pull failed or never began.
            self._prefill.abort(self.id)

    def _on_decode_update(self, update: pb.Update | Crash | DrainNotice) -> None:
        if isinstance(update, Crash):
            self._owner.fail(Retryable("migration", self.decode.worker.id, "was lost", update))
        elif isinstance(update, DrainNotice):
            self._owner.consider_moving()
        elif update.HasField("output"):
            output = update.output
            if self._prefill or not self.has_output:
                self._owner.timeline.decoding(output, self.decode.worker.id)
            self._prefill = None  # A token shows that the decode worker is ending the lease.
            self.has_output, self._finished = True, bool(output.finish_reason)
            self._owner.add_output(output)
        elif update.HasField("scores"):
            self._owner.add_scores(update.scores)
        elif update.HasField("reserved"):
            self._start_prefill(update.reserved)
        elif update.failure.cause == pb.Failure.TRANSFER:
            self._fail_handoff(f"couldn't be read: {update.failure.message}")
        elif update.failure.cause == pb.Failure.ROLE:
            self._owner.fail(Retryable("migration", self.decode.worker.id, "has flipped"))
        elif update.failure.cause == pb.Failure.GRAMMAR:
            self._owner.fail(InvalidRequest("response_format", update.failure.message))
        else:
            self._owner.fail(RequestError(f"the decode worker failed: {update.failure.message}"))

    def _start_prefill(self, reserved: pb.Reserved) -> None:
        """Chosen only now, so that the choice is fresh and no lease waits for decode's pages."""
        job, worker, output = self._job, self.decode.worker, self._owner.tokens
        if len(job.prompt) + len(output) > len(self._prompt.tokens):  # It has been evicted.
            tokens = job.prompt[:] + output
            self._prompt = placement.Prompt(tokens, job.cache_salt, worker.page_size, hits=True)
        everyone, length = self._fleet.links.values(), len(self._prompt.tokens)
        able = selection.prefills(everyone, worker, length, self._avoid)
        if not able:
            self._fail_handoff("is gone")
            return
        links = {link.view: link for link in able}
        offered = reserved.offer.computed_tokens
        view, work = placement.pick_prefill(list(links), self._prompt, offered)
        request = pb.Prefill(
            prompt=self._prompt.tokens,
            cache_salt=job.cache_salt,
            prompt_logprobs=job.prompt_logprobs if self._owner.lacks_scores else None,
            offer=reserved.offer if reserved.HasField("offer") else None,
            resumed=job.resumed or bool(output),
        )
        self._prefill = links[view]
        self._owner.timeline.sent_to_prefill(self._prefill.worker.id)
        self._prefill.listen(self.id, self._on_prefill_update, work)
        self._prefill.send(pb.Command(request_id=self.id, prefill=request))

    def _on_prefill_update(self, update: pb.Update | Crash | DrainNotice) -> None:
        assert self._prefill is not None
        if isinstance(update, DrainNotice):  # It has flipped, and its refusal is on its way.
            return
        if isinstance(update, Crash):
            self._fail_handoff("was lost", update)
        elif update.HasField("scores"):
            self._owner.add_scores(update.scores)
        elif update.HasField("handoff"):
            handoff = update.handoff
            self._owner.timeline.handed_off(handoff, self.decode.worker.id)
            self.decode.send(pb.Command(request_id=self.id, pull=handoff))
            if handoff.partial:
                self._prefill.set_load(self.id, self._prompt.to_cover - handoff.computed_tokens)
            else:
                self._prefill.forget(self.id)
        else:
            self._fail_handoff(f"failed: {update.failure.message}")

    def _fail_handoff(self, reason: str, crash: Crash | None = None) -> None:
        worker_id = "the prefill worker" if self._prefill is None else self._prefill.worker.id
        self._owner.fail(Retryable("handoff", worker_id, reason, crash))
