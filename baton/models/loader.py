"""From a folder to a model: list what the config calls for, check the files, then load."""

import logging
import math
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass

import torch
from torch import Tensor

from baton.cache.layout import Layout
from baton.errors import SetupError
from baton.kernels.interface import E4M3, UNSCALED, Kernels, Matrix
from baton.kernels.quantized import Weight
from baton.kernels.reference import ReferenceKernels
from baton.layers.builder import Builder, KvScales, Rule, Source, Use
from baton.layers.causal_lm import CausalLM
from baton.model_config import ModelConfig
from baton.models.checkpoint import Checkpoint
from baton.models.families.deepseek import deepseek_v2, deepseek_v3
from baton.models.families.deepseek_v4 import deepseek_v4
from baton.models.families.deepseek_v32 import deepseek_v32, glm_moe_dsa
from baton.models.families.gemma4 import gemma4
from baton.models.families.glm5_next import glm5_next
from baton.models.families.gpt_oss import gpt_oss
from baton.models.families.granite import granite
from baton.models.families.kimi_linear import kimi_linear
from baton.models.families.llama import llama
from baton.models.families.minimax_m2 import minimax_m2
from baton.models.families.muse_glimmer import muse_glimmer
from baton.models.families.nemotron_h import nemotron_h
from baton.models.families.qwen import qwen2, qwen3, qwen3_moe
from baton.models.families.qwen3_5 import qwen3_5, qwen3_5_moe, qwen3_next
from baton.models.quantization.precision import Precision, convert
from baton.models.rope import RopeSettings
from baton.parallel import Mesh, Size, held, whole

logger = logging.getLogger(__name__)
_PROGRESS_SECONDS = 5

Family = Callable[[Builder, ModelConfig, int], CausalLM]
"""Makes a model from its config, for requests up to a length."""

FAMILIES: dict[str, Family] = {
    "deepseek_v2": deepseek_v2,
    "deepseek_v3": deepseek_v3,
    "deepseek_v32": deepseek_v32,
    "deepseek_v4": deepseek_v4,
    "gemma4": gemma4,
    "gemma4_text": gemma4,
    "glm5_next": glm5_next,
    "glm_moe_dsa": glm_moe_dsa,
    "gpt_oss": gpt_oss,
    "granitemoehybrid": granite,
    "kimi_k2": deepseek_v3,
    "kimi_k25": deepseek_v3,
    "kimi_linear": kimi_linear,
    "llama": llama,
    "minimax_m2": minimax_m2,
    "muse_glimmer": muse_glimmer,
    "nemotron_h": nemotron_h,
    "qwen2": qwen2,
    "qwen3": qwen3,
    "qwen3_5": qwen3_5,
    "qwen3_5_moe": qwen3_5_moe,
    "qwen3_5_moe_text": qwen3_5_moe,
    "qwen3_5_text": qwen3_5,
    "qwen3_moe": qwen3_moe,
    "qwen3_next": qwen3_next,
}
WRAPPERS = {
    "gemma4": ["gemma4_text"],
    "glm5_next": ["glm5_next_text"],
    "kimi_k25": ["kimi_k2", "deepseek_v3"],
    "muse_glimmer": ["muse_glimmer_text"],
    "qwen3_5": ["qwen3_5_text"],
    "qwen3_5_moe": ["qwen3_5_moe_text"],
}
"""The multimodal types, each with the types that its `text_config` may have."""


def text_model(config: ModelConfig) -> tuple[Family, ModelConfig]:
    """The family, and the part of config.json that it reads."""
    config.text("model_type")
    model_type = config.choice("model_type", *FAMILIES)
    endings = ("ForCausalLM", *(["ForConditionalGeneration"] if model_type in WRAPPERS else []))
    if not all(str(name).endswith(endings) for name in config.items("architectures", [])):
        raise config.error("architectures", "Baton serves only text generators (...ForCausalLM)")
    if model_type in WRAPPERS:
        text = config.section("text_config")
        text.choice("model_type", *WRAPPERS[model_type])
        own = ("model_type", "tie_word_embeddings", "dtype", "torch_dtype")  # These are its to say.
        outer = {key: config.values[key] for key in own if key in config}
        config = ModelConfig(text.values | outer, text.where)
    family = FAMILIES[model_type]
    config.choice("is_causal", True)
    if family is not gemma4:
        config.choice("per_layer_config", {})
    return family, config


def context_length(config: ModelConfig, wanted: int | None) -> int:
    rope = RopeSettings(config)
    declared = config.size(config.spelling("max_position_embeddings", "model_max_length"))
    longest = rope.longest_context(declared)
    if wanted is None:
        return min(longest, rope.short_context or longest)
    if wanted > longest:
        raise SetupError(f"--max-model-len is {wanted}, but the model's limit is {longest}")
    return wanted


class _Weightless(ReferenceKernels):
    def pack(self, weight: Weight) -> Matrix:
        assert isinstance(weight, Tensor)
        outputs, inputs = weight.shape
        return Matrix(weight, outputs, inputs)


@dataclass(frozen=True, slots=True)
class WeightManifest:
    """What one rank of a model consists of, known from its config alone."""

    tensors: dict[str, tuple[tuple[Size, ...], Use]]
    layout: Layout
    rules: list[Rule]
    expert_counts: list[int]
    kv_heads: dict[str, int]
    """Of each attention layer, by its prefix."""

    @property
    def shapes(self) -> dict[str, tuple[int, ...]]:
        """As the checkpoint has them."""
        return {name: tuple(map(whole, shape)) for name, (shape, _) in self.tensors.items()}

    @property
    def parameters(self) -> int:
        return sum(math.prod(map(held, shape)) for shape, _ in self.tensors.values())

    def check_layout(self, ranks: int, groups: int) -> None:
        """Of so many attention groups, each of so many ranks."""
        most = min(self.expert_counts, default=max(64, ranks) * groups)
        sizes = [n for n in range(1, max(64, ranks) + 1) if all(rule(n) for rule in self.rules)]
        sizes = [size for size in sizes if size <= most]
        if ranks not in sizes:
            raise SetupError(
                f"this model's heads can't be divided among {ranks} ranks; "
                f"the tensor-parallel sizes that it takes are {', '.join(map(str, sizes))}"
            )
        if ranks * groups > most:
            raise SetupError(
                f"this model's {most} experts can't be spread over {ranks * groups} ranks; at "
                f"tensor-parallel size {ranks}, it takes data-parallel sizes 1 to {most // ranks}"
            )


@dataclass(frozen=True, slots=True)
class ModelSpec:
    """Everything that decides a model's shape and its cache's."""

    family: Family
    config: ModelConfig
    max_model_len: int
    page_size: int
    kv_dtype: torch.dtype
    with_mtp: bool

    def build(self, source: Source, kv_scales: KvScales, kernels: Kernels, mesh: Mesh) -> CausalLM:
        cache = self.max_model_len, self.page_size, self.kv_dtype
        builder = Builder(source, kv_scales, kernels, *cache, mesh, self.with_mtp)
        model = self.family(builder, self.config, self.max_model_len)
        if self.with_mtp and model.mtp is None:
            raise SetupError(
                "--speculative mtp needs a DeepSeek, GLM, Nemotron or Qwen3.5 checkpoint whose "
                "config.json has num_nextn_predict_layers or mtp_num_hidden_layers above 0; "
                "--speculative ngram works with any model"
            )
        return model

    def manifest(self, activation_dtype: torch.dtype, mesh: Mesh) -> WeightManifest:
        tensors, kv_heads = {}, {}

        def note(name: str, shape: tuple[Size, ...], use: Use) -> Tensor:
            tensors[name] = shape, use
            if use == "indices":
                return torch.zeros(1, dtype=torch.int64)
            # Layers do arithmetic on the fp32 ones, which on meta imports a compiler.
            tensor = torch.empty(*map(held, shape), device="cpu" if use == "fp32" else "meta")
            return tensor.mT if use == "transposed" else tensor

        def note_attention(prefix: str, heads: int) -> tuple[float, float]:
            kv_heads[prefix] = heads
            return UNSCALED

        kernels = _Weightless(torch.device("cpu"), activation_dtype)
        model = self.build(note, note_attention, kernels, mesh)
        return WeightManifest(tensors, model.layout, model.rules, model.expert_counts, kv_heads)

    def load(
        self,
        checkpoint: Checkpoint,
        precisions: Mapping[str, Precision],
        kernels: Kernels,
        mesh: Mesh,
        parameters: int,
    ) -> CausalLM:
        """Reads a tensor at a time, and logs how far it is while that takes long."""
        done = 0
        reported_at = time.monotonic()
        unscaled = []

        def read(name: str, shape: tuple[Size, ...], use: Use) -> Weight:
            nonlocal done, reported_at
            if time.monotonic() - reported_at >= _PROGRESS_SECONDS and mesh.rank == 0:
                logger.info("Loaded %d%% of the weights", 100 * done // parameters)
                reported_at = time.monotonic()
            done += math.prod(map(held, shape))
            return convert(checkpoint.read(name, shape), use, precisions[name])

        def kv_scales(prefix: str, heads: int) -> tuple[float, float]:
            if self.kv_dtype != E4M3:
                return UNSCALED
            if (scales := checkpoint.kv_scales(prefix, heads)) is None:
                unscaled.append(prefix)
            return scales or UNSCALED

        model = self.build(read, kv_scales, kernels, mesh)
        if unscaled and mesh.rank == 0:
            logger.warning(
                "The checkpoint has no FP8 cache scales for %d layers, so their scales are 1.",
                len(unscaled),
            )
        return model
