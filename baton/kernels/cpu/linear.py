"""Matrix products on packed weights.

A weight is [panels, inputs, PANEL]: PANEL outputs side by side, the last panel padded with zeros.
A product then reads it once, from start to end, whether there is one token or a thousand.
"""

import torch
import torch.nn.functional as F
from torch import Tensor

from baton.kernels.cpu.jit import kernel
from baton.kernels.cpu.memory import View, at, present, stride, view
from baton.kernels.cpu.vectors import PANEL, TILE_ROWS, multiply
from baton.kernels.interface import Matrix

_BLOCK_ELEMENTS = 2**16
"""Activations that stay in a core's L2 cache while the panels pass."""
_FEWEST_BLOCK_ROWS = 8 * TILE_ROWS
"""With fewer, a prefill would wait for weights from memory."""


def pack(weight: Tensor) -> Matrix:
    outputs, inputs = weight.shape
    if outputs % PANEL:
        weight = F.pad(weight, (0, 0, 0, -outputs % PANEL))
    panels = weight.unflatten(0, (-1, PANEL)).mT
    return Matrix(panels.clone(memory_format=torch.contiguous_format), outputs, inputs)


def embed(tokens: Tensor, matrix: Matrix) -> Tensor:
    return matrix.data[tokens // PANEL, :, tokens % PANEL].float()


def product(
    x: Tensor, matrix: Matrix, threads: int, groups: int = 1, bounds: Tensor | None = None
) -> Tensor:
    """[tokens, ..., inputs] -> [tokens, ..., outputs], by a stack of `groups` matrices.

    Matrix g takes x[:, g], or, given `bounds`, the tokens from bounds[g] up to bounds[g + 1].
    """
    *leading, inputs = x.shape
    if inputs != matrix.inputs or x.dtype != torch.float32:
        raise ValueError(f"The matrix takes {matrix.inputs} fp32 inputs, not {inputs} of {x.dtype}")
    panels = -(-matrix.outputs // PANEL)
    result = x.new_empty(*leading, panels * PANEL)
    rows = leading[0] if bounds is None else max(1, int(bounds.diff().max()))
    blocks = -(-rows // max(_BLOCK_ELEMENTS // inputs, _FEWEST_BLOCK_ROWS))
    views = view(result), view(x), view(matrix.data), view(bounds, torch.int64)
    _product(groups * blocks * threads, threads, *views, rows, inputs, panels, blocks, threads)
    return result[..., : matrix.outputs].contiguous() if matrix.outputs % PANEL else result


@kernel()
def _product(
    task: int,
    thread: int,
    result: View,
    x: View,
    weights: View,
    bounds: View,
    rows: int,
    inputs: int,
    panels: int,
    blocks: int,
    parts: int,
) -> None:
    """One block of a group's tokens, by one part of its panels."""
    group, block, part = task // (blocks * parts), task // parts % blocks, task % parts
    start, end, head = 0, rows, group
    if present(bounds):
        start, end, head = at(bounds, group)[0], at(bounds, group)[1], 0
    height = (rows + blocks * TILE_ROWS - 1) // (blocks * TILE_ROWS) * TILE_ROWS
    first = start + block * height
    height = min(height, end - first)
    if height <= 0:
        return
    sums, left = at(result, first, head), (at(x, first, head), stride(x))
    # The tiles share out the prefetching of the next panel, so that memory is busy throughout.
    pace = -(-PANEL // ((height + TILE_ROWS - 1) // TILE_ROWS))
    for panel in range(panels * part // parts, panels * (part + 1) // parts):
        right = at(weights, group) + panel * inputs * PANEL
        c, ahead = (sums + panel * PANEL, stride(result)), (right + inputs * PANEL, pace)
        multiply(c, left, (right, PANEL), height, inputs, False, ahead, inputs * pace)
