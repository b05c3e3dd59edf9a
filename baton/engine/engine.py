"""A loaded model with its pools, which runs steps in order, in the background."""

import threading
import time
from collections import Counter
from collections.abc import Mapping, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from pathlib import Path
from typing import Literal

import torch

from baton.cache.pools import Pools
from baton.engine import device, sizing
from baton.engine.batch import PADDING, Batcher
from baton.engine.config import EngineConfig
from baton.engine.recipe import Recipe
from baton.engine.runner import Runner, bucket_sizes
from baton.engine.step import Results, Step
from baton.errors import SetupError
from baton.sampling import Sampling
from baton.scheduler.config import SchedulerConfig
from baton.scheduler.plan import Copy, Plan, RowKind

Mode = Literal["graph", "static", "eager"]

_REHEARSED = Sampling(temperature=1.0, top_k=50, top_p=0.9, logprobs=1)


class Engine:
    def __init__(self, folder: Path, config: EngineConfig) -> None:
        self.config = config
        self.decode_steps = Counter[Mode]()
        # One thread feeds the device and another waits for it, so that the caller does neither.
        self._feeder, self._lander, self._copier = (
            ThreadPoolExecutor(1, name, initializer=device.enter, initargs=(config,))
            for name in ("baton-feeder", "baton-lander", "baton-copier")
        )
        self._latest: Future[Results] = self._lander.submit(Results)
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
            host_pages=self.sizes.host_pages,
            host_slots=self.sizes.host_slots,
            prefix_caching=self.config.enable_prefix_caching,
            local_prefill_tokens=self.config.local_prefill_tokens,
            token_budget=self.config.token_budget,
            max_rows=self.config.max_rows,
            prefill_only=self.config.prefill_only,
        )

    def launch(self, plan: Plan, settings: Mapping[str, Sampling]) -> Future[Results]:
        """Queue a step. The future is done when its samples and its cache writes have landed."""
        step = Step(self.runner, self._batcher, plan, settings)
        if step.host and step.host.decodes and not self.config.prefill_only:
            static: Mode = "static" if self.runner.graphs is None else "graph"
            self.decode_steps[static if step.host.static else "eager"] += 1
        fed = self._feeder.submit(step.feed, self._latest.result)
        self._latest = self._lander.submit(lambda: fed.result() or step.land())
        return self._latest

    def copy(self, copies: Sequence[Copy]) -> Future[None]:
        """Copy between the tiers, after the steps launched so far, and beside later ones."""
        earlier = self._latest

        def run() -> None:
            earlier.result()
            with device.beside_the_steps(self.model.kernels.device):
                self.runner.copy(copies)

        return self._copier.submit(run)

    def feeder_seconds(self) -> float:
        """The CPU time of the thread that runs the steps."""
        return time.clock_gettime(self._feeder_clock)

    def warm_up(self) -> None:
        """Compile every kernel and capture the graphs, on scratch, before any request."""
        self._feeder.submit(self._warm_up).result()

    def close(self) -> None:
        for thread in (self._feeder, self._lander, self._copier):
            thread.shutdown()

    def _load(self, folder: Path) -> None:
        self._feeder_clock = time.pthread_getcpuclockid(threading.get_ident())
        config = self.config
        recipe = Recipe.read(folder, config)
        spare = sizing.spare_memory(config, recipe.weight_bytes)
        kernels = device.make_kernels(config, recipe.activation_dtype)
        self.model, self.identity = recipe.load(kernels), recipe.identity()
        context = recipe.blueprint.max_model_len
        self._batcher = Batcher(config.max_rows, config.block_size, context)
        if config.gpu is not None:
            spare = self._measure_spare_memory(context)
        self.sizes = sizing.size_pools(config, self.model.layout, context, spare)
        self._allocate(self.sizes)

    def _allocate(self, sizes: sizing.PoolSizes) -> None:
        config, where = self.config, self.model.kernels.device
        eager = config.enforce_eager or config.prefill_only
        buckets = [] if eager else bucket_sizes(config.max_rows, where)
        layout, pinned = self.model.layout, where.type == "cuda" and sizes.host_pages > 0
        pools = Pools(layout, sizes.pages, sizes.slots or 0, where)
        host = Pools(
            layout, 1 + sizes.host_pages, 1 + sizes.host_slots, torch.device("cpu"), pinned
        )
        self.runner = Runner(self.model, pools, host, config.max_rows, buckets)

    def _measure_spare_memory(self, context: int) -> int:
        """Run the largest step on scratch alone, and see what is left of the GPU."""
        config = self.config
        self._allocate(sizing.PoolSizes(pages=1, slots=1, max_model_len=context))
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
        produces = int(not self.config.prefill_only)
        rows = [replace(PADDING, offset=1, produces=produces)] * decodes
        if length:
            prompt = replace(PADDING, kind=RowKind.PREFILL, produces=produces)
            count = (self.config.token_budget - decodes) // length if fill else 1
            rows += [replace(prompt, length=length, known=length, tokens=[0] * length)] * count
        step = Step(self.runner, self._batcher, Plan(0, rows), {PADDING.request_id: _REHEARSED})
        step.feed(lambda: None)
        step.land()
