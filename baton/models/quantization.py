"""The one quantized format that Baton reads: FP8 with a scale for each block of a matrix."""

import math
from pathlib import Path

import torch
from torch import Tensor

from baton.errors import SetupError
from baton.kernels.interface import Quantized
from baton.model_config import ModelConfig
from baton.models.tensor_names import plain_name
from baton.parallel import Shard

SCALE_SUFFIX = "_scale_inv"
_SUPPORTED = "Baton reads bf16, fp16 and fp32 weights, and FP8 ones with block scales"

BlockSize = tuple[int, int]


def _section(config: ModelConfig) -> ModelConfig | None:
    """A wrapper may have it at either level."""
    for level in (config, config.section("text_config")):
        if "quantization_config" in level:
            return level.section("quantization_config")
    return None


def unquantized(config: ModelConfig) -> set[str]:
    """The weights that the config says aren't FP8. Only a checkpoint can tell for certain."""
    section = _section(config)
    modules = section.items("modules_to_not_convert", []) if section else []
    return {plain_name(f"{module}.weight") for module in modules}


def fp8_block_size(folder: Path, config: ModelConfig) -> BlockSize | None:
    """None for a model that isn't quantized. Any other quantization is refused."""
    if (modelopt := folder / "hf_quant_config.json").exists():
        described = ModelConfig.optional(modelopt).section("quantization")
        algorithm = described.text("quant_algo", "an unnamed format")
        raise SetupError(f"{modelopt.name} says ModelOpt's {algorithm}, but {_SUPPORTED}")
    if (section := _section(config)) is None:
        return None
    if section.values.get("quant_method") != "fp8":
        raise section.error(section.spelling("quant_algo", "quant_method"), _SUPPORTED)
    if "weight_block_size" not in section:
        raise section.error("weight_block_size", _SUPPORTED)
    section.choice("fmt", "e4m3", "float8_e4m3fn")
    section.choice("activation_scheme", "dynamic")
    rows, columns = map(int, section.numbers("weight_block_size", 2))
    if min(rows, columns) < 1:
        raise section.error("weight_block_size", "blocks can't be empty")
    return rows, columns


def scale_shape(shape: tuple[int, ...], block: BlockSize) -> tuple[int, ...]:
    """Blocks at the edges are partial."""
    return (*shape[:-2], *(-(-size // step) for size, step in zip(shape[-2:], block, strict=False)))


def with_scales(
    weight: Tensor, scale: Tensor, block: BlockSize, rows: Shard, columns: Shard
) -> Quantized:
    """`weight` is these rows and columns of a matrix, and `scale` is the whole matrix's."""
    (span,) = columns.ranges
    block_rows, block_columns = block
    width = math.gcd(block_columns, span.start)  # A shard that starts mid-block has smaller ones.
    lines = torch.tensor([row // block_rows for run in rows.ranges for row in run])
    bands = torch.tensor(span[::width]) // block_columns
    return Quantized(weight, scale.float()[..., lines, :][..., bands], width)
