"""Compute all of a prompt but its last token, publish each chunk, and hold it until it is read."""

import logging
import time
from dataclasses import dataclass, field
from functools import partial

from baton.cache.handoff import Handoff
from baton.sampling.params import SamplingParams
from baton.scheduler.events import Abort, LeaseEnded, TransferDone
from baton.scheduler.plan import Publish, Receive
from baton.v1 import worker_pb2 as pb
from baton.worker.link import RouterLink
from baton.worker.loop import StepLoop
from baton.worker.messages import handoff_message, handoff_of
from baton.worker.role import Role, WorkerContext, WrongRole
from kv_transfer.endpoint import Endpoint
from kv_transfer.pull import Pull

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Job:
    offer: Handoff | None
    """What the decode worker has of the prompt, to be read back for a follow-up turn."""
    arrived_at: float = field(default_factory=time.monotonic)
    queue_seconds: float | None = None
    pull: Pull | None = None
    lease_id: str | None = None
    held: bool = False


class PrefillRole(Role):
    name = "prefill"
    transfers: Endpoint
    endpoint_class = Endpoint

    def __init__(self, loop: StepLoop, context: WorkerContext, earlier: Role | None) -> None:
        super().__init__(loop, context, earlier)
        self._jobs: dict[str, _Job] = {}

    def command(self, command: pb.Command, link: RouterLink) -> None:
        if not command.HasField("prefill"):
            raise WrongRole(f"a prefill worker doesn't take {command.WhichOneof('kind')}")
        request_id, request = command.request_id, command.prefill
        scored = request.prompt_logprobs if request.HasField("prompt_logprobs") else None
        params = SamplingParams(prompt_logprobs=scored, prompt_length=len(request.prompt))
        options = dict(salt=request.cache_salt, offered=request.offer.computed_tokens)
        prompt = request.prompt[:]
        self.loop.submit(request_id, prompt, None, params, resumed=request.resumed, **options)
        offer = handoff_of(request.offer) if request.HasField("offer") else None
        self._jobs[request_id] = _Job(offer)
        self.links[request_id] = link

    def abort(self, request_id: str, tainted: bool = False) -> None:
        del self.links[request_id]
        job = self._jobs.pop(request_id)
        self.loop.report(Abort(request_id, tainted))
        if job.held:
            self.loop.report(LeaseEnded(request_id))
        if job.pull:
            job.pull.cancel()
        if job.lease_id:
            # A read may be under way, but its reader will find the lease gone and discard it.
            self.transfers.leases.release(job.lease_id)

    def admitted(self, request_id: str) -> None:
        job = self._jobs[request_id]
        if job.queue_seconds is None:
            job.queue_seconds = time.monotonic() - job.arrived_at

    def operate(self, operation: Publish | Receive) -> None:
        request_id = operation.request_id
        job = self._jobs.get(request_id)
        if isinstance(operation, Receive):
            assert job is not None
            assert job.offer is not None
            job.pull = Pull(
                self.transfers,
                operation,
                partial(self._reverse_transfer_failed, request_id, job),
                lambda success: self.loop.report(TransferDone(request_id, success)),
            )
            job.pull.add(job.offer)
        elif job is not None:
            self._publish(operation, job)
        elif not operation.partial:  # It was aborted just as it became whole.
            self.loop.report(LeaseEnded(request_id))

    def _reverse_transfer_failed(self, request_id: str, job: _Job, reason: str) -> None:
        logger.warning("request %s: the reverse transfer failed: %s", request_id, reason)
        if job.pull and job.pull.writing:  # It can't be computed here until that read ends.
            self.fail(request_id, pb.Failure(message=reason, cause="TRANSFER"))

    def _publish(self, operation: Publish, job: _Job) -> None:
        request_id, leases = operation.request_id, self.transfers.leases
        name, address = self.context.worker_id, self.context.address
        job.lease_id = job.lease_id or leases.grant(partial(self._lease_ended, request_id))
        job.held = not operation.partial
        message = handoff_message(name, address, job.lease_id, operation.extent)
        message.lease_seconds, message.partial = leases.seconds, operation.partial
        message.cached_tokens = self.loop.scheduler.cached_tokens(request_id)
        message.queue_seconds = job.queue_seconds or 0
        self.send(request_id, handoff=message)
        if job.held:
            line = "request %s: prefilled %d tokens, %d of them cached"
            logger.info(line, request_id, message.computed_tokens, message.cached_tokens)

    def _lease_ended(self, request_id: str, expired: bool) -> None:
        if expired:
            self.fail(request_id, pb.Failure(message="its lease expired", cause="TRANSFER"))
        elif request_id in self._jobs:
            self.abort(request_id)
