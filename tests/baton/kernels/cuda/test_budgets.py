"""The operations that one more layer adds to a step. docs/gpu.md has the same tables."""

import contextlib
import json
from collections import Counter, defaultdict
from dataclasses import dataclass, field
from types import SimpleNamespace

import pytest
import torch

from baton.cache.pools import Pools
from baton.engine.load_plan import LoadPlan
from baton.engine.piecewise import PiecewiseGraphs
from baton.engine_config import EngineConfig
from baton.kernels.cuda import CudaKernels
from baton.kernels.interface import UNSCALED
from baton.kernels.quantized import Encoding
from baton.parallel import Group, Mesh, held
from tests.baton.kernels.cuda.comparisons import make_batch
from tests.baton.kernels.cuda.fused_comparisons import sampling_params
from tests.baton.kernels.cuda.packed import random_weight
from tests.baton.kernels.cuda.simulator.counting import Operations
from tests.baton.kernels.cuda.simulator.graphs import launch
from tests.support.checkpoints import COMMON, EVERY_FAMILY, FULL, SLIDING, WRAPPERS

BLOCK_FP8 = dict(quant_method="fp8", activation_scheme="dynamic", weight_block_size=[128, 128])
DELTA_NET, INDEXED = "linear_attention", "deepseek_sparse_attention"


@dataclass
class Layer:
    family: str
    budget: int
    each: dict = field(default_factory=dict)
    """The config's lists that have an entry for each layer, and that entry."""
    changes: dict = field(default_factory=dict)
    ranks: int = 1

    def config(self, layers):
        config = COMMON | EVERY_FAMILY[self.family] | dict(vocab_size=64, torch_dtype="bfloat16")
        config |= dict(num_hidden_layers=layers, first_k_dense_replace=0) | self.changes
        config |= {key: [entry] * layers for key, entry in self.each.items()}
        if self.family not in WRAPPERS:
            return config | dict(model_type=self.family)
        text = dict(model_type=f"{self.family}_text") | config
        return dict(model_type=self.family, text_config=text)


def nemotron(kind, budget):
    return Layer(
        "nemotron_h", budget, dict(layers_block_type=kind), dict(hybrid_override_pattern=None)
    )


LAYERS = {
    "Llama": Layer("llama", 9),
    "Qwen2": Layer("qwen2", 9),
    "Qwen3": Layer("qwen3", 9),
    "Qwen3-MoE": Layer("qwen3_moe", 14),
    "DeepSeek-V2-Lite": Layer("deepseek_v2", 19),
    "DeepSeek-R1, FP8, 8 ranks": Layer(
        "deepseek_v3", 24, changes=dict(quantization_config=BLOCK_FP8), ranks=8
    ),
    "Kimi-K2.5": Layer("kimi_k25", 21),
    "MiniMax-M2": Layer("minimax_m2", 17, dict(attn_type_list=1)),
    "gpt-oss": Layer("gpt_oss", 15, dict(layer_types=SLIDING)),
    "Gemma 4, dense": Layer("gemma4", 12, dict(layer_types=FULL), dict(enable_moe_block=False)),
    "Gemma 4, experts": Layer("gemma4", 27, dict(layer_types=FULL)),
    "Muse Glimmer": Layer("muse_glimmer", 12, dict(layer_types=SLIDING, layer_rope_theta=5e5)),
    "Qwen3.5, attention": Layer("qwen3_5", 10, dict(layer_types=FULL)),
    "Qwen3.5, delta net": Layer("qwen3_5", 14, dict(layer_types=DELTA_NET)),
    "Qwen3.5-MoE, attention": Layer("qwen3_5_moe", 20, dict(layer_types=FULL)),
    "Qwen3-Next, delta net": Layer("qwen3_next", 24, dict(layer_types=DELTA_NET)),
    "Nemotron-H, Mamba2": nemotron("mamba", 7),
    "Nemotron-H, experts": nemotron("moe", 12),
    "Granite, Mamba2": Layer("granitemoehybrid", 19, dict(layer_types="mamba")),
    "Kimi-Linear, KDA": Layer("kimi_linear", 23, dict(layer_types=DELTA_NET)),
    "Kimi-Linear, MLA": Layer("kimi_linear", 19, dict(layer_types=FULL)),
    "DeepSeek-V3.2": Layer("deepseek_v32", 38),
    "GLM-5": Layer("glm_moe_dsa", 38, dict(indexer_types="full")),
    "DeepSeek-V4, indexed": Layer("deepseek_v4", 51, dict(compress_ratios=4)),
    "DeepSeek-V4, pooled": Layer("deepseek_v4", 39, dict(compress_ratios=128)),
    "GLM-5.3-Flash, KDA": Layer(
        "glm5_next", 34, dict(layer_types=DELTA_NET, mlp_layer_types="sparse")
    ),
    "GLM-5.3-Flash, indexed": Layer(
        "glm5_next", 48, dict(layer_types=INDEXED, mlp_layer_types="sparse")
    ),
}
# The host's launches in a step with a prompt: eager, and piecewise.
MIXED = {
    "Qwen3": (10, 5),
    "Qwen3-MoE": (15, 5),
    "DeepSeek-V2-Lite": (20, 7),
    "DeepSeek-R1, FP8, 8 ranks": (24, 7),
    "gpt-oss": (17, 7),
    "Gemma 4, experts": (28, 5),
    "Qwen3-Next, delta net": (40, 20),
    "Nemotron-H, Mamba2": (20, 17),
    "Nemotron-H, experts": (12, 0),
    "Kimi-Linear, KDA": (40, 21),
    "DeepSeek-V3.2": (38, 27),
    "DeepSeek-V4, indexed": (51, 32),
}


class CountedCollectives:
    def allreduce(self, tensors):
        launch(None, "NCCL")
        return SimpleNamespace(wait=lambda: None)


def model_and_cache(layer, layers, folder, device):
    """Its weights are all alike."""
    (folder / "config.json").write_text(json.dumps(layer.config(layers)))
    plan = LoadPlan.read(folder, EngineConfig(gpu=0, max_model_len=256), weights=False)

    def weight(name, shape, use):
        precision, sizes = plan.precisions[name], [*map(held, shape)]
        if isinstance(precision, Encoding):
            return random_weight(precision, *sizes)
        tensor = torch.zeros(sizes, dtype=precision)
        return tensor.mT if use == "transposed" else tensor

    kernels = CudaKernels(device, torch.bfloat16)
    mesh = Mesh(Group(layer.ranks - 1, layer.ranks, CountedCollectives()))
    model = plan.spec.build(weight, lambda *_: UNSCALED, kernels, mesh)
    assert kernels.capturable
    return model, Pools(model.layout, defaultdict(lambda: 3), device).views


def decode_operations(layer, layers, folder, device):
    """Up to the last norm."""
    model, cache = model_and_cache(layer, layers, folder, device)
    batch = make_batch([(5, 1), (9, 1)], device, static=True)
    model.prepare(batch)
    for _ in range(2):  # As a capture does, the count follows a step that has filled any cache.
        with Operations() as operations:
            model.forward(model.context(batch, cache))
    return Counter(operations.names)


@pytest.mark.parametrize("name", LAYERS)
def test_a_layer_keeps_to_its_budget(device, tmp_path, name):
    layer = LAYERS[name]
    added = decode_operations(layer, 2, tmp_path, device)
    added.subtract(decode_operations(layer, 1, tmp_path, device))
    assert 0 < added.total() <= layer.budget, +added


def mixed_launches(layer, layers, folder, device):
    """By the host, for a decode row and a prompt: eager, and piecewise."""
    model, cache = model_and_cache(layer, layers, folder, device)
    batch = make_batch([(5, 1), (0, 6)], device)
    model.prepare(batch)
    with Operations():
        pieces = PiecewiseGraphs(model, [8], model.context(batch, cache))
    with Operations() as eager:
        model.forward(model.context(batch, cache))
    with Operations() as piecewise:
        pieces.forward(model.context(batch, cache), 8)
    return len(eager.names), len(piecewise.names)


@pytest.mark.parametrize("name", MIXED)
@pytest.mark.sampled("Qwen3$|V2-Lite|R1|gpt-oss|delta net")
def test_pieces_save_launches_in_a_mixed_step(device, tmp_path, monkeypatch, name):
    # A replay is only counted, so there is nothing to record.
    monkeypatch.setattr(torch.cuda, "graph", lambda *args, **kwargs: contextlib.nullcontext())
    one, two = (mixed_launches(LAYERS[name], layers, tmp_path, device) for layers in (1, 2))
    assert (two[0] - one[0], two[1] - one[1]) == MIXED[name]


@pytest.mark.parametrize("settings", [(0, None, 1), (1, None, 1), (0.6, 20, 0.95)], ids=str)
def test_sampling_is_one_launch(device, settings):
    kernels, logits = CudaKernels(device, torch.bfloat16), torch.zeros(2, 151_936)
    with Operations() as operations:
        kernels.sample(logits, sampling_params([settings, (0, None, 1)], logits.shape[1]))
    assert len(operations.names) == 1
