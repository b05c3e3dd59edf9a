from dataclasses import replace
from types import SimpleNamespace

import pytest
import torch

from baton.cache.layout import FULL, STATE, CacheGroup, Field, Layout
from baton.engine.sizing import GIB, PoolSizes, size_pools, spare_memory
from baton.engine_config import EngineConfig
from baton.errors import SetupError

MIB = 2**20


def layout(slot_mib=0):
    """Pages of 1 MiB."""
    result = Layout()
    result.declare(Field("kv", FULL, 1, (MIB,), torch.uint8))
    if slot_mib:
        result.declare(Field("state", STATE, slot_mib, (MIB,), torch.uint8))
    return result


def test_pools_are_no_larger_than_their_requests_could_fill():
    config = EngineConfig(max_num_seqs=2, enable_prefix_caching=False)
    sizes = size_pools(config, layout(1), context=160, spare_bytes=GIB)
    assert sizes == PoolSizes(pages=23, slots=5, max_model_len=160)


def test_large_slots_leave_room_for_pages_and_the_context_shrinks_to_fit():
    sizes = size_pools(EngineConfig(), layout(50), context=10**6, spare_bytes=1000 * MIB)
    assert sizes == PoolSizes(pages=450, slots=11, max_model_len=449 * 16 + 1)


@pytest.mark.parametrize(
    ("config", "flag"),
    [
        (EngineConfig(max_model_len=4096, num_blocks=10), "--max-model-len is 4096"),
        (EngineConfig(num_blocks=2000), "--num-blocks"),
        (EngineConfig(num_state_slots=2000), "--num-state-slots"),
    ],
)
def test_what_was_asked_for_and_cannot_fit_is_refused(config, flag):
    with pytest.raises(SetupError, match=flag):
        size_pools(config, layout(1), context=4096, spare_bytes=GIB)


def test_weights_that_fit_a_gpu_only_once_suggest_colocating(monkeypatch):
    card = SimpleNamespace(total_memory=80 * GIB)
    monkeypatch.setattr(torch.cuda, "get_device_properties", lambda gpu: card)
    assert spare_memory(EngineConfig(gpu=0), 50 * GIB) == 20.5 * GIB
    with pytest.raises(SetupError, match=r"50.0 GiB.*--prefill 0"):
        spare_memory(EngineConfig(gpu=0, sharers=2), 50 * GIB)


def with_window():
    result = Layout()
    result.declare(Field("kv", FULL, 1, (MIB,), torch.uint8))
    result.declare(Field("kv", CacheGroup.sliding(64), 5, (MIB,), torch.uint8))
    return result


def test_window_layers_are_sized_by_their_window():
    config = EngineConfig(max_num_seqs=4, max_num_batched_tokens=64)
    sizes = size_pools(config, with_window(), 10**6, 1000 * MIB)
    assert sizes.window_pages == 4 * 6 + 2 * 4
    assert (sizes.pages, sizes.max_model_len) == (840, 839 * 16 + 1)


def test_a_stated_length_goes_before_more_windows():
    sizes = size_pools(EngineConfig(max_model_len=14_000), with_window(), 14_000, 1000 * MIB)
    assert (sizes.window_pages, sizes.max_model_len) == (24, 14_000)


def test_fewer_window_pages_than_a_window_limit_the_length():
    config = EngineConfig(num_window_blocks=4)
    assert size_pools(config, with_window(), 1000, 1000 * MIB).max_model_len == 49
    with pytest.raises(SetupError, match="raise --num-window-blocks"):
        size_pools(replace(config, max_model_len=1000), with_window(), 1000, 1000 * MIB)
