"""One try at one choice: reserve on a decode worker, prefill, hand off, stream."""

import logging
from collections.abc import Collection
from dataclasses import dataclass
from typing import Literal, Protocol

from baton.v1 import worker_pb2 as pb
from router.dispatch import placement
from router.dispatch.fleet import Fleet
from router.dispatch.link import WorkerLink, WorkerLoss
from router.protocol.errors import InvalidRequest, RequestError

logger = logging.getLogger(__name__)


@dataclass(frozen=True, slots=True)
class Retryable:
    """An end that another attempt may get past."""

    stage: Literal["handoff", "migration"]
    worker_id: str
    reason: str
    died: bool = False
    """The worker was lost while it had this request, which may be why."""


class Owner(Protocol):
    tokens: list[int]
    """The output so far, of this attempt and earlier ones."""

    def add_output(self, output: pb.Output) -> None: ...

    def add_scores(self, scores: pb.Scores) -> None: ...

    def fail(self, cause: Retryable | RequestError) -> None:
        """The owner closes the attempt."""


class Attempt:
    """Runs on its links' messages alone, so no reader of the output can hold it up."""

    def __init__(
        self,
        fleet: Fleet,
        attempt_id: str,
        job: pb.Generate,
        prompt: placement.Prompt,
        decode: WorkerLink,
        avoid: Collection[str],
        owner: Owner,
    ) -> None:
        self.id = attempt_id
        self._fleet, self._job, self._prompt = fleet, job, prompt
        self._decode, self._avoid, self._owner = decode, avoid, owner
        self._prefill: WorkerLink | None = None
        self._finished = False
        logger.info("request %s: sent to %s", attempt_id, decode.worker.id)
        command = pb.Command(request_id=attempt_id, generate=job)
        decode.open(command, self._on_decode_update, len(prompt.tokens))

    def close(self) -> None:
        """At any stage, this frees the request on both workers."""
        if self._finished:
            self._decode.forget(self.id)
        else:
            self._decode.abort(self.id)
        if self._prefill is not None:  # Its lease is still held if the pull failed or never began.
            self._prefill.abort(self.id)

    def _on_decode_update(self, update: pb.Update | WorkerLoss) -> None:
        if isinstance(update, WorkerLoss):
            died = update is WorkerLoss.BROKEN
            reason = "was lost" if died else "is draining"
            self._owner.fail(Retryable("migration", self._decode.worker.id, reason, died))
        elif update.HasField("output"):
            self._prefill = None  # A token shows that the lease was released.
            output = update.output
            self._finished = bool(output.finish_reason)
            self._owner.add_output(output)
        elif update.HasField("scores"):
            self._owner.add_scores(update.scores)
        elif update.HasField("reserved"):
            self._start_prefill(update.reserved)
        elif update.failure.cause == pb.Failure.TRANSFER:
            self._fail_handoff(f"couldn't be read: {update.failure.message}")
        elif update.failure.cause == pb.Failure.GRAMMAR:
            self._owner.fail(InvalidRequest("response_format", update.failure.message))
        else:
            self._owner.fail(RequestError(f"the decode worker failed: {update.failure.message}"))

    def _start_prefill(self, reserved: pb.Reserved) -> None:
        """Chosen only now, so that the choice is fresh and no lease waits for decode's pages."""
        tokens = [*self._job.prompt, *self._owner.tokens]
        if len(tokens) > len(self._prompt.tokens):  # It was evicted, and is to be computed again.
            page_size = self._decode.worker.page_size
            self._prompt = placement.Prompt(tokens, self._job.cache_salt, page_size, hits=True)
            self._job.ClearField("prompt_logprobs")
        links = {link.view: link for link in self._fleet.prefills(self._avoid)}
        if not links:
            self._fail_handoff("is gone")
            return
        offered = reserved.offer.computed_tokens
        view, work = placement.pick_prefill(list(links), self._prompt, offered)
        job = self._job
        request = pb.Prefill(
            prompt=self._prompt.tokens,
            cache_salt=job.cache_salt,
            prompt_logprobs=job.prompt_logprobs if job.HasField("prompt_logprobs") else None,
            offer=reserved.offer if reserved.HasField("offer") else None,
        )
        self._prefill = links[view]
        command = pb.Command(request_id=self.id, prefill=request)
        self._prefill.open(command, self._on_prefill_update, work)

    def _on_prefill_update(self, update: pb.Update | WorkerLoss) -> None:
        assert self._prefill is not None
        if isinstance(update, WorkerLoss):
            self._fail_handoff("was lost", died=True)
        elif update.HasField("scores"):
            self._owner.add_scores(update.scores)
        elif update.HasField("handoff"):
            handoff = update.handoff
            self._decode.send(pb.Command(request_id=self.id, pull=handoff))
            if handoff.partial:
                self._prefill.set_load(self.id, self._prompt.to_cover - handoff.computed_tokens)
            else:
                self._prefill.forget(self.id)
        else:
            self._fail_handoff(f"failed: {update.failure.message}")

    def _fail_handoff(self, reason: str, died: bool = False) -> None:
        worker_id = "the prefill worker" if self._prefill is None else self._prefill.worker.id
        self._owner.fail(Retryable("handoff", worker_id, reason, died))
