"""The form that each weight has in memory."""

import math
import re
from collections.abc import Mapping, Sequence

import torch

from baton.kernels.quantized import Encoding, Quantized, Weight
from baton.layers.builder import Use
from baton.models.quantization import int8
from baton.models.quantization.weight_format import WeightFormat
from baton.parallel import Size, held

Precision = Encoding | torch.dtype

_EXPERT = re.compile(r"(?P<layer>.*\.experts)\.\d+\.(?P<down>down_proj|w2)?")


def stays_packed(form: WeightFormat, use: Use) -> bool:
    """A kernel needs its blocks along the inputs, and takes whole rows only."""
    return use == ("transposed" if form.transposed else "linear")


def one_for_each_stack(precisions: dict[str, Precision], widest: torch.dtype) -> None:
    """One kernel runs all of a layer's experts, so where their forms differ they are widened."""
    stacks: dict[tuple[str | None, ...], list[str]] = {}
    for name in precisions:
        if expert := _EXPERT.match(name):
            stacks.setdefault(expert.groups(), []).append(name)
    for names in stacks.values():
        if len({precisions[name] for name in names}) > 1:
            precisions.update(dict.fromkeys(names, widest))


def convert(weight: Weight, use: Use, precision: Precision) -> Weight:
    if isinstance(weight, Quantized):
        if isinstance(precision, Encoding):
            return weight
        weight = weight.widen(precision)
    if use == "transposed":
        weight = weight.mT
    return int8.quantize(weight) if isinstance(precision, Encoding) else weight.to(precision)


def weight_bytes(
    tensors: Mapping[str, tuple[Sequence[Size], Use]], precisions: Mapping[str, Precision]
) -> int:
    total = 0
    for name, (shape, use) in tensors.items():
        count, precision = math.prod(map(held, shape)), precisions[name]
        if isinstance(precision, Encoding):
            inputs = held(shape[-2 if use == "transposed" else -1])
            total += count // inputs * precision.row_bytes(inputs)
        else:
            total += count * precision.itemsize
    return total
