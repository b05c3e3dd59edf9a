"""The stack that every family is: an embedding, blocks on a residual stream, and a head."""

from collections.abc import Sequence
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.kernels.interface import Batch
from baton.layers.basic import Mixer, RMSNorm, Step
from baton.layers.builder import Builder

Block = tuple[RMSNorm, Mixer]
"""Adds mixer(norm(stream)) to the stream. A transformer layer is two blocks."""


@dataclass(frozen=True, slots=True)
class Rope:
    frequencies: Tensor  # [dim / 2], fp32
    amplitude: float = 1.0

    def __call__(self, positions: Tensor) -> Tensor:
        angles = positions[:, None] * self.frequencies
        return torch.stack([angles.cos(), angles.sin()], dim=1) * self.amplitude


class Vocabulary:
    """The embedding and the head. Make it first: these are the largest tensors, and reading them
    while little else is loaded keeps the peak of memory low."""

    def __init__(
        self, build: Builder, name: str, size: int, hidden: int, tied: bool, scale: float = 1.0
    ) -> None:
        self.kernels, self.size, self._scale = build.kernels, size, scale
        self._embedding = self.kernels.pack(build.fused({name: size}, hidden))
        self._head = self._embedding
        if not tied:
            self._head = self.kernels.pack(build.fused({"lm_head": size}, hidden))

    def embed(self, tokens: Tensor) -> Tensor:
        vectors = self.kernels.embed(tokens, self._embedding)
        return vectors if self._scale == 1 else vectors.mul_(self._scale)

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self._head)


class Decoder:
    def __init__(
        self,
        build: Builder,
        vocabulary: Vocabulary,
        blocks: Sequence[Block],
        norm: RMSNorm,
        rope: Rope | None,
    ) -> None:
        self.kernels, self.layout, self._planned = build.kernels, build.layout, build.planned
        self.vocab_size, self._embed, self.logits = (
            vocabulary.size,
            vocabulary.embed,
            vocabulary.logits,
        )
        self._rope = rope and Rope(rope.frequencies.to(self.kernels.device), rope.amplitude)
        # Each mixer is paired with the norm after it, which also adds its result to the stream.
        self._first_norm, *later_norms = [*(norm for norm, _ in blocks), norm]
        self._stages = list(zip((mixer for _, mixer in blocks), later_norms, strict=True))

    def prepare(self, batch: Batch) -> None:
        """Host work, before `forward` and outside any graph."""
        for kernel in self._planned:
            kernel.prepare(batch)

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        """[tokens, hidden], ready for `logits`."""
        step = Step(batch, cache, self._rope(batch.positions) if self._rope else None)
        stream = self._embed(batch.tokens)
        x = self._first_norm(stream)
        for mixer, norm in self._stages:
            x = norm.of_sum(stream, mixer(x, step))
        return x
