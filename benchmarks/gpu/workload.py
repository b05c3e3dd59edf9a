"""What every part shares: the model's shape, the sizes to run it at, and the form of a result."""

from dataclasses import dataclass
from typing import Any

import torch

PAGE_SIZE = 16
V2_LITE: dict[str, Any] = dict(
    model_type="deepseek_v2", torch_dtype="bfloat16", vocab_size=102_400, hidden_size=2048,
    num_hidden_layers=27, rms_norm_eps=1e-6, max_position_embeddings=163_840,
    num_attention_heads=16, kv_lora_rank=512, qk_nope_head_dim=128, qk_rope_head_dim=64,
    v_head_dim=128, first_k_dense_replace=1, intermediate_size=10_944, moe_intermediate_size=1408,
    n_routed_experts=64, n_shared_experts=2, num_experts_per_tok=6, routed_scaling_factor=1.0,
    rope_scaling=dict(
        type="yarn", factor=40, original_max_position_embeddings=4096, mscale=0.707,
        mscale_all_dim=0.707,
    ),
)  # fmt: skip


@dataclass(frozen=True, slots=True)
class Workload:
    model: dict[str, Any]
    """Its config.json."""
    device: torch.device
    rounds: int = 5
    calls: int = 10
    """In a round, of anything that is too short to time alone."""
    batches: tuple[int, ...] = (1, 2, 4, 8, 16, 32, 64, 128, 256)
    traced_batches: tuple[int, ...] = (1, 32, 256)
    decode_context: int = 1024
    decode_steps: int = 64
    mla_batch: int = 128
    long_context: int = 4096
    prompts: int = 16
    prompt_tokens: int = 2048
    token_budget: int = 8192
    copy_bytes: int = 2**31
    gemm_side: int = 8192


@dataclass(frozen=True, slots=True)
class Figure:
    name: str
    value: float
    basis: str
    """The measurements that it comes from."""
    target: float | None = None
    form: str = ".1%"
