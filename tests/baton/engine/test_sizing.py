from types import SimpleNamespace

import pytest
import torch

from baton.cache.layout import Field, Layout
from baton.engine.sizing import GIB, PoolSizes, size_pools, spare_memory
from baton.engine_config import EngineConfig
from baton.errors import SetupError

MIB = 2**20


def layout(slot_mib=0):
    """Pages of 1 MiB."""
    result = Layout()
    result.declare(Field("kv", "kv", 1, (MIB,), torch.uint8))
    if slot_mib:
        result.declare(Field("state", "state", slot_mib, (MIB,), torch.uint8))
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
