"""The kernels of sparse attention and hyper-connections against `reference`, on any device.

Both sides get the same rounded inputs. A cache holds NaN wherever a kernel has no cause to read.
"""

from dataclasses import replace

import torch

from baton.kernels.interface import E4M3
from baton.kernels.reference.attention import narrow
from baton.kernels.sparse import KeyChoice, PagedKeys, StreamMixing
from baton.layers.page_table import PageTablePlanner
from tests.baton.kernels.cuda.comparisons import PAGE, Comparison, assert_close

# Heads, the key's width, the value's, and each selection's `every` and count.
PUBLISHED_ATTENTION = {
    "DeepSeek-V3.2": (128, 576, 512, [(1, 2048)]),
    "GLM-5, an eighth of the heads": (8, 576, 512, [(1, 2048)]),
    "DeepSeek-V4": (64, 512, 512, [(1, 128), (4, 512)]),
    "DeepSeek-V4, heavily compressed": (64, 512, 512, [(1, 128), (128, 8192)]),
    "GLM-5.3-Flash": (64, 512, 512, [(1, 2048), (1, 4)]),
}
# Heads, their width, the count and `every`.
PUBLISHED_INDEXERS = {
    "DeepSeek-V3.2": (64, 128, 2048, 1),
    "GLM-5": (32, 128, 2048, 1),
    "DeepSeek-V4": (64, 128, 512, 4),
}
# The group, the width and the result's width.
PUBLISHED_POOLS = [(4, 1024, 512), (128, 512, 512), (4, 256, 128), (4, 128, 128)]


def places(keys, token, numbers):
    table, last = keys.table, (numbers + 1) * keys.every - 1
    pages = table.pages[table.starts[token] + last // table.page_size]
    return pages, last % table.page_size // keys.every


def seen_counts(keys):
    return ((keys.table.positions + 1) // keys.every).clamp(max=keys.most).tolist()


def chosen(choice):
    return [row[:count].tolist() for row, count in zip(choice.numbers, choice.counts, strict=True)]


class SparseComparison(Comparison):
    def __init__(self, device, dtype, cache_dtype=None, longest=2**20):
        super().__init__(device, dtype)
        self.cache_dtype = cache_dtype or dtype
        self.planner = PageTablePlanner(False, PAGE, longest, device)

    def empty_keys(self, batch, dim, every=1):
        self.planner.prepare(batch)
        size = int(batch.rows.pages.max()) + 1, 1, -(-PAGE // every), dim
        cache = self.pool(*size, dtype=self.cache_dtype)[:, 0]
        return PagedKeys(cache, self.planner.table, every, 0.03 if cache.dtype == E4M3 else 1.0)

    def fill(self, keys, token, numbers, draw):
        values = draw(len(numbers), keys.cache.shape[-1])
        keys.cache[places(keys, token, numbers)] = narrow(values, keys.cache.dtype, keys.scale)

    def history(self, batch, dim, every=1, draw=None):
        keys = self.empty_keys(batch, dim, every)
        for end, length in zip(batch.rows.starts[1:], batch.rows.lengths, strict=True):
            numbers = torch.arange(length // every, device=self.device)
            self.fill(keys, end - 1, numbers, draw or self.fp32)
        return keys

    def whole_numbers(self, *shape):
        return torch.randint(-2, 3, shape, device=self.device).float()

    def rotate(self, tokens, heads, dim, interleaved):
        """The middle of each head turns, and the rest must stay."""
        x = self.random(heads, tokens, dim + 32).transpose(0, 1)
        expected, rotation = x.to(torch.float32, copy=True), self._rotation(tokens, dim)
        self.reference.rotate(expected[..., 16:-16], rotation, interleaved)
        self.cuda.rotate(x[..., 16:-16], rotation, interleaved)
        assert_close(x, expected, self.dtype)

    def write_keys(self, batch, dim, every):
        """Some numbers are past FP8's range."""
        x, keys = self.random(len(batch.tokens), dim).mul_(6), self.empty_keys(batch, dim, every)
        expected = replace(keys, cache=keys.cache.clone())
        self.reference.write_keys(x, expected)
        self.cuda.write_keys(x, keys)
        wanted = expected.cache.float()
        assert wanted.isfinite().any()
        torch.testing.assert_close(keys.cache.float(), wanted, rtol=0, atol=0, equal_nan=True)

    def pool_keys(self, batch, group, width, dim):
        raw, bias = self.history(batch, 2 * width), self.fp32(group, width)
        expected = self.reference.pool_keys(replace(raw, cache=raw.cache.float()), bias, dim)
        assert expected.isfinite().all()
        assert expected.any()
        assert_close(self.cuda.pool_keys(raw, bias, dim), expected, self.dtype)

    def index_inputs(self, batch, heads, dim, every, draw):
        tokens = len(batch.tokens)
        keys = self.empty_keys(batch, dim, every)
        stored = self.history(batch, dim, every, lambda *shape: draw(*shape) * keys.scale).cache
        # A power of two, so that the reference's keys are exact too.
        keys = replace(keys, cache=stored, scale=0.5 if stored.dtype == E4M3 else 1.0)
        return draw(tokens, heads, dim).to(self.dtype), draw(tokens, heads), keys

    def choose_exactly(self, batch, heads, dim, count, every=1):
        """Small whole numbers are exact in every type and sum in any order, and many scores tie."""
        inputs = self.index_inputs(batch, heads, dim, every, self.whole_numbers)
        expected = self.reference.choose_keys(*inputs, count)
        assert chosen(self.cuda.choose_keys(*inputs, count)) == chosen(expected)

    def choose_within_rounding(self, batch, heads, dim, count, every=1):
        """A key may displace a better one only by what fp32 sums can lose."""
        query, weights, keys = self.index_inputs(batch, heads, dim, every, self.fp32)
        choice = chosen(self.cuda.choose_keys(query, weights, keys, count))
        assert choice == chosen(self.cuda.choose_keys(query, weights, keys, count))
        for token, (numbers, seen) in enumerate(zip(choice, seen_counts(keys), strict=True)):
            assert numbers == sorted(set(numbers) & set(range(seen)))
            assert len(numbers) == min(seen, count)
            rows = keys.cache[places(keys, token, torch.arange(seen, device=self.device))].double()
            own, gains = query[token].double(), weights[token].double()
            scores = gains @ (own @ rows.T).relu()
            slack = (dim + heads) * 2**-23 * (gains.abs() @ own.abs() @ rows.abs().T)
            if seen > count:
                least_kept = (scores + slack)[numbers].min()
                scores[numbers] = -torch.inf
                assert (scores - slack).max() <= least_kept

    def selection(self, batch, dim, every, count):
        """Random keys of each token's. Only those are in the cache."""
        keys = self.empty_keys(batch, dim, every)
        counts = [min(seen, count) for seen in seen_counts(keys)]
        numbers = torch.full((len(counts), count), 2**30, dtype=torch.int32, device=self.device)
        for token, seen in enumerate(seen_counts(keys)):
            own = torch.randperm(seen, device=self.device)[:count]
            numbers[token, : len(own)] = own
            self.fill(keys, token, own, self.fp32)
        return keys, KeyChoice(numbers, numbers.new_tensor(counts))

    def attention_inputs(self, batch, heads, dim, value_dim, sources, sinks=False):
        selections = [self.selection(batch, dim, *source) for source in sources]
        query = self.random(heads, len(batch.tokens), dim).transpose(0, 1)
        sinks = 3 + 2 * self.fp32(heads) if sinks else None
        return query, selections, 1.5 * dim**-0.5, value_dim, sinks

    def attend_keys(self, batch, *sizes, sinks=False):
        """Token by token, since one with few keys has a far larger result than one with many."""
        query, *rest = self.attention_inputs(batch, *sizes, sinks)
        expected = self.reference.attend_keys(query.float(), *rest)
        actual = self.cuda.attend_keys(query, *rest)
        assert expected.isfinite().all()
        assert actual.dtype == self.dtype
        assert actual.is_contiguous()
        for ours, theirs in zip(actual, expected, strict=True):
            assert_close(ours, theirs, self.dtype)

    def streams(self, tokens, count, hidden, rounds):
        """The epsilons are large enough to matter."""
        streams, size = self.random(tokens, count, hidden).mul(2).contiguous(), (2 + count) * count
        inputs = 4 * self.fp32(tokens, size), self.fp32(size), StreamMixing(0.5, 0.01, rounds)
        expected, expected_weights = self.reference.read_streams(streams.float(), *inputs)
        x, weights = self.cuda.read_streams(streams, *inputs)
        assert_close(x, expected, self.dtype)
        assert_close(weights, expected_weights, torch.float32)
        self.check("write_streams", streams, self.random(tokens, hidden), expected_weights)
