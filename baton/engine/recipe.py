"""A model and the precision to run it in, before anything is loaded."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from baton.engine.config import DtypeName, EngineConfig
from baton.kernels.interface import Kernels
from baton.layers.decoder import Decoder
from baton.model_config import Config
from baton.models.checkpoint import Checkpoint
from baton.models.loader import Blueprint, Survey, context_length, family_of
from baton.models.quantization import fp8_block_size

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _named(name: DtypeName, auto: torch.dtype) -> torch.dtype:
    return auto if name == "auto" else getattr(torch, name)


@dataclass(frozen=True, slots=True)
class Recipe:
    blueprint: Blueprint
    survey: Survey
    checkpoint: Checkpoint | None
    activation_dtype: torch.dtype
    matrix_dtype: torch.dtype

    @classmethod
    def read(cls, folder: Path, config: EngineConfig, weights: bool = True) -> "Recipe":
        """With `weights`, check their files against the config. Without, read the config alone."""
        model = Config.read(folder)
        family, fp8_block = family_of(model), fp8_block_size(folder, model)
        published = _HALVES.get(model.text(model.spelling("dtype", "torch_dtype"), ""))
        matrix_dtype = _named(config.dtype, auto=published or torch.bfloat16)
        on_cpu = config.gpu is None
        # A CPU computes in fp32 whatever it stores. Keys need fp16's precision more than range.
        activation_dtype = torch.float32 if on_cpu else matrix_dtype
        kv_dtype = _named(config.dtype, auto=torch.float16 if on_cpu else matrix_dtype)
        kv_dtype = _named(config.kv_cache_dtype, auto=kv_dtype)

        length = context_length(model, config.max_model_len)
        blueprint = Blueprint(family, model, length, config.block_size, kv_dtype)
        survey = blueprint.survey(activation_dtype)
        checkpoint, stored = None, {published if published and not fp8_block else torch.float32}
        if weights:
            checkpoint = Checkpoint(folder, fp8_block)
            checkpoint.check(survey.shapes, model)
            stored = {checkpoint.dtype(name) for name in survey.matrices}
        if on_cpu and config.dtype == "float32" and len(stored) == 1:
            (matrix_dtype,) = stored  # The kernels widen 16-bit weights exactly, as they read them.
        return cls(blueprint, survey, checkpoint, activation_dtype, matrix_dtype)

    @property
    def weight_bytes(self) -> int:
        return self.survey.weight_bytes(self.matrix_dtype)

    def identity(self) -> dict[str, str]:
        """What two workers must agree on, beside the cache's layout, for one to use the other's."""
        assert self.checkpoint is not None
        config = json.dumps(self.blueprint.config.values, sort_keys=True)
        return {
            "config.json": hashlib.sha256(config.encode()).hexdigest()[:16],
            "weights' fingerprint": self.checkpoint.fingerprint()[:16],
            "weights' dtype": str(self.matrix_dtype),
            "arithmetic's dtype": str(self.activation_dtype),
            "context length": str(self.blueprint.max_model_len),
        }

    def load(self, kernels: Kernels) -> Decoder:
        assert self.checkpoint is not None
        parameters = self.survey.parameters
        return self.blueprint.load(self.checkpoint, kernels, self.matrix_dtype, parameters)
