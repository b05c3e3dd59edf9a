"""How much memory a worker may take, and how many pages and slots that makes."""

from dataclasses import dataclass
from pathlib import Path

import psutil
import torch

from baton.cache.layout import Layout
from baton.engine_config import EngineConfig
from baton.errors import SetupError

GIB = 2**30
_HOST_SHARE = 0.75  # The rest is for Ray, the router, activations and the machine's other users.
GPU_OVERHEAD = 3 * GIB // 2  # What torch doesn't count or can't foresee: the context, and graphs.
_CPU_POOLS = 4 * GIB  # A prefix cache comes to fill its pools, and a CPU's memory has other users.
_CGROUP_LIMITS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@dataclass(frozen=True, slots=True)
class PoolSizes:
    pages: int
    slots: int | None
    max_model_len: int
    host_pages: int = 0
    host_slots: int = 0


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
    if config.ranks > 1:
        raise SetupError(f"{take} on each of {config.ranks} ranks, but a rank {can} of {device}")
    if config.sharers == 1:
        raise SetupError(f"{take}, but a worker {can} of {device}")
    raise SetupError(
        f"{take}, but each of the {config.sharers} workers on {device} {can}; "
        "with --prefill 0 --decode 1 they are loaded once"
    )


def size_pools(config: EngineConfig, layout: Layout, context: int, spare_bytes: int) -> PoolSizes:
    """Fill the spare memory, but with no more than the most requests at full length could use."""
    page_bytes, slot_bytes = layout.entry_bytes("kv"), layout.entry_bytes("state")
    host_pages, host_slots, host_bytes = _size_host_tier(config, page_bytes, slot_bytes)
    request_pages = 1 + -(-(context + config.width - 1) // config.block_size)
    budget = spare_bytes
    if config.gpu is None:
        spare_bytes = max(0, spare_bytes - host_bytes)
        budget = min(spare_bytes, max(_CPU_POOLS, 4 * request_pages * page_bytes))
    slots = None
    if slot_bytes:
        # A finished request keeps its slot while a step or a lease is in flight: hence the extra.
        useful = 2 * config.max_rows if config.prefill_only else config.max_rows + 2
        if config.enable_prefix_caching:
            useful += 3 * config.max_rows  # For checkpoints.
        slots = config.num_state_slots or 1 + max(1, min(useful, budget // 2 // slot_bytes))
    state_bytes = (slots or 0) * slot_bytes

    useful = 1 + config.max_rows * request_pages
    affordable = min(spare_bytes - state_bytes, max(budget - state_bytes, budget // 2))
    pages = config.num_blocks or max(2, min(useful, affordable // (page_bytes or 1)))
    if (needed := pages * page_bytes + state_bytes) > spare_bytes:
        raise SetupError(
            f"{pages} pages and {slots or 0} state slots take {format_bytes(needed)}, but a worker "
            f"has {format_bytes(spare_bytes)} beside its weights; lower --num-blocks, "
            "--num-state-slots, --host-blocks on a CPU, or use --prefill 0"
        )

    capacity = (pages - 1) * config.block_size + 2 - config.width  # The last token is never cached.
    if config.max_model_len and capacity < context:
        raise SetupError(
            f"--max-model-len is {context}, but {pages} pages hold a request of at most {capacity} "
            "tokens; lower it, or raise --num-blocks if memory allows"
        )
    return PoolSizes(pages, slots, min(context, capacity), host_pages, host_slots)


def _size_host_tier(config: EngineConfig, page_bytes: int, slot_bytes: int) -> tuple[int, int, int]:
    """Pages, slots and their bytes. States get as many bytes as the pages, but 8 slots at least."""
    pages = config.host_blocks
    slots = min(pages, max(8, pages * page_bytes // slot_bytes)) if slot_bytes else 0
    needed = pages * page_bytes + slots * slot_bytes
    if needed > (share := _host_share(config)):
        raise SetupError(
            f"--host-blocks {pages} takes {format_bytes(needed)}, but a worker can have "
            f"{format_bytes(share)} of this machine"
        )
    return pages, slots, needed
