"""One step's way through the engine: prepared by the caller, fed to the device, then read."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field

import numpy as np

from baton.engine import device, sampler
from baton.engine.batch import Batcher
from baton.engine.runner import Runner
from baton.sampling import Sample, Sampling
from baton.scheduler.plan import Plan, Row, can_replay

_SCORED_AT_ONCE = 256  # Logits for a whole chunk can take gigabytes.


@dataclass(frozen=True, slots=True)
class Scores:
    """Prompt tokens with their log-probabilities."""

    request_id: str
    position: int
    samples: Sequence[Sample]


@dataclass(slots=True)
class Results:
    samples: dict[str, Sequence[Sample]] = field(default_factory=dict)
    scores: list[Scores] = field(default_factory=list)


class Step:
    def __init__(
        self, runner: Runner, batcher: Batcher, plan: Plan, settings: Mapping[str, Sampling]
    ) -> None:
        """`settings` has an entry for each request that samples or is scored."""
        self._runner, self._plan, rows = runner, plan, plan.rows
        self._sampling = [index for index, row in enumerate(rows) if row.produces]
        self._settings = [settings[rows[index].request_id] for index in self._sampling]
        self._scored = {
            index: one
            for index, row in enumerate(rows)
            if row.successors and _is_scored(row, one := settings.get(row.request_id, Sampling()))
        }
        static = runner.buckets and not self._scored and can_replay(rows, width=1)
        bucket = runner.bucket(len(rows)) if static else None
        self.host = batcher.batch(rows, bucket) if rows else None
        positions = [rows[index].offset + rows[index].known for index in self._sampling]
        self._draws = sampler.make_draws(self._settings, positions, runner.model.vocab_size)
        self._sampled: sampler.Sampled | None = None
        self._reports: list[tuple[str, int, sampler.Sampled]] = []

    def feed(self, await_earlier_steps: Callable[[], object]) -> None:
        """Queue the step on the device."""
        runner, rows = self._runner, self._plan.rows
        runner.copy(self._plan.before)
        logits = runner.run(self.host, self._sampling) if self.host else None
        if logits is not None:
            if any(one.shaper for one in self._settings):
                await_earlier_steps()  # Their tokens shape these logits. The device has work.
            tokens, self._sampled = sampler.sample(
                runner.model.kernels, logits, self._settings, self._draws
            )
            runner.remember([rows[index].seat for index in self._sampling], tokens)
        for index, settings in self._scored.items():
            self._score(index, settings)
        runner.copy(self._plan.after)
        self._wait = device.fence(runner.model.kernels.device)

    def land(self) -> Results:
        self._wait()
        results = Results()
        samples = self._sampled.read() if self._sampled else []
        for index, settings, sample in zip(self._sampling, self._settings, samples, strict=True):
            results.samples[self._plan.rows[index].request_id] = (sample,)
            if settings.shaper:
                settings.shaper.push(sample.token)
        for request_id, position, report in self._reports:
            results.scores.append(Scores(request_id, position, report.read()))
        return results

    def _score(self, index: int, settings: Sampling) -> None:
        assert self.host is not None
        row, start = self._plan.rows[index], int(self.host.rows.starts[index])
        successors = row.successors[: settings.prompt_length - 1 - row.offset]
        for done in range(0, len(successors), _SCORED_AT_ONCE):
            part = successors[done : done + _SCORED_AT_ONCE]
            logits = self._runner.logits_of(start + done, start + done + len(part))
            tokens = device.to_device(np.array(part), logits.device)
            report = sampler.report(logits, tokens, [settings.prompt_logprobs] * len(part), {})
            self._reports.append((row.request_id, row.offset + done + 1, report))


def _is_scored(row: Row, settings: Sampling) -> bool:
    return settings.prompt_logprobs is not None and row.offset < settings.prompt_length - 1
