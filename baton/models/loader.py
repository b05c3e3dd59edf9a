"""From a folder to a model: survey what the config calls for, check the files, then load."""

import math
from collections.abc import Callable
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.layout import Layout
from baton.errors import SetupError
from baton.kernels.interface import Kernels
from baton.kernels.reference import ReferenceKernels
from baton.layers.builder import Builder, Source, Use
from baton.layers.decoder import Decoder
from baton.models.checkpoint import Checkpoint
from baton.models.config import Config
from baton.models.deepseek import deepseek_v3
from baton.models.llama import llama
from baton.models.nemotron_h import nemotron_h
from baton.models.rope import RopeSettings

FAMILIES: dict[str, Callable[[Builder, Config, int], Decoder]] = {
    "deepseek_v3": deepseek_v3,
    "llama": llama,
    "nemotron_h": nemotron_h,
}


def context_length(config: Config, wanted: int | None) -> int:
    trained = config.size(config.spelling("max_position_embeddings", "model_max_length"))
    if wanted is None:
        return min(trained, RopeSettings(config).short_context or trained)
    if wanted > trained:
        raise SetupError(f"--max-model-len is {wanted}, but the model's limit is {trained}")
    return wanted


@dataclass(frozen=True, slots=True)
class Survey:
    """What a model consists of, known from its config alone."""

    shapes: dict[str, tuple[int, ...]]
    matrices: frozenset[str]
    layout: Layout

    def weight_bytes(self, matrix_dtype: torch.dtype) -> int:
        return sum(
            math.prod(shape) * (matrix_dtype.itemsize if name in self.matrices else 4)
            for name, shape in self.shapes.items()
        )


@dataclass(frozen=True, slots=True)
class Blueprint:
    """Everything that decides a model's shape and its cache's."""

    config: Config
    max_model_len: int
    page_size: int
    kv_dtype: torch.dtype

    def build(self, source: Source, kernels: Kernels) -> Decoder:
        self.config.text("model_type")
        family = FAMILIES[self.config.choice("model_type", *FAMILIES)]
        self.config.choice("quantization_config", None)
        builder = Builder(source, kernels, self.page_size, self.kv_dtype)
        return family(builder, self.config, self.max_model_len)

    def survey(self, activation_dtype: torch.dtype) -> Survey:
        shapes, matrices = {}, set()

        def note(name: str, shape: tuple[int, ...], use: Use) -> Tensor:
            shapes[name] = shape
            if use == "matrix":
                matrices.add(name)
            return torch.empty(shape, device="meta")

        model = self.build(note, ReferenceKernels(torch.device("meta"), activation_dtype))
        return Survey(shapes, frozenset(matrices), model.layout)

    def check(self, checkpoint: Checkpoint, survey: Survey) -> None:
        def spare(name: str) -> bool:
            # Some checkpoints store a tied head, or RoPE's frequencies.
            return name == "lm_head.weight" or name.endswith("rotary_emb.inv_freq")

        checkpoint.check(survey.shapes, spare)

    def load(self, checkpoint: Checkpoint, kernels: Kernels, matrix_dtype: torch.dtype) -> Decoder:
        def read(name: str, shape: tuple[int, ...], use: Use) -> Tensor:
            return checkpoint.read(name).to(matrix_dtype if use == "matrix" else torch.float32)

        try:
            return self.build(read, kernels)
        finally:
            checkpoint.close()
