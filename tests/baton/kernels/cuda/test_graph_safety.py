"""Record and replay catches what would break a real graph."""

import pytest
import torch

from baton.kernels.cuda import attention, experts, rope
from baton.kernels.interface import Matrix
from tests.baton.kernels.cuda.comparisons import Comparison
from tests.baton.kernels.cuda.engines import assert_same, gpu_engine, serve
from tests.baton.kernels.cuda.simulator import AMPERE, BLACKWELL, HOPPER
from tests.baton.kernels.cuda.simulator.graphs import CaptureError

REQUESTS = [(3, 3)]


@pytest.mark.parametrize("capability", [AMPERE, HOPPER, BLACKWELL, (12, 0)], ids=str)
@pytest.mark.parametrize("dtype", [torch.float16, torch.bfloat16], ids=str)
def test_experts_replay_with_other_choices(device, dtype):
    comparison = Comparison(device, dtype)
    comparison.check = lambda name, *args: inputs.extend(args)
    inputs = []
    comparison.experts(3, 6, 2, 64, 32, "swiglu_oai", biased=True)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = comparison.cuda.experts(*inputs)
    *_, chosen, _weights, _biases = inputs
    chosen.add_(2).remainder_(6)
    graph.replay()
    assert torch.equal(result, comparison.cuda.experts(*inputs))


@pytest.mark.parametrize(
    "operation",
    [
        lambda x: x.sum().item(),
        lambda x: x.tolist(),
        lambda x: x.bincount(),
        lambda x: x.unique(),
        lambda x: x[x > 0],
        lambda x: x + torch.tensor([1, 2]),
        lambda x: experts.grouped_linear(
            torch.ones(1, 8).bfloat16(),
            Matrix(torch.ones(2, 8, 8).bfloat16(), 8, 8),
            x.int(),
            HOPPER,
        ),
    ],
)
@pytest.mark.parametrize("capability", [AMPERE], ids=str)
def test_a_wait_for_the_host_is_refused(device, operation):
    x = torch.arange(2)
    with pytest.raises(CaptureError), torch.cuda.graph(torch.cuda.CUDAGraph()):
        operation(x)


def replay_without_a_plan(monkeypatch):
    prepare = attention.FlashAttention.prepare

    def planted(self, batch):
        if not (batch.static and batch.tokens.any()):  # Only padding is planned.
            prepare(self, batch)

    monkeypatch.setattr(attention.FlashAttention, "prepare", planted)


def new_wrapper_each_step(monkeypatch):
    prepare = attention.FlashAttention.prepare

    def planted(self, batch):
        self._static.clear()
        prepare(self, batch)

    monkeypatch.setattr(attention.FlashAttention, "prepare", planted)


def read_a_length_on_the_host(monkeypatch):
    append = rope.append_keys_values

    def planted(qkv, rotation, cache, batch, *options):
        if batch.static:
            batch.offsets[0] = batch.offsets.new_full((), int(batch.rows.lengths[0] - 1) % 16)
        return append(qkv, rotation, cache, batch, *options)

    monkeypatch.setattr(rope, "append_keys_values", planted)


@pytest.mark.parametrize(
    "plant", [replay_without_a_plan, new_wrapper_each_step, read_a_length_on_the_host]
)
def test_a_planted_bug_is_caught(device, monkeypatch, plant):
    with gpu_engine("llama", warm=False, max_num_seqs=1, max_num_batched_tokens=4) as engine:
        expected = serve(engine, REQUESTS)
        plant(monkeypatch)
        engine.warm_up()
        results = serve(engine, REQUESTS)
    with pytest.raises(AssertionError):
        assert_same(results, expected)
