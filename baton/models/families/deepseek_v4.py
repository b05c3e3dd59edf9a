"""DeepSeek-V4: a window and pooled keys, experts in every layer, and hyper-connections."""

import torch
from torch import Tensor

from baton.kernels.fused import Routing
from baton.layers.basic import MLP, W1_W3_W2, ForwardContext, Linear, Mixer, RMSNorm
from baton.layers.builder import Builder
from baton.layers.causal_lm import Block, CausalLM
from baton.layers.compressed_attention import CompressedAttention, Compressor
from baton.layers.hyper_connections import HyperConnection, HyperStack
from baton.layers.indexer import Indexer
from baton.layers.moe import Experts, HashGate, MoE, MoEGate
from baton.model_config import ModelConfig
from baton.models import parts, sparse_parts
from baton.models.families import deepseek_v4_config
from baton.models.families.deepseek_v4_config import SPARSE, WINDOW_ONLY


def _mixture(build: Builder, config: ModelConfig, routing: Routing, hashed: bool) -> Mixer:
    hidden, width = config.size("hidden_size"), config.size("moe_intermediate_size")
    form = sparse_parts.limited(config, W1_W3_W2)
    if hashed:
        gate: MoEGate = HashGate(build / "gate", hidden, routing, config.size("vocab_size"))
    else:
        gate = MoEGate(build / "gate", hidden, routing)
    experts = Experts.numbered(build / "experts", routing.experts, hidden, width, form)
    return MoE(gate, experts, MLP(build / "shared_experts", hidden, width, form))


def deepseek_v4(build: Builder, config: ModelConfig, max_model_len: int) -> CausalLM:
    sizes, routing = deepseek_v4_config.sizes(config), deepseek_v4_config.routing(config)
    rates, streams = deepseek_v4_config.rates(config), sparse_parts.streams(config)
    plain_rope, pooled_rope = deepseek_v4_config.ropes(build, config, max_model_len)
    hidden, eps = sizes.hidden, sizes.eps

    def attention(place: Builder, kind: str) -> Mixer:
        if kind == WINDOW_ONLY:
            return CompressedAttention(place, sizes, plain_rope, None, None)

        def compressor(place: Builder, dim: int) -> Compressor:
            return Compressor(
                place / "compressor", sizes, dim, rates[kind], kind == SPARSE, pooled_rope
            )

        indexer = None
        if kind == SPARSE:
            index = sparse_parts.indexer_sizes(config, config.size("index_topk", 512), rates[kind])
            key = compressor(place / "indexer", index.dim)
            indexer = Indexer(place / "indexer", index, key, pooled_rope)
        return CompressedAttention(place, sizes, pooled_rope, compressor(place, sizes.dim), indexer)

    def stack(top: Builder, layers: list[tuple[Builder, str, bool]]) -> Mixer:
        """From streams to the head's input. The MTP layer needs the streams too."""
        blocks = []
        for layer, kind, hashed in layers:
            mixers = (
                attention(layer / "attn", kind),
                _mixture(layer / "ffn", config, routing, hashed),
            )
            for name, mixer in zip(("attn", "ffn"), mixers, strict=True):
                block = Block(RMSNorm(layer / f"{name}_norm", hidden, eps), mixer)
                blocks.append((HyperConnection(layer, f"hc_{name}", streams), block))
        run, norm = HyperStack(build, blocks), RMSNorm(top / "norm", hidden, eps)
        head = HyperConnection(top, "hc_head", streams, writes=False)

        def forward(x: Tensor, context: ForwardContext) -> Tensor:
            x = run(x, context)
            result = norm(head(x)[0])
            return torch.cat([result, x.flatten(1)], dim=1) if carried else result

        return forward

    carried = streams.count * hidden if parts.wants_mtp(build, config) else 0
    embedding = parts.embedding(build, config, "model.embed_tokens")
    layers = enumerate(deepseek_v4_config.layers(config))
    main = stack(build / "model", [(build / "model.layers" / n, *layer) for n, layer in layers])
    mtp = None
    if carried:
        place = build / "mtp.0"
        mtp = StreamsMtpLayer(place, hidden, eps, stack(place, [(place, WINDOW_ONLY, False)]))
    return CausalLM(build, embedding, lambda x, at: main(streams.copies(x), at), None, mtp, carried)


class StreamsMtpLayer:
    """It adds the next token to each of the model's last streams."""

    def __init__(self, build: Builder, hidden: int, eps: float, stack: Mixer) -> None:
        self._hidden, self._stack = hidden, stack
        self._norms = [RMSNorm(build / f"{name}norm", hidden, eps) for name in "eh"]
        self._projections = [Linear(build, {f"{name}_proj": hidden}, hidden) for name in "eh"]

    def __call__(self, embedded: Tensor, hidden: Tensor, context: ForwardContext) -> Tensor:
        streams = hidden[:, self._hidden :].reshape(-1, self._hidden)
        token, streams = (
            project(norm(x))
            for x, norm, project in zip(
                (embedded, streams), self._norms, self._projections, strict=True
            )
        )
        return self._stack(streams.view(len(token), -1, self._hidden) + token[:, None], context)
