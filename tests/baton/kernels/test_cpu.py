"""Every CPU kernel against the reference."""

from dataclasses import replace

import numpy as np
import pytest
import torch
from torch.testing import assert_close

from baton.kernels.cpu import CpuKernels
from baton.kernels.interface import (
    AttentionShape,
    Batch,
    LatentShape,
    Matrix,
    RowTable,
    SamplingBatch,
)
from baton.kernels.reference import ReferenceKernels

REFERENCE = ReferenceKernels(torch.device("cpu"), torch.float32)
DTYPES = [torch.bfloat16, torch.float16, torch.float32]
CLOSE = {"rtol": 2e-5, "atol": 2e-5}
PADDING = None
# Each row's (earlier tokens, new tokens): decodes, padding, then prompts and later chunks.
ROWS = [(1, 1), (127, 1), (128, 1), (300, 1), PADDING, PADDING, (0, 1), (0, 2), (0, 150), (99, 41)]


@pytest.fixture(params=[1, 3], ids=["1 thread", "3 threads"])
def cpu(request):
    torch.manual_seed(0)
    return CpuKernels(request.param)


def strided(*shape):
    """Random values, with NaN between the rows of every axis."""
    inner = torch.full([size + 1 for size in shape], torch.nan)[tuple(map(slice, shape))]
    return inner.copy_(torch.randn(shape))


def weight(*shape, dtype):
    return (torch.randn(shape) / shape[-1] ** 0.5).to(dtype)


def stack(kernels, weights):
    return Matrix(torch.stack([kernels.pack(one).data for one in weights]), *weights.shape[1:])


def make_batch(rows, page_size=16):
    """A batch on shuffled pages and slots, and which of its tokens aren't padding."""
    spans = [row or (0, 1) for row in rows]
    lengths = np.array([sum(span) for span in spans], np.int32)
    needed = np.where([row is PADDING for row in rows], 0, -(-lengths // page_size))
    free = iter(torch.randperm(needed.sum()).add(1).tolist())
    pages = np.zeros((len(rows), needed.max() + 1), np.int32)[:, :-1]
    for row, count in enumerate(needed):
        pages[row, :count] = [next(free) for _ in range(count)]
    slots = np.array([len(rows) - i if row else 0 for i, row in enumerate(rows)], np.int32)
    starts = np.cumsum([0] + [new for _, new in spans], dtype=np.int32)
    owners = np.repeat(np.arange(len(rows)), np.diff(starts))
    positions = torch.cat([torch.arange(old, old + new) for old, new in spans])
    batch = Batch(
        tokens=torch.zeros_like(positions),
        positions=positions,
        pages=torch.tensor(pages[owners, positions.numpy() // page_size]).long(),
        offsets=positions % page_size,
        slots=torch.tensor(slots).long(),
        rows=RowTable(starts, lengths, pages, slots),
        decodes=rows.count(PADDING) + sum(old > 0 and new == 1 for old, new in spans),
        static=False,
    )
    return batch, torch.tensor(slots[owners] > 0)


def make_cache(rows, batch, heads, entry_shape, dtype):
    """One layer of a two-layer pool: NaN but for the rows' earlier tokens."""
    page_size = entry_shape[-2]
    pool = torch.full((batch.rows.pages.max() + 1, heads, 2, *entry_shape), torch.nan, dtype=dtype)
    for row, pages in zip(rows, batch.rows.pages, strict=True):
        earlier, _ = row or (0, 1)
        for position in range(earlier):
            pool[pages[position // page_size], :, 1, ..., position % page_size, :].normal_()
    return pool[:, :, 1]


def make_rotation(tokens, dim):
    """Quarter turns and their halves, whose products are exact, so caches round the same way."""
    return torch.randint(-2, 3, (tokens, 2, dim // 2)) / 2


def attend(attention, batch, *tensors, **options):
    attention.prepare(batch)
    return attention.attend(*tensors, batch, **options)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("outputs", "inputs"), [(1, 1), (16, 64), (37, 19), (130, 1500)])
def test_linear(cpu, dtype, outputs, inputs):
    values = weight(outputs, inputs, dtype=dtype)
    bias = torch.randn(outputs)
    packed, plain = cpu.pack(values), REFERENCE.pack(values)
    assert packed.data.dtype == dtype
    for tokens in [*range(14), 101]:
        x = strided(tokens, inputs)
        assert_close(cpu.linear(x, packed), REFERENCE.linear(x, plain), **CLOSE)
        assert_close(cpu.linear(x, packed, bias), REFERENCE.linear(x, plain, bias), **CLOSE)
    ids = torch.randperm(outputs)
    assert_close(cpu.embed(ids, packed), REFERENCE.embed(ids, plain), rtol=0, atol=0)
    assert cpu.embed(ids, packed).is_contiguous()


def test_linear_gives_a_row_the_same_bits_in_any_batch(cpu):
    packed = cpu.pack(weight(140, 300, dtype=torch.bfloat16))
    x = torch.randn(20, 300)
    x[3] = torch.nan
    alone = torch.cat([cpu.linear(row[None], packed) for row in x])
    assert_close(cpu.linear(x, packed), alone, rtol=0, atol=0, equal_nan=True)
    assert alone.isnan().any(1).tolist() == [row == 3 for row in range(20)]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_every_16_bit_weight_widens_exactly(cpu, dtype):
    values = torch.arange(-(2**15), 2**15).short().view(dtype)[:, None]
    result = cpu.linear(torch.ones(1, 1), cpu.pack(values))
    assert_close(result, values.float().T, rtol=0, atol=0, equal_nan=True)


def test_linear_refuses_the_wrong_width(cpu):
    with pytest.raises(ValueError, match="takes 8 fp32 inputs, not 7"):
        cpu.linear(torch.ones(1, 7), cpu.pack(torch.ones(4, 8)))


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("tokens", "heads"), [(1, 1), (1, 5), (9, 3)])
def test_head_linear(cpu, dtype, tokens, heads):
    values = weight(heads, 21, 35, dtype=dtype)
    x = strided(tokens, heads, 35)
    expected = REFERENCE.head_linear(x, stack(REFERENCE, values))
    assert_close(cpu.head_linear(x, stack(cpu, values)), expected, **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(("activation", "projections"), [("swiglu", 2), ("relu2", 1)])
@pytest.mark.parametrize("tokens", [1, 200])
def test_experts(cpu, dtype, activation, projections, tokens):
    up, down = weight(7, 23 * projections, 1100, dtype=dtype), weight(7, 1100, 23, dtype=dtype)
    x, weights = strided(tokens, 1100), strided(tokens, 3)
    x[5:6] = torch.nan
    chosen = (torch.rand(tokens, 7) * torch.tensor([1, 0, 9, 1, 1, 1, 0.5])).topk(3).indices
    result, expected = (
        kernels.experts(x, stack(kernels, up), stack(kernels, down), activation, chosen, weights)
        for kernels in (cpu, REFERENCE)
    )
    assert_close(result, expected, equal_nan=True, **CLOSE)


@pytest.mark.parametrize("tokens", [1, 40])
def test_experts_with_biases(cpu, tokens):
    up, down = (weight(5, *size, dtype=torch.bfloat16) for size in ((46, 70), (70, 23)))
    biases = strided(5, 46).mul_(5), strided(5, 70)
    chosen = torch.rand(tokens, 6).topk(3).indices  # Expert 5 is another rank's.
    x, weights = strided(tokens, 70), torch.randn(tokens, 3).masked_fill(chosen == 5, 0)
    result, expected = (
        k.experts(x, stack(k, up), stack(k, down), "swiglu_oai", chosen, weights, biases)
        for k in (cpu, REFERENCE)
    )
    assert_close(result, expected, **CLOSE)


@pytest.mark.parametrize("activation", ["geglu", "swiglu_oai", "swiglu_limited"])
def test_gelu_and_capped_gates(cpu, activation):
    """In fp64, since 1 + tanh cancels for a negative gate."""
    x = strided(70, 154).mul_(torch.logspace(-3, 3, 70)[:, None])
    x[5, :77] = x[6, 77:] = torch.nan
    expected = REFERENCE.activate(x.double(), activation).float()
    assert_close(cpu.activate(x, activation), expected, rtol=2e-6, atol=1e-6, equal_nan=True)


@pytest.mark.parametrize("activation", ["swiglu", "relu2"])
@pytest.mark.parametrize(("tokens", "width"), [(1, 2), (70, 154)])
def test_activate(cpu, activation, tokens, width):
    x = strided(tokens, width).mul_(torch.logspace(-3, 3, tokens)[:, None])
    x[5:6] = torch.nan
    expected = REFERENCE.activate(x, activation)
    assert_close(cpu.activate(x, activation), expected, rtol=2e-6, atol=1e-20, equal_nan=True)


@pytest.mark.parametrize("shape", [(1, 1), (70, 77), (1, 3, 64), (40, 3, 21)])
def test_rms_norm(cpu, shape):
    x = strided(*shape)
    scale = torch.randn(shape[-1])
    assert_close(cpu.rms_norm(x, scale, 0.1), REFERENCE.rms_norm(x, scale, 0.1), **CLOSE)


@pytest.mark.parametrize("shape", [(1, 1), (70, 77)])
def test_add_rms_norm(cpu, shape):
    residual = strided(*shape)
    x = strided(*shape)
    scale = torch.randn(shape[-1])
    total = residual.clone()
    expected = REFERENCE.add_rms_norm(total, x, scale, 1e-5)
    assert_close(cpu.add_rms_norm(residual, x, scale, 1e-5), expected, **CLOSE)
    assert torch.equal(residual, total)


@pytest.mark.parametrize(("tokens", "width", "groups"), [(1, 64, 1), (70, 111, 3)])
def test_gated_rms_norm(cpu, tokens, width, groups):
    inputs = strided(tokens, width), strided(tokens, width), torch.randn(width), groups, 1e-5
    assert_close(cpu.gated_rms_norm(*inputs), REFERENCE.gated_rms_norm(*inputs), **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "page_size", "rotary"),
    [(9, 3, 64, 16, True), (2, 2, 6, 1, True), (7, 1, 42, 5, True), (4, 2, 80, 200, False)],
)
def test_attention(cpu, dtype, heads, kv_heads, dim, page_size, rotary):
    shape = AttentionShape(heads, kv_heads, dim, 2 * dim**-0.5, page_size, dtype)
    batch, real = make_batch(ROWS, page_size)
    cache = make_cache(ROWS, batch, kv_heads, (2, page_size, dim), dtype)
    qkv = strided(len(real), heads + 2 * kv_heads, dim)
    qkv[~real] = torch.nan
    rotation = make_rotation(len(real), dim) if rotary else None
    expected_cache = cache.clone()
    expected = attend(REFERENCE.attention(shape), batch, qkv, rotation, expected_cache)
    result = attend(cpu.attention(shape), batch, qkv, rotation, cache)
    assert_close(result[real], expected[real], **CLOSE)
    assert_close(cache, expected_cache, rtol=0, atol=0, equal_nan=True)


def by_definition(shape, qkv, rotation, sinks):
    """One whole prompt's attention, with no cache and a sink as one more column of scores."""
    query, key, value = qkv.split([shape.heads, shape.kv_heads, shape.kv_heads], dim=1)
    key, value = (x.repeat_interleave(shape.heads // shape.kv_heads, 1) for x in (key, value))
    turn, pairs = torch.complex(*rotation[:, None].unbind(2)), rotation.shape[-1]

    def rotated(x):
        turned = torch.complex(x[..., :pairs], x[..., pairs : 2 * pairs]) * turn
        return torch.cat([turned.real, turned.imag, x[..., 2 * pairs :]], -1)

    scores = torch.einsum("qhd,khd->hqk", rotated(query), rotated(key)) * shape.scale
    seen = torch.ones(len(qkv), len(qkv)).tril().triu(1 - shape.window)
    scores = torch.cat([scores + seen.log(), sinks[:, None, None].expand(-1, len(qkv), 1)], -1)
    return torch.einsum("hqk,khd->qhd", scores.softmax(-1)[..., :-1], value).flatten(1)


def test_rotation_stays_precise_at_far_positions(cpu):
    positions = torch.cat([torch.arange(20), torch.randint(2**20, (50,))])
    frequencies = 1e6 ** -torch.linspace(0, 1, 33)
    expected = REFERENCE.rotation(positions, frequencies, 1.3)
    assert_close(cpu.rotation(positions, frequencies, 1.3), expected, rtol=0, atol=5e-7)


def test_the_reference_has_windows_sinks_and_partial_rope_as_defined():
    shape = AttentionShape(4, 2, 16, 0.3, 16, torch.float32, window=5)
    batch, _ = make_batch([(0, 20)])
    cache = make_cache([(0, 20)], batch, 2, (2, 16, 16), torch.float32)
    qkv, rotation, sinks = torch.randn(20, 8, 16), torch.randn(20, 2, 3), torch.randn(4)
    result = attend(REFERENCE.attention(shape), batch, qkv, rotation, cache, sinks=sinks)
    assert_close(result, by_definition(shape, qkv, rotation, sinks), **CLOSE)


def from_the_window(batch, shape):
    """The batch without the pages that no query sees, as a window's cache group gives it."""
    rows = batch.rows
    unseen = (rows.lengths - np.diff(rows.starts) + 1 - shape.window).clip(0) // shape.page_size
    pages = np.stack([np.pad(row[n:], (0, n)) for row, n in zip(rows.pages, unseen, strict=True)])
    lengths = rows.lengths - unseen * shape.page_size
    return replace(batch, rows=replace(rows, lengths=lengths, pages=pages))


@pytest.mark.parametrize(
    ("heads", "kv_heads", "dim", "rope_dim", "window", "sunk"),
    [
        (8, 1, 64, 64, 128, True),
        (4, 2, 256, 64, 17, False),
        (8, 1, 512, 128, 1000, False),
        (1, 1, 6, 2, 100, True),
        (7, 1, 42, 42, 1, True),
    ],
)
def test_attention_in_a_window(cpu, heads, kv_heads, dim, rope_dim, window, sunk):
    rows = [*ROWS, (200, 130)]
    shape = AttentionShape(heads, kv_heads, dim, dim**-0.5, 16, torch.float16, window)
    batch, real = make_batch(rows)
    cache = make_cache(rows, batch, kv_heads, (2, 16, dim), torch.float16)
    qkv = strided(len(real), heads + 2 * kv_heads, dim)
    qkv[~real] = torch.nan
    inputs = qkv, make_rotation(len(real), rope_dim)
    sinks = torch.linspace(-90, 90, heads).pow(3) / 8100 if sunk else None
    expected = attend(REFERENCE.attention(shape), batch, *inputs, cache.clone(), sinks=sinks)
    short = from_the_window(batch, shape)
    result = attend(REFERENCE.attention(shape), short, *inputs, cache.clone(), sinks=sinks)
    assert_close(result[real], expected[real], **CLOSE)
    # A key or value that was read would spread its NaN, even with no weight.
    for (earlier, _), pages in zip((row or (0, 1) for row in rows), batch.rows.pages, strict=True):
        for position in range(earlier + 1 - window):
            cache[pages[position // 16], :, :, position % 16] = torch.nan
    for one in (batch, short):
        result = attend(cpu.attention(shape), one, *inputs, cache, sinks=sinks)
        assert_close(result[real], expected[real], **CLOSE)


def test_a_long_chunk_reads_only_keys_near_each_window(cpu):
    shape = AttentionShape(2, 1, 8, 1.0, 16, torch.float16, window=8)
    batch, _ = make_batch([(0, 300)])
    cache = make_cache([(0, 300)], batch, 1, (2, 16, 8), torch.float16)
    qkv = torch.randn(300, 4, 8)
    qkv[0] = torch.nan
    assert attend(cpu.attention(shape), batch, qkv, None, cache)[100:].isfinite().all()


def test_windows_of_two_shapes_replay_with_drafts(cpu):
    shapes = [
        AttentionShape(4, 2, 64, 0.2, 16, torch.float16, window=20),
        AttentionShape(4, 1, 512, 0.05, 16, torch.float16),
    ]
    ours = [cpu.attention(shape) for shape in shapes]
    caches = [torch.randn(40, s.kv_heads, 2, 16, s.head_dim).half() for s in shapes]
    inputs = [torch.empty(6, s.heads + 2 * s.kv_heads, s.head_dim) for s in shapes]
    results = [torch.empty(6, s.heads * s.head_dim) for s in shapes]
    pages, offsets = torch.empty(2, 6, dtype=torch.int64)
    sinks = torch.randn(4)

    def step():
        for kernel, qkv, cache, result in zip(ours, inputs, caches, results, strict=True):
            result.copy_(kernel.attend(qkv, None, cache, batch, sinks))

    for rows in ([(1, 3), (18, 3)], [(300, 3), (31, 3)]):
        batch, _ = make_batch(rows)
        batch = replace(batch, pages=pages.copy_(batch.pages), offsets=offsets.copy_(batch.offsets))
        batch = replace(batch, decodes=2, width=3, static=True)
        for kernel, qkv in zip(ours, inputs, strict=True):
            kernel.prepare(batch)
            qkv.normal_()
        cpu.run_graph("verify", 2, step)
        for shape, qkv, cache, result in zip(shapes, inputs, caches, results, strict=True):
            expected = attend(REFERENCE.attention(shape), batch, qkv, None, cache, sinks=sinks)
            assert_close(result, expected, **CLOSE)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize(
    ("heads", "rank", "rope_dim", "interleaved", "page_size", "rotary"),
    [(16, 64, 32, True, 16, True), (3, 21, 6, False, 7, True), (100, 8, 4, True, 32, False)],
)
def test_latent_attention(cpu, dtype, heads, rank, rope_dim, interleaved, page_size, rotary):
    shape = LatentShape(heads, rank, rope_dim, interleaved, rank**-0.5, page_size, dtype, 512)
    batch, real = make_batch(ROWS, page_size)
    cache = make_cache(ROWS, batch, 1, (page_size, rank + rope_dim), dtype)
    sizes = [(heads, rank), (heads, rope_dim), (rank,), (rope_dim,)]
    inputs = [strided(len(real), *size) for size in sizes]
    _, _, latent, _ = inputs
    latent[~real] = torch.nan
    inputs.append(make_rotation(len(real), rope_dim) if rotary else None)
    expected_cache = cache.clone()
    result = attend(cpu.latent_attention(shape), batch, *inputs, cache)
    expected = attend(REFERENCE.latent_attention(shape), batch, *inputs, expected_cache)
    assert_close(result[real], expected[real], **CLOSE)
    assert_close(cache[1:], expected_cache[1:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16])
def test_cache_writes_round_to_nearest_even_and_fp16_overflows_to_nan(cpu, dtype):
    exact = torch.arange(-(2**15), 2**15).short().view(dtype).float()
    ties = exact / 2 + exact.roll(1) / 2
    values = torch.cat([exact, ties, ties.nextafter(exact), ties.nextafter(exact.roll(1))])
    values[:2] = torch.tensor([1e9, -65520])
    values = values.view(-1, 64)
    shape = AttentionShape(1, 1, 64, 1.0, 1, dtype)
    batch, _ = make_batch([(0, 1)] * len(values), page_size=1)
    cache = torch.zeros(len(values) + 1, 1, 2, 1, 64, dtype=dtype)
    attend(cpu.attention(shape), batch, values[:, None].repeat(1, 3, 1), None, cache)
    expected = values.to(dtype)
    if dtype == torch.float16:
        expected[expected.isinf()] = torch.nan
    assert_close(cache[batch.pages, 0, 0, 0], expected, rtol=0, atol=0, equal_nan=True)


def make_slots(*shape):
    """One layer of a two-layer pool: NaN but for the rows that have a history."""
    pool = torch.full((len(ROWS) + 1, shape[0], 2, *shape[1:]), torch.nan)[:, :, 1]
    for index, row in enumerate(ROWS):
        earlier, _ = row or (0, 1)
        if earlier:
            pool[len(ROWS) - index].normal_()
    return pool


@pytest.mark.parametrize(("taps", "channels", "biased"), [(4, 1100, True), (2, 5, False)])
def test_causal_conv(cpu, taps, channels, biased):
    batch, real = make_batch(ROWS)
    x = strided(len(real), channels)
    window = make_slots(1, taps - 1, channels)
    x[~real] = torch.nan
    inputs = x, torch.randn(taps, channels), torch.randn(channels) if biased else None
    expected_window = window.clone()
    expected = REFERENCE.causal_conv(*inputs, expected_window, batch)
    assert_close(cpu.causal_conv(*inputs, window, batch)[real], expected[real], **CLOSE)
    assert_close(window[1:], expected_window[1:], rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("heads", "groups", "dim", "state_dim"), [(4, 2, 8, 128), (3, 1, 5, 11)])
def test_mamba_scan(cpu, heads, groups, dim, state_dim):
    batch, real = make_batch(ROWS)
    x = strided(len(real), heads, dim)
    dt = strided(len(real), heads).abs_()
    x[~real] = torch.nan
    b, c = (strided(len(real), groups, state_dim).div_(state_dim**0.25) for _ in range(2))
    inputs = x, dt, -torch.logspace(-1, 2, heads), b, c, torch.randn(heads)
    state = make_slots(heads, dim, state_dim)
    expected_state = state.clone()
    expected = REFERENCE.mamba_scan(*inputs, expected_state, batch)
    assert_close(cpu.mamba_scan(*inputs, state, batch)[real], expected[real], **CLOSE)
    assert_close(state[1:], expected_state[1:], equal_nan=True, **CLOSE)


@pytest.mark.parametrize(("heads", "dim"), [(2, 128), (3, 11)])
def test_delta_scan(cpu, heads, dim):
    batch, real = make_batch(ROWS)
    qkv = strided(len(real), 3, heads, dim)
    qkv[~real] = torch.nan
    decay = strided(len(real), heads, dim).mul_(3).sub_(3).exp_().neg_()  # From none to total.
    inputs = qkv, decay, strided(len(real), heads).sigmoid_()
    state = make_slots(heads, dim, dim)
    expected_state = state.clone()
    expected = REFERENCE.delta_scan(*inputs, expected_state, batch)
    assert_close(cpu.delta_scan(*inputs, state, batch)[real], expected[real], **CLOSE)
    assert_close(state[1:], expected_state[1:], equal_nan=True, **CLOSE)


@pytest.mark.parametrize(("key_heads", "heads", "dim"), [(2, 4, 128), (1, 3, 11)])
@pytest.mark.parametrize("kept", [None, [0, 0], [1, 3]], ids=str)
def test_gated_delta_scan(cpu, key_heads, heads, dim, kept):
    batch, real = make_batch([(5, 3), (9, 3)] if kept else ROWS)
    state = make_slots(heads, dim, dim)
    if kept:
        batch = replace(batch, decodes=2, width=3, static=True, kept=torch.tensor(kept))
        state[1:3].normal_()
    qkv = strided(len(real), 2 * key_heads + heads, dim)
    qkv[~real] = torch.nan
    decay = strided(len(real), heads).mul_(3).sub_(3).exp_().neg_()
    inputs = qkv, decay, strided(len(real), heads).sigmoid_()
    expected_state = state.clone()
    expected = REFERENCE.gated_delta_scan(*inputs, expected_state, batch)
    result = cpu.gated_delta_scan(*inputs, state, batch)
    if not any(kept or ()):
        assert_close(result[real], expected[real], **CLOSE)
    assert_close(state[1:], expected_state[1:], equal_nan=True, **CLOSE)


def make_params(rows, vocabulary):
    random = np.random.default_rng(0)
    return SamplingBatch(
        temperature=random.choice(np.float32([0, 1e-30, 0.3, 1, 2, 100]), rows),
        top_k=random.choice([1, 2, 40, vocabulary, vocabulary], rows).clip(max=vocabulary),
        top_p=random.choice(np.float32([1e-6, 0.31, 0.93, 1]), rows),
        keys=random.integers(2**32, size=(rows, 2), dtype=np.uint32),
    )


@pytest.mark.parametrize("vocabulary", [1, 7, 3001])
@pytest.mark.parametrize("tied", [False, True])
def test_sample(cpu, vocabulary, tied):
    logits = strided(600, vocabulary).mul_(3)
    params = make_params(600, vocabulary)
    logits[:, 1::5] = -torch.inf
    if tied:
        logits.round_()
    before = logits.clone()
    assert torch.equal(cpu.sample(logits, params), REFERENCE.sample(logits, params))
    assert torch.equal(logits, before)


@pytest.mark.parametrize("bad", [torch.nan, torch.inf, -torch.inf, 3e38, -3e38])
@pytest.mark.parametrize("share", [0.1, 1])
def test_sample_gives_a_token_for_any_logits(cpu, bad, share):
    logits = torch.randn(200, 50).masked_fill(torch.rand(200, 50) < share, bad)
    tokens = cpu.sample(logits, make_params(200, 50))
    assert ((tokens >= 0) & (tokens < 50)).all()


def test_a_slow_decay_keeps_its_precision_over_a_long_run_of_one_token(cpu):
    """With the decay rounded to fp32, the error here is over 1e-5."""
    tokens, heads = 2000, 16
    batch, _ = make_batch([(0, tokens)])
    a, ones = -torch.linspace(3e-4, 1e-3, heads), torch.ones(tokens, heads, 8)
    expected = 8 * torch.expm1(tokens * a.double()) / torch.expm1(a.double())
    for kernels in (cpu, REFERENCE):
        state = torch.zeros(2, heads, 8, 8)
        dt, b = torch.ones(tokens, heads), ones[:, :1]
        y = kernels.mamba_scan(ones, dt, a, b, b, torch.zeros(heads), state, batch)
        assert_close(y[-1, :, 0].double(), expected, rtol=3e-6, atol=0)
