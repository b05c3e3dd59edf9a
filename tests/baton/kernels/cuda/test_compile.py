"""Every Triton launch compiles to a GPU's machine code, at the widths of published models."""

import re
from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from baton.kernels.cuda import (
    activations,
    experts,
    mla,
    norms,
    products,
    recurrent,
    rope,
    routing,
    sampling,
)
from baton.kernels.fused import LatentWeights
from baton.kernels.interface import E4M3, LatentShape
from tests.baton.kernels.cuda.comparisons import make_batch
from tests.baton.kernels.cuda.fused_comparisons import (
    PUBLISHED_ROUTINGS,
    FusedComparison,
    sampling_params,
)
from tests.baton.kernels.cuda.packed import ENCODINGS, PackedComparison, random_weight
from tests.baton.kernels.cuda.simulator import BLACKWELL, HOPPER, triton_launches

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


class Launches(FusedComparison):
    """Nothing runs, so there is nothing to compare."""

    def check(self, name, *args, owners=None):
        getattr(owners[0] if owners else self.cuda, name)(*args)


@pytest.fixture
def compiled(device, monkeypatch, capability, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return triton_launches.compile_only(monkeypatch, capability)


def launch_fused_kernels(launches, batch):
    cuda, tokens = launches.cuda, len(batch.tokens)
    launches.gates(2, 32, 128)
    launches.normed_attention([batch], 16, 2, 512, 128, keys_as_values=True)
    activations.apply_sinks(
        launches.fp32(2, 64, 64).bfloat16(), launches.fp32(2, 64), launches.fp32(64)
    )
    cuda.softplus(launches.random(2, 64), launches.fp32(64), launches.fp32(64), (0.0, 9.0))
    for name in ("DeepSeek-V2", "DeepSeek-R1", "DeepSeek-V4"):
        rule = PUBLISHED_ROUTINGS[name]
        correction = launches.fp32(rule.experts) if rule.scoring == "sigmoid" else None
        chosen = torch.zeros(2, 6, dtype=torch.int64) if name == "DeepSeek-V4" else None
        cuda.route(launches.fp32(2, rule.experts), rule, correction, chosen)
    cuda.sample(launches.fp32(1, 151_936), sampling_params([(1, 20, 0.9)], 151_936))

    kernel = cuda.mla(LatentShape(16, 512, 64, True, 0.1, 16, E4M3, 2**14), 128, 128)
    stacks = launches.stack(16, 512, 128)[0], launches.stack(16, 128, 512)[0]
    weights = LatentWeights(launches.norm(512, 1e-6), *stacks)
    inputs = [launches.random(tokens, *size) for size in ((16, 128), (16, 64), (512,), (64,))]
    kernel.prepare(batch)
    kernel.attend(*inputs, None, torch.zeros(5, 1, 16, 576, dtype=E4M3), batch, 0.5, weights)


def test_every_kernel_compiles(device, compiled, monkeypatch):
    monkeypatch.setattr(mla, "FEWEST_TOKENS", 1)
    monkeypatch.setattr(mla.ExpandedAttention, "_pays", lambda *args: True)
    batch = make_batch([(5, 1), (0, 20)], device)
    launches = Launches(device, torch.bfloat16)
    launches.norms(2, 2688)
    launches.experts(2, 4, 2, 256, 128, "swiglu")
    Launches(device, torch.float16).experts(2, 4, 2, 256, 128, "swiglu")
    launches.experts(2, 4, 2, 2880, 2880, "swiglu_oai", biased=True)
    launches.activate(2, 4224, "geglu")
    launches.attention([batch], 24, 4, 256, rope_dim=64)
    launches.attention([batch], 16, 2, 512)
    for rotary in (True, False):
        launches.attention([batch], 32, 2, 128, rotary)
        launches.latent_attention([batch], 16, rotary=rotary)
    launches.causal_conv(batch, 6144)
    launches.mamba_scan(batch, 64, 8, 64, 128)
    launches.delta_scan(batch, 32, 128)
    launches.gated_delta_scan(batch, 16, 48, 128)
    drafts = make_batch([(5, 4), (9, 4)], device)
    drafts = replace(drafts, decodes=2, width=4, kept=torch.zeros(2, dtype=torch.int64))
    launches.causal_conv(drafts, 6144)
    launches.mamba_scan(drafts, 64, 8, 64, 128)
    launches.delta_scan(drafts, 32, 128)
    launches.gated_delta_scan(drafts, 16, 48, 128)
    launch_fused_kernels(launches, batch)

    assert all(kernel.asm["cubin"] for kernel in compiled)
    functions = [
        value
        for module in (activations, experts, mla, norms, recurrent, rope, routing, sampling)
        for value in vars(module).values()
        if isinstance(value, JITFunction)
    ]
    ours = {function.__name__ for function in functions}
    inlined = {
        name
        for name in ours
        if any(re.search(rf"(?<!def )\b{name}\(", one.src) for one in functions)
    }
    flas = {"chunk_fwd_kernel_o", "chunk_kda_fwd_kernel_h_o"}
    assert {kernel.name for kernel in compiled} >= (ours - inlined) | flas
    # An approximate logarithm is far off near 1, where the winners' noise comes from.
    assert not any("lg2.approx" in one.asm["ptx"] for one in compiled if one.name == "_sample")


@pytest.mark.parametrize("capability", [HOPPER, BLACKWELL], ids=str)
def test_every_kind_of_code_and_scale_compiles(device, compiled, capability):
    """Each as a dense layer on one GPU, and as experts on the other."""
    comparison = PackedComparison(device, torch.bfloat16)
    encodings = [encoding for encoding in ENCODINGS.values() if encoding.block]
    for number, encoding in enumerate(encodings):
        weight = random_weight(encoding, 2, 64, 2048)
        x = comparison.random(1, 2048)
        if (number + capability[0]) % 2:
            products.linear(x, comparison.cuda.pack(weight[0]), comparison.fp32(64))
        else:
            products.grouped_linear(x, comparison.stack(weight), torch.zeros(2, dtype=torch.int32))
    comparison.cuda.embed(torch.arange(2), comparison.cuda.pack(weight[0]))
    assert len(compiled) == len(encodings) + 1
    for kernel in compiled:
        assert kernel.asm["cubin"]
        assert kernel.metadata.shared <= 99 * 2**10  # What the smallest Ampere has.


@triton.jit
def _changes_type_in_a_loop(out, count):
    total = 0
    for _ in range(count):
        total += 0.5
    tl.store(out, total)


def test_the_compiler_refuses_what_the_interpreter_runs(device, monkeypatch):
    out = torch.zeros(1)
    _changes_type_in_a_loop[(1,)](out, 4)
    assert out == 2
    triton_launches.compile_only(monkeypatch, HOPPER)
    with pytest.raises(triton.CompilationError, match="Loop-carried"):
        _changes_type_in_a_loop[(1,)](out, 4)
