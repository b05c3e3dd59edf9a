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
    # transformers 5 saves Kimi-K2.5's layers under the name of its tower's,
    (re.compile(r"^model\.blocks\."), "model.layers."),
    # and Kimi-Linear's dense MLP under the name of its mixtures.
    (re.compile(r"block_sparse_moe(?=\.(gate|up|down)_proj\.)"), "mlp"),
)
_STACK = re.compile(r"(?P<at>.*\.experts)\.(?P<matrices>gate_up|down)_proj(?P<suffix>_scale_inv)?")


def is_of_a_tower(key: str) -> bool:
    """Whether it belongs to what encodes images or sound, which Baton doesn't run."""
    return _TOWER.match(key) is not None


def plain_name(key: str) -> str:
    for pattern, replacement in _RENAMES:
        key = pattern.sub(replacement, key)
    return key


def stacked_names(name: str, experts: int) -> list[str]:
    """The matrices that a tensor of all experts holds, in order. For any other tensor, none."""
    if not (stack := _STACK.fullmatch(name)):
        return []
    return [
        f"{stack['at']}.{expert}.{matrix}_proj.weight{stack['suffix'] or ''}"
        for expert in range(experts)
        for matrix in stack["matrices"].split("_")
    ]
