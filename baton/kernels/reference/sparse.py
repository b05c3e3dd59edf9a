"""Sparse attention and hyper-connections, a token at a time, as their equations read."""

from collections.abc import Sequence

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.reference.attention import narrow, rotate
from baton.kernels.sparse import KeyChoice, PagedKeys, Selection, StreamMixing


def _places(keys: PagedKeys, token: int | Tensor, numbers: Tensor) -> tuple[Tensor, Tensor]:
    table = keys.table
    last = (numbers + 1) * keys.every - 1
    pages = table.pages[table.starts[token] + last // table.page_size]
    return pages, last % table.page_size // keys.every


def _read(keys: PagedKeys, token: int, numbers: Tensor) -> Tensor:
    return keys.cache[_places(keys, token, numbers)].float() * keys.scale


class ReferenceSparse:
    def rotate(self, x: Tensor, rotation: Tensor, interleaved: bool) -> None:
        x.copy_(rotate(x, rotation, interleaved))

    def write_keys(self, x: Tensor, keys: PagedKeys) -> None:
        positions = keys.table.positions
        (tokens,) = torch.where((positions + 1) % keys.every == 0)
        places = _places(keys, tokens, positions[tokens] // keys.every)
        keys.cache[places] = narrow(x[tokens], keys.cache.dtype, keys.scale)

    def pool_keys(self, raw: PagedKeys, bias: Tensor, dim: int) -> Tensor:
        group, width = bias.shape
        positions = raw.table.positions
        result = raw.cache.new_zeros(len(positions), dim)
        offsets = torch.arange(-group, 0, device=bias.device)
        for token, end in enumerate((positions + 1).tolist()):
            if end % group:
                continue
            parts = [(end, slice(width - dim, width))]
            if width > dim and end > group:
                parts.append((end - group, slice(dim)))
            values, gates = [], []
            for stop, channels in parts:
                value, gate = _read(raw, token, stop + offsets).chunk(2, dim=1)
                values.append(value[:, channels])
                gates.append((gate + bias)[:, channels])
            result[token] = (torch.cat(values) * torch.cat(gates).softmax(0)).sum(0)
        return result

    def choose_keys(self, query: Tensor, weights: Tensor, keys: PagedKeys, count: int) -> KeyChoice:
        seen = ((keys.table.positions + 1) // keys.every).clamp(max=keys.most)
        numbers = query.new_zeros(len(query), count, dtype=torch.int32)
        for token, length in enumerate(seen.tolist()):
            candidates = _read(keys, token, torch.arange(length, device=query.device))
            scores = weights[token] @ F.relu(query[token].float() @ candidates.T)
            best = scores.argsort(descending=True, stable=True)[:count]
            numbers[token, : len(best)] = best.sort().values
        return KeyChoice(numbers, seen.clamp(max=count).int())

    def attend_keys(
        self,
        query: Tensor,
        selections: Sequence[Selection],
        scale: float,
        value_dim: int,
        sinks: Tensor | None = None,
    ) -> Tensor:
        result = query.new_empty(*query.shape[:2], value_dim)
        for token in range(len(query)):
            chosen = torch.cat(
                [
                    _read(keys, token, choice.numbers[token, : choice.counts[token]])
                    for keys, choice in selections
                ]
            )
            scores = query[token].float() @ chosen.T * scale
            if sinks is not None:
                scores = torch.cat([scores, sinks[:, None]], dim=1)
            result[token] = scores.softmax(1)[:, : len(chosen)] @ chosen[:, :value_dim]
        return result

    def read_streams(
        self, streams: Tensor, logits: Tensor, bias: Tensor, mixing: StreamMixing
    ) -> tuple[Tensor, Tensor]:
        count, eps = streams.shape[1], mixing.eps
        squares = streams.float().square().mean((1, 2))
        logits = logits * (squares + mixing.norm_eps).rsqrt()[:, None] + bias
        pre, post, mix = logits.tensor_split([count, 2 * count], dim=1)
        pre = pre.sigmoid() + eps
        mix = mix.unflatten(1, (count, count)).softmax(2) + eps
        for axis in [1, *[2, 1] * (mixing.rounds - 1)]:
            mix = mix / (mix.sum(axis, keepdim=True) + eps)
        x = (pre[..., None] * streams).sum(1).to(streams.dtype)
        return x, torch.cat([pre, 2 * post.sigmoid(), mix.flatten(1)], dim=1)

    def write_streams(self, streams: Tensor, y: Tensor, weights: Tensor) -> Tensor:
        count = streams.shape[1]
        _, post, mix = weights.tensor_split([count, 2 * count], dim=1)
        mixed = mix.unflatten(1, (count, count)).mT @ streams.float()
        return (post[..., None] * y[:, None] + mixed).to(streams.dtype)
