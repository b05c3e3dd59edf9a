"""What a back end computes. `reference` is the standard for the others.

Activations have the back end's `dtype`. One that is passed in may be a strided view, but its last
axis is contiguous. No token's result depends on another row, even one that holds NaN.
"""

from collections.abc import Callable, Hashable, Sequence
from dataclasses import dataclass
from typing import Literal, Protocol

import numpy as np
import torch
from numpy.typing import NDArray
from torch import Tensor

from baton.kernels.fused import FusedKernels
from baton.kernels.quantized import Encoding, Weight
from baton.kernels.sparse import SparseKernels

Activation = Literal["swiglu", "geglu", "swiglu_oai", "swiglu_limited", "relu2"]
"""All but `relu2` take gate and up side by side, gate first, and return half the width.

`geglu` has GELU's tanh form. `swiglu_oai` is gpt-oss's:
g sigmoid(OAI_ALPHA g) (u + 1), with g capped above and u both ways at OAI_LIMIT.
`swiglu_limited` is `swiglu` with such caps at SWIGLU_LIMIT.
"""
OAI_ALPHA = 1.702
OAI_LIMIT = 7.0
SWIGLU_LIMIT = 10.0

E4M3 = torch.float8_e4m3fn
E4M3_MAX = 448.0
"""An FP8 cache holds anything larger as this, infinity too. NaN stays, to fail its request."""
UNSCALED = (1.0, 1.0)


@dataclass(frozen=True, slots=True)
class Matrix:
    """An [outputs, inputs] weight in a back end's own layout, or a stack of them on axis 0."""

    data: Tensor
    outputs: int
    inputs: int
    encoding: Encoding | None = None
    """If it is still quantized. The scales mean what `Quantized`'s do, and are stacked alike."""
    scales: Tensor | None = None
    row_scales: Tensor | None = None


@dataclass(frozen=True, slots=True)
class RowTable:
    """A batch's rows as the host sees them."""

    starts: NDArray[np.int32]
    """[rows + 1]. Row i has the tokens from starts[i] up to starts[i + 1]."""
    lengths: NDArray[np.int32]
    """[rows]. Tokens in the cache once this step is done."""
    pages: NDArray[np.int32]
    """[rows, longest]. Row i uses its first ceil(lengths[i] / page size); the rest are 0."""
    slots: NDArray[np.int32]
    """[rows]. Where each row's recurrent state is."""


@dataclass(frozen=True, slots=True)
class Batch:
    """One step's input. The tensors are int64, on the device.

    A padding row is a decode row with token 0, page 0 and slot 0, from position 0.
    """

    tokens: Tensor  # [tokens]
    positions: Tensor  # [tokens]
    pages: Tensor  # [tokens]: the page that each token's cache entry goes to,
    offsets: Tensor  # [tokens]: and its place there.
    slots: Tensor  # [rows]
    rows: RowTable
    decodes: int
    """The leading rows that have `width` tokens each, and a history.

    The others have any length. One that starts at position 0 must not read its slot, which holds
    the last owner's state.
    """
    static: bool
    """Every row is a decode, and every batch of this size uses the same tensors.

    Such a step may be captured and replayed, so outside `prepare` a back end that does either
    must not read `rows` or wait for the device.
    """
    width: int = 1
    """Above 1, every row is a decode: a known token, then drafts."""
    kept: Tensor | None = None
    """[rows], for a batch with drafts: how many of a row's tokens a recurrent kernel takes in.

    With 0 it leaves the state as it is, and gives results. With more, its results mean nothing.
    """
    most_tokens: int = 0
    """The most that any of the worker's attention groups has in this pass."""
    window: "Batch | None" = None
    """The same tokens in the window layers' pages. Each row starts at the first page still held."""

    def seen_through(self, window: int | None) -> "Batch":
        """For the kernel of a layer with this window, or with none."""
        return self if window is None or self.window is None else self.window


@dataclass(frozen=True, slots=True)
class AttentionShape:
    heads: int
    kv_heads: int
    head_dim: int
    scale: float
    page_size: int
    cache_dtype: torch.dtype
    window: int | None = None
    """How many keys a query sees, its own included."""


@dataclass(frozen=True, slots=True)
class LatentShape:
    heads: int
    rank: int
    rope_dim: int
    interleaved: bool
    """RoPE turns dimensions (2i, 2i + 1) together, not (i, i + rope_dim / 2)."""
    scale: float
    page_size: int
    cache_dtype: torch.dtype
    max_model_len: int
    """A row is longer only by its drafts."""


@dataclass(frozen=True, slots=True)
class SamplingBatch:
    """How to sample each row of logits, on the host."""

    temperature: NDArray[np.float32]
    """0 takes the likeliest token."""
    top_k: NDArray[np.int64]
    """From 1 to the vocabulary's size. Tokens that tie with the last one kept stay too."""
    top_p: NDArray[np.float32]
    """Applied to what `top_k` leaves, renormalised: a token stays if likelier ones sum to less."""
    keys: NDArray[np.uint32]
    """[rows, 2]. With a token's id, these decide its noise."""


def split_delta_heads(qkv: Tensor, heads: int) -> Sequence[Tensor]:
    """`gated_delta_scan`'s queries, keys and values, given the number of value heads."""
    key_heads = (qkv.shape[1] - heads) // 2
    return qkv.split([key_heads, key_heads, heads], dim=1)


class AttentionBackend(Protocol):
    def prepare(self, batch: Batch) -> None:
        """Host work, once a step, outside the graph."""

    def attend(
        self,
        qkv: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        sinks: Tensor | None = None,
        cache_scales: tuple[float, float] = UNSCALED,
    ) -> Tensor:
        """Rotate, append to the cache and attend causally. May overwrite `qkv`.

        A row's tokens are the last of its `lengths`, whatever their `positions`.

        qkv: [tokens, heads + 2 * kv_heads, head_dim]
        rotation: [tokens, 2, pairs], fp32 cosines and sines for (i, i + pairs); any dimensions
            past 2 * pairs don't turn
        sinks: [heads], fp32; each is one more logit of the softmax, unscaled and with no value
        cache: [pages, kv_heads, 2, page_size, head_dim], keys then values; the first two axes
            are strided, and any entry that no row has written may hold NaN
        cache_scales: an FP8 cache holds the keys and the values divided by these; else both are 1
        result: [tokens, heads * head_dim]
        """


class LatentAttentionBackend(Protocol):
    def prepare(self, batch: Batch) -> None:
        """Host work, once a step, outside the graph."""

    def attend(
        self,
        query: Tensor,
        query_rope: Tensor,
        latent: Tensor,
        key_rope: Tensor,
        rotation: Tensor | None,
        cache: Tensor,
        batch: Batch,
        cache_scale: float = 1.0,
    ) -> Tensor:
        """Rotate, append to the cache and attend causally, with the latent as key and value.

        query: [tokens, heads, rank]; query_rope: [tokens, heads, rope_dim]
        latent: [tokens, rank]; key_rope: [tokens, rope_dim]
        rotation: [tokens, 2, rope_dim / 2], fp32 cosines and sines
        cache: [pages, 1, page_size, rank + rope_dim], strided and unclean as for `AttentionBackend`
        cache_scale: an FP8 cache holds both parts of an entry divided by this; else it is 1
        result: [tokens, heads, rank]
        """


class Kernels(FusedKernels, SparseKernels, Protocol):
    device: torch.device
    dtype: torch.dtype
    capturable: bool
    """Whether a static step, with the attention shapes asked for so far, can be a graph."""

    def run_graph(self, name: str, shape: Hashable, step: Callable[[], None]) -> None:
        """Run a part of a static step, or repeat what it did when it last had this shape."""

    def pack(self, weight: Weight) -> Matrix:
        """Copy an [outputs, inputs] weight from the host. `reference` widens a quantized one."""

    def embed(self, tokens: Tensor, matrix: Matrix) -> Tensor:
        """The matrix's rows for `tokens`: [tokens] -> [tokens, inputs]. It may be int8."""

    def linear(self, x: Tensor, matrix: Matrix, bias: Tensor | None = None) -> Tensor:
        """[tokens, inputs] -> [tokens, outputs]. The bias is fp32, or has the activations' type."""

    def head_linear(self, x: Tensor, stack: Matrix) -> Tensor:
        """One matrix for each head: [tokens, heads, inputs] -> [tokens, heads, outputs]."""

    def activate(self, x: Tensor, activation: Activation) -> Tensor:
        """[tokens, width] -> [tokens, width or half of it]."""

    def experts(
        self,
        x: Tensor,
        up: Matrix,
        down: Matrix,
        activation: Activation,
        chosen: Tensor,
        weights: Tensor,
        biases: tuple[Tensor, Tensor] | None = None,
    ) -> Tensor:
        """The weighted sum of each token's experts, whose matrices `up` and `down` stack.

        chosen (int64), weights (fp32): [tokens, experts per token]
        biases: of `up` and of `down`, each [experts, outputs], fp32
        A choice one past the stack's end is another rank's expert. Its weight is 0.
        """

    def rms_norm(self, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Over the last of two or three axes. Norm weights are fp32."""

    def add_rms_norm(self, residual: Tensor, x: Tensor, weight: Tensor, eps: float) -> Tensor:
        """Add `x` to `residual` in place, and return the norm of the sum."""

    def gated_rms_norm(
        self, x: Tensor, gate: Tensor, weight: Tensor, groups: int, eps: float
    ) -> Tensor:
        """The norm of x * silu(gate), [tokens, width], in `groups` equal parts."""

    def rotation(self, positions: Tensor, frequencies: Tensor, amplitude: float) -> Tensor:
        """RoPE's cosines and sines, in fp32: [tokens], [pairs] -> [tokens, 2, pairs]."""

    def attention(self, shape: AttentionShape) -> AttentionBackend:
        """Called once for each shape; the layers of that shape share the result."""

    def latent_attention(self, shape: LatentShape) -> LatentAttentionBackend:
        """Called once for each shape, likewise."""

    def causal_conv(
        self, x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, batch: Batch
    ) -> Tensor:
        """A depthwise convolution, then SiLU. Moves each row's window on.

        x: [tokens, channels]; weight: [taps, channels] and bias: [channels], fp32
        window: [slots, 1, taps - 1, channels], the latest inputs, oldest first; slots are strided
        """

    def mamba_scan(
        self,
        x: Tensor,
        dt: Tensor,
        a: Tensor,
        b: Tensor,
        c: Tensor,
        d: Tensor,
        state: Tensor,
        batch: Batch,
    ) -> Tensor:
        """Mamba2: state = exp(a dt) state + dt x b, then y = state c + d x.

        x, result: [tokens, heads, head_dim]; b, c: [tokens, groups, state_dim]
        dt: [tokens, heads] and a, d: [heads], fp32
        state: [slots, heads, head_dim, state_dim], fp32; the first two axes are strided
        """

    def delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        """KDA: state *= exp(decay), state += k (beta (v - k state)), then y = q state / sqrt(dim).

        q and k are first divided by sqrt(their sum of squares + 1e-6).

        qkv: [tokens, 3, heads, dim]; result: [tokens, heads, dim]
        decay: [tokens, heads, dim], one for each key dimension, and beta: [tokens, heads], fp32
        state: [slots, heads, key dim, value dim], fp32; the first two axes are strided
        """

    def gated_delta_scan(
        self, qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
    ) -> Tensor:
        """The gated delta net: `delta_scan` with one decay for each head, and fewer key heads.

        Value head j has the query and key of head j // (heads / key_heads).

        qkv: [tokens, 2 * key_heads + heads, dim]; result: [tokens, heads, dim]
        decay, beta: [tokens, heads], fp32; state: as for `delta_scan`
        """

    def sample(self, logits: Tensor, params: SamplingBatch) -> Tensor:
        """[rows, vocab_size], fp32 -> [rows], int64. Leaves the logits as they are."""
