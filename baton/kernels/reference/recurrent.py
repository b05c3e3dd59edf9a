"""Recurrent layers, a row and a token at a time, as their equations read."""

from collections.abc import Iterator

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.interface import Batch, split_delta_heads


def _rows(batch: Batch, pool: Tensor) -> Iterator[tuple[range, Tensor]]:
    """Each row's tokens and its entry in the pool, cleared if the row has no history."""
    table = batch.rows
    for row, slot in enumerate(table.slots.tolist()):
        tokens = range(table.starts[row], table.starts[row + 1])
        if len(tokens) == table.lengths[row]:
            pool[slot].zero_()
        kept = len(tokens) if batch.kept is None else int(batch.kept[row])
        if kept:
            yield tokens[:kept], pool[slot]
        else:
            yield tokens, pool[slot].clone()


def causal_conv(
    x: Tensor, weight: Tensor, bias: Tensor | None, window: Tensor, batch: Batch
) -> Tensor:
    result = torch.zeros_like(x, dtype=torch.float32)
    for tokens, (history,) in _rows(batch, window):
        inputs = torch.cat([history, x[tokens.start : tokens.stop]])
        history.copy_(inputs[len(tokens) :])
        result[tokens.start : tokens.stop] = (inputs.unfold(0, len(weight), 1) * weight.T).sum(-1)
    return F.silu(result if bias is None else result + bias).to(x.dtype)


def mamba_scan(
    x: Tensor, dt: Tensor, a: Tensor, b: Tensor, c: Tensor, d: Tensor, state: Tensor, batch: Batch
) -> Tensor:
    b, c = (one.float().repeat_interleave(len(a) // one.shape[1], dim=1) for one in (b, c))
    loss = torch.expm1(a * dt)  # exp would round a slow decay, alike at each repeat of a token.
    inputs = x * dt[..., None]
    result = x * d[:, None]
    for tokens, memory in _rows(batch, state):
        for t in tokens:
            memory += (memory * loss[t, :, None, None]).addcmul_(
                inputs[t, :, :, None], b[t, :, None]
            )
            result[t] += (memory @ c[t, :, :, None]).squeeze(-1)
    return result.to(x.dtype)


def delta_scan(qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch) -> Tensor:
    query, key, value = qkv.float().unbind(1)
    query, key = (x * (x.square().sum(-1, keepdim=True) + 1e-6).rsqrt() for x in (query, key))
    result = torch.empty_like(value)
    for tokens, memory in _rows(batch, state):
        for t in tokens:
            memory.mul_(decay[t, :, :, None].exp())
            delta = value[t, :, None] - key[t, :, None] @ memory
            memory.addcmul_(key[t, :, :, None], delta * beta[t, :, None, None])
            result[t] = (query[t, :, None] @ memory).squeeze(1)
    return (result * qkv.shape[-1] ** -0.5).to(qkv.dtype)


def gated_delta_scan(
    qkv: Tensor, decay: Tensor, beta: Tensor, state: Tensor, batch: Batch
) -> Tensor:
    heads = beta.shape[1]
    parts = split_delta_heads(qkv, heads)
    repeated = [part.repeat_interleave(heads // part.shape[1], dim=1) for part in parts]
    return delta_scan(torch.stack(repeated, dim=1), decay[..., None], beta, state, batch)
