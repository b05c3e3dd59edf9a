"""How much memory a worker may take, and how many pages and slots that makes."""

from dataclasses import dataclass, replace
from pathlib import Path

import psutil
import torch

from baton.cache.layout import Layout
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.scheduler.kinds import Kind, Window

GIB = 2**30
_HOST_SHARE = 0.75  # The rest is for Ray, the router, activations and the machine's other users.
GPU_OVERHEAD = 3 * GIB // 2  # What torch doesn't count or can't foresee: the context, and graphs.
_CPU_POOLS = 4 * GIB  # A prefix cache comes to fill its pools, and a CPU's memory has other users.
_TYPICAL_TOKENS = 4096
_HOST_REQUESTS = 8
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, slots=True)
class PoolSizes:
    pages: int
    slots: int | None
    max_model_len: int
    host_pages: int = 0
    host_slots: int = 0
    window_pages: int = 1
    """Only scratch, for a model without a window."""
    host_window_pages: int = 0

    @property
    def on_device(self) -> dict[Kind, int]:
        return {"kv": self.pages, "window": self.window_pages, "state": self.slots or 0}

    @property
    def on_host(self) -> dict[Kind, int]:
        """Ids start at 1 there too."""
        pages, window_pages, slots = self.host_pages, self.host_window_pages, self.host_slots
        return {"kv": 1 + pages, "window": 1 + window_pages, "state": 1 + slots}


def window_of(config: EngineConfig, layout: Layout) -> Window | None:
    return None if layout.window is None else Window(layout.window, config.block_size)


def format_bytes(count: float) -> str:
    for unit, size in (("GiB", GIB), ("MiB", 2**20), ("KiB", 2**10)):
        if count >= size:
            return f"{count / size:,.1f} {unit}"
    return f"{count:.0f} B"


def _host_memory() -> int:
    limits = [path.read_text().strip() for path in map(Path, _CGROUP_LIMITS) if path.exists()]
    return min([psutil.virtual_memory().total, *(int(x) for x in limits if x.isdigit())])


def _host_share(config: EngineConfig) -> int:
    return int(_host_memory() * _HOST_SHARE / config.sharers)


def memory_share(config: EngineConfig) -> int:
    """For one rank's weights and pools. Workers start together, so it ignores what is free."""
    if config.gpu is None:
        return _host_share(config)
    total = config.gpu_bytes or torch.cuda.get_device_properties(config.gpu).total_memory
    return int(total * config.gpu_memory_utilization / config.sharers) - GPU_OVERHEAD


def spare_memory(config: EngineConfig, weight_bytes: int) -> int:
    share = max(0, memory_share(config))
    if weight_bytes < share:
        return share - weight_bytes
    device = "this machine" if config.gpu is None else "the GPU"
    take = f"the weights take {format_bytes(weight_bytes)}"
    can = f"can have {format_bytes(share)}"
    if (ranks := config.ranks * config.groups) > 1:
        raise SetupError(f"{take} on each of {ranks} ranks, but a rank {can} of {device}")
    if config.sharers == 1:
        raise SetupError(f"{take}, but a worker {can} of {device}")
    raise SetupError(
        f"{take}, but each of the {config.sharers} workers on {device} {can}; "
        "with --prefill 0 --decode 1 they are loaded once"
    )


def size_pools(config: EngineConfig, layout: Layout, context: int, spare_bytes: int) -> PoolSizes:
    """Fill the spare memory, but with no more than the most requests at full length could use."""
    page_bytes, slot_bytes = layout.entry_bytes("kv"), layout.entry_bytes("state")
    host = _size_host_tier(config, layout)
    request_pages = 1 + -(-(context + config.width - 1) // config.block_size)
    budget = spare_bytes
    if config.gpu is None:
        spare_bytes = max(0, spare_bytes - layout.total_bytes(host))
        budget = min(spare_bytes, max(_CPU_POOLS, 4 * request_pages * page_bytes))
    slots = _count_slots(config, budget // 2 // slot_bytes) if slot_bytes else None
    state_bytes = (slots or 0) * slot_bytes

    useful = 1 + config.max_rows * request_pages
    affordable = min(spare_bytes - state_bytes, max(budget - state_bytes, budget // 2))
    window_pages = _count_window_pages(config, layout, request_pages, affordable)
    affordable -= window_pages * layout.entry_bytes("window")
    pages = config.num_blocks or max(2, min(useful, affordable // (page_bytes or 1)))
    sizes = PoolSizes(
        pages, slots, context, host["kv"], host["state"], window_pages, host["window"]
    )
    if (needed := layout.total_bytes(sizes.on_device)) > spare_bytes:
        windows = f", {window_pages} window pages" if layout.window else ""
        flag = " --num-window-blocks," if layout.window else ""
        raise SetupError(
            f"{pages} pages{windows} and {slots or 0} state slots take {format_bytes(needed)}, but "
            f"a worker has {format_bytes(spare_bytes)} beside its weights; lower --num-blocks,"
            f"{flag} --num-state-slots, --host-blocks on a CPU, or use --prefill 0"
        )
    return replace(sizes, max_model_len=_longest_request(config, layout, sizes))


def _count_slots(config: EngineConfig, affordable: int) -> int:
    # A finished request keeps its slot while a step or a lease is in flight: hence the extra.
    useful = config.max_rows + 2
    if config.enable_prefix_caching:
        useful += 3 * config.max_rows  # For checkpoints.
    return config.num_state_slots or 1 + max(1, min(useful, affordable))


def _count_window_pages(
    config: EngineConfig, layout: Layout, request_pages: int, budget: int
) -> int:
    """Of a budget for both kinds of page: as many typical requests in each, or else every seat."""
    if (window := window_of(config, layout)) is None:
        return 1
    if config.num_window_blocks:
        return config.num_window_blocks
    page_bytes, window_bytes = layout.entry_bytes("kv"), layout.entry_bytes("window")
    one = min(window.most_pages(config.width), request_pages)
    typical_pages = max(one, min(_TYPICAL_TOKENS // config.block_size, request_pages))
    balanced = budget // (one * window_bytes + typical_pages * page_bytes) * one
    chunks = 2 * config.token_budget // config.block_size  # One runs while the next is planned.
    seated = min(config.max_rows * (one + 1) + chunks, budget // 2 // window_bytes)
    asked_pages = config.num_blocks or (request_pages if config.max_model_len else 0)
    left = (budget - asked_pages * page_bytes) // window_bytes
    useful = config.num_blocks or 1 + config.max_rows * request_pages
    return min(useful, max(1 + one, min(max(balanced, seated), left)))


def _longest_request(config: EngineConfig, layout: Layout, sizes: PoolSizes) -> int:
    pages, name, flag = sizes.pages, "pages", "--num-blocks"
    window = window_of(config, layout)
    if window and sizes.window_pages < min(pages, 1 + window.most_pages(config.width)):
        pages, name, flag = sizes.window_pages, "window pages", "--num-window-blocks"
    capacity = (pages - 1) * config.block_size + 2 - config.width  # The last token is never cached.
    if config.max_model_len and capacity < sizes.max_model_len:
        raise SetupError(
            f"--max-model-len is {sizes.max_model_len}, but {pages} {name} hold a request of at "
            f"most {capacity} tokens; lower it, or raise {flag} if memory allows"
        )
    return min(sizes.max_model_len, capacity)


def _size_host_tier(config: EngineConfig, layout: Layout) -> dict[Kind, int]:
    """Windows and states get as many bytes as the pages, but a few requests' worth at least."""
    pages = config.host_blocks
    window = window_of(config, layout)
    of_request: dict[Kind, int] = {
        "window": window.most_pages(config.width) if window else 0,
        "state": 1,
    }
    entries: dict[Kind, int] = {"kv": pages, "window": 0, "state": 0}
    for kind, count in of_request.items():
        if size := layout.entry_bytes(kind):
            as_large = pages * layout.entry_bytes("kv") // size
            entries[kind] = min(pages, max(_HOST_REQUESTS * count, as_large))
    if (needed := layout.total_bytes(entries)) > (share := _host_share(config)):
        raise SetupError(
            f"--host-blocks {pages} takes {format_bytes(needed)}, but a worker can have "
            f"{format_bytes(share)} of this machine"
        )
    return entries
