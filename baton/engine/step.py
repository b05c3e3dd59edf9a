"""One step on rank 0: prepared by the caller, read as the runner goes, and landed."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field, replace

import numpy as np
from torch import Tensor

from baton.engine import device, sampler
from baton.engine.batch import Batcher, HostBatch, is_decode
from baton.engine.model_input import ModelInput
from baton.engine.model_runner import ModelRunner
from baton.engine_config import EngineConfig
from baton.sampling.params import Sample, SamplingParams
from baton.scheduler.plan import Plan, Row
from baton.spec_decode import proposal

_SCORED_AT_ONCE = 256  # Logits for a whole chunk can take gigabytes.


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
        config: EngineConfig,
        runner: ModelRunner,
        batcher: Batcher,
        plan: Plan,
        settings: Mapping[str, SamplingParams],
        await_earlier_steps: Callable[[], object],
    ) -> None:
        """`settings` has an entry for each request that samples or is scored."""
        self._kernels, self._await_earlier_steps = runner.model.kernels, await_earlier_steps
        rows = plan.rows if config.width == 1 else sorted(plan.rows, key=is_decode, reverse=True)
        self._sampling = [(row, settings[row.request_id]) for row in rows if row.produces]
        self._proposal = (
            proposal.propose(config, rows, self._sampling) if config.width > 1 else None
        )
        self._width = width = self._proposal.width if self._proposal else 1
        self._spans: list[_Span] = []
        self._sampled: sampler.Sampled | None = None
        self._mtp_drafts: Tensor | None = None
        self.inputs = inputs = ModelInput(plan.before, plan.after)
        if not rows:
            return

        scored = {i: one for i, row in enumerate(rows) if (one := _scoring(row, settings))}
        bucket = runner.buckets.fit(len(rows)) if all(map(is_decode, rows)) and not scored else None
        inputs.batch = batch = batcher.batch(rows, bucket, width)
        inputs.scored = [
            span for i, one in scored.items() for span in self._cut(batch, i, rows[i], one)
        ]
        ends = batch.rows.starts[1:][[i for i, row in enumerate(rows) if row.produces]]
        inputs.sampled = (ends[:, None] + np.arange(-width, 0)).ravel()
        inputs.req_indices = np.array([row.req_index for row, _ in self._sampling], np.int64)
        each = [one for _, one in self._sampling for _ in range(width)]
        positions = batch.per_token[1, inputs.sampled] + 1
        self._draws = sampler.make_draws(each, positions, runner.model.vocab_size)
        if self._proposal and width > 1:
            _add_drafts(inputs, batch, self._proposal)
        if runner.model.mtp:
            inputs.successors = np.zeros_like(batch.per_token[0])
            for row, start in zip(rows, batch.rows.starts, strict=False):
                inputs.successors[start : start + len(row.successors)] = row.successors
            later = (
                [replace(row, offset=row.offset + n) for row in rows] for n in range(width - 2)
            )
            inputs.draft_batches = [batcher.batch(each, bucket) for each in later]

    def choose(self, logits: Tensor, mtp_drafts: Tensor | None) -> Tensor:
        settings = [one for _, one in self._sampling]
        if mtp_drafts is not None:
            self._mtp_drafts = mtp_drafts.to("cpu", non_blocking=True)
        if any(one.processor for one in settings):
            self._await_earlier_steps()  # Their tokens shape these logits. The device has work.
            if mtp_drafts is not None and self._width > 1:
                device.fence(logits.device)()
        if self._width > 1:
            drafts = (
                self._drafts() if any(one.processor for one in settings) else [[]] * len(settings)
            )
            pairs = zip(settings, drafts, strict=True)
            settings = [one for pair in pairs for one in proposal.at_each_draft(*pair, self._width)]
        tokens, self._sampled = sampler.sample(self._kernels, logits, settings, self._draws)
        return tokens

    def score(self, span: int, logits: Tensor) -> None:
        wanted = self._spans[span]
        tokens = device.to_device(np.array(wanted.tokens), logits.device)
        wanted.report = sampler.report(logits, tokens, [wanted.alternatives] * len(tokens), {})

    def complete(self) -> StepOutput:
        """Call once the device has finished the step."""
        results, width, drafts = StepOutput(), self._width, self._drafts()
        samples = self._sampled.read() if self._sampled else []
        for index, (row, settings) in enumerate(self._sampling):
            accepted = 0
            if self._proposal and width > 1:  # As the runner has decided, from the same numbers.
                tried, own = self._proposal.counts[index], samples[index * width :]
                while accepted < tried and own[accepted].token == drafts[index][accepted]:
                    accepted += 1
                results.drafted += tried
                results.accepted += accepted
            results.samples[row.request_id] = new = samples[
                index * width : index * width + accepted + 1
            ]
            if settings.processor:
                for sample in new:
                    settings.processor.push(sample.token)
            if settings.drafts:
                drafted = self._mtp_drafts is None or row.tokens is None
                settings.drafts.learn(drafts[index] if drafted else (), [s.token for s in new])
        for span in self._spans:
            assert span.report is not None
            results.scores.append(Scores(span.request_id, span.position, span.report.read()))
        return results

    def _drafts(self) -> list[list[int]]:
        if self._mtp_drafts is not None:
            return self._mtp_drafts.tolist()
        return self._proposal.ngram_drafts if self._proposal else []

    def _cut(
        self, batch: HostBatch, index: int, row: Row, settings: SamplingParams
    ) -> list[tuple[int, int]]:
        start, spans = int(batch.rows.starts[index]), []
        successors = row.successors[: settings.prompt_length - 1 - row.offset]
        for done in range(0, len(successors), _SCORED_AT_ONCE):
            part, position = successors[done : done + _SCORED_AT_ONCE], row.offset + done + 1
            self._spans.append(_Span(row.request_id, position, part, settings.prompt_logprobs))
            spans.append((start + done, start + done + len(part)))
        return spans


def _add_drafts(inputs: ModelInput, batch: HostBatch, proposal: proposal.Proposal) -> None:
    inputs.limits = 1 + np.array(proposal.counts)
    tokens, _, _, _, req_indices = batch.per_token.reshape(5, -1, batch.width)
    req_indices[:, 1:] = 0  # Only a row's first token is the last sample.
    for drafts, mtp_drafts in zip(tokens[:, 1:], proposal.ngram_drafts, strict=False):
        drafts[: len(mtp_drafts)] = mtp_drafts


def _scoring(row: Row, settings: Mapping[str, SamplingParams]) -> SamplingParams | None:
    one = settings.get(row.request_id) if row.successors else None
    wanted = one and one.prompt_logprobs is not None and row.offset < one.prompt_length - 1
    return one if wanted else None
