"""Reserve pages, pull a prompt's cache into them, resume from the last token, and stream."""

import asyncio
import time
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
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
from baton.worker.role import Role, WorkerContext
from decode_worker.stages import Progress, Stages
from decode_worker.stream import Stream, sampling_of
from kv_transfer.endpoint import Endpoint
from kv_transfer.pull import Pull


@dataclass(slots=True)
class _Job:
    request: pb.Generate
    stream: Stream
    progress: Progress | None
    """Until its first token."""
    pull: Pull | None = None
    lease_id: str = ""
    """On what it offers the prefill worker."""


class DecodeRole(Role):
    name = "decode"
    transfers: Endpoint

    def __init__(self, loop: StepLoop, context: WorkerContext) -> None:
        super().__init__(loop, context)
        self.transfers = Endpoint(context.worker_id, loop.engine, context.dial, context.settings)
        vocab_size = loop.engine.model.vocab_size
        self._grammars = Grammars(context.folder, vocab_size, context.settings.trust_remote_code)
        self._jobs: dict[str, _Job] = {}
        self._compiling: dict[str, list[str]] = {}  # For each leader, its family.
        self._compile_tasks: dict[str, asyncio.Task[None]] = {}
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
                raise Refused(f"a decode worker doesn't take {other}")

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

    def _accept(self, request_id: str, request: pb.Generate, link: RouterLink) -> None:
        if request_id in self._jobs:
            raise Refused(f"request {request_id!r} is already here")
        banned = request.stop_token_ids if request.min_tokens else ()
        if max([*request.logit_bias, *banned], default=0) >= self.loop.engine.model.vocab_size:
            raise Refused("a stop token or a biased one is outside the vocabulary")
        progress = Progress(len(request.prompt) + len(request.output))
        self._jobs[request_id] = _Job(request, Stream(request), progress)
        self.links[request_id] = link
        if not request.grammar:
            self._submit(request_id, sampling_of(request, None))
        elif request.fork_of in self._compiling:  # A fork must be submitted with its leader.
            self._compiling[request.fork_of].append(request_id)
        else:
            self._compiling[request_id] = [request_id]
            self._compile_tasks[request_id] = asyncio.create_task(self._compile(request_id))

    async def _compile(self, leader_id: str) -> None:
        """Off the step loop, since a schema can take long."""
        ready: dict[str, SamplingParams] = {}
        for request_id in self._compiling[leader_id]:  # It may grow meanwhile.
            if job := self._jobs.get(request_id):
                try:
                    ready[request_id] = await asyncio.to_thread(self._with_grammar, job.request)
                except GrammarError as error:
                    self.fail(request_id, pb.Failure(message=str(error), cause="GRAMMAR"))
                except Exception as error:  # Nothing else would end this request.
                    self.fail(request_id, pb.Failure(message=f"its grammar raised {error!r}"))
        del self._compiling[leader_id], self._compile_tasks[leader_id]
        for request_id, sampling in ready.items():
            if request_id in self._jobs:
                self._submit(request_id, sampling)

    def _with_grammar(self, request: pb.Generate) -> SamplingParams:
        return sampling_of(request, self._grammars.matcher(request.grammar, request.end_token_ids))

    def _submit(self, request_id: str, sampling: SamplingParams) -> None:
        job = self._jobs[request_id]
        request = job.request
        tokens = [*request.prompt, *request.output]
        options = dict(receive=request.receive, salt=request.cache_salt, fork_of=request.fork_of)
        try:
            self.loop.submit(request_id, tokens, job.stream.remaining, sampling, **options)
        except Refused as error:
            self.fail(request_id, pb.Failure(message=str(error)))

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
        if not job.request.fork_of:
            self._stages.record(request_id, progress, output.cached_tokens)

    def _forget(self, request_id: str) -> _Job:
        del self.links[request_id]
        job = self._jobs.pop(request_id)
        self.transfers.leases.release(job.lease_id)
        return job
