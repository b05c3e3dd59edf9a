"""One layer of each kind on the CPU: Baton's tuned kernels against fp32 `transformers`.

Run `python -m benchmarks.layers` from a checkout. The layers have published models' widths and
random weights, which Baton holds in bf16. The two sides take turns on the same inputs, and every
result is compared.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek
from transformers.models.gemma4 import modeling_gemma4 as gemma
from transformers.models.gpt_oss import modeling_gpt_oss as gpt_oss
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.models.qwen3_5 import modeling_qwen3_5 as qwen
from transformers.utils import logging

from baton.cache.pools import Pools
from baton.kernels.cpu import CpuKernels
from baton.kernels.interface import Batch, RowTable
from baton.layers.attention import Attention, EachHeadNorm
from baton.layers.basic import ForwardContext, Mixer, RMSNorm
from baton.layers.builder import Builder, Use
from baton.layers.causal_lm import Rope
from baton.layers.delta_attention import DeltaAttention
from baton.layers.delta_net import DeltaNetConfig, GatedDeltaNet
from baton.layers.latent_attention import LatentAttention
from baton.layers.mamba import Mamba2, MambaConfig
from baton.model_config import ModelConfig
from baton.models import parts
from baton.parallel import Mesh, Size
from baton.scheduler.kinds import Kind

BATCHES = (1, 8)
PAGE_SIZE = 16
FEWEST_ROUNDS, MOST_ROUNDS, CASE_SECONDS = 3, 21, 2
TOLERANCE = 2e-3  # Of a result's norm. Rounding the cache to fp16 makes nearly all of the error.
EVICTION_BYTES = 128 * 2**20

DEEPSEEK_V2_LITE = deepseek.DeepseekV2Config(
    hidden_size=2048, num_attention_heads=16, q_lora_rank=None, kv_lora_rank=512,
    qk_nope_head_dim=128, qk_rope_head_dim=64, v_head_dim=128,
    n_routed_experts=64, num_experts_per_tok=6, n_shared_experts=2, moe_intermediate_size=1408,
)  # fmt: skip
NEMOTRON_3_NANO = nemotron.NemotronHConfig(
    hidden_size=2688, mamba_num_heads=64, mamba_head_dim=64, ssm_state_size=128, n_groups=8
)
KIMI_LINEAR = kimi.KimiLinearConfig(hidden_size=2304, linear_num_heads=32, linear_head_dim=128)
QWEN3_5_35B = qwen.Qwen3_5TextConfig(
    hidden_size=2048, linear_num_key_heads=16, linear_num_value_heads=32,
    linear_key_head_dim=128, linear_value_head_dim=128, linear_conv_kernel_dim=4,
)  # fmt: skip
GPT_OSS = gpt_oss.GptOssConfig(
    hidden_size=2880, num_attention_heads=64, num_key_value_heads=8, head_dim=64, sliding_window=128
)
GEMMA_4_26B = gemma.Gemma4TextConfig(
    hidden_size=2816, num_attention_heads=16, num_key_value_heads=8, head_dim=256,
    sliding_window=1024,
)  # fmt: skip

Call = Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class Layer:
    """A `transformers` module, and how to make Baton's layer from its weights."""

    config: PreTrainedConfig
    module: nn.Module
    make: Callable[[Builder], Mixer]
    published: Mapping[str, Tensor] = field(default_factory=dict)
    """Views of the module's weights, for those that a checkpoint names differently."""
    rotary: Callable[[Tensor, Tensor], Any] | None = None
    rope: Rope | None = None
    """The module's `rotary`, for Baton."""
    window: int | None = None
    context: int = 512
    options: Mapping[str, object] = field(default_factory=dict)
    """For the module's attention."""

    @property
    def pages(self) -> int:
        """Padding's page, the prompt's, and one for the next token."""
        return 2 + self.context // PAGE_SIZE


def mla() -> Layer:
    config = DEEPSEEK_V2_LITE
    sizes = parts.latent_sizes(ModelConfig(config.to_dict()))
    module = deepseek.DeepseekV2Attention(config, 0)
    rotary = deepseek.DeepseekV2RotaryEmbedding(config)
    config._attn_implementation = "eager"  # `sdpa` can't fuse MLA's unequal widths.
    make = partial(LatentAttention, sizes=sizes)
    return Layer(config, module, make, rotary=rotary, rope=Rope(rotary.inv_freq))


def moe() -> Layer:
    module = deepseek.DeepseekV2Moe(DEEPSEEK_V2_LITE)
    config = ModelConfig(DEEPSEEK_V2_LITE.to_dict())
    routing = parts.routing(config, "softmax", grouped=False)
    stacks = (*module.experts.gate_up_proj.chunk(2, dim=1), module.experts.down_proj)
    published = {
        f"experts.{number}.{name}_proj.weight": weight
        for name, stack in zip(("gate", "up", "down"), stacks, strict=True)
        for number, weight in enumerate(stack)
    }
    return Layer(module.config, module, lambda at: parts.mixture(at, config, routing), published)


def mamba2() -> Layer:
    config = NEMOTRON_3_NANO
    own = MambaConfig(
        hidden=config.hidden_size, heads=config.mamba_num_heads, head_dim=config.mamba_head_dim,
        state_dim=config.ssm_state_size, groups=config.n_groups, taps=config.conv_kernel,
        eps=config.layer_norm_epsilon, dt_limits=config.time_step_limit, conv_bias=True, bias=False,
    )  # fmt: skip
    return Layer(config, nemotron.NemotronHMamba2Mixer(config, 0), lambda build: Mamba2(build, own))


def kda() -> Layer:
    config = KIMI_LINEAR
    module = kimi.KimiLinearDeltaAttention(config, 0)
    sizes = module.hidden_size, module.num_heads, module.head_dim, module.conv_kernel_size
    filters = zip("qkv", module.conv1d.weight.chunk(3), strict=True)
    published = module.forget_gate.state_dict() | {f"{n}_conv1d.weight": w for n, w in filters}
    return Layer(
        config, module, lambda build: DeltaAttention(build, *sizes, config.rms_norm_eps), published
    )


def delta_net() -> Layer:
    module = qwen.Qwen3_5GatedDeltaNet(QWEN3_5_35B, 0)
    own = DeltaNetConfig(
        hidden=module.hidden_size, heads=module.num_v_heads, key_heads=module.num_k_heads,
        dim=module.head_v_dim, taps=module.conv_kernel_size, eps=module.layer_norm_epsilon,
    )  # fmt: skip
    return Layer(QWEN3_5_35B, module, partial(GatedDeltaNet, config=own))


def gpt_oss_window() -> Layer:
    config, window = GPT_OSS, GPT_OSS.sliding_window
    config._attn_implementation = "eager"  # `sdpa` has no sinks.
    own = replace(parts.attention_config(ModelConfig(config.to_dict())), window=window, sinks=True)
    module, rotary = gpt_oss.GptOssAttention(config, 0), gpt_oss.GptOssRotaryEmbedding(config)
    rope = Rope(rotary.inv_freq, rotary.attention_scaling)
    make = partial(Attention, config=own)
    return Layer(config, module, make, rotary=rotary, rope=rope, window=window)


def gemma_window() -> Layer:
    config, window = GEMMA_4_26B, GEMMA_4_26B.sliding_window
    config._attn_implementation = "sdpa"
    own = replace(parts.attention_config(ModelConfig(config.to_dict())), window=window, scale=1.0)
    rotary = gemma.Gemma4TextRotaryEmbedding(config)

    def make(build: Builder) -> Mixer:
        norm = partial(RMSNorm, width=own.head_dim, eps=config.rms_norm_eps)
        norms = norm(build / "q_norm"), norm(build / "k_norm"), norm(build, scale="1")
        return Attention(build, own, EachHeadNorm(*norms))

    return Layer(
        config, gemma.Gemma4TextAttention(config, 0), make,
        rotary=partial(rotary, layer_type="sliding_attention"),
        rope=Rope(rotary.sliding_attention_inv_freq),
        window=window, context=1280, options=dict(shared_kv_states={}),
    )  # fmt: skip


LAYERS = {
    make.__name__: make for make in (mla, moe, mamba2, kda, delta_net, gpt_oss_window, gemma_window)
}


def randomize(module: nn.Module) -> None:
    """Values that bf16 holds exactly, with time steps small enough for a state to last."""
    ranges = {"A_log": (0.0, 2.8), "dt_bias": (-7.0, -2.0)}
    ranges["k_norm"] = (0.06, 0.18)  # Gemma has no other scale on its scores.
    for name, weight in module.named_parameters():
        bound = (3 / weight.shape[-1]) ** 0.5
        usual = (-bound, bound) if weight.dim() > 1 else (0.5, 1.5)
        kind = name.removesuffix(".weight").split(".")[-1]
        # Drawing every expert's weights takes long. A prime period keeps the experts different.
        noise = torch.empty(1_000_003).uniform_(*ranges.get(kind, usual)).bfloat16()
        for piece in weight.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])


def make_batch(rows: int, length: int, offset: int, pages: int) -> Batch:
    """Each row has so many pages and two slots to itself, and leaves the first of each unused."""
    numbers = np.arange(rows, dtype=np.int32)
    tables = numbers[:, None] * pages + np.arange(1, 2 + (offset + length - 1) // PAGE_SIZE)
    starts = np.arange(rows + 1, dtype=np.int32) * length
    lengths = np.full(rows, offset + length)
    table = RowTable(starts, lengths.astype(np.int32), tables.astype(np.int32), 2 * numbers + 1)
    positions = torch.arange(offset, offset + length)
    return Batch(
        tokens=torch.zeros(rows * length, dtype=torch.int64),
        positions=positions.repeat(rows),
        pages=torch.from_numpy(tables)[:, positions // PAGE_SIZE].flatten(),
        offsets=(positions % PAGE_SIZE).repeat(rows),
        slots=torch.from_numpy(table.slots).long(),
        rows=table,
        decodes=rows if offset else 0,
        static=False,
    )


class Baton:
    def __init__(self, layer: Layer, threads: int) -> None:
        weights = layer.module.state_dict() | dict(layer.published)

        def source(name: str, shape: tuple[Size, ...], use: Use) -> Tensor:
            return weights[name].to(torch.float32 if use == "fp32" else torch.bfloat16)

        kernels = CpuKernels(threads)
        cache = layer.pages * PAGE_SIZE, PAGE_SIZE, torch.float16
        build = Builder(source, lambda *_: (1, 1), kernels, *cache, Mesh(), False)
        self.mixer = layer.make(build)
        self.planned = build.planned
        self.rope, self.pages = layer.rope, layer.pages
        entries: dict[Kind, int] = {"kv": self.pages, "window": self.pages, "state": 2}
        self.history = Pools(build.layout, entries, build.kernels.device).views

    def prepare(self, x: Tensor, offset: int) -> Call:
        """At offset 0, a prefill. After it, each row continues its own copy of the last prefill."""
        rows, length, _ = x.shape
        batch = make_batch(rows, length, offset, self.pages)
        tokens = x.flatten(0, 1)
        cache = [torch.cat([view] * rows) for view in self.history] if offset else self.history
        context = ForwardContext(batch, cache, self.rope and self.rope(batch.positions))
        for kernel in self.planned:
            kernel.prepare(batch)
        return lambda: self.mixer(tokens, context)


class Transformers:
    """In the forms that measure fastest on a CPU."""

    def __init__(self, layer: Layer) -> None:
        self.layer = layer

    def prepare(self, x: Tensor, offset: int) -> Call:
        """As for `Baton`."""
        (rows, length, _), config, module = x.shape, self.layer.config, self.layer.module
        if isinstance(module, deepseek.DeepseekV2Moe):
            config._experts_implementation = "grouped_mm" if offset else "eager"
            return lambda: module(x)
        if offset:
            cache = copy.deepcopy(self.history)
            cache.reorder_cache(torch.zeros(rows, dtype=torch.int64))
        else:
            cache = self.history = DynamicCache(config=config)
        if self.layer.rotary is None:
            return lambda: module(x, cache=cache)
        rotation = self.layer.rotary(x, torch.arange(offset, offset + length)[None])
        seen = torch.ones(length, length).tril().triu(1 - (self.layer.window or length))
        inputs = dict(attention_mask=None if offset else seen.log(), position_embeddings=rotation)
        return lambda: module(x, cache=cache, **inputs, **self.layer.options)[0]


def timed(call: Call, filler: Tensor) -> tuple[float, Tensor]:
    filler.sum()  # One layer's weights could stay in the CPU's caches, but a model's can't.
    start = time.perf_counter()
    result = call()
    return time.perf_counter() - start, result


def compare(name: str, threads: int) -> None:
    torch.manual_seed(0)
    layer = LAYERS[name]()
    filler = torch.ones(EVICTION_BYTES // 4)
    randomize(layer.module.eval())
    baton = Baton(layer, threads)
    peer = Transformers(layer)
    cases = {f"prefill {layer.context}": (1, layer.context, 0)}
    cases |= {f"decode, batch {rows}": (rows, 1, layer.context) for rows in BATCHES}
    for case, (rows, length, offset) in cases.items():
        x = torch.randn(rows, length, layer.config.hidden_size)
        baton.prepare(x, offset)()  # Compiles the kernels.
        rounds: list[tuple[float, float]] = []
        end = time.perf_counter() + CASE_SECONDS
        while len(rounds) < (MOST_ROUNDS if time.perf_counter() < end else FEWEST_ROUNDS):
            x.normal_()
            theirs, expected = timed(peer.prepare(x, offset), filler)
            ours, result = timed(baton.prepare(x, offset), filler)
            error = (result.view_as(expected) - expected).norm() / expected.norm()
            if not error < TOLERANCE:
                raise SystemExit(f"{name}, {case}: the results differ by {error:.1e} of their norm")
            rounds.append((theirs, ours))
        report(f"{name:<16}{case:<16}", rounds)


def report(label: str, rounds: list[tuple[float, float]]) -> None:
    slow, fast = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles([theirs / ours for theirs, ours in rounds])
    ratio = f"{middle:>7.2f}x ({low:.2f} to {high:.2f})"
    print(f"{label}{len(rounds):>6}{slow:>17.1f}{fast:>10.1f}{ratio}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--threads", type=int, default=1)
    parser.add_argument("--only", nargs="+", choices=LAYERS, default=LAYERS)
    options = parser.parse_args()
    torch.set_num_threads(options.threads)
    torch.set_grad_enabled(False)
    logging.set_verbosity_error()  # It advises packages that need a GPU.
    print(f"{options.threads} thread(s), cold caches; medians. Decode goes on from the prefill.")
    print(f"{'Layer':<16}{'Work':<16}rounds  transformers ms  Baton ms   ratio (quartiles)")
    for name in options.only:
        compare(name, options.threads)


if __name__ == "__main__":
    main()
