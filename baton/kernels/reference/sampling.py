"""Sampling as an argmax over noisy logits.

Each token's noise is a hash of the row's keys and the token's id. So the result doesn't depend on
the batch, and rounding in the logits changes it only at a near-tie.
"""

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.interface import SamplingBatch

FIRST_MULTIPLIER, SECOND_MULTIPLIER = 0x21F0AAAD, 0x735A2D97
"""Odd multipliers that fit 31 bits, so that their products with 32-bit words fit an int64."""
LARGEST_UNIFORM = 1 - 2**-24
_WORD = 2**32 - 1


def _mix(word: Tensor) -> Tensor:
    word = (word ^ word >> 16) * FIRST_MULTIPLIER & _WORD
    word = (word ^ word >> 15) * SECOND_MULTIPLIER & _WORD
    return word ^ word >> 15


def gumbel_noise(keys: Tensor, vocab_size: int) -> Tensor:
    """[rows, 2] -> [rows, vocab_size]."""
    tokens = torch.arange(vocab_size, device=keys.device)
    first_key, second_key = keys.split(1, dim=1)
    word = _mix(_mix(tokens ^ first_key) ^ second_key)
    uniform = ((word.float() + 0.5) * 2**-32).clamp(max=LARGEST_UNIFORM)
    # Winners come from the smallest uniforms, which is where fp32 is finest.
    return -torch.log(-torch.log1p(-uniform))


def _truncate(logits: Tensor, top_k: Tensor, top_p: Tensor) -> Tensor:
    ordered = logits.sort(descending=True).values
    kth = ordered.gather(1, top_k[:, None] - 1)
    ordered = ordered.masked_fill(ordered < kth, -torch.inf)
    mass = ordered.softmax(-1)
    dropped = (mass.cumsum(-1) - mass >= top_p[:, None]) & (top_p[:, None] < 1)
    floor = ordered.masked_fill(dropped, torch.inf).amin(-1, keepdim=True)
    return logits.masked_fill(logits < torch.maximum(floor, kth), -torch.inf)


def sample(logits: Tensor, params: SamplingBatch) -> Tensor:
    def on_device(array: NDArray[np.generic]) -> Tensor:
        return torch.from_numpy(array).to(logits.device, non_blocking=True)

    best, likeliest = logits.max(-1)
    random = params.temperature > 0
    if not random.any():
        return likeliest
    vocab_size = logits.shape[-1]
    temperature = on_device(np.where(random, params.temperature, np.float32(1)))
    scaled = (logits - best[:, None]) / temperature[:, None]
    if (params.top_k < vocab_size).any() or (params.top_p < 1).any():
        scaled = _truncate(scaled, on_device(params.top_k), on_device(params.top_p))
    noise = gumbel_noise(on_device(params.keys.astype(np.int64)), vocab_size)
    return torch.where(on_device(random), (scaled + noise).argmax(-1), likeliest)
