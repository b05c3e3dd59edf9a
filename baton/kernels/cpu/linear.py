"""Matrix products on packed weights.

A weight is [panels, inputs, PANEL]: PANEL outputs side by side, the last panel padded with zeros.
A product then reads it once, from start to end, whether there is one token or a thousand.
A quantized weight has the same layout, with 16 bits of a row's codes in each weight's place.
"""

import math
from typing import Any

import torch
from torch import Tensor

from baton import huge_pages
from baton.kernels.cpu import unpacking, vectors
from baton.kernels.cpu.int16 import weights as fixed_point
from baton.kernels.cpu.jit import by_type, kernel
from baton.kernels.cpu.memory import View, at, stride
from baton.kernels.cpu.pointwise import TOKEN_GRAIN
from baton.kernels.cpu.thread_pool import ThreadPool
from baton.kernels.cpu.vectors import PANEL, TILE_ROWS, WIDE_PANELS, WIDE_ROWS, ZERO, Rows
from baton.kernels.interface import Matrix
from baton.kernels.quantized import Quantized, Weight

_BLOCK_ELEMENTS = 2**16
"""Activations that stay in a core's L2 cache while the panels pass."""
_FEWEST_BLOCK_ROWS = 48
"""With fewer, a prefill would wait for weights from memory."""
_CACHE_WAY, _CACHE_LINE = 1024, 16
"""Rows that are whole ways apart would share one set of the L1 cache, so they are padded."""
_STRIP = 512
"""A matrix with fewer inputs has more panels in a task, so that it is worth a thread's while."""


def pack(weight: Weight) -> Matrix:
    outputs, inputs = weight.shape
    if not isinstance(weight, Quantized):
        return Matrix(_panels(weight), outputs, inputs)
    if not unpacking.takes(weight.encoding):
        return pack(weight.widen())
    units, row_scales = unpacking.as_units(weight)
    scales = None if weight.scales is None else _panels(weight.scales)
    row_scales = _panels(row_scales[:, None])
    return Matrix(_panels(units), outputs, inputs, weight.encoding, scales, row_scales)


def _panels(rows: Tensor) -> Tensor:
    whole, rest = divmod(len(rows), PANEL)
    panels = huge_pages.empty((whole + bool(rest), rows.shape[1], PANEL), rows.dtype, rows.device)
    panels[:whole] = rows[: whole * PANEL].unflatten(0, (whole, PANEL)).mT
    panels[whole:].view(torch.uint8).zero_()
    panels[whole:, :, :rest] = rows[whole * PANEL :].T
    return panels


def embed(tokens: Tensor, matrix: Matrix, pool: ThreadPool) -> Tensor:
    if fixed_point.holds(matrix):
        return fixed_point.embed(tokens, matrix, pool)
    if matrix.encoding is None:
        return matrix.data[tokens // PANEL, :, tokens % PANEL].float()
    result = torch.empty(len(tokens), unpacking.padded_inputs(matrix), dtype=torch.float32)
    pool.run(_embed, len(tokens), result, tokens, unpacking.weights_of(matrix), matrix.outputs)
    return result[:, : matrix.inputs].contiguous()


@kernel(TOKEN_GRAIN)
def _embed(
    task: int, thread: int, result: View, tokens: View, weights: unpacking.Weights, rows: int
) -> None:
    """A token that has no row gets the nearest, so that nothing is read out of bounds."""
    unpacking.widen_row(at(result, task), weights, min(max(at(tokens, task)[0], 0), rows - 1))


def product(
    x: Tensor, matrix: Matrix, pool: ThreadPool, expert_ids: Tensor | None = None
) -> Tensor:
    """[tokens, inputs] -> [tokens, outputs], by one matrix or by a stack.

    Matrix g of a stack takes x[:, g]. Or, given sorted `expert_ids`, it takes the tokens whose
    expert is g; those with no matrix get zeros.
    """
    *leading, inputs = x.shape
    if inputs != matrix.inputs or x.dtype != torch.float32:
        raise ValueError(f"The matrix takes {matrix.inputs} fp32 inputs, not {inputs} of {x.dtype}")
    panels = -(-matrix.outputs // PANEL)
    tokens = x.shape[0]
    weights: Tensor | tuple[Any, ...] = matrix.data
    height = max(_BLOCK_ELEMENTS // inputs, _FEWEST_BLOCK_ROWS)
    if matrix.encoding:
        x, weights = unpacking.activations_for(matrix, x, pool), unpacking.weights_of(matrix)
    elif fixed_point.holds(matrix):
        x, weights = fixed_point.activations_for(x, pool), fixed_point.weights_of(matrix)
        height = fixed_point.MOST_ROWS
    if tokens >= _FEWEST_BLOCK_ROWS and x.stride(0) % _CACHE_WAY == 0:
        width = x.shape[-1]
        x = x.new_empty(*leading, width + _CACHE_LINE)[..., :width].copy_(x)
    result = x.new_empty(*leading, panels * PANEL)
    strip_panels = WIDE_PANELS * -(-_STRIP // inputs)
    strips = -(-panels // strip_panels)
    sizes = inputs, panels, strip_panels
    if expert_ids is None:
        blocks = -(-tokens // height)
        tasks = math.prod(leading[1:]) * blocks * strips
        pool.run(_product, tasks, result, x, weights, sizes, tokens, blocks)
    else:
        count = len(matrix.data)
        bounds = torch.searchsorted(expert_ids, torch.arange(count + 2))
        tasks = tokens * strips
        pool.run(_routed, tasks, result, x, weights, sizes, expert_ids, bounds, count, height)
    return result[..., : matrix.outputs].contiguous() if matrix.outputs % PANEL else result


@by_type
def _multiply_strip(sums: Any, x: Any, weights: Any, *place: Any) -> Any:
    """The weights' type tells their form, by how many fields it has."""
    return {1: _fixed_point_strip, 5: _plain_strip, 8: _quantized_strip}[len(weights)]


def _fixed_point_strip(
    sums: Rows,
    x: Rows,
    weights: tuple[View],
    group: int,
    rows: int,
    strip: int,
    sizes: tuple[int, ...],
) -> None:
    inputs, panels, strip_panels = sizes
    out, out_stride = sums
    for panel in range(strip * strip_panels, min(panels, (strip + 1) * strip_panels)):
        c = out + panel * PANEL, out_stride
        fixed_point.multiply(c, x, at(weights[0], group * panels + panel), rows, inputs)


def _quantized_strip(
    sums: Rows,
    x: Rows,
    weights: unpacking.Weights,
    group: int,
    rows: int,
    strip: int,
    sizes: tuple[int, ...],
) -> None:
    _, panels, strip_panels = sizes
    out, out_stride = sums
    for panel in range(strip * strip_panels, min(panels, (strip + 1) * strip_panels)):
        c = out + panel * PANEL, out_stride
        unpacking.multiply(c, x, weights, group * panels + panel, rows)


def _plain_strip(
    sums: Rows, x: Rows, stack: View, group: int, rows: int, strip: int, sizes: tuple[int, ...]
) -> None:
    inputs, panels, strip_panels = sizes
    weights = at(stack, group)
    out, out_stride = sums
    first = strip * strip_panels
    end = min(panels, (strip + 1) * strip_panels)
    while rows <= WIDE_ROWS and first + WIDE_PANELS <= end:
        right = weights + first * inputs * PANEL
        c, ahead = (out + first * PANEL, out_stride), (right + vectors.WIDE_LEAD, PANEL)
        vectors.wide_tile(rows, c, x, (right, PANEL), ahead, inputs, False)
        first += WIDE_PANELS
    # The tiles share out the prefetching of the next panel, so that memory is busy throughout.
    pace = -(-PANEL // ((rows + TILE_ROWS - 1) // TILE_ROWS))
    for panel in range(first, end):
        right = weights + panel * inputs * PANEL
        c, ahead = (out + panel * PANEL, out_stride), (right + inputs * PANEL, pace)
        vectors.multiply(c, x, (right, PANEL), rows, inputs, False, ahead, inputs * pace)


@kernel(repeatable=True)
def _product(
    task: int,
    thread: int,
    result: View,
    x: View,
    weights: View | unpacking.Weights,
    sizes: tuple[int, ...],
    tokens: int,
    blocks: int,
) -> None:
    """One block of a group's tokens, by one strip of its panels."""
    _, panels, strip_panels = sizes
    strips = (panels + strip_panels - 1) // strip_panels
    group = task // (blocks * strips)
    block = task // strips % blocks
    strip = task % strips
    height = (tokens + blocks * TILE_ROWS - 1) // (blocks * TILE_ROWS) * TILE_ROWS
    first = block * height
    if first < tokens:
        sums, left = (at(result, first, group), stride(result)), (at(x, first, group), stride(x))
        _multiply_strip(sums, left, weights, group, min(height, tokens - first), strip, sizes)


@kernel(repeatable=True)
def _routed(
    task: int,
    thread: int,
    result: View,
    x: View,
    weights: View | unpacking.Weights,
    sizes: tuple[int, ...],
    expert_ids: View,
    bounds: View,
    count: int,
    height: int,
) -> None:
    """The block that starts at a token, if one does. So the tasks don't depend on the routing."""
    _, panels, strip_panels = sizes
    token, strip = divmod(task, (panels + strip_panels - 1) // strip_panels)
    expert = at(expert_ids, token)[0]
    start, end = at(bounds, expert)[0], at(bounds, expert)[1]
    if expert == count:
        last = min(panels, (strip + 1) * strip_panels)
        for column in range(strip * strip_panels * PANEL, last * PANEL):
            at(result, token)[column] = ZERO
    elif (token - start) % height == 0:
        sums, left = (at(result, token), stride(result)), (at(x, token), stride(x))
        _multiply_strip(sums, left, weights, expert, min(height, end - token), strip, sizes)
