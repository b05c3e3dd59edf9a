"""Compiles the FlashInfer modules that the suite uses, with no GPU. `build_kit` runs this."""

import shutil
import sys
from pathlib import Path

import torch
from flashinfer.jit import gen_batch_mla_module, gen_batch_prefill_module
from flashinfer.prefill import _gen_batch_prefill_primary_module

# Queries, cache, output and indices.
TYPES = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32)
FP8_TYPES = (torch.bfloat16, torch.float8_e4m3fn, torch.bfloat16, torch.int32)
# Back end, head size, and whether there is a window. Only the `variants` group needs the last six.
PAGED = [
    ("fa2", 128, False), ("fa3", 128, False), ("fa2", 128, True), ("fa2", 512, False),
    ("fa2", 256, True), ("fa2", 64, True),
    ("fa2", 64, False), ("fa3", 64, False), ("fa2", 256, False), ("fa3", 256, False),
]  # fmt: skip


def paged_module(backend, head_dim, windowed, types=TYPES):
    """fa2's second module, for unequal strides, is never loaded."""
    generate = _gen_batch_prefill_primary_module if backend == "fa2" else gen_batch_prefill_module
    # No position encoding; after the window, no soft cap, 16-bit sums or scales for each head.
    return generate(backend, *types, head_dim, head_dim, 0, windowed, False, False, False)


def modules():
    """The most needed first."""
    latent = gen_batch_mla_module("fa3", *TYPES, 512, 64, False)
    fp8 = [paged_module("fa2", 128, windowed, FP8_TYPES) for windowed in (False, True)]
    fp8.append(gen_batch_mla_module("fa3", *FP8_TYPES, 512, 64, False))
    expanded = gen_batch_prefill_module("fa3", *TYPES, 192, 128, 0, False, False, False, False)
    return [latent, expanded, *(paged_module(*variant) for variant in PAGED), *fp8]


def main(out):
    """Prints each module's name."""
    for module in modules():
        module.build()
        (out / module.name).mkdir(parents=True)
        shutil.copy(module.jit_library_path, out / module.name)
        print(module.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
