"""One process's part of an engine: its share of the model and the pools, on its own device."""

import threading
import time
from collections.abc import Callable, Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import replace
from datetime import timedelta
from pathlib import Path
from typing import Any, Literal

import torch
import torch.distributed as dist

from baton.cache.pools import Pools
from baton.engine import device, sizing
from baton.engine.batch import PADDING, Batcher, HostBatch
from baton.engine.buckets import Buckets
from baton.engine.cores import Cores
from baton.engine.load_plan import LoadPlan
from baton.engine.model_input import LogitsReader, ModelInput
from baton.engine.model_runner import ModelRunner
from baton.engine.piecewise import PiecewiseGraphs
from baton.engine_config import EngineConfig
from baton.parallel import Group, Mesh
from baton.scheduler.plan import Copy

Address = tuple[str, int]
Lane = Literal["step", "completion", "copy", "any"]
"""One thread feeds the device and another waits for it, so that the caller does neither."""
_THREADS: dict[Lane, int] = {"step": 1, "completion": 1, "copy": 1, "any": 64}
_PATIENCE = timedelta(minutes=30)  # Ranks load at their own pace. A hang is the watchdog's to find.


class Rank:
    def __init__(self, folder: Path, config: EngineConfig, number: int = 0, ip: str = "") -> None:
        self.folder, self.config, self.number, self._ip = folder, config, number, ip
        self.lanes = {
            lane: ThreadPoolExecutor(count, f"baton-{lane}", device.enter, (config,))
            for lane, count in _THREADS.items()
        }
        self.cores = Cores(config.threads, config.cores)
        self.mesh = Mesh()
        self._pieces: PiecewiseGraphs | None = None
        self.agent: Any = None
        """For `kv_transfer`, which this package may not import."""

    def join(self, group_store: Address | None, worker_store: Address | None) -> None:
        """An axis of one rank has no store."""
        config = self.config
        self.mesh = Mesh(
            self._join(group_store, "attention", self.number, config.ranks),
            self._join(worker_store, f"data {self.number}", config.group, config.groups),
        )

    def _join(self, store_address: Address | None, name: str, rank: int, size: int) -> Group:
        if store_address is None:
            return Group()
        store = dist.PrefixStore(name, dist.TCPStore(*store_address, timeout=_PATIENCE))
        kind = getattr(dist, "ProcessGroupGloo" if self.config.gpu is None else "ProcessGroupNCCL")
        options = kind._Options() if self.config.gpu is None else kind.Options()
        options._timeout = _PATIENCE
        if self.config.gpu is None:  # Left to itself, gloo goes by the host's name.
            options._devices = [kind.create_device(hostname=self._ip)]
        return Group(rank, size, kind(store, rank, size, options))

    def load(self) -> tuple[dict[str, str], int, int]:
        """Returns the model's identity, our part of its checksum, and the memory left for pools."""
        self._step_thread_clock = time.pthread_getcpuclockid(threading.get_ident())
        self.load_plan = load_plan = LoadPlan.read(self.folder, self.config)
        assert load_plan.checkpoint is not None
        spare = sizing.spare_memory(self.config, load_plan.weight_bytes)
        identity = load_plan.identity()
        # First, since its parallel reads also bring the files into the page cache.
        checksum = load_plan.checkpoint.checksum(self.mesh.rank, self.mesh.size)
        kernels = device.make_kernels(self.config, load_plan.activation_dtype, self.cores)
        with device.loading():
            self.model = load_plan.load(kernels, self.mesh)
        load_plan.checkpoint.check_unchanged()
        return identity, checksum, spare

    def allocate(self, sizes: sizing.PoolSizes) -> None:
        layout, where = self.model.layout, self.model.kernels.device
        pools = Pools(layout, sizes.on_device, where)
        pinned = where.type == "cuda" and sizes.host_pages > 0
        host = Pools(layout, sizes.on_host, torch.device("cpu"), pinned)
        buckets, config = Buckets.of(self.config), self.config
        longest = self.load_plan.spec.max_model_len + config.width
        self.batcher = Batcher(
            config.max_rows, config.block_size, longest, sizing.window_of(config, layout)
        )
        self.runner = ModelRunner(self.model, pools, host, self.config.max_rows, buckets)
        self.runner.pieces = self._pieces
        if self.config.gpu is not None:
            torch.cuda.empty_cache()
            torch.cuda.reset_peak_memory_stats()

    def spare_gpu_memory(self) -> int:
        """After the steps since `allocate`."""
        free, _ = torch.cuda.mem_get_info()
        share = sizing.memory_share(self.config) - torch.cuda.max_memory_reserved()
        return max(0, min(share, free - sizing.GPU_OVERHEAD))

    def capture(self, padding: Sequence[HostBatch]) -> None:
        self.runner.capture(padding)

    def capture_pieces(self) -> None:
        """They serve from the next `allocate`, so the steps that size the pools are eager.

        Those steps' peak of memory then has the graphs' in it.
        """
        model = self.model
        # Attention groups that share experts would send each other their padding.
        exchanges = model.mesh.data.size > 1 and model.expert_counts
        if self.runner.buckets.piecewise and model.kernels.capturable and not exchanges:
            decode, prompt = replace(PADDING, offset=1), PADDING
            self._pieces = self.runner.capture_pieces(self.batcher.batch([decode, prompt], None))

    def feed(self, inputs: ModelInput, reader: LogitsReader | None = None) -> Callable[[], None]:
        """Returns a function that waits for the device to finish it."""
        self.runner.run(inputs, reader)
        return device.fence(self.model.kernels.device)

    def feed_and_complete(self, inputs: ModelInput) -> Future[None]:
        """For a rank that is sent `inputs.without_tables()`."""
        return self.lanes["completion"].submit(self.feed(inputs.with_tables(self.batcher)))

    def copy(self, copies: Sequence[Copy]) -> None:
        with device.beside_the_steps(self.model.kernels.device):
            self.runner.copy(copies)

    def step_thread_seconds(self) -> float:
        """The CPU time of the thread that runs the steps."""
        return time.clock_gettime(self._step_thread_clock)

    def abort(self) -> threading.Thread:
        """End any collective. NCCL would wait for ever for a rank that is gone.

        The thread may never end: NCCL then waits until every graph with a collective is freed.
        One of those may still be running, so they are left to the end of the process.
        """
        thread = threading.Thread(target=self.mesh.abort, name="baton-abort", daemon=True)
        thread.start()
        return thread

    def close(self) -> None:
        for lane in self.lanes.values():
            lane.shutdown()
        self.cores.close()
        self.agent = None  # Each one that lives slows every `munmap` of the process.
