"""One step on rank 0: prepared, read as the runner goes, and completed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from baton.engine import device, sampler
from baton.engine.batch import Batcher, HostBatch, PerToken, is_decode
from baton.engine.model_input import ModelInput
from baton.engine.model_runner import ModelRunner
from baton.engine.step_shape import StepOffer, StepShape
from baton.kernels.upload import to_device
from baton.sampling.params import Sample, SamplingParams
from baton.scheduler.plan import Plan, Row, fix_offset
from baton.spec_decode.ngram import Drafter
from baton.spec_decode.proposal import Proposal, SpecConfig, at_each_draft, propose

_SCORED_AT_ONCE = 256  # Logits for a whole chunk can take gigabytes.


@dataclass(slots=True)
class RequestState:
    """What the engine needs of a request beside its rows."""

    params: SamplingParams
    drafter: Drafter | None = None
    next_offset: int = 0
    """With a drafter: where its next row starts, after the steps that have completed."""


def fix_offsets(plan: Plan, requests: Mapping[str, RequestState]) -> Plan:
    """Call once the steps before it have completed."""
    rows = (
        fix_offset(row, requests[row.request_id].next_offset) if row.tentative else row
        for row in plan.rows
    )
    return replace(plan, rows=[row for row in rows if row])


@dataclass(frozen=True, slots=True)
class Scores:
    """Prompt tokens with their log-probabilities."""

    request_id: str
    position: int
    samples: Sequence[Sample]


@dataclass(slots=True)
class StepOutput:
    samples: dict[str, Sequence[Sample]] = field(default_factory=dict)
    scores: list[Scores] = field(default_factory=list)
    drafted: int = 0
    accepted: int = 0


@dataclass(slots=True)
class _Span:
    """Prompt tokens to score."""

    request_id: str
    position: int
    tokens: Sequence[int]
    alternatives: int | None
    report: sampler.Sampled | None = None


class Step:
    def __init__(
        self,
        spec: SpecConfig,
        runner: ModelRunner,
        plan: Plan,
        requests: Mapping[str, RequestState],
        await_earlier_steps: Callable[[], object],
    ) -> None:
        """It has no batch until it is `arrange`d."""
        self._runner, self._await_earlier_steps = runner, await_earlier_steps
        rows = plan.rows if spec.width == 1 else sorted(plan.rows, key=is_decode, reverse=True)
        self._rows = rows
        self._sampling = [(row, requests[row.request_id]) for row in rows if row.produces]
        self._scored = {
            index: requests[row.request_id]
            for index, row in enumerate(rows)
            if _is_scored(row, requests[row.request_id])
        }
        self._proposal = Proposal()
        if spec.width > 1:
            drafters = [(row, request.drafter) for row, request in self._sampling]
            self._proposal = propose(spec, rows, drafters)
        self._width = 1
        self._spans: list[_Span] = []
        self._sampled: sampler.Sampled | None = None
        self._mtp_drafts: Tensor | None = None
        self._counts: Tensor | None = None
        self.inputs = ModelInput(plan.before, plan.after)

    def offer(self) -> StepOffer:
        rows, proposal = self._rows, self._proposal
        static = all(map(is_decode, rows)) and not self._scored
        bucket = self._runner.buckets.fit(len(rows)) if static else None
        tokens = sum(row.known for row in rows)
        return StepOffer(len(rows), tokens, bucket, proposal.width, proposal.takes_drafts)

    def arrange(self, batcher: Batcher, shape: StepShape) -> None:
        runner, rows, inputs, bucket = self._runner, self._rows, self.inputs, shape.bucket
        self._width = width = shape.width
        inputs.batch = batch = batcher.batch(rows, bucket, width, shape.most_tokens)
        per_token = PerToken(*batch.per_token)
        for index, request in self._scored.items():
            self._add_spans(rows[index], request, int(batch.rows.starts[index]))
        ends = batch.rows.starts[1:][[i for i, row in enumerate(rows) if row.produces]]
        inputs.sampled = (ends[:, None] + np.arange(-width, 0)).ravel()
        inputs.req_indices = np.array([row.req_index for row, _ in self._sampling], np.int64)
        params = [request.params for _, request in self._sampling for _ in range(width)]
        positions = per_token.positions[inputs.sampled] + 1
        self._sampling_batch = sampler.sampling_batch(params, positions, runner.model.vocab_size)
        if width > 1:
            _add_drafts(inputs, batch, self._proposal)
        if runner.model.mtp:
            inputs.successors = np.zeros_like(per_token.tokens)
            for row, start in zip(rows, batch.rows.starts, strict=False):
                inputs.successors[start : start + len(row.successors)] = row.successors
            for ahead in range(width - 2):
                later = [replace(row, offset=row.offset + ahead) for row in rows]
                inputs.draft_batches.append(batcher.batch(later, bucket, 1, shape.most_rows))

    def choose(self, logits: Tensor, mtp_drafts: Tensor | None) -> Tensor:
        params = [request.params for _, request in self._sampling]
        processed = any(one.processor for one in params)
        if mtp_drafts is not None:
            self._mtp_drafts = mtp_drafts.to("cpu", non_blocking=True)
        if processed:
            self._await_earlier_steps()  # Their tokens change these logits. The device has work.
            if mtp_drafts is not None and self._width > 1:
                device.fence(logits.device)()
        if self._width > 1:
            drafts = self._drafts() if processed else [[]] * len(params)
            pairs = zip(params, drafts, strict=True)
            params = [each for one, own in pairs for each in at_each_draft(one, own, self._width)]
        tokens, self._sampled = sampler.sample(
            self._runner.model.kernels, logits, params, self._sampling_batch
        )
        return tokens

    def accept(self, counts: Tensor) -> None:
        self._counts = counts.to("cpu", non_blocking=True)

    def score(self, span: int, logits: Tensor) -> None:
        wanted = self._spans[span]
        tokens = to_device(np.array(wanted.tokens), logits.device)
        wanted.report = sampler.report(logits, tokens, [wanted.alternatives] * len(tokens), {})

    def complete(self) -> StepOutput:
        """Call once the device has finished the step."""
        output = StepOutput()
        drafts = self._drafts()
        samples = self._sampled.read() if self._sampled else []
        counts = [1] * len(self._sampling)
        if self._counts is not None:
            counts = self._counts.tolist()
            output.drafted = sum(self._proposal.counts)
            output.accepted = sum(counts) - len(counts)
        for index, (row, request) in enumerate(self._sampling):
            first = index * self._width
            output.samples[row.request_id] = new = samples[first : first + counts[index]]
            if request.params.processor:
                for sample in new:
                    request.params.processor.push(sample.token)
            if request.drafter:
                request.next_offset = row.offset + row.known - 1 + len(new)
                drafted = self._mtp_drafts is None or row.tokens is None
                request.drafter.learn(drafts[index] if drafted else (), [s.token for s in new])
        for span in self._spans:
            assert span.report is not None
            output.scores.append(Scores(span.request_id, span.position, span.report.read()))
        return output

    def _drafts(self) -> Sequence[list[int]]:
        if self._mtp_drafts is not None:
            return self._mtp_drafts.tolist()
        return self._proposal.ngram_drafts

    def _add_spans(self, row: Row, request: RequestState, start: int) -> None:
        successors = row.successors[: request.params.prompt_length - 1 - row.offset]
        for done in range(0, len(successors), _SCORED_AT_ONCE):
            part = successors[done : done + _SCORED_AT_ONCE]
            span = _Span(
                row.request_id, row.offset + done + 1, part, request.params.prompt_logprobs
            )
            self._spans.append(span)
            self.inputs.scored.append(slice(start + done, start + done + len(part)))


def _add_drafts(inputs: ModelInput, batch: HostBatch, proposal: Proposal) -> None:
    inputs.limits = 1 + np.array(proposal.counts)
    by_row = PerToken(*(values.reshape(-1, batch.width) for values in batch.per_token))
    by_row.req_indices[:, 1:] = 0  # Only a row's first token is the last sample.
    for tokens, drafts in zip(by_row.tokens[:, 1:], proposal.ngram_drafts, strict=False):
        tokens[: len(drafts)] = drafts


def _is_scored(row: Row, request: RequestState) -> bool:
    if not row.successors or request.params.prompt_logprobs is None:
        return False
    return row.offset < request.params.prompt_length - 1
