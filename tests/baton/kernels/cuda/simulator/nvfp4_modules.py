"""Stand-ins for FlashInfer's compiled NVFP4 modules. Its wrappers, and their checks, are real.

Only the experts' final sum is replaced along with its wrapper, which imports CuTe DSL.
"""

import contextlib
import ctypes
import functools
from types import SimpleNamespace

import flashinfer
import torch
import torch.nn.functional as F
from flashinfer.cute_dsl import availability
from flashinfer.fused_moe import cake_w4a16
from flashinfer.fused_moe.cute_dsl import moe_utils
from flashinfer.gemm import gemm_bf16_fp4_blackwell as dense
from flashinfer.jit import blackwell_bf16_fp4, cake_fused_moe_w4a16, cake_program
from torch.overrides import TorchFunctionMode

from tests.baton.kernels.cuda.simulator.graphs import launch
from tests.support.formats import E2M1

GPU = torch.device("cuda", 0)
_PAIRS = torch.cartesian_prod(E2M1, E2M1).flip(1)  # Of each byte, the low nibble first.


class _OnGpu(TorchFunctionMode):
    """These wrappers ask where their tensors are."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func == torch.Tensor.device.__get__:
            return GPU
        if func == torch.Tensor.is_cuda.__get__:
            return True
        return func(*args, **{k: v for k, v in (kwargs or {}).items() if k != "device"})


def _on_gpu(wrapper):
    def call(*args, **kwargs):
        with _OnGpu():
            return wrapper(*args, **kwargs)

    return call


def _weights(codes, scales):
    values = F.embedding(codes.int(), _PAIRS).flatten(-2)
    return values * scales.view(torch.float8_e4m3fn).float().repeat_interleave(16, -1)


def _at(pointer, dtype, *shape):
    size = torch.Size(shape).numel() * dtype.itemsize
    return torch.frombuffer((ctypes.c_char * size).from_address(pointer), dtype=dtype).view(shape)


def _tiles(count, limits, size):
    """The rows of each tile that hold a token."""
    return [slice(tile * size, limits[tile]) for tile in range(count)]


def dense_module(name, arch):
    record = blackwell_bf16_fp4.MODULES[name]
    assert arch in record["arches"]
    (cell,) = (cell for cell, module in blackwell_bf16_fp4.ROUTES.items() if module == name)

    def run(*args):
        given = dict(zip((name for _, name in record["arg_plan"]), args, strict=True))
        x, codes, scales, out = operands = [given[name] for name in ("A", "B", "B_descale", "C")]
        assert all(operand.data_ptr() % 16 == 0 for operand in operands)
        alpha = given["alpha"] if "alpha1" in cell else 1
        launch(lambda: out.copy_(x.float() @ _weights(codes, scales).T * alpha))

    return SimpleNamespace(**{record["ffi_entry"]: run})


def expert_program(program, target):
    (identifier,) = (
        name
        for name in cake_w4a16.PROGRAM_IDENTIFIERS
        if getattr(cake_fused_moe_w4a16, name) is program
    )
    product, tile, *_ = identifier.split("_")

    def kernel(given):
        count, limits = int(given.num_non_exiting_tiles), given.tile_idx_to_mn_limit
        for index, rows in enumerate(_tiles(count, limits, int(tile[1:]))):
            expert, source = given.tile_idx_to_expert_idx[index], rows
            if "top_k_div" in program.args:
                source = given.permuted_idx_to_expanded_idx[rows] // given.top_k_div
            weights = _weights(given.W[expert], given.S[expert])
            result = given.X[source].float() @ weights.T * given.alpha[expert]
            if product == "FC1":
                gate, up = result.chunk(2, dim=1)
                result = F.silu(gate) * up
            given.C[rows] = result

    def run(*args):
        given = SimpleNamespace(**dict(zip(program.args, args, strict=True)))
        launch(functools.partial(kernel, given))

    return run


def _sort(ids, weights, tokens, experts, choices, offset, own, size, pdl, *pointers):
    """Each expert's rows start a tile."""
    most = moe_utils.get_max_num_tiles(tokens, choices, own, size)
    lengths = most, most, tokens * choices, most * size, 1, 1

    def kernel():
        tile_experts, limits, places, sources, total, count = (
            _at(pointer, torch.int32, length)
            for pointer, length in zip(pointers, lengths, strict=False)
        )
        chosen = _at(ids, torch.int32, tokens * choices)
        assert ((chosen >= -1) & (chosen < experts)).all()
        places.fill_(-1)
        tile = 0
        for expert in range(own):
            routes = (chosen == offset + expert).nonzero()[:, 0]
            for some in routes.split(size) if len(routes) else ():
                rows = tile * size + torch.arange(len(some))
                places[some], sources[rows] = rows.int(), some.int()
                tile_experts[tile], limits[tile] = expert, rows[-1] + 1
                tile += 1
        count[0], total[0] = tile, tile * size

    launch(kernel)


def _permute(x, out, _, _scales, limits, sources, count, slots, width, choices, size, *options):
    def kernel():
        tiles = int(_at(count, torch.int32, 1))
        for rows in _tiles(tiles, _at(limits, torch.int32, slots // size), size):
            tokens = _at(sources, torch.int32, slots)[rows] // choices
            inputs = _at(x, torch.bfloat16, int(tokens.max()) + 1, width)
            _at(out, torch.bfloat16, slots, width)[rows] = inputs[tokens]

    launch(kernel)


def _unpermute(permuted_input, output, expanded_idx_to_permuted_idx, topk_scales, **sizes):
    def kernel():
        places = expanded_idx_to_permuted_idx
        terms = permuted_input[places].float() * topk_scales[..., None]
        output.copy_(terms.masked_fill(places[..., None] < 0, 0).sum(1))

    launch(kernel)


def install(monkeypatch, capability):
    patch = monkeypatch.setattr
    patch(flashinfer, "mm_bf16_fp4", _on_gpu(flashinfer.mm_bf16_fp4))
    patch(blackwell_bf16_fp4, "target_capabilities", lambda: {capability})
    patch(blackwell_bf16_fp4, "load_module", dense_module)
    for name in ("_device_arch", "_launch_entry"):
        patch(dense, name, functools.cache(getattr(dense, name).__wrapped__))

    patch(cake_w4a16, "cake_w4a16_fused_moe", _on_gpu(cake_w4a16.cake_w4a16_fused_moe))
    patch(cake_w4a16, "_programs", cake_w4a16._Programs())
    patch(cake_w4a16, "_ALIGN", 64)  # All that the CPU's allocator promises.
    patch(cake_w4a16, "_max_active_clusters", lambda device, size: 132 // size)
    patch(cake_w4a16, "device_support_pdl", lambda device: True)
    patch(cake_w4a16, "cake_w4a16_toolkit_unavailable", lambda: None)
    patch(cake_w4a16, "_fi_moe_finalize", lambda: SimpleNamespace(moe_unpermute=_unpermute))
    patch(cake_w4a16, "tvm_ffi", SimpleNamespace(use_torch_stream=contextlib.nullcontext))
    patch(cake_program.CakeProgram, "entry", expert_program)
    module = dict(flashinfer_moe_sort=_sort, flashinfer_moe_permute_bf16=_permute)
    patch(moe_utils, "_get_moe_utils_module", lambda: module)
    patch(moe_utils, "_get_cuda_stream_ptr", lambda: 0)
    patch(availability, "is_cute_dsl_available", lambda: True)
