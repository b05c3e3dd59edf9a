"""Linear layers, norms and MLPs, and the context that every layer is passed."""

from collections.abc import Callable, Collection, Hashable, Mapping, Sequence
from dataclasses import dataclass, field
from functools import partial
from typing import Any, Literal, Protocol, TypeVar

import torch
from torch import Tensor

from baton.kernels.fused import GateFunction, Norm
from baton.kernels.interface import Activation, Batch
from baton.layers.builder import Builder
from baton.parallel import Shard, Size, held

T = TypeVar("T")
ByRows = Callable[..., Tensor]
"""Takes a context, then tensors. They and its result all have the tokens on axis 0."""


@dataclass(frozen=True, slots=True)
class ForwardContext:
    batch: Batch
    cache: Sequence[Tensor]
    """A view for each field that a layer has declared."""
    rotation: Tensor | None
    """RoPE's cosines and sines for the batch's positions, if the model has RoPE."""
    recurrences: list[Callable[[], object]] = field(default_factory=list)
    """For a batch with drafts: call these again, once it is known how many were accepted."""
    gap: Callable[[ByRows, Sequence[Tensor]], Tensor] | None = None
    """Takes over `by_rows` while piecewise graphs are made."""
    _shared: dict[Hashable, Any] = field(default_factory=dict)

    def by_rows(self, function: ByRows, *inputs: Tensor) -> Tensor:
        """Run the part of a layer that needs a cache, positions, or where the rows start.

        Piecewise graphs keep `function` for later steps, so it mustn't close over this one.
        """
        return self.gap(function, inputs) if self.gap else function(self, *inputs)

    def once(self, key: Hashable, compute: Callable[[], T]) -> T:
        """What several layers need. The first to ask in a step computes it."""
        if key not in self._shared:
            self._shared[key] = compute()
        result: T = self._shared[key]
        return result

    def rotation_for(self, rope: Callable[[Tensor], Tensor] | bool) -> Tensor | None:
        """The model's rotation, or none, or that of another RoPE."""
        if isinstance(rope, bool):
            return self.rotation if rope else None
        return self.once(rope, partial(rope, self.batch.positions))

    def recur(self, kernel: Callable[..., Tensor], *arguments: Tensor | None) -> Tensor:
        """Run a kernel that has a state. Its arguments mustn't be overwritten afterwards."""
        if self.batch.kept is not None:
            self.recurrences.append(partial(kernel, *arguments, self.batch))
        return kernel(*arguments, self.batch)


class Mixer(Protocol):
    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        """[tokens, hidden] -> [tokens, hidden]. The ranks' results add up to the layer's."""


class Linear:
    """One or more of the checkpoint's linear layers on the same input, outputs side by side.

    If the inputs are a `Shard`, the ranks' results are to be added up. `bias` is whether they all
    have one, or the names of those that do.
    """

    def __init__(
        self,
        build: Builder,
        outputs: Mapping[str, Size],
        inputs: Size,
        bias: bool | Collection[str] = False,
    ) -> None:
        self.kernels = build.kernels
        self.matrices = list(map(build.kernels.pack, build.fused(outputs, inputs)))
        self.bias = None
        if bias and (build.group.rank == 0 or not isinstance(inputs, Shard)):
            biases = [
                build.fp32(f"{name}.bias", size)
                if bias is True or name in bias
                else torch.zeros(held(size), device=self.kernels.device)
                for name, size in outputs.items()
            ]
            self.bias = torch.cat(biases).to(self.kernels.dtype)

    def __call__(self, x: Tensor) -> Tensor:
        if len(self.matrices) == 1:
            return self.kernels.linear(x, self.matrices[0], self.bias)
        # The checkpoint has them in different formats.
        y = torch.cat([self.kernels.linear(x, matrix) for matrix in self.matrices], dim=-1)
        return y if self.bias is None else y.add_(self.bias)


class RMSNorm:
    def __init__(
        self, build: Builder, width: Size, eps: float, scale: Literal["w", "1 + w", "1"] = "w"
    ) -> None:
        """`scale` is what it multiplies by, where w is the checkpoint's weight."""
        self.kernels, self.eps = build.kernels, eps
        if scale == "1":
            self.weight = torch.ones(held(width), device=build.kernels.device)
        else:
            self.weight = build.fp32("weight", width) + (1 if scale == "1 + w" else 0)

    def __call__(self, x: Tensor) -> Tensor:
        return self.kernels.rms_norm(x, self.weight, self.eps)

    @property
    def arguments(self) -> Norm:
        """For a kernel that has the norm fused in."""
        return Norm(self.weight, self.eps)

    def gated(self, x: Tensor, gate: Tensor, function: GateFunction) -> Tensor:
        """Of each head, times a function of the gate. The heads come side by side."""
        return self.kernels.norm_then_gate(x, self.arguments, gate, function)

    def of_sum(self, residual: Tensor, x: Tensor) -> Tensor:
        """Adds `x` to `residual` in place first."""
        return self.kernels.add_rms_norm(residual, x, self.weight, self.eps)


@dataclass(frozen=True, slots=True)
class MlpFormat:
    """An MLP's activation, and what a checkpoint calls its matrices."""

    activation: Activation
    up: tuple[str, ...]
    """SwiGLU's gate and up, or the one matrix that holds both."""
    down: str

    def up_outputs(self, width: Shard) -> dict[str, Size]:
        both = self.activation == "swiglu" and len(self.up) == 1
        return dict.fromkeys(self.up, width + width if both else width)


SWIGLU = MlpFormat("swiglu", ("gate_proj", "up_proj"), "down_proj")
W1_W3_W2 = MlpFormat("swiglu", ("w1", "w3"), "w2")
GEGLU = MlpFormat("geglu", ("gate_proj", "up_proj"), "down_proj")
RELU2 = MlpFormat("relu2", ("up_proj",), "down_proj")


class MLP:
    def __init__(
        self, build: Builder, hidden: int, width: int, form: MlpFormat = SWIGLU, bias: bool = False
    ) -> None:
        self.kernels = build.kernels
        self.activation = form.activation
        shard = build.spread(width)
        self.up = Linear(build, form.up_outputs(shard), hidden, bias)
        self.down = Linear(build, {form.down: hidden}, shard, bias)

    def __call__(self, x: Tensor, context: ForwardContext) -> Tensor:
        return self.down(self.kernels.activate(self.up(x), self.activation))
