"""One MLA, MoE, Mamba2 and KDA layer on the CPU: Baton's tuned kernels against fp32 `transformers`.

Run `python -m benchmarks.layers` from a checkout. The layers have published models' widths and
random weights, which Baton holds in bf16. The two sides take turns on the same inputs, and every
result is compared.
"""

import argparse
import copy
import statistics
import time
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field

import numpy as np
import torch
from torch import Tensor, nn
from transformers import DynamicCache, PreTrainedConfig
from transformers.models.deepseek_v2 import modeling_deepseek_v2 as deepseek
from transformers.models.kimi_linear import modeling_kimi_linear as kimi
from transformers.models.nemotron_h import modeling_nemotron_h as nemotron
from transformers.utils import logging

from baton.cache.pools import Pools
from baton.kernels.cpu import CpuKernels
from baton.kernels.interface import Batch, RowTable
from baton.layers.basic import ForwardContext, Mixer
from baton.layers.builder import Builder, Use
from baton.layers.causal_lm import Rope
from baton.layers.delta_attention import DeltaAttention
from baton.layers.latent_attention import LatentAttention
from baton.layers.mamba import Mamba2, MambaConfig
from baton.model_config import ModelConfig
from baton.models import parts
from baton.parallel import Group, Size

CONTEXT = 512
BATCHES = (1, 8)
PAGE_SIZE = 16
PAGES = 2 + CONTEXT // PAGE_SIZE  # Padding's page, the prompt's, and one for the next token.
FEWEST_ROUNDS, MOST_ROUNDS, CASE_SECONDS = 3, 21, 2
TOLERANCE = 2e-3  # Of a result's norm. Rounding MLA's cache to fp16 makes nearly all of the error.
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

Call = Callable[[], Tensor]


@dataclass(frozen=True, slots=True)
class Layer:
    """A `transformers` module, and how to make Baton's layer from its weights."""

    config: PreTrainedConfig
    module: nn.Module
    make: Callable[[Builder], Mixer]
    published: Mapping[str, Tensor] = field(default_factory=dict)
    """Views of the module's weights, for those that a checkpoint names differently."""
    rotary: nn.Module | None = None


def mla() -> Layer:
    config = DEEPSEEK_V2_LITE
    sizes = parts.latent_sizes(ModelConfig(config.to_dict()))
    module = deepseek.DeepseekV2Attention(config, 0)
    rotary = deepseek.DeepseekV2RotaryEmbedding(config)
    return Layer(config, module, lambda build: LatentAttention(build, sizes), rotary=rotary)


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


LAYERS = {"mla": mla, "moe": moe, "mamba2": mamba2, "kda": kda}


def randomize(module: nn.Module) -> None:
    """Values that bf16 holds exactly, with time steps small enough for a state to last."""
    ranges = {"A_log": (0.0, 2.8), "dt_bias": (-7.0, -2.0)}
    for name, weight in module.named_parameters():
        bound = (3 / weight.shape[-1]) ** 0.5
        usual = (-bound, bound) if weight.dim() > 1 else (0.5, 1.5)
        # Drawing every expert's weights takes long. A prime period keeps the experts different.
        noise = torch.empty(1_000_003).uniform_(*ranges.get(name.split(".")[-1], usual)).bfloat16()
        for piece in weight.view(-1).split(len(noise)):
            piece.copy_(noise[: len(piece)])


def make_batch(rows: int, length: int, offset: int) -> Batch:
    """Each row has PAGES pages and two slots to itself, and leaves the first of each unused."""
    numbers = np.arange(rows, dtype=np.int32)
    tables = numbers[:, None] * PAGES + np.arange(1, 2 + (offset + length - 1) // PAGE_SIZE)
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

        build = Builder(source, CpuKernels(threads), PAGE_SIZE, torch.float16, Group(), False)
        self.mixer = layer.make(build)
        self.planned = build.planned
        self.rope = layer.rotary and Rope(layer.rotary.inv_freq)
        self.history = Pools(
            build.layout, dict(kv=PAGES, window=PAGES, state=2), build.kernels.device
        ).views

    def prepare(self, x: Tensor, offset: int) -> Call:
        """At offset 0, a prefill. After it, each row continues its own copy of the last prefill."""
        rows, length, _ = x.shape
        batch = make_batch(rows, length, offset)
        tokens = x.flatten(0, 1)
        cache = [torch.cat([view] * rows) for view in self.history] if offset else self.history
        context = ForwardContext(batch, cache, self.rope and self.rope(batch.positions))
        for kernel in self.planned:
            kernel.prepare(batch)
        return lambda: self.mixer(tokens, context)


class Transformers:
    """In the forms that measure fastest on a CPU, where `sdpa` can't fuse MLA's unequal widths."""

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
        config._attn_implementation = "eager"
        rotation = self.layer.rotary(x, torch.arange(offset, offset + length)[None])
        mask = None if offset else torch.full((length, length), -torch.inf).triu(1)
        return lambda: module(x, mask, cache=cache, position_embeddings=rotation)[0]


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
    cases = {f"prefill {CONTEXT}": (1, CONTEXT, 0)}
    cases |= {f"decode, batch {rows}": (rows, 1, CONTEXT) for rows in BATCHES}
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
        report(f"{name:<8}{case:<16}", rounds)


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
    print(f"Context {CONTEXT}, {options.threads} thread(s), cold caches; medians")
    print(f"{'Layer':<8}{'Work':<16}rounds  transformers ms  Baton ms   ratio (quartiles)")
    for name in options.only:
        compare(name, options.threads)


if __name__ == "__main__":
    main()
