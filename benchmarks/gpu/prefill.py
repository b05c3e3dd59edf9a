"""Whole prefills against the card's GEMM rate."""

import statistics
from collections.abc import Iterator
from typing import Any

from benchmarks.gpu import card, runs
from benchmarks.gpu.model import random_engine
from benchmarks.gpu.workload import Figure, Workload


def prompt_flops(model: dict[str, Any], tokens: int) -> int:
    """Attention counts in its cheaper, expanded form: the absorbed one's extra isn't progress."""
    hidden, heads, rank = model["hidden_size"], model["num_attention_heads"], model["kv_lora_rank"]
    nope, rope, value = model["qk_nope_head_dim"], model["qk_rope_head_dim"], model["v_head_dim"]
    layers, dense_layers = model["num_hidden_layers"], model["first_k_dense_replace"]
    head = nope + rope + value
    projections = hidden * (heads * head + rank + rope) + rank * heads * (nope + value)
    active = model["num_experts_per_tok"] + model["n_shared_experts"]
    mixture = hidden * (3 * active * model["moe_intermediate_size"] + model["n_routed_experts"])
    dense = 3 * hidden * model["intermediate_size"]
    weights = layers * projections + dense_layers * dense + (layers - dense_layers) * mixture
    attention = layers * heads * head * tokens * (tokens + 1) // 2
    return 2 * (tokens * weights + attention + hidden * model["vocab_size"])


def measure(work: Workload) -> Iterator[Figure]:
    prompts, tokens = work.prompts, work.prompt_tokens
    with random_engine(work, prompts, tokens + 1) as engine:
        drivers = (runs.submit(engine, prompts, tokens, outputs=1) for _ in range(1 + work.rounds))
        seconds = statistics.median([runs.finish(driver)[0] for driver in drivers][1:]) / prompts
    rate = prompt_flops(work.model, tokens) / seconds
    limit = card.gemm_rate(work)
    basis = f"{rate / 1e12:,.0f} of a GEMM's {limit / 1e12:,.0f} TFLOP/s"
    basis += f"; {tokens / seconds:,.0f} tokens/s"
    yield Figure(f"Prefill, {prompts} prompts of {tokens:,} tokens", rate / limit, basis)
