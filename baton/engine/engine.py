"""A loaded model with its pools, which runs steps in order, in the background."""

from collections import Counter
from collections.abc import Callable, Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from baton.cache.pools import Pools
from baton.engine import device, sampler, sizing
from baton.engine.batch import PADDING, Batcher, HostBatch
from baton.engine.config import EngineConfig
from baton.engine.recipe import Recipe
from baton.engine.runner import Runner, bucket_sizes
from baton.errors import SetupError
from baton.kernels.interface import Draws
from baton.sampling import Sample, Sampling
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.plan import Row, RowKind, can_replay

Mode = Literal["graph", "static", "eager"]
Samples = dict[str, Sample]

_REHEARSED = Sampling(temperature=1.0, top_k=50, top_p=0.9, logprobs=1)


class Engine:
    def __init__(self, folder: Path, config: EngineConfig) -> None:
        self.config = config
        self.decode_steps = Counter[Mode]()
        # One thread feeds the device and another waits for it, so that the caller does neither.
        self._feeder, self._lander = (
            ThreadPoolExecutor(1, name, initializer=device.enter, initargs=(config,))
            for name in ("baton-feeder", "baton-lander")
        )
        try:
            self._feeder.submit(self._load, folder).result()
        except torch.OutOfMemoryError:
            raise SetupError(
                "the GPU ran out of memory while loading: free it of other programs, lower "
                "--max-num-batched-tokens, or use --prefill 0 so that the weights load once"
            ) from None

    @property
    def pools(self) -> Pools:
        return self.runner.pools

    @property
    def scheduler_config(self) -> SchedulerConfig:
        return SchedulerConfig(
            page_size=self.config.block_size,
            pages=self.sizes.pages,
            slots=self.sizes.slots,
            token_budget=self.config.token_budget,
            max_rows=self.config.max_rows,
            prefill_only=self.config.prefill_only,
        )

    def launch(self, rows: Sequence[Row], settings: Mapping[str, Sampling]) -> Future[Samples]:
        """Queue a step. The future is done when its samples and its cache writes have landed."""
        host = self._batch(rows)
        if host.decodes and not self.config.prefill_only:
            static: Mode = "static" if self.runner.graphs is None else "graph"
            self.decode_steps[static if host.static else "eager"] += 1
        fed = self._feeder.submit(self._step(host, rows, settings))
        return self._lander.submit(lambda: fed.result()())

    def warm_up(self) -> None:
        """Compile every kernel and capture the graphs, on scratch, before any request."""
        self._feeder.submit(self._warm_up).result()

    def close(self) -> None:
        self._feeder.shutdown()
        self._lander.shutdown()

    def _batch(self, rows: Sequence[Row]) -> HostBatch:
        static = self.runner.buckets and can_replay(rows, width=1)
        return self._batcher.batch(rows, self.runner.bucket(len(rows)) if static else None)

    def _step(
        self, host: HostBatch, rows: Sequence[Row], settings: Mapping[str, Sampling]
    ) -> Callable[[], Callable[[], Samples]]:
        """Prepare here; returns the feeder's part, which returns the lander's."""
        runner, kernels = self.runner, self.model.kernels
        indices = [index for index, row in enumerate(rows) if row.samples]
        sampling = [rows[index] for index in indices]
        chosen = [settings[row.request_id] for row in sampling]
        positions = [row.offset + row.length for row in sampling]
        draws: Draws = sampler.make_draws(chosen, positions, self.model.vocab_size)

        def feed() -> Callable[[], Samples]:
            sampled = None
            if (logits := runner.run(host, indices)) is not None:
                tokens, sampled = sampler.sample(kernels, logits, chosen, draws)
                runner.remember([row.seat for row in sampling], tokens)
            wait = device.fence(kernels.device)

            def land() -> Samples:
                wait()
                ids = [row.request_id for row in sampling]
                return dict(zip(ids, sampled.read() if sampled else [], strict=True))

            return land

        return feed

    def _load(self, folder: Path) -> None:
        config = self.config
        recipe = Recipe.read(folder, config)
        spare = sizing.spare_memory(config, recipe.weight_bytes)
        kernels = device.make_kernels(config, recipe.activation_dtype)
        self.model = recipe.load(kernels)
        context = recipe.blueprint.max_model_len
        self._batcher = Batcher(config.max_rows, config.block_size, context)
        if config.gpu is not None:
            spare = self._measure_spare_memory(context)
        self.sizes = sizing.size_pools(config, self.model.layout, context, spare)
        self._allocate(self.sizes.pages, self.sizes.slots or 0)

    def _allocate(self, pages: int, slots: int) -> None:
        config, where = self.config, self.model.kernels.device
        eager = config.enforce_eager or config.prefill_only
        buckets = [] if eager else bucket_sizes(config.max_rows, where)
        pools = Pools(self.model.layout, pages, slots, where)
        self.runner = Runner(self.model, pools, config.max_rows, buckets)

    def _measure_spare_memory(self, context: int) -> int:
        """Run the largest step on scratch alone, and see what is left of the GPU."""
        config = self.config
        self._allocate(pages=1, slots=1)
        torch.cuda.empty_cache()
        torch.cuda.reset_peak_memory_stats()
        decodes = config.max_rows - 1
        self._rehearse(decodes, min(config.token_budget - decodes, context), fill=True)
        peak = torch.cuda.max_memory_reserved()
        free, _ = torch.cuda.mem_get_info()
        return max(0, min(sizing.memory_share(config) - peak, free - sizing.GPU_OVERHEAD))

    def _warm_up(self) -> None:
        length = min(self.config.token_budget, self.sizes.max_model_len, 80)
        self._rehearse(decodes=0, length=length)
        self._rehearse(decodes=1, length=0)
        if self.config.gpu is not None and self.runner.buckets and self.model.kernels.capturable:
            self.runner.capture([self._batcher.batch([], size) for size in self.runner.buckets])

    def _rehearse(self, decodes: int, length: int, fill: bool = False) -> None:
        """Run decode rows and a prompt on scratch. With `fill`, prompts up to the token budget."""
        samples = not self.config.prefill_only
        rows = [replace(PADDING, offset=1, samples=samples)] * decodes
        if length:
            prompt = replace(PADDING, kind=RowKind.PREFILL, samples=samples)
            count = (self.config.token_budget - decodes) // length if fill else 1
            rows += [replace(prompt, length=length, known=length, tokens=[0] * length)] * count
        self._step(self._batch(rows), rows, {PADDING.request_id: _REHEARSED})()()
