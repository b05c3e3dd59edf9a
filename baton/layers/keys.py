"""The cached keys of sparse attention: where they are kept, how they are pooled and turned."""

from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.layout import CacheGroup, Field
from baton.kernels.interface import Kernels
from baton.kernels.sparse import KeyChoice, PagedKeys
from baton.layers.basic import ForwardContext
from baton.layers.builder import Builder
from baton.layers.causal_lm import Rope


class KeyCache:
    """One vector for all heads, for each `every` tokens. Every rank has all of it."""

    def __init__(
        self,
        build: Builder,
        name: str,
        dim: int,
        dtype: torch.dtype,
        window: int | None = None,
        every: int = 1,
        scale: float = 1.0,
    ) -> None:
        self.kernels, self.every, self._scale = build.kernels, every, scale
        self._planner = build.page_table(window is not None)
        shape = -(-build.page_size // every), dim
        self._view = build.layout.declare(Field(name, CacheGroup.sliding(window), 1, shape, dtype))

    def write(self, x: Tensor, context: ForwardContext) -> PagedKeys:
        """Returns all of the layer's keys, these included."""
        cache = context.cache[self._view][:, 0]
        keys = PagedKeys(cache, self._planner.table, self.every, self._scale)
        self.kernels.write_keys(x, keys)
        return keys


class Pooling:
    """Pools each group of tokens into one key, which is seen from the group's last token on.

    The unfinished group's inputs are a short window. So a hand-off, a prefix hit and a rejected
    draft treat them as they do any window.
    """

    def __init__(self, build: Builder, name: str, bias: Tensor, dim: int) -> None:
        self.kernels, self._bias, self._dim = build.kernels, bias, dim
        self.every, width = bias.shape
        window = self.every * width // dim
        self._inputs = KeyCache(build, name, 2 * width, build.kernels.dtype, window)

    def __call__(self, values_and_gates: Tensor, context: ForwardContext) -> Tensor:
        inputs = self._inputs.write(values_and_gates, context)
        return self.kernels.pool_keys(inputs, self._bias, self._dim)


@dataclass(frozen=True, slots=True)
class PartialRope:
    """Turns some dimensions of a head, in place."""

    kernels: Kernels
    rope: Rope
    dims: slice
    interleaved: bool

    def __call__(self, x: Tensor, context: ForwardContext, lag: int = 0) -> Tensor:
        """[tokens, dim] or [tokens, heads, dim], as if it were `lag` positions earlier."""
        self._turn(x, self._rotation(context, lag))
        return x

    def undo(self, x: Tensor, context: ForwardContext) -> Tensor:
        def inverse() -> Tensor:
            cos, sin = self._rotation(context, 0).unbind(1)
            return torch.stack([cos, -sin], dim=1)

        self._turn(x, context.once((self.rope, "inverse"), inverse))
        return x

    def _rotation(self, context: ForwardContext, lag: int) -> Tensor:
        return context.once((self.rope, lag), lambda: self.rope(context.batch.positions - lag))

    def _turn(self, x: Tensor, rotation: Tensor) -> None:
        heads = x if x.ndim == 3 else x[:, None]
        self.kernels.rotate(heads[..., self.dims], rotation, self.interleaved)


def _ending_at(positions: Tensor, counts: Tensor, most: int) -> KeyChoice:
    numbers = (positions + 1 - counts)[:, None] + torch.arange(most, device=positions.device)
    return KeyChoice(numbers.int(), counts.int())


def window_choice(window: int, context: ForwardContext) -> KeyChoice:
    positions = context.batch.positions
    return context.once(
        ("window", window), lambda: _ending_at(positions, (positions + 1).clamp(max=window), window)
    )


def open_group_choice(every: int, context: ForwardContext) -> KeyChoice:
    """The tokens that no pooled key stands for yet."""
    positions = context.batch.positions
    return context.once(
        ("open group", every), lambda: _ending_at(positions, (positions + 1) % every, every)
    )


def whole_choice(keys: PagedKeys, context: ForwardContext) -> KeyChoice:
    def choose() -> KeyChoice:
        counts = ((context.batch.positions + 1) // keys.every).clamp(max=keys.most).int()
        numbers = torch.arange(keys.most, dtype=torch.int32, device=counts.device)
        return KeyChoice(numbers.expand(len(counts), -1), counts)

    return context.once(("whole", keys.every), choose)
