"""A model and the precision to run it in, before anything is loaded."""

import hashlib
import json
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import torch

from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.kernels.interface import Kernels
from baton.kernels.quantized import Encoding
from baton.layers.causal_lm import CausalLM
from baton.model_config import ModelConfig
from baton.models.checkpoint import Checkpoint
from baton.models.loader import ModelSpec, WeightManifest, context_length, text_model
from baton.models.quantization import precision
from baton.models.quantization.declaration import read_declaration
from baton.models.quantization.int8 import INT8
from baton.models.quantization.precision import Precision
from baton.models.quantization.weight_format import WeightFormat
from baton.models.rope import RopeSettings
from baton.parallel import Group, Mesh

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}
_DTYPES = _HALVES | {
    "float32": torch.float32,
    "fp8": torch.float8_e4m3fn,
    "fp8_e4m3": torch.float8_e4m3fn,
}
_QUANTIZABLE = ("linear", "transposed", "matrix")


def _precisions(
    manifest: WeightManifest,
    stored: Mapping[str, Precision],
    formats: Mapping[str, WeightFormat],
    matrix_dtype: torch.dtype,
    config: EngineConfig,
) -> dict[str, Precision]:
    if config.quantization and formats:
        name, first = next(iter(formats.items()))
        raise SetupError(
            f"--quantization int8 is for 16-bit checkpoints, but {name} is {first.name}"
        )
    # A CPU's kernels widen 16-bit weights exactly, as they read them.
    as_stored = config.gpu is None and config.dtype == "float32"
    precisions: dict[str, Precision] = {}
    for name, (_, use) in manifest.tensors.items():
        if use == "fp32":
            precisions[name] = torch.float32
        elif use == "indices":
            precisions[name] = torch.int64
        elif form := formats.get(name):
            precisions[name] = stored[name] if precision.stays_packed(form, use) else matrix_dtype
        elif config.quantization and use != "matrix":
            precisions[name] = INT8
        else:
            precisions[name] = stored[name] if as_stored else matrix_dtype
    precision.one_for_each_stack(precisions, matrix_dtype)
    return precisions


@dataclass(frozen=True, slots=True)
class LoadPlan:
    whole_config: ModelConfig
    """For a multimodal model, the spec has only the text model's part."""
    spec: ModelSpec
    manifest: WeightManifest
    """Of the whole model."""
    shard: WeightManifest
    """Of the rank that has the most."""
    checkpoint: Checkpoint | None
    activation_dtype: torch.dtype
    formats: Mapping[str, WeightFormat]
    """Of the matrices that are stored quantized."""
    precisions: Mapping[str, Precision]

    @classmethod
    def read(cls, folder: Path, config: EngineConfig, weights: bool = True) -> "LoadPlan":
        """With `weights`, check their files against the config. Without, read the config alone."""
        whole = ModelConfig.read(folder).overridden(config.hf_overrides or {})
        family, model = text_model(whole)
        declared = read_declaration(folder, whole)
        published = _HALVES.get(model.text(model.spelling("dtype", "torch_dtype"), ""))
        matrix_dtype = _DTYPES.get(config.dtype, published or torch.bfloat16)
        on_cpu = config.gpu is None
        # A CPU computes in fp32 whatever it stores. Keys need fp16's precision more than range.
        activation_dtype = torch.float32 if on_cpu else matrix_dtype
        kv_dtype = _DTYPES.get(config.dtype, torch.float16 if on_cpu else matrix_dtype)
        kv_dtype = _DTYPES.get(config.kv_cache_dtype, kv_dtype)
        if kv_dtype == torch.float8_e4m3fn and declared.cache_format != "FP8":
            raise SetupError(
                f"--kv-cache-dtype is fp8, but the checkpoint's cache scales are for "
                f"{declared.cache_format}"
            )

        length = context_length(model, config.max_model_len)
        with_mtp = config.speculative == "mtp"
        spec = ModelSpec(family, model, length, config.block_size, kv_dtype, with_mtp)
        manifest = shard = spec.manifest(activation_dtype, Mesh())
        if config.ranks * config.groups > 1:
            manifest.check_layout(config.ranks, config.groups)
            last = Mesh(*(Group(size - 1, size) for size in (config.ranks, config.groups)))
            shard = spec.manifest(activation_dtype, last)
        checkpoint = None
        stored: dict[str, Precision]
        if weights:
            checkpoint = Checkpoint(folder, declared.formats, manifest.tensors)
            checkpoint.check(manifest.shapes, model)
            if kv_dtype == torch.float8_e4m3fn:  # A bad scale is refused before any weight is read.
                for prefix, heads in manifest.kv_heads.items():
                    checkpoint.kv_scales(prefix, heads)
            formats = checkpoint.formats
            stored = {name: checkpoint.stored_as(name) for name in manifest.tensors}
        else:
            uses = {name: use for name, (_, use) in manifest.tensors.items()}
            formats = declared.expected(n for n in uses if uses[n] in _QUANTIZABLE)
            stored = dict.fromkeys(uses, published or torch.float32)
            stored |= {name: form.encoding for name, form in formats.items()}
        precisions = _precisions(manifest, stored, formats, matrix_dtype, config)
        return cls(whole, spec, manifest, shard, checkpoint, activation_dtype, formats, precisions)

    @property
    def weight_bytes(self) -> int:
        """On one rank."""
        return precision.weight_bytes(self.shard.tensors, self.precisions)

    def label(self, name: str) -> str:
        """Of the form that a weight has in memory."""
        held = self.precisions[name]
        if not isinstance(held, Encoding):
            return str(held).removeprefix("torch.")
        return self.formats[name].name if name in self.formats else held.code

    def identity(self) -> dict[str, str]:
        """What decides the tokens and the cache's contents, with the weights only sampled."""
        assert self.checkpoint is not None
        config = json.dumps(self.whole_config.values, sort_keys=True)
        short_context = RopeSettings(self.spec.config).short_context or self.spec.max_model_len
        return {
            "config.json": hashlib.sha256(config.encode()).hexdigest()[:16],
            "weights' fingerprint": self.checkpoint.fingerprint()[:16],
            "weights' formats": ", ".join(sorted(set(map(self.label, self.precisions)))),
            "arithmetic's dtype": str(self.activation_dtype),
            "cache's dtype": str(self.spec.kv_dtype),
            "RoPE's frequencies": "long" if self.spec.max_model_len > short_context else "short",
        }

    def load(self, kernels: Kernels, mesh: Mesh) -> CausalLM:
        assert self.checkpoint is not None
        parameters = self.shard.parameters
        return self.spec.load(self.checkpoint, self.precisions, kernels, mesh, parameters)
