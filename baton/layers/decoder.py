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


class Decoder:
    def __init__(
        self,
        build: Builder,
        embedding: str,
        vocab_size: int,
        blocks: Sequence[Block],
        norm: RMSNorm,
        rope: Rope | None,
        tied: bool,
    ) -> None:
        self.kernels, self.layout, self._planned = build.kernels, build.layout, build.planned
        self.vocab_size = vocab_size
        hidden = len(norm.weight)
        self._embedding = self.kernels.pack(build.fused({embedding: vocab_size}, hidden))
        self._head = self._embedding
        if not tied:
            self._head = self.kernels.pack(build.fused({"lm_head": vocab_size}, hidden))
        self._rope = rope and Rope(rope.frequencies.to(self.kernels.device), rope.amplitude)
        # Each mixer is paired with the norm after it, which also adds its result to the stream.
        self._first_norm, *later_norms = [*(norm for norm, _ in blocks), norm]
        self._stages = list(zip((mixer for _, mixer in blocks), later_norms, strict=True))

    def prepare(self, batch: Batch) -> None:
        """Host work, before `forward` and outside any graph."""
        for kernel in self._planned:
            kernel.prepare(batch)

    def forward(self, batch: Batch, cache: Sequence[Tensor]) -> Tensor:
        """[tokens, hidden], ready for the head."""
        step = Step(batch, cache, self._rope(batch.positions) if self._rope else None)
        stream = self.kernels.embed(batch.tokens, self._embedding)
        x = self._first_norm(stream)
        for mixer, norm in self._stages:
            x = norm.of_sum(stream, mixer(x, step))
        return x

    def logits(self, hidden: Tensor) -> Tensor:
        return self.kernels.linear(hidden, self._head)
