"""Each CUDA kernel against `reference` in fp32, on the same inputs, on any device.

Pools are strided as the engine's are, and whatever no row has written holds NaN.
"""

import numpy as np
import torch

from baton.kernels.cuda import CudaKernels
from baton.kernels.interface import AttentionShape, Batch, LatentShape, Matrix, RowTable
from baton.kernels.reference import ReferenceKernels

PAGE = 16
# As a share of the largest expected value: four roundings in 16 bits, or fp32 sums in any order.
TOLERANCE = {torch.float32: 2e-5, torch.float16: 2**-9, torch.bfloat16: 2**-6}

# Of published models, from Qwen3-0.6B and DeepSeek-V2-Lite to Kimi K2 and Nemotron 3 Ultra.
PUBLISHED_HEADS = [(12, 4), (16, 8), (32, 2), (32, 8), (64, 2), (64, 8)]
# Heads, KV heads and head size, then `Comparison.attention`'s options.
PUBLISHED_VARIANTS = {
    "Muse Glimmer, window": ((32, 2, 128), dict(window=2048)),
    "MiniMax-M2": ((48, 8, 128), dict(rope_dim=64)),
    "Gemma 4, full": ((16, 2, 512), {}),
    "Gemma 4, window": ((32, 16, 256), dict(window=1024)),
    "gpt-oss, window": ((64, 8, 64), dict(window=128, sinks=True)),
    "gpt-oss, full": ((64, 8, 64), dict(sinks=True)),
    "Qwen3.5": ((24, 4, 256), dict(rope_dim=64)),
}
PUBLISHED_LATENT_HEADS = [16, 32, 64, 128]


def assert_close(actual, expected, dtype):
    assert actual.shape == expected.shape
    assert torch.equal(actual.isnan(), expected.isnan())
    error = (actual.float() - expected).nan_to_num().abs().max()
    assert error <= TOLERANCE[dtype] * expected.nan_to_num().abs().max()


def make_batch(rows, device, static=False, first_page=1, page_size=PAGE):
    """rows: (cached tokens, new tokens) each. Rows own every n-th page, and slots in reverse."""
    cached, new = np.array(rows, dtype=np.int32).T
    lengths = cached + new
    count = len(rows)
    places = np.arange(-(-lengths.max() // page_size))
    pages = first_page + np.arange(count)[:, None] + count * places
    pages = np.where(places * page_size < lengths[:, None], pages, 0).astype(np.int32)
    positions = np.concatenate([np.arange(*span) for span in zip(cached, lengths, strict=True)])
    slots = np.arange(count, 0, -1, dtype=np.int32)
    token_pages = pages[np.arange(count).repeat(new), positions // page_size]
    columns = (0 * positions, positions, token_pages, positions % page_size, slots)
    return Batch(
        *(torch.tensor(column, dtype=torch.int64, device=device) for column in columns),
        rows=RowTable(np.append(0, new.cumsum()).astype(np.int32), lengths, pages, slots),
        decodes=int(((new == 1) & (cached > 0)).cumprod().sum()),
        static=static,
    )


class Comparison:
    def __init__(self, device, dtype, layers=3):
        torch.manual_seed(0)
        self.device, self.dtype, self.layers = device, dtype, layers
        self.cuda = CudaKernels(device, dtype)
        self.reference = ReferenceKernels(device, torch.float32)

    def random(self, *shape):
        """An activation, cut from a wider one."""
        wider = torch.randn(*shape[:-1], shape[-1] + 8, device=self.device).to(self.dtype)
        return wider[..., 8:]

    def fp32(self, *shape):
        return torch.randn(*shape, device=self.device)

    def pool(self, entries, heads, *shape, dtype=None):
        """The second layer's view of a pool."""
        size = (entries, heads, self.layers, *shape)
        return torch.full(size, torch.nan, dtype=dtype or self.dtype, device=self.device)[:, :, 1]

    def check(self, name, *args, owners=None):
        """Compare the results, and the arguments that may have changed in place."""

        def widen(value):
            if isinstance(value, Matrix):
                return Matrix(value.data.float(), value.outputs, value.inputs)
            if isinstance(value, torch.Tensor) and value.is_floating_point():
                return value.to(torch.float32, copy=True)
            return value

        ours, theirs = owners or (self.cuda, self.reference)
        wide = [widen(arg) for arg in args]
        expected = getattr(theirs, name)(*wide)
        actual = getattr(ours, name)(*args)
        assert actual.dtype == self.dtype
        assert expected.isfinite().all()
        assert_close(actual, expected, self.dtype)
        for arg, widened in zip(args, wide, strict=True):
            if isinstance(arg, torch.Tensor) and arg.is_floating_point():
                assert_close(arg, widened, self.dtype)

    def norms(self, tokens, width):
        x = self.random(tokens, width)
        weight = self.fp32(width)
        self.check("rms_norm", x, weight, 0.1)
        self.check("rms_norm", self.random(tokens, 3, width), weight, 0.1)
        self.check("add_rms_norm", self.random(tokens, width), x, weight, 0.1)
        self.check("gated_rms_norm", x, self.random(tokens, width), weight, 4, 0.1)

    def activate(self, tokens, width, activation):
        self.check("activate", self.random(tokens, width).mul_(5), activation)

    def experts(self, tokens, experts, choices, width, inner, activation, biased=False):
        """The first and last experts get no tokens, and the second gets all of them."""
        outputs = inner if activation == "relu2" else 2 * inner
        up = (self.fp32(experts, outputs, width) / width**0.5).to(self.dtype)
        down = (self.fp32(experts, width, inner) / inner**0.5).to(self.dtype)
        scores = self.fp32(tokens, experts)
        scores[:, [0, -1]], scores[:, 1] = -9, 9
        up, down = Matrix(up, outputs, width), Matrix(down, width, inner)
        chosen = scores.topk(choices).indices
        weights = self.fp32(tokens, choices)
        inputs = [self.random(tokens, width), up, down, activation, chosen, weights]
        if biased:
            inputs.append((3 * self.fp32(experts, outputs), 5 * self.fp32(experts, width)))
        self.check("experts", *inputs)

    def _rotation(self, tokens, dim):
        angles = 3 * self.fp32(tokens, dim // 2)
        return torch.stack([angles.cos(), angles.sin()], dim=1)

    def _cache(self, batch, heads, *shape):
        """A cache that holds each row's history."""
        table = batch.rows
        cache = self.pool(int(table.pages.max()) + 1, heads, *shape)
        for pages, cached in zip(table.pages, table.lengths - np.diff(table.starts), strict=True):
            places = np.arange(cached)
            index = (
                torch.tensor(pages[places // PAGE]),
                ...,
                torch.tensor(places % PAGE),
                slice(None),
            )
            cache[index] = torch.randn_like(cache[index])
        return cache

    def attention(
        self, batches, heads, kv_heads, dim, rotary=True, rope_dim=None, window=None, sinks=False
    ):
        shape = AttentionShape(heads, kv_heads, dim, 1.5 * dim**-0.5, PAGE, self.dtype, window)
        sinks = 3 + 2 * self.fp32(heads) if sinks else None
        owners = self.cuda.attention(shape), self.reference.attention(shape)
        for batch in batches:
            tokens = len(batch.tokens)
            qkv = self.random(tokens, heads + 2 * kv_heads, dim)
            rotation = self._rotation(tokens, rope_dim or dim) if rotary else None
            for owner in owners:
                owner.prepare(batch)
            cache = self._cache(batch, kv_heads, 2, PAGE, dim)
            self.check("attend", qkv, rotation, cache, batch, sinks, owners=owners)

    def latent_attention(self, batches, heads, rank=512, interleaved=True, rotary=True):
        shape = LatentShape(heads, rank, 64, interleaved, rank**-0.5, PAGE, self.dtype, 2**14)
        owners = self.cuda.latent_attention(shape), self.reference.latent_attention(shape)
        for batch in batches:
            tokens = len(batch.tokens)
            query = self.random(heads, tokens, rank).transpose(0, 1)
            inputs = (
                self.random(tokens, heads, 64),
                self.random(tokens, rank),
                self.random(tokens, 64),
            )
            rotation = self._rotation(tokens, 64) if rotary else None
            for owner in owners:
                owner.prepare(batch)
            cache = self._cache(batch, 1, PAGE, rank + 64)
            self.check("attend", query, *inputs, rotation, cache, batch, owners=owners)

    def _slots(self, batch, heads, *shape, dtype=None):
        """A pool that holds the state of each row with a history."""
        table = batch.rows
        pool = self.pool(len(table.slots) + 2, heads, *shape, dtype=dtype)
        for slot in table.slots[table.lengths > np.diff(table.starts)]:
            pool[slot].normal_()
        return pool

    def causal_conv(self, batch, channels, taps=4, bias=True):
        x = self.random(len(batch.tokens), channels)
        weight = self.fp32(taps, channels)
        window = self._slots(batch, 1, taps - 1, channels)
        self.check("causal_conv", x, weight, self.fp32(channels) if bias else None, window, batch)

    def mamba_scan(self, batch, heads, groups, dim, state_dim):
        tokens = len(batch.tokens)
        x = self.random(tokens, heads, dim)
        dt = 0.2 * self.fp32(tokens, heads).sigmoid()
        a = -0.5 * self.fp32(heads).sigmoid()
        d = self.fp32(heads)
        b, c = (self.random(tokens, groups, state_dim) for _ in range(2))
        state = self._slots(batch, heads, dim, state_dim, dtype=torch.float32)
        self.check("mamba_scan", x, dt, a, b, c, d, state, batch)

    def delta_inputs(self, tokens, heads, dim):
        """Some key dimensions remember for hundreds of tokens, and others forget at once."""
        rates = torch.logspace(-3, 1, dim, device=self.device)
        decay = -rates * self.fp32(tokens, heads, dim).sigmoid()
        return self.random(tokens, 3, heads, dim), decay, self.fp32(tokens, heads).sigmoid()

    def delta_scan(self, batch, heads, dim):
        state = self._slots(batch, heads, dim, dim, dtype=torch.float32)
        self.check("delta_scan", *self.delta_inputs(len(batch.tokens), heads, dim), state, batch)

    def gated_delta_scan(self, batch, key_heads, heads, dim):
        tokens = len(batch.tokens)
        qkv = self.random(tokens, 2 * key_heads + heads, dim)
        rates = torch.logspace(-3, 1, heads, device=self.device)
        decay, beta = self.fp32(tokens, 2, heads).sigmoid().unbind(1)
        state = self._slots(batch, heads, dim, dim, dtype=torch.float32)
        self.check("gated_delta_scan", qkv, -rates * decay, beta, state, batch)
