"""The stack that every family is: an embedding, blocks on a residual stream, and a head."""

from collections.abc import Callable, Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.interface import Batch, Kernels, Matrix
from baton.kernels.reference import ReferenceKernels
from baton.layers.basic import ForwardContext, Linear, Mixer, RMSNorm
from baton.layers.builder import Builder, Use
from baton.parallel import Shard

_PLAIN = ReferenceKernels(torch.device("cpu"), torch.float32)


@dataclass(frozen=True, slots=True)
class Block:
    """Adds mixer(norm(stream)) to the stream. A transformer layer is two blocks."""

    norm: RMSNorm
    mixer: Mixer
    post_norm: Callable[[Tensor], Tensor] | None = None
    """Applied to the mixer's result, once the ranks have added it up."""
    stream_scale: Tensor | None = None
    """What the stream is multiplied by before that is added."""


@dataclass(frozen=True, slots=True, eq=False)
class Rope:
    frequencies: Tensor  # [dim / 2], fp32
    amplitude: float = 1.0
    kernels: Kernels = _PLAIN

    def __call__(self, positions: Tensor) -> Tensor:
        return self.kernels.rotation(positions, self.frequencies, self.amplitude)

    def on(self, kernels: Kernels) -> "Rope":
        return Rope(self.frequencies.to(kernels.device), self.amplitude, kernels)


class EmbeddingAndHead:
    """The embedding and the head. Make it first: these are the largest tensors, and reading them
    while little else is loaded keeps the peak of memory low."""

    def __init__(
        self, build: Builder, name: str, size: int, hidden: int, tied: bool, scale: float = 1.0
    ) -> None:
        self.kernels, self._group = build.kernels, build.group
        self.size, self.hidden, self._scale = size, hidden, scale
        self.norm: RMSNorm | None = None
        """Of the embeddings."""
        self.softcap: float | None = None
        """A bound that the logits approach as tanh does."""
        rows = -(-size // build.group.size)  # Ranks' logits are gathered, so the last is padded.
        self._own = own = range(size)[build.group.rank * rows :][:rows]
        build.rules.append(lambda ranks: -(-size // ranks) * (ranks - 1) < size)

        def read(name: str, use: Use) -> Matrix:
            weight = build.linear(f"{name}.weight", Shard(size, (own,)), hidden, use=use)
            if len(own) < rows:
                weight = weight[torch.arange(rows).clamp(max=len(own) - 1)]
            return self.kernels.pack(weight)

        self._embedding = read(name, "embedding")
        self._head = self._embedding if tied else read("lm_head", "linear")

    def embed(self, tokens: Tensor) -> Tensor:
        if self._group.size == 1:
            vectors = self.kernels.embed(tokens, self._embedding)
        else:
            nearest = tokens.clamp(self._own.start, self._own.stop - 1)
            vectors = self.kernels.embed(nearest - self._own.start, self._embedding)
            vectors = self._group.sum(vectors.masked_fill_((nearest != tokens)[:, None], 0))
        if self.norm:
            vectors = self.norm(vectors)
        return vectors if self._scale == 1 else vectors.mul_(self._scale)

    def logits(self, hidden: Tensor) -> Tensor:
        logits = self._group.gather(self.kernels.linear(hidden, self._head))
        if self.softcap:
            logits = logits.float().div_(self.softcap).tanh_().mul_(self.softcap)
        return logits if logits.shape[1] == self.size else logits[:, : self.size].contiguous()


class Stack:
    """Blocks on a residual stream, and a last norm."""

    def __init__(self, build: Builder, blocks: Sequence[Block], norm: RMSNorm) -> None:
        self._sum = build.group.sum
        # Each block is paired with the norm after it, which also adds its result to the stream.
        self._first_norm, *later_norms = [*(block.norm for block in blocks), norm]
        self._stages = list(zip(blocks, later_norms, strict=True))

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        stream, x = x, self._first_norm(x)
        for block, next_norm in self._stages:
            x = self._sum(block.mixer(x, context))
            if block.post_norm:
                x = block.post_norm(x)
            if block.stream_scale is not None:
                stream.mul_(block.stream_scale)
            x = next_norm.of_sum(stream, x)
        return x


@dataclass(frozen=True, slots=True)
class MtpLayer:
    """Multi-token prediction (MTP): from a position's result and the next token, the one after."""

    token_norm: RMSNorm
    hidden_norm: RMSNorm
    join: Linear
    stack: Stack

    def __call__(self, embedded: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor:
        both = torch.cat([self.token_norm(embedded), self.hidden_norm(hidden)], dim=-1)
        return self.stack(self.join(both), context)


class CausalLM:
    def __init__(
        self,
        build: Builder,
        embedding: EmbeddingAndHead,
        stack: Mixer,
        rope: Rope | None,
        mtp: Callable[[Tensor, Tensor, ForwardContext], Tensor] | None = None,
        carried: int = 0,
    ) -> None:
        """After what the head reads, `stack` may give `carried` more numbers for the MTP layer."""
        self.kernels, self.layout, self.group = build.kernels, build.layout, build.group
        self.mesh, self.rules, self._planned = build.mesh, build.rules, build.planned
        self.expert_counts, self.expert_load = build.expert_counts, build.expert_load()
        self.vocab_size, self.hidden_size = embedding.size, embedding.hidden + carried
        self._embed, self._embedding = embedding.embed, embedding
        self._stack, self.mtp = stack, mtp
        self._rope = rope and rope.on(self.kernels)

    def prepare(self, batch: Batch) -> None:
        """Host work, before `forward` and outside any graph."""
        for kernel, window in self._planned.items():
            kernel.prepare(batch.seen_through(window))

    def context(self, batch: Batch, cache: Sequence[Tensor]) -> ForwardContext:
        return ForwardContext(batch, cache, self._rope(batch.positions) if self._rope else None)

    def forward(self, context: ForwardContext) -> Tensor:
        """[tokens, hidden], ready for `logits`."""
        return self._stack(self._embed(context.batch.tokens), context)

    def logits(self, hidden: Tensor) -> Tensor:
        return self._embedding.logits(hidden[:, : self._embedding.hidden])

    def forward_mtp(self, hidden: Tensor, context: ForwardContext) -> Tensor:
        """Likewise, one token further. Here the batch has the token after each position's own."""
        assert self.mtp is not None
        return self.mtp(self._embed(context.batch.tokens), hidden, context)
