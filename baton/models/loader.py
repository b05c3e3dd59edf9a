"""From a folder to a model: survey what the config calls for, check the files, then load."""

import logging
import math
import time
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.layout import Layout
from baton.errors import SetupError
from baton.kernels.interface import Kernels, Matrix
from baton.kernels.reference import ReferenceKernels
from baton.layers.builder import Builder, Source, Use
from baton.layers.decoder import Decoder
from baton.model_config import Config
from baton.models.checkpoint import Checkpoint
from baton.models.deepseek import deepseek_v2, deepseek_v3
from baton.models.granite import granite
from baton.models.kimi_linear import kimi_linear
from baton.models.llama import llama
from baton.models.nemotron_h import nemotron_h
from baton.models.qwen3 import qwen3
from baton.models.rope import RopeSettings

logger = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5

Family = Callable[[Builder, Config, int], Decoder]
"""Makes a model from its config, for requests up to a length."""

FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "granitemoehybrid": granite,
    "kimi_k2": deepseek_v3,
    "kimi_linear": kimi_linear,
    "llama": llama,
    "nemotron_h": nemotron_h,
    "qwen3": qwen3,
}


def family_of(config: Config) -> Family:
    config.text("model_type")
    family = FAMILIES[config.choice("model_type", *FAMILIES)]
    if not all(str(name).endswith("ForCausalLM") for name in config.items("architectures", [])):
        raise config.error("architectures", "Baton serves only text generators (...ForCausalLM)")
    return family


def context_length(config: Config, wanted: int | None) -> int:
    rope = RopeSettings(config)
    declared = config.size(config.spelling("max_position_embeddings", "model_max_length"))
    longest = rope.longest_context(declared)
    if wanted is None:
        return min(longest, rope.short_context or longest)
    if wanted > longest:
        raise SetupError(f"--max-model-len is {wanted}, but the model's limit is {longest}")
    return wanted


class _Weightless(ReferenceKernels):
    def pack(self, weight: Tensor) -> Matrix:
        return Matrix(weight, *weight.shape)


@dataclass(frozen=True, slots=True)
class Survey:
    """What a model consists of, known from its config alone."""

    shapes: dict[str, tuple[int, ...]]
    matrices: frozenset[str]
    layout: Layout

    @property
    def parameters(self) -> int:
        return sum(map(math.prod, self.shapes.values()))

    def weight_bytes(self, matrix_dtype: torch.dtype) -> int:
        return sum(
            math.prod(shape) * (matrix_dtype.itemsize if name in self.matrices else 4)
            for name, shape in self.shapes.items()
        )


@dataclass(frozen=True, slots=True)
class Blueprint:
    """Everything that decides a model's shape and its cache's."""

    family: Family
    config: Config
    max_model_len: int
    page_size: int
    kv_dtype: torch.dtype

    def build(self, source: Source, kernels: Kernels) -> Decoder:
        builder = Builder(source, kernels, self.page_size, self.kv_dtype)
        return self.family(builder, self.config, self.max_model_len)

    def survey(self, activation_dtype: torch.dtype) -> Survey:
        shapes, matrices = {}, set()

        def note(name: str, shape: tuple[int, ...], use: Use) -> Tensor:
            shapes[name] = shape
            if use == "fp32":  # Layers do arithmetic on these, which on meta imports a compiler.
                return torch.empty(shape)
            matrices.add(name)
            return torch.empty(shape, device="meta")

        model = self.build(note, _Weightless(torch.device("cpu"), activation_dtype))
        return Survey(shapes, frozenset(matrices), model.layout)

    def load(
        self, checkpoint: Checkpoint, kernels: Kernels, matrix_dtype: torch.dtype, parameters: int
    ) -> Decoder:
        """Reads a tensor at a time, and logs how far it is while that takes long."""
        done, reported_at = 0, time.monotonic()

        def read(name: str, shape: tuple[int, ...], use: Use) -> Tensor:
            nonlocal done, reported_at
            if time.monotonic() - reported_at >= _PROGRESS_SECONDS:
                logger.info("Loaded %d%% of the weights", 100 * done // parameters)
                reported_at = time.monotonic()
            done += math.prod(shape)
            return checkpoint.read(name).to(matrix_dtype if use == "matrix" else torch.float32)

        return self.build(read, kernels)
