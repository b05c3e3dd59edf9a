"""Every Triton launch compiles to a GPU's machine code, at the widths of published models."""

from dataclasses import replace

import pytest
import torch
import triton
import triton.language as tl
from triton.runtime.jit import JITFunction

from baton.kernels.cuda import activations, experts, norms, products, recurrent, rope
from tests.baton.kernels.cuda.comparisons import Comparison, make_batch
from tests.baton.kernels.cuda.packed import ENCODINGS, PackedComparison, random_weight
from tests.baton.kernels.cuda.simulator import BLACKWELL, HOPPER, triton_launches

pytestmark = pytest.mark.filterwarnings("ignore:TRITON_DEFAULT_FP_FUSION")


class Launches(Comparison):
    """Nothing runs, so there is nothing to compare."""

    def check(self, name, *args, owners=None):
        getattr(owners[0] if owners else self.cuda, name)(*args)


@pytest.fixture
def compiled(device, monkeypatch, capability, tmp_path):
    monkeypatch.setenv("TRITON_CACHE_DIR", str(tmp_path))
    return triton_launches.compile_only(monkeypatch, capability)


def test_every_kernel_compiles(device, compiled):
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

    assert all(kernel.asm["cubin"] for kernel in compiled)
    ours = {
        name
        for module in (activations, experts, norms, recurrent, rope)
        for name, value in vars(module).items()
        if isinstance(value, JITFunction)
    }
    inlined = {"_move", "_conv_inputs", "_biased", "_capped"}
    flas = {"chunk_fwd_kernel_o", "chunk_kda_fwd_kernel_h_o"}
    assert {kernel.name for kernel in compiled} >= (ours - inlined) | flas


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
