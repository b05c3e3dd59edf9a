"""A loaded model with its pools, which runs steps in order, in the background."""

import threading
import time
from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future
from dataclasses import replace
from itertools import chain
from pathlib import Path
from typing import Any, Literal

import torch

from baton.cache.pools import Pools
from baton.engine import sizing
from baton.engine.batch import PADDING
from baton.engine.cores import Cores
from baton.engine.executor import Executor, RankLost, Rendezvous, results
from baton.engine.lockstep import Lockstep
from baton.engine.model_runner import ModelRunner
from baton.engine.rank import Rank
from baton.engine.step import RequestState, Step, StepOutput, fix_offsets
from baton.engine.step_shape import StepOffer, StepShape
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.sampling.logits_processor import LogitsParams, LogitsProcessor, token_mask
from baton.sampling.params import SamplingParams
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.plan import Copy, Plan, Row, RowKind
from baton.spec_decode.ngram import Drafter
from baton.spec_decode.proposal import SpecConfig

Mode = Literal["graph", "static", "eager"]

_DEPTH = 2  # One step runs while the next is prepared and queued behind it.
_HEAD_START_SECONDS = 0.002
_IDLE = RequestState(SamplingParams())
_DUMMY = SamplingParams(temperature=1.0, top_k=50, top_p=0.9, logprobs=1)


class Engine:
    def __init__(
        self,
        folder: Path,
        config: EngineConfig,
        rendezvous: Rendezvous | None = None,
        lockstep: Lockstep | None = None,
    ) -> None:
        """One attention group, of which this process is the first rank.

        Its other ranks come to `rendezvous`. `lockstep` leads to the worker's other groups.
        """
        self.config, self.lockstep = config, lockstep
        device_type = "cpu" if config.gpu is None else "cuda"
        self._spec = SpecConfig(config.speculative, config.width, config.drafting_rows, device_type)
        self.decode_steps = Counter[Mode]()
        place = rendezvous or lockstep
        self._rank = Rank(folder, config, ip=place.ip if place else "")
        self.executor = Executor(self._rank, rendezvous)
        if lockstep:
            lockstep.lost.add_done_callback(self._give_up_if_failed)
        self._latest: Future[StepOutput] = self._rank.lanes["completion"].submit(StepOutput)
        self._await_samples: Callable[[], object] = self._latest.result
        """Returns when every step so far has brought its requests' states up to date."""
        self._all_prepared = threading.Event()
        self._all_prepared.set()
        try:
            self._load(rendezvous)
        except torch.OutOfMemoryError:
            raise SetupError(
                "the GPU ran out of memory while loading: free it of other programs, lower "
                "--max-num-batched-tokens, or use --prefill 0 so that the weights load once"
            ) from None

    @property
    def runner(self) -> ModelRunner:
        return self._rank.runner

    @property
    def pools(self) -> Pools:
        return self.runner.pools

    @property
    def scheduler_config(self) -> SchedulerConfig:
        return SchedulerConfig(
            page_size=self.config.block_size,
            pages=self.sizes.pages,
            slots=self.sizes.slots,
            host_pages=self.sizes.host_pages,
            host_slots=self.sizes.host_slots,
            window=sizing.window_of(self.config, self.model.layout),
            window_pages=self.sizes.window_pages,
            host_window_pages=self.sizes.host_window_pages,
            prefix_caching=self.config.enable_prefix_caching,
            local_prefill_tokens=self.config.local_prefill_tokens,
            token_budget=self.config.token_budget,
            max_rows=self.config.max_rows,
            width=self.config.width,
        )

    def request_state(self, params: SamplingParams, tokens: Sequence[int]) -> RequestState:
        """With a copy of the processor, so that `params` can serve several choices."""
        if params.processor:
            params = replace(params, processor=params.processor.copy())
        return RequestState(params, Drafter(tokens) if self.config.width > 1 else None)

    def next_width(self, running: int, in_flight: int, may_draft: bool) -> int | None:
        """The width to plan the next step with, or None if it is too soon."""
        if in_flight >= _DEPTH:
            return None
        return self.config.width if may_draft and running <= self.config.drafting_rows else 1

    def launch(self, plan: Plan, requests: Mapping[str, RequestState]) -> Future[StepOutput]:
        """Queue a step. The future is done when the device has finished it.

        Drafts follow from the last token, and offsets from how many drafts were accepted. A step
        that needs either is prepared late: by the step thread, when the step before has ended.
        """
        await_samples = self._await_samples
        is_wide = needs_samples = False
        if self.config.width > 1:
            is_wide = any(row.length > row.known for row in plan.rows)
            needs_samples = is_wide or any(row.tentative for row in plan.rows)
        if not needs_samples and self._all_prepared.is_set():  # Steps are prepared in order.
            return self._queue(self._prepare(plan, requests, await_samples, counted=True))

        states = {row.request_id: requests[row.request_id] for row in plan.rows}  # They may end.
        self._all_prepared = prepared = threading.Event()

        def prepare_late() -> Step:
            if needs_samples:
                await_samples()
            arranged = self._prepare(fix_offsets(plan, states), states, await_samples, counted=True)
            prepared.set()
            return arranged()

        return self._queue(prepare_late, is_wide)

    def keep_in_step(self) -> None:
        """Join, on scratch, the steps that the other attention groups have begun."""
        while self.lockstep and self.lockstep.is_behind:
            row = replace(PADDING, offset=1, length=self.config.width, produces=1)
            step = self._launch_on_scratch([row], {PADDING.request_id: _IDLE})
            step.add_done_callback(self._give_up_if_failed)

    def copy(self, copies: Sequence[Copy]) -> Future[Any]:
        """Copy between the tiers, after the steps launched so far, and beside later ones."""
        earlier = self._latest

        def run() -> None:
            earlier.result()
            others = self.executor.tell_others("copy", Rank.copy, copies)
            self._rank.copy(copies)
            results(others)

        return self._rank.lanes["copy"].submit(run)

    @property
    def cores(self) -> Cores:
        return self._rank.cores

    def step_thread_seconds(self) -> float:
        return self._rank.step_thread_seconds()

    @property
    def expert_load(self) -> int:
        """As of the latest step that is done."""
        return int(self._expert_load)

    def warm_up(self) -> None:
        """Compile every kernel and capture the graphs, on scratch, before any request."""
        length = min(self.config.token_budget, self.sizes.max_model_len, 80)
        self._dummy_run(_DUMMY, decodes=0, length=length)
        self._dummy_run(_DUMMY, decodes=1, length=0)
        shapes = self.runner.buckets.shapes
        if self.config.gpu is not None and shapes and self.model.kernels.capturable:
            padding = [self._rank.batcher.batch([], rows, width) for rows, width in shapes]
            self.executor.everywhere("step", Rank.capture, padding)

    def close(self) -> None:
        if self.lockstep:  # First, or a step might wait for ever for the other groups.
            self.lockstep.close()
        self._rank.close()
        self.executor.close()

    def _give_up_if_failed(self, future: Future[Any]) -> None:
        if error := future.exception():
            self.executor.give_up(error if isinstance(error, RankLost) else RankLost(repr(error)))

    def _launch_on_scratch(
        self, rows: Sequence[Row], requests: Mapping[str, RequestState]
    ) -> Future[StepOutput]:
        return self._queue(self._prepare(Plan(0, rows), requests, self._await_samples))

    def _prepare(
        self,
        plan: Plan,
        requests: Mapping[str, RequestState],
        await_samples: Callable[[], object],
        counted: bool = False,
    ) -> Callable[[], Step]:
        """Returns a function for the step thread, which waits until the groups agree on a shape."""
        step = Step(self._spec, self.runner, plan, requests, await_samples)
        offers = None

        def arrange(agreed: Sequence[StepOffer]) -> None:
            step.arrange(self._rank.batcher, StepShape.of(agreed))
            if counted and (batch := step.inputs.batch) and batch.decodes:
                static: Mode = "static" if self.runner.graphs is None else "graph"
                self.decode_steps[static if batch.static else "eager"] += 1

        if plan.rows and self.lockstep and self.model.expert_counts:
            offers = self.lockstep.gather(step.offer())
        elif plan.rows:
            arrange([step.offer()])

        def arranged() -> Step:
            if offers:
                arrange(offers.result())
                self._expert_load.copy_(self.model.expert_load, non_blocking=True)
            return step

        return arranged

    def _queue(self, arranged: Callable[[], Step], is_wide: bool = False) -> Future[StepOutput]:
        def feed() -> tuple[Callable[[], None], list[Future[None]], Callable[[], StepOutput]]:
            step = arranged()
            others = []
            if self.config.ranks > 1:
                message = step.inputs.without_tables()
                others = self.executor.tell_others("step", Rank.feed_and_complete, message)
            await_device = self._rank.feed(step.inputs, step)
            if not is_wide:
                return await_device, others, step.complete
            await_device()  # In this thread, since the next step needs the samples before all else.
            output = step.complete()
            return await_device, others, lambda: output

        def complete() -> StepOutput:
            began = time.monotonic()
            await_device, others, read_output = fed.result()
            await_device()
            if (self.config.gpu is None or is_wide) and self._newest is not fed:
                # Completing takes the GIL. Let the step thread start the next kernels first.
                time.sleep(min(_HEAD_START_SECONDS, (time.monotonic() - began) / 5))
            for other in others:
                other.result()
            return read_output()

        self._newest = fed = self._rank.lanes["step"].submit(feed)
        self._latest = self._rank.lanes["completion"].submit(complete)
        self._await_samples = fed.result if is_wide else self._latest.result
        return self._latest

    def _load(self, rendezvous: Rendezvous | None) -> None:
        config, executor = self.config, self.executor
        lockstep = self.lockstep
        stores = rendezvous and rendezvous.store_address, lockstep and lockstep.hub.store
        executor.everywhere("step", Rank.join, *stores)
        loaded = executor.everywhere("step", Rank.load)
        if lockstep:
            loaded = list(chain.from_iterable(lockstep.gather(loaded).result()))
        identities, checksums, spares = zip(*loaded, strict=True)
        self.model = self._rank.model
        self._expert_load = torch.zeros(
            1, dtype=torch.int64, pin_memory=bool(lockstep) and config.gpu is not None
        )
        self.identity = identities[0] | {"weights' checksum": f"{sum(checksums) % 2**64:016x}"}
        for name, value in identities[0].items():
            if any(other[name] != value for other in identities):
                raise SetupError(f"the ranks of one worker differ in their {name}")
        context = self._rank.load_plan.spec.max_model_len
        if config.gpu is not None:  # Run the largest step on scratch alone, and see what is left.
            executor.everywhere("step", Rank.allocate, sizing.PoolSizes(1, 1, context))
            executor.everywhere("step", Rank.capture_pieces)
            decodes = config.max_rows - 1
            length = min(config.token_budget - decodes, context)
            params = _costliest(self.model.vocab_size, length)
            self._dummy_run(params, decodes, length, (config.token_budget - decodes) // length)
            # As many states as prompts can start with, and as many samples as drafts can ask for.
            self._dummy_run(params, 0, 1, max(config.max_rows, config.drafting_rows * config.width))
            spares = tuple(executor.everywhere("step", Rank.spare_gpu_memory))
        self.sizes = sizing.size_pools(config, self.model.layout, context, min(spares))
        executor.everywhere("step", Rank.allocate, self.sizes)

    def _dummy_run(
        self, params: SamplingParams, decodes: int, length: int, prompts: int = 1
    ) -> None:
        """Run decode rows and prompts on scratch."""
        rows: list[Row] = [replace(PADDING, offset=1, produces=1)] * decodes
        if length:
            tokens = [0] * length
            prompt = replace(PADDING, kind=RowKind.PREFILL, produces=1, length=length)
            rows += [replace(prompt, known=length, tokens=tokens, successors=tokens[1:])] * prompts
        requests = {PADDING.request_id: RequestState(params)}
        if len(rows) > 1:  # Unless every row asks for log-probabilities, their logits are copied.
            rows[0] = replace(rows[0], request_id="no logprobs")
            requests[rows[0].request_id] = RequestState(replace(params, logprobs=None))
        self._launch_on_scratch(rows, requests).result()


def _costliest(vocab_size: int, prompt_length: int) -> SamplingParams:
    """With every option that makes a copy of the logits."""
    edits = LogitsParams(bias={0: 1.0}, allowed=token_mask([0], vocab_size))
    return replace(
        _DUMMY,
        min_p=0.1,
        prompt_logprobs=1,
        prompt_length=prompt_length,
        processor=LogitsProcessor(edits, [], matcher=None),
    )
