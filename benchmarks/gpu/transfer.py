"""One prompt's hand-off over NIXL, between two processes that share the card."""

import multiprocessing
from collections.abc import Iterator
from concurrent.futures import ProcessPoolExecutor

import torch
from torch import Tensor

from baton.cache.pools import Pools
from baton.scheduler.plan import Extent
from benchmarks.gpu import card
from benchmarks.gpu.model import cache_layout
from benchmarks.gpu.workload import PAGE_SIZE, Figure, Workload
from kv_transfer.handshake import RankMetadata

_SPREAD = 8  # A pool holds this many prompts, so that few of one's pages lie together.
_lenders: list[object] = []


def _noisy_pools(work: Workload, seed: int) -> tuple[Pools, Tensor, Extent]:
    """With the one tensor in them, and a prompt's place there."""
    torch.manual_seed(seed)
    count = -(-work.long_context // PAGE_SIZE)
    pools = Pools(cache_layout(work), {"kv": 1 + _SPREAD * count}, work.device)
    (tensor,) = pools.tensors.values()
    tensor.normal_()[-1].sum().item()  # NIXL doesn't wait for torch's stream.
    pages = 1 + torch.randperm(_SPREAD * count)[:count]
    return pools, tensor, Extent(work.long_context, tuple(pages.tolist()), None)


def _lend(work: Workload) -> tuple[RankMetadata, Extent]:
    """In the other process, which holds the cache until it ends."""
    from kv_transfer.agent import Agent

    pools, _, extent = _noisy_pools(work, seed=1)
    _lenders.append(agent := Agent("prefill", pools))
    return agent.metadata, extent


def measure(work: Workload) -> Iterator[Figure]:
    from kv_transfer.agent import Agent  # Here, so that the other parts run without NIXL.

    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn")) as other:
        lent = other.submit(_lend, work)
        pools, received, target = _noisy_pools(work, seed=2)
        agent = Agent("decode", pools)
        peer, source = lent.result()
        agent.connect("prefill", [peer])
        moved = agent.read("prefill", source, target)
        seconds = card.seconds_per_call(work, lambda: agent.read("prefill", source, target))
        agent.disconnect("prefill")
    _, sent, _ = _noisy_pools(work, seed=1)
    if not torch.equal(received[list(target.pages)], sent[list(source.pages)]):
        raise RuntimeError("the pages that NIXL read differ from their source")
    rate, limit = moved / seconds, card.copy_bandwidth(work) / 2  # Here a byte counts once.
    basis = f"{rate / 1e9:,.1f} of a copy's {limit / 1e9:,.0f} GB/s"
    basis += f"; {moved / 1e6:,.1f} MB in {1000 * seconds:.2f} ms"
    yield Figure(f"NIXL between two processes, {source.tokens:,} tokens", rate / limit, basis)
