"""What sparse attention and hyper-connections ask of a back end.

A key here is one cached vector that all heads share. These kernels plan nothing on the host: they
find a token's pages in a `PageTable` on the device, so a graph can hold them.
"""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Protocol

from torch import Tensor


@dataclass(frozen=True, slots=True)
class PageTable:
    """Token t's row has position p in page number pages[starts[t] + p // page_size]."""

    pages: Tensor  # int32
    starts: Tensor  # [tokens], int32
    positions: Tensor  # [tokens], int64
    page_size: int
    longest: int
    """A bound on the contexts, the same in every static step. Only drafts go past it."""


@dataclass(frozen=True, slots=True)
class PagedKeys:
    """One layer's keys. Number n stands for the `every` positions from n * every on.

    It is in the page of the last of them, at (that position % page_size) // every.
    """

    cache: Tensor  # [pages, keys in a page, dim]; pages are strided, and unwritten keys may be NaN
    table: PageTable
    every: int = 1
    scale: float = 1.0
    """An FP8 cache holds the keys divided by this."""

    @property
    def most(self) -> int:
        """A token sees min(most, (position + 1) // every) keys."""
        return max(1, self.table.longest // self.every)


@dataclass(frozen=True, slots=True)
class KeyChoice:
    """Token t has the keys numbers[t, :counts[t]]. Nothing past those is read."""

    numbers: Tensor  # [tokens, most], int32; the first stride may be 0
    counts: Tensor  # [tokens], int32


Selection = tuple[PagedKeys, KeyChoice]


@dataclass(frozen=True, slots=True)
class StreamMixing:
    norm_eps: float
    eps: float
    rounds: int


class SparseKernels(Protocol):
    def rotate(self, x: Tensor, rotation: Tensor, interleaved: bool) -> None:
        """RoPE, in place. x: [tokens, heads, 2 * pairs]; rotation: [tokens, 2, pairs], fp32."""

    def write_keys(self, x: Tensor, keys: PagedKeys) -> None:
        """[tokens, dim]. Only a token that is the last of its `every` writes."""

    def pool_keys(self, raw: PagedKeys, bias: Tensor, dim: int) -> Tensor:
        """For a group's last token, a sum over the group; for any other, 0. -> [tokens, dim]

        raw: each position's [width] values, then its [width] gates; never FP8
        bias: [group, width], fp32
        Each channel's values are weighted by a softmax of its gates plus their biases. If width is
        2 * dim, that spans the group's second half of channels, and the previous group's first.
        """

    def choose_keys(self, query: Tensor, weights: Tensor, keys: PagedKeys, count: int) -> KeyChoice:
        """Each token's best `count` keys of those that it sees, in ascending order.

        A key scores sum over h of weights[h] * relu(query[h] . key). A tie goes to the earlier.
        Scores of NaN may give any of the token's keys.

        query: [tokens, heads, dim]; weights: [tokens, heads], fp32
        """

    def attend_keys(
        self,
        query: Tensor,
        selections: Sequence[Selection],
        scale: float,
        value_dim: int,
        sinks: Tensor | None = None,
    ) -> Tensor:
        """One softmax over one or two selections, whose caches have one dtype and one scale.

        A key's value is its first `value_dim` numbers. Every token has at least one key.

        query: [tokens, heads, dim]; result: [tokens, heads, value_dim], contiguous
        sinks: [heads], fp32; each is one more logit, unscaled and with no value
        """

    def read_streams(
        self, streams: Tensor, logits: Tensor, bias: Tensor, mixing: StreamMixing
    ) -> tuple[Tensor, Tensor]:
        """A block's input, [tokens, hidden], and fp32 weights in the shape of the logits.

        streams: [tokens, n, hidden], contiguous; logits: [tokens, (2 + n) n] and bias, fp32

        The logits are divided by the RMS of all a token's streams, and get the bias. They become
        n of sigmoid + eps, which weigh the streams into the input; n of 2 sigmoid; and an [n, n]
        mix, which is its rows' softmax + eps after `rounds` of Sinkhorn that start and end with
        the columns. Each of those divides by a sum + eps.
        """

    def write_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        """New streams: number j is weights[n + j] y + sum over i of mix[i, j] streams[i]."""
