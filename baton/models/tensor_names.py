"""Checkpoints name the same tensor in several ways. A family asks for it by one of them."""

import re

_TOWER = re.compile(
    r"(model\.)?(visual|vision_(tower|adapter|projection)|audio_tower|embed_(vision|audio)"
    r"|mm_projector)\."
)
_RENAMES = (
    # A multimodal wrapper has its text model one level down.
    (re.compile(r"^model\.language_model\."), "model."),
    (re.compile(r"^language_model\."), ""),
    # Some quantized releases of Gemma 4 have its experts there too.
    (re.compile(r"(?<=\d)\.moe(?=\.experts\.\d)"), ""),
    # transformers 5 saves Kimi-K2.5's layers under the name of its tower's,
    (re.compile(r"^model\.blocks\."), "model.layers."),
    # and Kimi-Linear's dense MLP under the name of its mixtures.
    (re.compile(r"block_sparse_moe(?=\.(gate|up|down)_proj\.)"), "mlp"),
    # DeepSeek-V4 is published under the names of its maker's own code.
    (re.compile(r"^(?=layers\.|norm\.|hc_head_)"), "model."),
    (re.compile(r"^(model\.)?embed\."), "model.embed_tokens."),
    (re.compile(r"^head\."), "lm_head."),
    (re.compile(r"(\.(w[123]|w[qo]_[ab]|wkv|wgate|[eh]_proj))\.scale$"), r"\1.weight_scale_inv"),
    (re.compile(r"\.ffn\.gate\.bias$"), ".ffn.gate.e_score_correction_bias"),
    # transformers 5 saves two of its parts under other names.
    (re.compile(r"\.attn\.norm\."), ".attn.kv_norm."),
    (re.compile(r"\.hc_head\.hc_"), ".hc_head_"),
)
_STACK = re.compile(r"(?P<at>.*\.experts)\.(?P<matrices>gate_up|down)_proj(?P<suffix>_scale_inv)?")


_CACHE_SCALES = (
    "{0}_scale", "{0}_proj.{0}_scale", "qkv_proj.{0}_scale", "attn.{0}_scale",
    "{0}_proj.output_scale", "{0}_cache.scale", "kv_scale",
)  # fmt: skip
KEY_SCALES, VALUE_SCALES = ([name.format(part) for name in _CACHE_SCALES] for part in "kv")
"""What an attention layer's scales for an FP8 cache may be called."""
_ACTIVATION_SCALE = re.compile(
    r"\.((input|input_global|output|activation|prob|q|k|v|kv)_|(q|k_cache|v_cache)\.)scale$"
)


def is_activation_scale(name: str) -> bool:
    """Whether it is for rounding what passes between layers, not for reading a weight."""
    return _ACTIVATION_SCALE.search(name) is not None


def is_of_a_tower(key: str) -> bool:
    """Whether it belongs to what encodes images or sound, which Baton doesn't run."""
    return _TOWER.match(key) is not None


def plain_name(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = pattern.sub(replacement, key)
    return key


def published_names(name: str) -> list[str]:
    """What a config may call it, with a multimodal wrapper or without."""
    return [name, f"language_model.{name}", re.sub(r"^model\.", "model.language_model.", name)]


def stacked_names(name: str, experts: int) -> list[str]:
    """The matrices that a tensor of all experts holds, in order. For any other tensor, none."""
    if not (stack := _STACK.fullmatch(name)):
        return []
    return [
        f"{stack['at']}.{expert}.{matrix}_proj.weight{stack['suffix'] or ''}"
        for expert in range(experts)
        for matrix in stack["matrices"].split("_")
    ]
