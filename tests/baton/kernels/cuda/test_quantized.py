"""Quantized weights stay packed, on Triton's product. tests/gpu runs these too."""

import pytest
import torch

from baton.kernels.cuda import CudaKernels
from baton.kernels.quantized import Quantized
from baton.models.quantization import fp8, int4, int8, mxfp4, nvfp4
from tests.baton.kernels.cuda.engines import MORE_FAMILIES, assert_same, gpu_engine, serve
from tests.baton.kernels.cuda.packed import (
    ENCODINGS,
    ODD_BLOCKS,
    PackedComparison,
    random_experts,
    random_weight,
)
from tests.support.models import tiny, tiny_in_format
from tests.support.oracle import assert_exact, random_prompt

EVERY_ENCODING = pytest.mark.parametrize(
    "encoding", (ENCODINGS | ODD_BLOCKS).values(), ids=ENCODINGS | ODD_BLOCKS
)
SIZES = dict(max_num_seqs=1, max_num_batched_tokens=1)


def test_these_are_the_formats_encodings():
    formats = [fp8.FP8, fp8.block_fp8(128, 128, ""), nvfp4.MODELOPT_NVFP4, mxfp4.MXFP4]
    formats += [int4.group_int4(32), int4.ROW_INT4]
    assert [*(form.encoding for form in formats), int8.INT8] == list(ENCODINGS.values())


@EVERY_ENCODING
def test_linear(device, encoding):
    """No size is a whole number of tiles or blocks."""
    for dtype, tokens in [(torch.float32, 70), (torch.float16, 1), (torch.bfloat16, 3)]:
        comparison = PackedComparison(device, dtype)
        comparison.linear(random_weight(encoding, 70, 200), tokens, biased=tokens > 1)


@EVERY_ENCODING
def test_an_embedding_is_its_widened_rows_to_the_bit(device, encoding):
    torch.manual_seed(0)
    weight = random_weight(encoding, 40, 600)
    tokens = torch.tensor([39, 0, 7, 7, 21, 38, 1])
    kernels = CudaKernels(device, torch.float32)
    result = kernels.embed(tokens.to(device), kernels.pack(weight))
    assert torch.equal(result.cpu(), weight.widen()[tokens])


def test_every_e4m3_scale_is_read(device):
    """Small ones too, which a sum would hide."""
    scales = torch.arange(127, dtype=torch.uint8).view(torch.float8_e4m3fn)[None]
    codes = torch.arange(127 * 8).to(torch.uint8)[None]
    weight = Quantized(ENCODINGS["NVFP4"], codes, scales, torch.ones(1))
    kernels = CudaKernels(device, torch.bfloat16)
    result = kernels.embed(torch.tensor([0], device=device), kernels.pack(weight))
    assert torch.equal(result.cpu().float(), weight.widen())


def test_a_weight_that_is_nan_makes_its_output_nan(device):
    weight = random_weight(ENCODINGS["FP8"], 3, 32)
    weight.data[0, 5], weight.data[2, 31] = 0x7F, 0xFF
    kernels = CudaKernels(device, torch.float32)
    result = kernels.linear(torch.ones(1, 32, device=device), kernels.pack(weight), None)
    assert result.isnan().tolist() == [[True, False, True]]


@pytest.mark.parametrize("encoding", ENCODINGS.values(), ids=ENCODINGS)
def test_experts(device, encoding):
    comparison = PackedComparison(device, torch.bfloat16)
    comparison.packed_experts(*random_experts(encoding, 2, 160, 32), 3, 2, biased=True)


@pytest.fixture
def packed_bytes(monkeypatch):
    """Of the quantized matrices that the back end was given, and that it holds."""
    counts = dict(given=0, held=0)
    pack = CudaKernels.pack

    def spy(kernels, weight):
        matrix = pack(kernels, weight)
        if isinstance(weight, Quantized):
            counts["given"] += weight.data.nbytes
            counts["held"] += matrix.data.nbytes
        return matrix

    monkeypatch.setattr(CudaKernels, "pack", spy)
    return counts


def check_replay(folder, **options):
    with gpu_engine(None, False, folder, **SIZES, **options) as engine:
        expected = serve(engine, [(1, 2)])
        engine.warm_up()
        assert_same(serve(engine, [(1, 2)]), expected)
        assert engine.decode_steps["graph"] == engine.decode_steps["static"] > 0


def check_checkpoint(family, name, packed_bytes):
    folder, twin = tiny_in_format(family, name, **MORE_FAMILIES[family])
    with gpu_engine(None, False, folder, dtype="float32", **SIZES) as engine:
        (result,) = serve(engine, [(1, 2)])
    assert_exact(twin, random_prompt(1), *result)
    assert packed_bytes["held"] == packed_bytes["given"] > 0
    return folder


def test_a_checkpoint_is_exact(device, packed_bytes):
    check_checkpoint("qwen3_moe", "compressed_int4", packed_bytes)


def test_int8_with_a_tied_embedding_is_exact_and_replays(device, packed_bytes):
    folder = tiny("qwen3_moe", **MORE_FAMILIES["qwen3_moe"], tie_word_embeddings=True)
    results = []
    for kernels in ("reference", "tuned"):
        options = dict(dtype="float32", kernels=kernels, quantization="int8")
        with gpu_engine(None, False, folder, **SIZES, **options) as engine:
            results.append(serve(engine, [(1, 2)]))
    assert_same(*results)
    assert engine.model._embed.__self__._embedding.encoding == int8.INT8
    assert packed_bytes["held"] == packed_bytes["given"] > 0
    check_replay(folder, quantization="int8")
