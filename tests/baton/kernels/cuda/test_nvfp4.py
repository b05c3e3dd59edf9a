"""FlashInfer's NVFP4 products on Blackwell, through its wrappers. tests/gpu runs some of these."""

from collections import Counter
from pathlib import Path

import flashinfer
import pytest
import torch
from flashinfer.cute_dsl import availability
from flashinfer.fused_moe import cake_w4a16
from flashinfer.jit import blackwell_bf16_fp4, cake_program

from baton.engine.graphs import CudaGraphs
from baton.kernels.cuda import nvfp4, products, trtllm_mla
from baton.kernels.cuda_products import product_name
from baton.spec_decode.ngram import Drafter
from tests.baton.kernels.cuda.engines import gpu_engine
from tests.baton.kernels.cuda.packed import (
    ENCODINGS,
    NVFP4,
    PackedComparison,
    random_experts,
    random_weight,
)
from tests.support.engine import Driver
from tests.support.formats import write_format
from tests.support.mtp import with_mtp
from tests.support.oracle import random_prompt, reference_logprobs

HOPPER, BLACKWELL = (9, 0), (10, 0)
DENSE, EXPERTS = "mm_bf16_fp4", "cake_w4a16_fused_moe"
MLA = "trtllm_batch_decode_with_kv_cache_mla"
TWO_ROUNDINGS = 2 * 2**-4  # Of a logit between 8 and 16, in bfloat16.


@pytest.fixture
def capability():
    return BLACKWELL


@pytest.fixture
def calls(device, monkeypatch):
    """How often each product has been called."""
    counts = Counter()

    def spy(module, name, label):
        real = getattr(module, name)
        monkeypatch.setattr(module, name, lambda *a, **k: counts.update([label]) or real(*a, **k))

    spy(flashinfer, DENSE, DENSE)
    spy(cake_w4a16, EXPERTS, EXPERTS)
    spy(trtllm_mla, MLA, MLA)
    spy(products, "_launch", "Triton")
    return counts


def on_blackwell():
    return torch.cuda.get_device_capability() in (BLACKWELL, (10, 3))


def assert_only(calls, *names):
    """A real card may be of another kind."""
    assert set(calls) == (set(names) if on_blackwell() else {"Triton"})


@pytest.fixture
def comparison(device):
    return PackedComparison(device, torch.bfloat16)


@pytest.mark.parametrize("shape", [(72, 48), (192, 256)], ids=str)
def test_dense_layers(comparison, calls, shape):
    weight = random_weight(NVFP4, *shape, bands=3)
    comparison.linear(weight, 1)
    comparison.linear(weight, 20, biased=True)
    assert_only(calls, DENSE)


def test_a_long_prompt_takes_tritons_larger_tiles(comparison, calls):
    weight = random_weight(NVFP4, 16, 16)
    comparison.linear(weight, nvfp4.MAX_DENSE_TOKENS)
    assert not calls["Triton"]
    comparison.linear(weight, nvfp4.MAX_DENSE_TOKENS + 1)
    assert calls["Triton"]


def test_experts_whose_gate_and_up_have_other_scales(comparison, calls):
    up, down = random_experts(NVFP4, 4, 256, 512)
    up.row_scales[0, 512:] *= 10
    for tokens in (1, 9, 30, 70, 200):  # One for each of its tiles.
        comparison.packed_experts(up, down, tokens, 2)
    assert_only(calls, EXPERTS)


def test_experts_replay_with_other_choices_after_their_scratch_has_grown(comparison):
    weights = random_experts(NVFP4, 4, 256, 256)
    inputs = comparison.expert_inputs(*weights, 3, 2)
    comparison.cuda.experts(*inputs)
    graph = torch.cuda.CUDAGraph()
    with torch.cuda.graph(graph):
        result = comparison.cuda.experts(*inputs)
    before = comparison.cuda.experts(*inputs)
    comparison.packed_experts(*weights, 20, 2)
    *_, chosen, _weights, _biases = inputs
    chosen.add_(2).remainder_(5)
    graph.replay()
    assert torch.equal(result, comparison.cuda.experts(*inputs))
    assert not torch.equal(result, before)


def test_no_kernel_is_built_after_a_matrixs_first_product(comparison, monkeypatch):
    weight, experts = random_weight(NVFP4, 64, 256), random_experts(NVFP4, 2, 256, 256)
    comparison.linear(weight, 1)
    comparison.packed_experts(*experts, 1, 2)
    monkeypatch.setattr(blackwell_bf16_fp4, "load_module", None)
    monkeypatch.setattr(cake_program.CakeProgram, "entry", None)
    for tokens in (5, 12, 30, 100):
        comparison.linear(weight, tokens)
        comparison.packed_experts(*experts, tokens, 2)


@pytest.mark.parametrize(
    ("capability", "dtype", "name"),
    [
        (BLACKWELL, torch.bfloat16, "NVFP4"),
        ((10, 3), torch.bfloat16, "NVFP4"),
        (BLACKWELL, torch.float16, "NVFP4"),
        (BLACKWELL, torch.bfloat16, "MXFP4"),
        (HOPPER, torch.bfloat16, "NVFP4"),
        ((12, 0), torch.bfloat16, "NVFP4"),
    ],
    ids=str,
)
def test_a_dry_run_names_the_product_that_runs(device, calls, capability, dtype, name):
    comparison, encoding = PackedComparison(device, dtype), ENCODINGS[name]
    comparison.linear(random_weight(encoding, 16, 32), 1)
    (ran,) = calls
    assert product_name(encoding, False, capability, dtype).endswith(ran)
    calls.clear()
    comparison.packed_experts(*random_experts(encoding, 1, 256, 256), 1, 2)
    (ran,) = calls
    assert (
        product_name(encoding, True, capability, dtype).removeprefix("FlashInfer ").startswith(ran)
    )


def scales_for_each_row(monkeypatch, up):
    up.row_scales[0, 3] *= 2


def no_cute_dsl(monkeypatch, up):
    monkeypatch.setattr(availability, "is_cute_dsl_available", lambda: False)
    assert nvfp4.INSTALL_CUTE_DSL in (Path(__file__).parents[4] / "docs/gpu.md").read_text()


def an_old_toolkit(monkeypatch, up):
    monkeypatch.setattr(cake_w4a16, "cake_w4a16_toolkit_unavailable", lambda: "needs CUDA 13\nor")


@pytest.mark.parametrize(
    ("inner", "options", "change", "reason"),
    [
        (32, {}, None, "widths, 256 and 32, aren't both multiples of 256"),
        (32, dict(activation="geglu"), None, "only SwiGLU"),
        (32, dict(biased=True), None, "without biases"),
        (256, {}, scales_for_each_row, "no scale for each row"),
        (256, {}, no_cute_dsl, "pip install 'nvidia-cutlass-dsl"),
        (256, {}, an_old_toolkit, "needs CUDA 13."),
    ],
)
def test_experts_that_do_not_fit_fall_back_with_one_line(
    comparison, calls, caplog, monkeypatch, inner, options, change, reason
):
    up, down = random_experts(NVFP4, 1, 256, inner)
    if change:
        change(monkeypatch, up)
    comparison.packed_experts(up, down, 1, 2, **options)
    comparison.cuda.experts(*comparison.expert_inputs(up, down, 1, 2, **options))
    (line,) = caplog.messages
    assert line.startswith("NVFP4 experts run on Triton's product")
    assert reason in line
    assert calls["Triton"] == 4


def test_dense_layers_fall_back_if_their_kernel_is_not_built(comparison, caplog, monkeypatch):
    def load_module(name, arch):
        raise RuntimeError("Ninja build failed.\nand so on")

    monkeypatch.setattr(blackwell_bf16_fp4, "load_module", load_module)
    for inputs in (16, 32):
        comparison.linear(random_weight(NVFP4, 16, inputs), 1)
    (line,) = caplog.messages
    assert line.endswith("FlashInfer couldn't build its kernel: Ninja build failed.")


@pytest.fixture
def captured(calls, monkeypatch):
    """The calls in each graph, by its part of the step, rows and width."""
    graphs = {}
    capture = CudaGraphs.capture

    def spy(self, key, step):
        before = calls.copy()
        capture(self, key, step)
        graphs[key] = calls - before

    monkeypatch.setattr(CudaGraphs, "capture", spy)
    return graphs


def test_deepseek_with_mtp_decodes_in_the_graph(captured, monkeypatch, tmp_path):
    """Each token takes every expert, so that rounding can't pick others than fp32 does."""
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    sizes = dict(hidden_size=256, moe_intermediate_size=256, num_hidden_layers=1)
    sizes |= dict(n_routed_experts=4, n_group=1, topk_group=1, first_k_dense_replace=0)
    sizes |= dict(num_attention_heads=2, num_key_value_heads=2)
    folder = with_mtp.__wrapped__("deepseek_v3", 0.05, **sizes)
    write_format(folder, twin := tmp_path / "twin", "modelopt_nvfp4")
    options = dict(speculative="mtp", num_speculative_tokens=1, max_num_seqs=1, block_size=32)
    prompt = random_prompt(3)
    with gpu_engine(None, True, folder, max_num_batched_tokens=3, **options) as engine:
        driver = Driver(engine)
        driver.submit("0", prompt, 10)
        driver.drain()
        assert 0 < driver.stats.accepted < driver.stats.drafted
        assert engine.decode_steps.total() == engine.decode_steps["graph"] > 0
    assert {("_forward", 1, 2), ("_forward_mtp", 1, 2)} <= captured.keys()
    for calls in captured.values():
        assert_only(calls, DENSE, EXPERTS, MLA)
    tokens, logprobs = driver.result("0")
    table = reference_logprobs(twin, prompt, tokens)
    expected = table[range(len(tokens)), tokens]
    assert logprobs == pytest.approx(expected.tolist(), abs=TWO_ROUNDINGS)
    assert (table.amax(-1) - expected).max() <= TWO_ROUNDINGS
