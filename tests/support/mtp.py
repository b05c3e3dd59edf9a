"""Checkpoints with a multi-token prediction layer, and what transformers makes of that layer."""

import copy
import functools
import re

import torch
from safetensors.torch import load_file
from transformers import modeling_layers

from tests.support.checkpoints import EVERY_FAMILY, FAMILIES, FULL, draw, edit_config, edit_tensors
from tests.support.models import tiny
from tests.support.oracle import model_class

HIDDEN = 128


@functools.cache
def with_mtp(family, damping=1.0, **changes):
    """A tiny checkpoint whose last layers have become its MTP layer.

    With `damping` below 1 the blocks add less to the stream, so the next token depends mostly on
    the last. The MTP layer passes that token's embedding through, and so is often right.
    """
    if family.startswith("qwen"):
        return _qwen_with_mtp(family, damping, changes)
    deeper = dict(num_hidden_layers=FAMILIES[family]["num_hidden_layers"]) | changes
    layers = deeper["num_hidden_layers"]
    if family == "nemotron_h":
        pattern = changes.get(
            "hybrid_override_pattern", FAMILIES[family]["hybrid_override_pattern"]
        )
        deeper |= dict(hybrid_override_pattern=pattern + "*E", num_hidden_layers=layers + 2)
        names = {f"backbone.layers.{layers + n}.": f"mtp.layers.{n}." for n in range(2)}
        first, norm, main_norm = "mtp.layers.0.", "mtp.layers.1.final_layernorm", "backbone.norm_f"
        config = dict(hybrid_override_pattern=pattern, mtp_hybrid_override_pattern="*E")
    else:
        deeper |= dict(num_hidden_layers=layers + 1)
        names = {}
        first = f"model.layers.{layers}."
        main_norm = "model.norm"
        config = {}
        norm = f"{first}shared_head.norm"
    folder = tiny.__wrapped__(family, **deeper)
    hidden = changes.get("hidden_size", HIDDEN)

    def convert(tensors):
        for old, new in names.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        added = {f"{first}enorm": [hidden], f"{first}hnorm": [hidden], norm: [hidden]}
        added[f"{first}eh_proj"] = [hidden, 2 * hidden]
        tensors |= {
            f"{name}.weight": draw("other", shape).bfloat16() for name, shape in added.items()
        }
        if damping < 1:
            _damp(tensors, damping)
            tensors[f"{first}enorm.weight"].fill_(1)
            tensors[f"{first}eh_proj.weight"] = 0.25 * torch.eye(hidden, 2 * hidden).bfloat16()
            tensors[f"{norm}.weight"] = tensors[f"{main_norm}.weight"]
        return tensors

    edit_tensors(folder, convert)
    edit_config(folder, num_hidden_layers=layers, num_nextn_predict_layers=1, **config)
    return folder


def _damp(tensors, damping):
    for name in tensors:
        if name.removesuffix(".weight").endswith(("o_proj", "out_proj", "down_proj")):
            tensors[name] = tensors[name] * damping


def _qwen_with_mtp(family, damping, changes):
    types = EVERY_FAMILY["qwen3_5"]["layer_types"]
    deeper = dict(layer_types=[*types, FULL], num_hidden_layers=len(types) + 1)
    folder = tiny.__wrapped__(family, **changes | deeper)

    def convert(tensors):
        last = rf"model\.(language_model\.)?layers\.{len(types)}\."
        tensors = {re.sub(last, "mtp.layers.0.", name): value for name, value in tensors.items()}
        for name in ("pre_fc_norm_embedding", "pre_fc_norm_hidden", "norm"):
            tensors[f"mtp.{name}.weight"] = (draw("other", [HIDDEN]) - 1).bfloat16()
        tensors["mtp.fc.weight"] = draw("other", [HIDDEN, 2 * HIDDEN]).bfloat16()
        if damping < 1:
            _damp(tensors, damping)
            (main_norm,) = (name for name in tensors if name.endswith("model.norm.weight"))
            tensors["mtp.pre_fc_norm_embedding.weight"].fill_(0)
            tensors["mtp.fc.weight"] = 0.25 * torch.eye(HIDDEN, 2 * HIDDEN).bfloat16()
            tensors["mtp.norm.weight"] = tensors[main_norm]
        return tensors

    edit_tensors(folder, convert)
    edit_config(folder, layer_types=types, num_hidden_layers=len(types))
    if family != "qwen3_next":  # Its config doesn't mention the layer.
        edit_config(folder, mtp_num_hidden_layers=1)
    return folder


@functools.cache
def _reference(folder):
    model = model_class(folder).from_pretrained(folder, dtype=torch.float32).eval()
    if model.config.model_type == "nemotron_h":
        return model, _nemotron_layer(model, folder)
    if model.config.model_type.startswith("qwen"):
        return model, _qwen_layer(model, folder)
    layers = model.config.num_hidden_layers
    # transformers looks for these weights at DeepSeek-V3's own depth.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{layers}\..*"]
    mtp = modeling_layers.MtpModel.from_pretrained(model).eval()

    def layer(tokens, hidden):
        positions = 1 + torch.arange(tokens.shape[1])[None]
        return mtp.forward_layer(0, hidden, positions, None, input_ids=tokens)

    return model, layer


def _qwen_layer(model, folder):
    """transformers skips these weights, so this is its MtpLayer around a one-layer Qwen."""
    tensors = load_file(folder / "model.safetensors")
    weights = {name[4:]: value for name, value in tensors.items() if name.startswith("mtp.")}
    names = dict(enorm="pre_fc_norm_embedding", hnorm="pre_fc_norm_hidden", eh_proj="fc")
    front = {f"{theirs}.weight": weights.pop(f"{own}.weight") for theirs, own in names.items()}
    weights["embed_tokens.weight"] = model.get_input_embeddings().weight
    config = copy.deepcopy(model.config.get_text_config())
    config.layer_types, config.num_hidden_layers = [FULL], 1
    blocks = type(model.get_decoder()).from_pretrained(
        None, config=config, state_dict=weights, dtype=torch.float32
    )
    return _mtp_around(blocks, type(blocks.norm), front)


def _mtp_around(blocks, norm_class, front):
    def block(*_):
        return lambda stream, **_: blocks(inputs_embeds=stream, use_cache=False).last_hidden_state

    layer = modeling_layers.MtpLayer(blocks.config, block, norm_class, 0, use_post_norm=False)
    layer.load_state_dict(front)
    embed = blocks.get_input_embeddings()
    return lambda tokens, hidden: layer(embed(tokens), hidden, None, None, None, None)


def _nemotron_layer(model, folder):
    """MtpModel doesn't take Nemotron, so this is its MtpLayer around Nemotron's own blocks."""
    tensors = load_file(folder / "model.safetensors")
    config = copy.deepcopy(model.config)
    config.layers_block_type = config.mtp_layers_block_type
    blocks = type(model.base_model)(config).float().eval()
    weights = {name[4:]: value for name, value in tensors.items() if name.startswith("mtp.")}
    for part in ("up_proj", "down_proj"):
        experts = [
            f"layers.1.mixer.experts.{n}.{part}.weight" for n in range(config.n_routed_experts)
        ]
        weights[f"layers.1.mixer.experts.{part}"] = torch.stack([weights.pop(n) for n in experts])
    front = {
        f"{n}.weight": weights.pop(f"layers.0.{n}.weight") for n in ("enorm", "hnorm", "eh_proj")
    }
    weights["norm_f.weight"] = weights.pop("layers.1.final_layernorm.weight")
    blocks.load_state_dict(weights | {"embeddings.weight": tensors["backbone.embeddings.weight"]})
    blocks.config.rms_norm_eps = config.layer_norm_epsilon
    return _mtp_around(blocks, type(blocks.norm_f), front)


@torch.no_grad()
def reference_draft_logits(folder, tokens, drafts):
    """[drafts, vocabulary], for the tokens after these. Each draft is the likeliest of the last."""
    model, layer = _reference(folder)
    hidden = model.base_model(torch.tensor([tokens[:-1]]), use_cache=False).last_hidden_state
    following = list(tokens[1:])
    logits = []
    for _ in range(drafts):
        result = layer(torch.tensor([following]), hidden)[:, -1:]
        logits.append(model.lm_head(result)[0, 0])
        following.append(int(logits[-1].argmax()))
        hidden = torch.cat([hidden, result], dim=1)
    return torch.stack(logits)
