"""A model and the precision to run it in, before anything is loaded."""

import hashlib
import json
from dataclasses import dataclass
from pathlib import Path

import torch

from baton.engine_config import DtypeName, EngineConfig
from baton.kernels.interface import Kernels
from baton.layers.causal_lm import CausalLM
from baton.model_config import ModelConfig
from baton.models.checkpoint import Checkpoint
from baton.models.loader import ModelSpec, WeightManifest, context_length, text_model
from baton.models.quantization import fp8_block_size, unquantized
from baton.models.rope import RopeSettings
from baton.parallel import Group

_HALVES = {"bfloat16": torch.bfloat16, "float16": torch.float16}


def _named(name: DtypeName, auto: torch.dtype) -> torch.dtype:
    return auto if name == "auto" else getattr(torch, name)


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
    matrix_dtype: torch.dtype
    keeps_fp8: bool

    @classmethod
    def read(cls, folder: Path, config: EngineConfig, weights: bool = True) -> "LoadPlan":
        """With `weights`, check their files against the config. Without, read the config alone."""
        whole = ModelConfig.read(folder)
        family, model = text_model(whole)
        fp8_block = fp8_block_size(folder, whole)
        published = _HALVES.get(model.text(model.spelling("dtype", "torch_dtype"), ""))
        matrix_dtype = _named(config.dtype, auto=published or torch.bfloat16)
        on_cpu = config.gpu is None
        # A CPU computes in fp32 whatever it stores. Keys need fp16's precision more than range.
        activation_dtype = torch.float32 if on_cpu else matrix_dtype
        kv_dtype = _named(config.dtype, auto=torch.float16 if on_cpu else matrix_dtype)
        kv_dtype = _named(config.kv_cache_dtype, auto=kv_dtype)

        length = context_length(model, config.max_model_len)
        with_mtp = config.speculative == "mtp"
        spec = ModelSpec(family, model, length, config.block_size, kv_dtype, with_mtp)
        manifest = shard = spec.manifest(activation_dtype, Group())
        if config.ranks > 1:
            manifest.check_ranks(config.ranks)
            shard = spec.manifest(activation_dtype, Group(config.ranks - 1, config.ranks))
        checkpoint = None
        stored = {published if published and not fp8_block else torch.float32}
        if weights:
            checkpoint = Checkpoint(folder, fp8_block, manifest.tensors)
            checkpoint.check(manifest.shapes, model)
            matrices = [name for name, (_, use) in manifest.tensors.items() if use != "fp32"]
            stored = set(map(checkpoint.dtype, matrices))
        if on_cpu and config.dtype == "float32" and len(stored) == 1:
            (matrix_dtype,) = stored  # The kernels widen 16-bit weights exactly, as they read them.
        keeps_fp8 = fp8_block is not None and not on_cpu
        return cls(
            whole, spec, manifest, shard, checkpoint, activation_dtype, matrix_dtype, keeps_fp8
        )

    @property
    def weight_bytes(self) -> int:
        """On one rank."""
        wide = unquantized(self.whole_config)

        def is_fp8(name: str) -> bool:
            stored = self.checkpoint.is_fp8(name) if self.checkpoint else name not in wide
            return self.keeps_fp8 and stored

        return self.shard.weight_bytes(self.matrix_dtype, is_fp8)

    def identity(self) -> dict[str, str]:
        """What decides the tokens and the cache's contents, with the weights only sampled."""
        assert self.checkpoint is not None
        config = json.dumps(self.whole_config.values, sort_keys=True)
        short_context = RopeSettings(self.spec.config).short_context or self.spec.max_model_len
        return {
            "config.json": hashlib.sha256(config.encode()).hexdigest()[:16],
            "weights' fingerprint": self.checkpoint.fingerprint()[:16],
            "weights' dtype": str(self.matrix_dtype),
            "arithmetic's dtype": str(self.activation_dtype),
            "cache's dtype": str(self.spec.kv_dtype),
            "RoPE's frequencies": "long" if self.spec.max_model_len > short_context else "short",
        }

    def load(self, kernels: Kernels, group: Group) -> CausalLM:
        assert self.checkpoint is not None
        return self.spec.load(
            self.checkpoint,
            kernels,
            group,
            self.matrix_dtype,
            self.keeps_fp8,
            self.shard.parameters,
        )
