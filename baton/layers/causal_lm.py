"""The stack that every family is: an embedding, blocks on a residual stream, and a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Batch, Matrix
from baton.layers.basic import ForwardContext, Linear, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.parallel import Shard

Block = tuple[RMSNorm, Mixer]
"""Adds mixer(norm(stream)) to the stream. A transformer layer is two blocks."""


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor  # [dim / 2], fp32
    amplitude: float = 1.0

    def __call__(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.amplitude


class EmbeddingAndHead:
    """The embedding and the head. Make it first: these are the largest tensors, and reading them
    while little else is loaded keeps the peak of memory low."""

    def __init__(
        self, build: Builder, name: str, size: int, hidden: int, tied: bool, scale: float = 1.0
    ) -> None:
        self.kernels, self._group = build.kernels, build.group
        self.size, self.hidden, self._scale = size, hidden, scale
        rows = -(-size // build.group.size)  # Ranks' logits are gathered, so the last is padded.
        self._own = own = range(size)[build.group.rank * rows :][:rows]
        build.rules.append(lambda ranks: -(-size // ranks) * (ranks - 1) < size)

        def read(name: str) -> Matrix:
            weight = build.weight(f"{name}.weight", Shard(size, (own,)), hidden)
            missing = rows - len(own)
            return self.kernels.pack(F.pad(weight, (0, 0, 0, missing)) if missing else weight)

        self._embedding = read(name)
        self._head = self._embedding if tied else read("lm_head")

    def embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            vectors = self.kernels.embed(tokens, self._embedding)
        else:
            nearest = tokens.clamp(self._own.start, self._own.stop - 1)
            vectors = self.kernels.embed(nearest - self._own.start, self._embedding)
            vectors = self._group.sum(vectors.masked_fill_((nearest != tokens)[:, None], 0))
        return vectors if self._scale == 1 else vectors.mul_(self._scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._group.gather(self.kernels.linear(hidden, self._head))
        return logits if logits.shape[1] == self.size else logits[:, : self.size].contiguous()


class Stack:
    """Blocks on a residual stream, and a last norm."""

    def __init__(self, build: Builder, blocks: Sequence[Block], norm: RMSNorm) -> None:
        self._sum = build.group.sum
        # Each mixer is paired with the norm after it, which also adds its result to the stream.
        norms = [block_norm for block_norm, _ in blocks]
        mixers = [mixer for _, mixer in blocks]
        self._first_norm, *later_norms = [*norms, norm]
        self._stages = list(zip(mixers, later_norms, strict=True))

    def __call__(self, stream: Tensor, context: ForwardContext) -> Tensor:
        x = self._first_norm(stream)
        for mixer, norm in self._stages:
            x = norm.of_sum(stream, self._sum(mixer(x, context)))
        return x


class MtpLayer:
    """Multi-token prediction (MTP): from a position's result and the next token, the one after."""

    def __init__(self, build: Builder, hidden: int, eps: float, stack: Stack) -> None:
        self._token_norm = RMSNorm(build / "enorm", hidden, eps)
        self._hidden_norm = RMSNorm(build / "hnorm", hidden, eps)
        self._join = Linear(build, {"eh_proj": hidden}, 2 * hidden)
        self._stack = stack

    def __call__(self, embedded: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor:
        both = torch.cat([self._token_norm(embedded), self._hidden_norm(hidden)], dim=-1)
        return self._stack(self._join(both), context)


class CausalLM:
    def __init__(
        self,
        build: Builder,
        embedding: EmbeddingAndHead,
        stack: Stack,
        rope: Rope | None,
        mtp: MtpLayer | None = None,
    ) -> None:
        self.kernels, self.layout, self.group = build.kernels, build.layout, build.group
        self.rules, self._planned = build.rules, build.planned
        self.vocab_size, self.hidden_size = embedding.size, embedding.hidden
        self._embed, self.logits = embedding.embed, embedding.logits
        self._stack, self.mtp = stack, mtp
        self._rope = rope and Rope(rope.frequencies.to(self.kernels.device), rope.amplitude)

    def prepare(self, batch: Batch) -> None:
        """Host work, before `forward` and outside any graph."""
        for kernel in self._planned:
            kernel.prepare(batch)

    def context(self, batch: Batch, cache: Sequence[Tensor]) -> ForwardContext:
        return ForwardContext(batch, cache, self._rope(batch.positions) if self._rope else None)

    def forward(self, context: ForwardContext) -> Tensor:
        """[tokens, hidden], ready for `logits`."""
        return self._stack(self._embed(context.batch.tokens), context)

    def forward_mtp(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Likewise, one token further. Here the batch has the token after each position's own."""
        assert self.mtp is not None
        return self.mtp(self._embed(context.batch.tokens), hidden, context)
