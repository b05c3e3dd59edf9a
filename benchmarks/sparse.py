"""One sparse-attention layer on the CPU, at short and long contexts, against dense MLA.

Run `python -m benchmarks.sparse` from a checkout. The layers have published widths, random bf16
weights and an fp16 cache. A time is for the whole layer, projections included, with cold caches.
"""

import argparse
import re
import statistics
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path

import torch
from torch import Tensor

from baton.cache.pools import Pools
from baton.kernels.cpu import CpuKernels
from baton.layers.basic import ForwardContext, Mixer
from baton.layers.builder import Builder, Use
from baton.layers.causal_lm import Rope
from baton.layers.compressed_attention import CompressedAttention, CompressedSizes, Compressor
from baton.layers.indexed_attention import IndexedAttention
from baton.layers.indexer import Indexer, IndexerSizes, IndexKey, PooledIndexKey
from baton.layers.keys import PartialRope
from baton.layers.latent_attention import LatentAttention, LatentSizes
from baton.parallel import Mesh, Size, held
from benchmarks.layers import EVICTION_BYTES, PAGE_SIZE, make_batch, timed

CONTEXTS, BATCHES, CHUNK, ROUNDS = (4_000, 40_000), (1, 8), 256, 7
ROPE = Rope(10_000 ** -torch.arange(0, 1, 1 / 32))
V3 = LatentSizes(
    hidden=7168, heads=128, query_rank=1536, rank=512, nope_dim=128, rope_dim=64, value_dim=128
)


def deepseek_v32(build: Builder) -> Mixer:
    sizes = IndexerSizes(hidden=7168, query_rank=1536, heads=64, dim=128, count=2048)
    rope = PartialRope(build.kernels, ROPE.on(build.kernels), slice(64), interleaved=False)
    indexer = Indexer(build, sizes, IndexKey(build, sizes, rope), rope)
    return IndexedAttention(build, V3, indexer, replace(rope, dims=slice(512, None)))


def deepseek_v4_pro(build: Builder) -> Mixer:
    """A layer that pools by 4 and has an indexer."""
    sizes = CompressedSizes(
        hidden=7168, heads=128, dim=512, query_rank=1536, groups=16, output_rank=1024, window=128,
        eps=1e-6,
    )  # fmt: skip
    index = IndexerSizes(hidden=7168, query_rank=1536, heads=64, dim=128, count=1024, every=4)
    rope = PartialRope(build.kernels, ROPE.on(build.kernels), slice(-64, None), interleaved=True)
    key, compressor = (Compressor(build, sizes, dim, 4, True, rope) for dim in (128, 512))
    return CompressedAttention(build, sizes, rope, compressor, Indexer(build, index, key, rope))


def glm_5_3_flash(build: Builder) -> Mixer:
    sizes = replace(V3, hidden=4096, heads=64, nope_dim=256, rope_dim=0, value_dim=256)
    index = IndexerSizes(hidden=4096, query_rank=1536, heads=32, dim=128, count=512, every=4)
    indexer = Indexer(build, index, PooledIndexKey(build, index), None)
    return IndexedAttention(build, sizes, indexer, None)


DENSE = "Dense MLA (V3)"
LAYERS: dict[str, tuple[int, Callable[[Builder], Mixer]]] = {
    DENSE: (7168, lambda build: LatentAttention(build, V3)),
    "DeepSeek-V3.2": (7168, deepseek_v32),
    "DeepSeek-V4-Pro": (7168, deepseek_v4_pro),
    "GLM-5.3-Flash": (4096, glm_5_3_flash),
}


def _random(name: str, shape: tuple[Size, ...], use: Use) -> Tensor:
    sizes = list(map(held, shape))
    dtype = torch.float32 if use == "fp32" else torch.bfloat16
    bound = (3 / sizes[-1]) ** 0.5
    return (
        torch.empty(sizes, dtype=dtype).uniform_(-bound, bound) if sizes[1:] else torch.ones(sizes)
    )


class Layer:
    def __init__(self, name: str, threads: int) -> None:
        self.hidden, make = LAYERS[name]
        longest = max(CONTEXTS)
        kernels, self.pages = CpuKernels(threads), 1 + longest // PAGE_SIZE
        build = Builder(
            _random, lambda *_: (1, 1), kernels, longest, PAGE_SIZE, torch.float16, Mesh(), False
        )
        self.mixer, self.planned, self.layout = make(build), build.planned, build.layout
        pages = 1 + max(BATCHES) * self.pages
        pools = Pools(build.layout, {"kv": pages, "window": pages}, kernels.device)
        for field, pool in pools.tensors.items():
            if field.group.kind == "kv":  # The window pages that a row reads stay zero.
                pool.uniform_(-2, 2)
        self.cache = pools.views

    def step(self, rows: int, length: int, context: int) -> Callable[[], Tensor]:
        """The last `length` tokens of each row's context."""
        batch = make_batch(rows, length, context - length, self.pages)
        for kernel in self.planned:
            kernel.prepare(batch)
        x = torch.randn(rows * length, self.hidden)
        return lambda: self.mixer(x, ForwardContext(batch, self.cache, ROPE(batch.positions)))


def _memory(kind: str) -> float:
    match = re.search(rf"{kind}:\s*(\d+) kB", Path("/proc/self/status").read_text())
    assert match is not None
    return int(match[1]) / 1024


def prefill(name: str, layer: Layer, filler: Tensor) -> None:
    """A chunk's memory is how far it raises the process's peak."""
    layer.step(1, 2, 16)()
    before = _memory("VmRSS")
    for context in CONTEXTS:
        step = layer.step(1, CHUNK, context)
        Path("/proc/self/clear_refs").write_text("5")  # Resets the peak.
        seconds, _ = timed(step, filler)
        cache = layer.layout.entry_bytes("kv") * context / PAGE_SIZE / 2**20
        working = _memory("VmHWM") - before
        print(f"{name:<18}{context:>8,}{seconds:>10.2f}{working:>14.0f}{cache:>12.1f}", flush=True)


def decode(layers: dict[str, Layer], rows: int, context: int, filler: Tensor) -> None:
    """The layers take turns."""
    times: dict[str, list[float]] = {name: [] for name in layers}
    for _ in range(1 + ROUNDS):
        for name, layer in layers.items():
            times[name].append(timed(layer.step(rows, 1, context), filler)[0])
    for name, seconds in times.items():
        ratios = [dense / own for dense, own in zip(times[DENSE][1:], seconds[1:], strict=True)]
        low, middle, high = statistics.quantiles(ratios)
        own = f"{1000 * statistics.median(seconds[1:]):>8.1f}"
        print(f"{name:<18}{context:>8,}{rows:>6}{own}{middle:>8.2f}x ({low:.2f} to {high:.2f})")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=2)
    threads = parser.parse_args().threads
    torch.set_num_threads(threads)
    torch.set_grad_enabled(False)
    torch.manual_seed(0)
    filler = torch.ones(EVICTION_BYTES // 4)
    layers = {name: Layer(name, threads) for name in LAYERS}
    print(f"{'Decode':<18} context  rows      ms   speed over dense MLA (quartiles)")
    for context in CONTEXTS:
        for rows in BATCHES:
            decode(layers, rows, context, filler)
    print(f"\n{f'Last {CHUNK} tokens':<18} context   seconds   working MiB   cache MiB")
    for name, layer in layers.items():
        prefill(name, layer, filler)


if __name__ == "__main__":
    main()
