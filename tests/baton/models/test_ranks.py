"""Each family's division among ranks, which here are threads. Real gangs are in decode_worker."""

import threading
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import numpy as np
import pytest
import torch

from baton.cache.pools import Pools
from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.kernels.interface import Batch, RowTable
from baton.kernels.reference import ReferenceKernels
from baton.parallel import Group, Mesh
from tests.support.checkpoints import EVERY_FAMILY, FAMILIES, quantize
from tests.support.models import tiny
from tests.support.mtp import reference_draft_logits, with_mtp
from tests.support.oracle import TOLERANCE, random_prompt, reference_logits

PAGE = 64
TOKENS = random_prompt(41)
PROMPT = TOKENS[:-1]
DONE = SimpleNamespace(wait=lambda: None)
CPU = torch.device("cpu")


class Threads:
    """One rank's end of the collectives."""

    def __init__(self, rank, places, barrier):
        self.rank, self.places, self.barrier = rank, places, barrier

    def _exchange(self, tensor):
        self.places[self.rank] = tensor
        self.barrier.wait()
        every = torch.stack(self.places)
        self.barrier.wait()
        return every

    def allreduce(self, tensors):
        tensors[0].copy_(self._exchange(tensors[0]).sum(0))
        return DONE

    def allgather(self, targets, tensors):
        for target, tensor in zip(targets[0], self._exchange(tensors[0]), strict=True):
            target.copy_(tensor)
        return DONE


def context_of(model, tokens):
    """One prompt, in page 1 and slot 1 of new pools."""
    count, one = len(tokens), np.ones(1, np.int32)
    rows = RowTable(np.array([0, count], np.int32), one * count, one[None], one)
    places, ones = torch.arange(count), torch.ones(count, dtype=torch.int64)
    batch = Batch(torch.tensor(tokens), places, ones, places, ones[:1], rows, 0, static=False)
    model.prepare(batch)
    return model.context(batch, Pools(model.layout, dict(kv=2, window=2, state=2), CPU).views)


def logits_on_each_rank(folder, ranks, speculative=None, **changes):
    """After each token of PROMPT. With MTP, that layer's."""
    changes |= dict(ranks=ranks, speculative=speculative)
    plan = LoadPlan.read(folder, EngineConfig(dtype="float32", block_size=PAGE, **changes))
    places, barrier = [None] * ranks, threading.Barrier(ranks, timeout=30)

    def run(rank):
        group = Mesh(Group(rank, ranks, Threads(rank, places, barrier)))
        model = plan.load(ReferenceKernels(CPU, torch.float32), group)
        hidden = model.forward(context_of(model, PROMPT))
        if speculative:
            hidden = model.forward_mtp(hidden, context_of(model, TOKENS[1:]))
        return model.logits(hidden)

    with ThreadPoolExecutor(ranks) as threads:
        return torch.stack(list(threads.map(run, range(ranks))))


def assert_exact_on(ranks, folder, reference):
    expected = reference_logits(reference, TOKENS[:1], TOKENS[1:])
    assert (logits_on_each_rank(folder, ranks) - expected).abs().max() <= TOLERANCE


@pytest.mark.parametrize("ranks", [2, 4])  # Four share their KV heads and their key heads.
@pytest.mark.parametrize("family", [name for name in EVERY_FAMILY if name not in FAMILIES])
def test_ranks_add_up_to_the_model(family, ranks):
    assert_exact_on(ranks, tiny(family), tiny(family))


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("qwen3_5", dict(attention_bias=True)),
        ("qwen3_next", dict(linear_num_key_heads=4, linear_num_value_heads=12, num_experts=7)),
        ("gpt_oss", dict(num_local_experts=7, vocab_size=1001)),
        ("gemma4", dict(enable_moe_block=False, attention_bias=True, vocab_size=1001)),
    ],
)
def test_biases_count_once_and_sizes_need_not_divide(family, changes):
    assert_exact_on(2, tiny(family, **changes), tiny(family, **changes))


@pytest.mark.parametrize("family", ["qwen3_5_moe", "qwen3_next", "minimax_m2"])
def test_fp8_scales_follow_their_rows(family, tmp_path):
    folder = tiny.__wrapped__(family)
    quantize(folder, tmp_path / "wide", (32, 80))
    assert_exact_on(2, folder, tmp_path / "wide")


@pytest.mark.parametrize("family", ["qwen2", "gpt_oss", "granitemoehybrid"])
def test_int8_loses_as_much_on_two_ranks_as_on_one(family):
    expected = reference_logits(tiny(family), TOKENS[:1], TOKENS[1:])
    one, two = (
        (logits_on_each_rank(tiny(family), ranks, quantization="int8") - expected).abs().median()
        for ranks in (1, 2)
    )
    assert TOLERANCE < two < 1.25 * one


def test_ranks_add_up_to_the_mtp_layer():
    folder = with_mtp("qwen3_5_moe")
    expected = reference_draft_logits(folder, TOKENS, drafts=1)
    assert (logits_on_each_rank(folder, 2, "mtp")[:, -1] - expected).abs().max() <= TOLERANCE
