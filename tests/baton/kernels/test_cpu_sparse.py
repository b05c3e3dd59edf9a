"""The CPU's kernels for sparse attention and hyper-connections, against the reference."""

from dataclasses import replace

import pytest
import torch
from torch.testing import assert_close

from baton.kernels.sparse import KeyChoice, PagedKeys, StreamMixing
from baton.layers.page_table import PageTablePlanner
from tests.baton.kernels.test_cpu import CLOSE, REFERENCE, cpu, make_batch, strided  # noqa: F401

# ruff: noqa: F811

# Each row's (earlier tokens, new tokens).
ROWS = [(1, 1), (127, 1), (700, 1), (0, 1), (0, 19), (300, 21)]
PAGE = 6


def paged_keys(dim, every=1, dtype=torch.float32, scale=1.0):
    """One layer of a two-layer pool, with NaN wherever the rows have no key."""
    batch, _ = make_batch(ROWS, PAGE)
    planner = PageTablePlanner(False, PAGE, 1000, torch.device("cpu"))
    planner.prepare(batch)
    pool = torch.full((batch.rows.pages.max() + 1, 2, -(-PAGE // every), dim), torch.nan)
    for length, pages in zip(batch.rows.lengths, batch.rows.pages, strict=True):
        for last in range(every - 1, length, every):
            pool[pages[last // PAGE], 1, last % PAGE // every].normal_()
    return PagedKeys(pool.to(dtype)[:, 1], planner.table, every, scale)


def chosen(choice):
    return [row[:count].tolist() for row, count in zip(choice.numbers, choice.counts, strict=True)]


@pytest.mark.parametrize(("every", "dtype"), [(1, torch.float16), (4, torch.float32)])
def test_only_a_groups_last_token_writes(cpu, every, dtype):
    ours = paged_keys(40, every, dtype)
    theirs = replace(ours, cache=ours.cache.clone())
    x = strided(len(ours.table.starts), 40)
    cpu.write_keys(x, ours)
    REFERENCE.write_keys(x, theirs)
    assert_close(ours.cache, theirs.cache, rtol=0, atol=0, equal_nan=True)


@pytest.mark.parametrize(("group", "width"), [(4, 80), (4, 40), (128, 40)])
def test_pooling(cpu, group, width):
    raw, bias = paged_keys(2 * width), 3 * torch.randn(group, width)
    expected = REFERENCE.pool_keys(raw, bias, 40)
    assert expected.any()
    assert_close(cpu.pool_keys(raw, bias, 40), expected, **CLOSE)


@pytest.mark.parametrize(("heads", "every", "count"), [(32, 1, 100), (3, 4, 7), (1, 1, 200)])
def test_the_best_keys_are_chosen_and_a_tie_goes_to_the_earlier(cpu, heads, every, count):
    """Whole numbers make every score exact, and many of them equal."""
    keys = paged_keys(24, every, torch.float16)
    keys.cache.round_()
    tokens = len(keys.table.starts)
    query, weights = torch.randn(tokens, heads, 24).round(), torch.randn(tokens, heads).round()
    found = chosen(cpu.choose_keys(query, weights, keys, count))
    assert found == chosen(REFERENCE.choose_keys(query, weights, keys, count))
    assert {0 if every > 1 else 1, count} <= set(map(len, found))


def test_scores_of_nan_choose_only_keys_that_the_token_sees(cpu):
    keys = paged_keys(24, dtype=torch.float16)
    positions = keys.table.positions
    query, weights = torch.randn(len(positions), 2, 24), torch.full((len(positions), 2), torch.nan)
    for position, found in zip(
        positions, chosen(cpu.choose_keys(query, weights, keys, 9)), strict=True
    ):
        assert len(set(found)) == min(9, position + 1)
        assert set(found) <= set(range(position + 1))


@pytest.mark.parametrize(
    ("heads", "dim", "value_dim", "dtype", "scale"),
    [(80, 72, 64, torch.float16, 1), (2, 40, 40, torch.float32, 1), (13, 64, 64, torch.float16, 3)],
)
def test_attention_reads_only_the_chosen_keys(cpu, heads, dim, value_dim, dtype, scale):
    recent, pooled = paged_keys(dim, 1, dtype, scale), paged_keys(dim, 4, dtype, scale)
    ends = recent.table.positions + 1
    some = torch.rand(len(ends), 150) * ends[:, None]
    counts = ends.clamp(max=150).int()
    some[torch.arange(150) >= counts[:, None]] = 2**30
    everything = torch.arange(pooled.most, dtype=torch.int32).expand(len(ends), -1)
    selections = [
        (recent, KeyChoice(some.int(), counts)),
        (pooled, KeyChoice(everything, (ends // 4).int())),
    ]
    query = strided(len(ends), heads, dim)
    for count, sinks in [(1, None), (2, 3 * torch.randn(heads))]:
        arguments = query, selections[:count], 0.2 / scale, value_dim, sinks
        assert_close(cpu.attend_keys(*arguments), REFERENCE.attend_keys(*arguments), **CLOSE)


@pytest.mark.parametrize("interleaved", [False, True])
def test_rotation_in_place(cpu, interleaved):
    ours, rotation = torch.randn(20, 3, 30), torch.randn(20, 2, 8)
    theirs = ours.clone()
    cpu.rotate(ours[..., 10:26], rotation, interleaved)
    REFERENCE.rotate(theirs[..., 10:26], rotation, interleaved)
    assert_close(ours, theirs, **CLOSE)


@pytest.mark.parametrize(("count", "rounds"), [(4, 20), (3, 1)])
def test_streams(cpu, count, rounds):
    size = (2 + count) * count
    streams, y = 5 * torch.randn(21, count, 50), strided(21, 50)
    arguments = (
        streams,
        9 * torch.randn(21, size),
        torch.randn(size),
        StreamMixing(0.5, 0.01, rounds),
    )
    x, weights = cpu.read_streams(*arguments)
    assert_close((x, weights), REFERENCE.read_streams(*arguments), **CLOSE)
    written = REFERENCE.write_streams(streams, y, weights)
    assert_close(cpu.write_streams(streams, y, weights), written, **CLOSE)
