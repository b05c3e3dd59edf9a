"""Reserve pages, pull a prompt's cache into them, resume from the last token, and stream."""

import asyncio
import copy
import logging
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from functools import partial
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from baton.engine.engine import Mode
from baton.sampling.grammar import GrammarError, Grammars
from baton.sampling.params import Sample, SamplingParams
from baton.scheduler.events import Abort, Finish, TokensProduced, TransferDone
from baton.scheduler.plan import Publish, Receive
from baton.scheduler.scheduler import Refused
from baton.v1 import worker_pb2 as pb
from baton.worker.link import RouterLink
from baton.worker.loop import StepLoop
from baton.worker.messages import handoff_message, handoff_of
from baton.worker.metrics import labelled_counter
from baton.worker.role import Role, WorkerContext, WrongRole
from decode_worker.stages import Progress, Stages
from decode_worker.stream import Stream, sampling_of
from kv_transfer.endpoint import Endpoint
from kv_transfer.pull import Pull

logger = logging.getLogger(__name__)


@dataclass(slots=True)
class _Job:
    is_fork: bool
    stream: Stream
    progress: Progress | None
    """Until its first token."""
    pull: Pull | None = None
    lease_id: str = ""
    """On what it offers the prefill worker."""


class DecodeRole(Role):
    name = "decode"
    transfers: Endpoint
    endpoint_class = Endpoint

    def __init__(self, loop: StepLoop, context: WorkerContext, earlier: Role | None) -> None:
        super().__init__(loop, context, earlier)
        vocab_size, trusted = loop.engine.model.vocab_size, context.settings.trust_remote_code
        self._grammars = Grammars(context.folder, vocab_size, trusted, context.tokenizer)
        self._jobs: dict[str, _Job] = {}
        self._compiling: set[asyncio.Task[None]] = set()
        self._stages = Stages()

    def command(self, command: pb.Command, link: RouterLink) -> None:
        match command.WhichOneof("kind"):
            case "generate":
                self._accept(command.request_id, command.generate, link)
            case "pull":
                job = self._jobs.get(command.request_id)
                if job and job.pull:
                    job.pull.add(handoff_of(command.pull))
                if job and job.progress:
                    job.progress.handoff = command.pull
                    job.progress.prefilled_at = time.monotonic()
            case other:
                raise WrongRole(f"a decode worker doesn't take {other}")

    def abort(self, request_id: str, tainted: bool = False) -> None:
        job = self._forget(request_id)
        self.loop.report(Abort(request_id, tainted))
        if job.pull:
            job.pull.cancel()

    def admitted(self, request_id: str) -> None:
        if progress := self._jobs[request_id].progress:
            progress.admitted_at = progress.admitted_at or time.monotonic()

    def operate(self, operation: Publish | Receive) -> None:
        """Tell the router that the pages are reserved, so that the prefill may start."""
        assert isinstance(operation, Receive)
        request_id = operation.request_id
        offer = None
        job = self._jobs[request_id]
        if operation.offer:
            job.lease_id = self.transfers.leases.grant()
            name, address = self.context.worker_id, self.context.address
            offer = handoff_message(name, address, job.lease_id, operation.offer)

        def fail(reason: str) -> None:
            self.fail(request_id, pb.Failure(message=reason, cause="TRANSFER"))

        job.pull = Pull(self.transfers, operation, fail, partial(self._received, request_id, job))
        self.send(request_id, reserved=pb.Reserved(offer=offer))

    def deliver(self, request_id: str, samples: Sequence[Sample]) -> None:
        if (job := self._jobs.get(request_id)) is None:  # This step was planned before it ended.
            return
        output = job.stream.output(samples)
        if output.token_ids:
            if job.progress:
                self._start(request_id, job, job.progress, output)
            self.send(request_id, output=output)
            self.loop.stats.generated_tokens += len(output.token_ids)
            self.loop.report(TokensProduced(request_id, tuple(output.token_ids)))
        if output.finish_reason:
            self._forget(request_id)
            self.loop.report(Finish(request_id))
        elif fault := next((sample.fault for sample in samples if sample.fault), None):
            cause = pb.Failure.GRAMMAR if fault.source == "grammar" else pb.Failure.FINAL
            failure = pb.Failure(message=fault.message, cause=cause)
            self.fail(request_id, failure, tainted=fault.source == "model")

    def metrics(self) -> Iterator[Metric]:
        steps = {mode: self.loop.engine.decode_steps[mode] for mode in get_args(Mode)}
        meaning = "Steps with decode rows, by how they ran."
        yield labelled_counter("baton_decode_steps", meaning, "mode", steps)
        stats = self.loop.stats
        yield CounterMetricFamily("baton_draft_tokens", "Drafts verified.", stats.drafted)
        yield CounterMetricFamily("baton_accepted_draft_tokens", "Drafts accepted.", stats.accepted)
        yield from self._stages.metrics()

    def _accept(self, leader_id: str, request: pb.Generate, link: RouterLink) -> None:
        seeds = {leader_id: request.seed} | {fork.request_id: fork.seed for fork in request.forks}
        if known := seeds.keys() & self._jobs.keys():
            raise Refused(f"request {min(known)!r} is already here")
        banned = request.stop_token_ids if request.min_tokens else ()
        if max([*request.logit_bias, *banned], default=0) >= self.loop.engine.model.vocab_size:
            raise Refused("a stop token or a biased one is outside the vocabulary")
        stream = Stream(request)
        for request_id in seeds:
            progress = Progress(len(request.prompt) + len(request.output))
            self._jobs[request_id] = _Job(request_id != leader_id, copy.copy(stream), progress)
            self.links[request_id] = link
        if request.grammar:
            task = asyncio.create_task(self._compile(request, seeds))
            self._compiling.add(task)
            task.add_done_callback(self._compiling.discard)
        else:
            self._submit(request, seeds, sampling_of(request, None))

    async def _compile(self, request: pb.Generate, seeds: dict[str, int]) -> None:
        """Off the step loop, since a schema can take long."""

        def with_grammar() -> SamplingParams:
            matcher = self._grammars.matcher(request.grammar, request.end_token_ids)
            return sampling_of(request, matcher)

        try:
            self._submit(request, seeds, await asyncio.to_thread(with_grammar))
            return
        except GrammarError as error:
            failure = pb.Failure(message=str(error), cause="GRAMMAR")
        except Exception as error:  # Its words may name our files, so they are only logged.
            logger.error("request %s: can't compile its grammar: %r", min(seeds), error)
            failure = pb.Failure(message="it can't compile grammars; its log says why")
        for request_id in seeds:
            self.fail(request_id, failure)

    def _submit(self, request: pb.Generate, seeds: dict[str, int], params: SamplingParams) -> None:
        """The first choice that is still here leads the others."""
        tokens = request.prompt[:] + request.output[:]
        options = dict(
            receive=request.receive,
            salt=request.cache_salt,
            group=request.group,
            resumed=request.resumed,
        )
        for request_id in filter(self._jobs.__contains__, seeds):
            params = replace(params, seed=seeds[request_id])
            remaining = self._jobs[request_id].stream.remaining
            try:
                self.loop.submit(request_id, tokens, remaining, params, **options)
            except Refused as error:
                self.fail(request_id, pb.Failure(message=str(error)))
            else:
                options.setdefault("fork_of", request_id)
                params = replace(params, prompt_logprobs=None)

    def _received(self, request_id: str, job: _Job, success: bool) -> None:
        self.transfers.leases.release(job.lease_id)
        job.pull = None
        if job.progress:
            job.progress.received_at = time.monotonic()
        self.loop.report(TransferDone(request_id, success))

    def _start(self, request_id: str, job: _Job, progress: Progress, output: pb.Output) -> None:
        job.progress = None
        cached = self.loop.scheduler.cached_tokens(request_id)
        output.cached_tokens = progress.handoff.cached_tokens if progress.handoff else cached
        if not job.is_fork:
            self._stages.record(request_id, progress, output)

    def _forget(self, request_id: str) -> _Job:
        del self.links[request_id]
        job = self._jobs.pop(request_id)
        self.transfers.leases.release(job.lease_id)
        return job
