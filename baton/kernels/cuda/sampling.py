"""The reference's draw in one launch, with no sort and no tensor of the logits' size.

The token with the highest logit + noise is drawn. If it falls outside top-p, so does every token
that is no likelier, and the same noise draws again among the rest. Each round drops half of the
excess on average.
"""

# Triton reads annotations as its own types, so kernels have only `constexpr` ones.
# mypy: allow-untyped-defs, allow-incomplete-defs

import numpy as np
import torch
import triton
import triton.language as tl
from torch import Tensor

from baton.kernels.cuda.activations import log1p
from baton.kernels.cuda.indexer import next_byte
from baton.kernels.interface import SamplingBatch
from baton.kernels.reference.sampling import FIRST_MULTIPLIER, LARGEST_UNIFORM, SECOND_MULTIPLIER
from baton.kernels.upload import to_device

BLOCK = 4096
_FIRST, _SECOND = tl.constexpr(FIRST_MULTIPLIER), tl.constexpr(SECOND_MULTIPLIER)
_LARGEST_UNIFORM = tl.constexpr(LARGEST_UNIFORM)


def sample(logits: Tensor, params: SamplingBatch) -> Tensor:
    if not (params.temperature > 0).any():
        return logits.argmax(-1)
    rows, vocab_size = logits.shape
    words = params.temperature, params.top_p, params.top_k.astype(np.int32), *params.keys.T
    settings = to_device(np.stack([word.view(np.int32) for word in words], 1), logits.device)
    tokens = logits.new_empty(rows, dtype=torch.int64)
    block = min(BLOCK, triton.next_power_of_2(vocab_size))
    _sample[(rows,)](
        logits, settings, tokens, logits.stride(0), vocab_size, block,
        num_warps=max(1, block // 256),
    )  # fmt: skip
    return tokens


@triton.jit
def _mix(word):
    word = (word ^ word >> 16) * _FIRST
    word = (word ^ word >> 15) * _SECOND
    return word ^ word >> 15


@triton.jit
def gumbel_noise(token, first_key, second_key):
    word = _mix(_mix(token.to(tl.uint32) ^ first_key) ^ second_key)
    uniform = tl.minimum((word.to(tl.float32) + 0.5) * 2.0**-32, _LARGEST_UNIFORM)
    return -tl.log(-log1p(-uniform))


@triton.jit
def _earliest_highest(values, tokens):
    highest = tl.max(values)
    return highest, tl.min(tl.where(values == highest, tokens, 2**30))


@triton.jit
def _likeliest(logits, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Its logit and its number. NaN counts as infinite."""
    highest, leader = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        value = tl.load(logits + token, token < VOCAB, -float("inf"))
        value = tl.where(value != value, float("inf"), value)
        leader = tl.where(value > highest, token, leader)
        highest = tl.maximum(highest, value)
    return _earliest_highest(highest, leader)


@triton.jit
def _kth_highest(logits, wanted, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    """Found a byte a pass, in whole numbers that are in the logits' order."""
    prefix = tl.zeros([], tl.uint32)
    for done in range(4):
        found = tl.zeros([256], tl.int32)
        for first in range(0, VOCAB, BLOCK):
            token = first + tl.arange(0, BLOCK)
            bits = tl.load(logits + token, token < VOCAB, 0.0).to(tl.int32, bitcast=True)
            rank = (bits ^ ((bits >> 31) | -(2**31))).to(tl.uint32, bitcast=True)
            top = rank >> tl.cast(24 - 8 * done, tl.uint32)
            candidate = (token < VOCAB) & (top >> 8 == prefix)
            found += tl.histogram((top & 255).to(tl.int32), 256, candidate)
        byte, wanted = next_byte(found, wanted)
        prefix = prefix << 8 | byte
    bits = prefix.to(tl.int32, bitcast=True)
    return (bits ^ ((~bits >> 31) | -(2**31))).to(tl.float32, bitcast=True)


@triton.jit
def _scaled(logits, token, best, temperature, VOCAB: tl.constexpr):
    """Rounded as the reference's are, since those that become equal stay or go together."""
    return tl.div_rn(tl.load(logits + token, token < VOCAB, -float("inf")) - best, temperature)


@triton.jit
def _draw(
    logits, best, temperature, lowest, dropped, first_key, second_key,
    VOCAB: tl.constexpr, BLOCK: tl.constexpr,
):  # fmt: skip
    """Among the tokens whose scaled logits are at least `lowest`, and above `dropped`."""
    highest, leader = tl.full([BLOCK], -float("inf"), tl.float32), tl.zeros([BLOCK], tl.int32)
    for first in range(0, VOCAB, BLOCK):
        token = first + tl.arange(0, BLOCK)
        value = _scaled(logits, token, best, temperature, VOCAB)
        noisy = value + gumbel_noise(token, first_key, second_key)
        ahead = (value >= lowest) & (value > dropped) & (noisy > highest)
        leader, highest = tl.where(ahead, token, leader), tl.where(ahead, noisy, highest)
    _, winner = _earliest_highest(highest, leader)
    return winner


@triton.jit
def _outside_top_p(
    logits, best, temperature, lowest, own, top_p, VOCAB: tl.constexpr, BLOCK: tl.constexpr
):
    """Whether the tokens above the scaled logit `own` have top-p of the mass from `lowest` up."""
    total, above = tl.zeros([BLOCK], tl.float32), tl.zeros([BLOCK], tl.float32)
    for first in range(0, VOCAB, BLOCK):
        value = _scaled(logits, first + tl.arange(0, BLOCK), best, temperature, VOCAB)
        mass = tl.exp(value)
        total += tl.where(value >= lowest, mass, 0.0)
        above += tl.where(value > own, mass, 0.0)
    return tl.sum(above) >= top_p * tl.sum(total)


@triton.jit
def _sample(logits, settings, tokens, logits_row, VOCAB: tl.constexpr, BLOCK: tl.constexpr):
    row = tl.program_id(0).to(tl.int64)
    logits, settings = logits + row * logits_row, settings + row * 5
    temperature = tl.load(settings).to(tl.float32, bitcast=True)
    top_p = tl.load(settings + 1).to(tl.float32, bitcast=True)
    top_k = tl.load(settings + 2)
    first_key = tl.load(settings + 3).to(tl.uint32, bitcast=True)
    second_key = tl.load(settings + 4).to(tl.uint32, bitcast=True)
    best, winner = _likeliest(logits, VOCAB, BLOCK)
    drawing = (temperature > 0) & (tl.abs(best) < float("inf"))
    lowest, dropped = tl.full([], -float("inf"), tl.float32), tl.full([], -float("inf"), tl.float32)
    if drawing & (top_k < VOCAB):
        lowest = tl.div_rn(_kth_highest(logits, top_k, VOCAB, BLOCK) - best, temperature)
    while drawing:
        winner = _draw(
            logits, best, temperature, lowest, dropped, first_key, second_key, VOCAB, BLOCK
        )
        # This rises every round, and the likeliest token's is 0.
        dropped = _scaled(logits, winner, best, temperature, VOCAB)
        drawing = (top_p < 1) & (dropped < 0)
        if drawing:
            drawing = _outside_top_p(
                logits, best, temperature, lowest, dropped, top_p, VOCAB, BLOCK
            )
    tl.store(tokens + row, winner)
