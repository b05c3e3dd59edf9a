"""Compiles the FlashInfer modules that the suite uses, with no GPU. `build_kit` runs this."""

import shutil
import sys
from pathlib import Path

import torch
from flashinfer.jit import gen_batch_mla_module, gen_batch_prefill_module
from flashinfer.prefill import _gen_batch_prefill_primary_module

# Queries, cache, output and indices.
TYPES = (torch.bfloat16, torch.bfloat16, torch.bfloat16, torch.int32)
# Position encoding, sliding window, soft cap, 16-bit sums and scales for each head: all off.
PLAIN = (0, False, False, False, False)


def modules():
    """The most needed first. fa2's second module, for unequal strides, is never loaded."""
    return [
        gen_batch_mla_module("fa3", *TYPES, 512, 64, False),
        _gen_batch_prefill_primary_module("fa2", *TYPES, 128, 128, *PLAIN),
        gen_batch_prefill_module("fa3", *TYPES, 128, 128, *PLAIN),
    ]


def main(out):
    """Prints each module's name."""
    for module in modules():
        module.build()
        (out / module.name).mkdir(parents=True)
        shutil.copy(module.jit_library_path, out / module.name)
        print(module.name)


if __name__ == "__main__":
    main(Path(sys.argv[1]))
