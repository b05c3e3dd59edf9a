"""Checkpoints with a multi-token prediction layer, and what transformers makes of that layer."""

import copy
import functools
import json

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, modeling_layers

from tests.support.checkpoints import FAMILIES, draw, edit_config, edit_tensors
from tests.support.models import tiny

HIDDEN = 128


@functools.cache
def with_mtp(family, damping=1.0, **changes):
    """A tiny checkpoint whose last layers have become its MTP layer.

    With `damping` below 1 the blocks add less to the stream, so the next token depends mostly on
    the last. The MTP layer passes that token's embedding through, and so is often right.
    """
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

    def convert(tensors):
        for old, new in names.items():
            tensors = {name.replace(old, new): tensor for name, tensor in tensors.items()}
        added = {f"{first}enorm": [HIDDEN], f"{first}hnorm": [HIDDEN], norm: [HIDDEN]}
        added[f"{first}eh_proj"] = [HIDDEN, 2 * HIDDEN]
        tensors |= {
            f"{name}.weight": draw("other", shape).bfloat16() for name, shape in added.items()
        }
        if damping < 1:
            for name in tensors:
                if name.endswith(("o_proj.weight", "out_proj.weight", "down_proj.weight")):
                    tensors[name] = tensors[name] * damping
            tensors[f"{first}enorm.weight"].fill_(1)
            tensors[f"{first}eh_proj.weight"] = 0.25 * torch.eye(HIDDEN, 2 * HIDDEN).bfloat16()
            tensors[f"{norm}.weight"] = tensors[f"{main_norm}.weight"]
        return tensors

    edit_tensors(folder, convert)
    edit_config(folder, num_hidden_layers=layers, num_nextn_predict_layers=1, **config)
    return folder


@functools.cache
def _reference(folder):
    model = AutoModelForCausalLM.from_pretrained(folder, dtype=torch.float32).eval()
    layers = model.config.num_hidden_layers
    if json.loads((folder / "config.json").read_text())["model_type"] == "nemotron_h":
        return model, _nemotron_layer(model, folder)
    # transformers looks for these weights at DeepSeek-V3's own depth.
    model._keys_to_ignore_on_load_unexpected = [rf"model\.layers\.{layers}\..*"]
    mtp = modeling_layers.MtpModel.from_pretrained(model).eval()

    def layer(tokens, hidden):
        positions = 1 + torch.arange(tokens.shape[1])[None]
        return mtp.forward_layer(0, hidden, positions, None, input_ids=tokens)

    return model, layer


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

    def block(*_):
        return lambda stream, **_: blocks(inputs_embeds=stream, use_cache=False).last_hidden_state

    config.rms_norm_eps = config.layer_norm_epsilon
    layer = modeling_layers.MtpLayer(config, block, type(blocks.norm_f), 0, use_post_norm=False)
    layer.load_state_dict(front)
    return lambda tokens, hidden: layer(blocks.embeddings(tokens), hidden, None, None, None, None)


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
