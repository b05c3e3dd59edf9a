"""The sparse-attention families with an MTP layer, which transformers doesn't load.

The layer is a one-layer model of the same family, which transformers does run. The code here only
feeds that model as each maker's MTP layer is fed.
"""

import functools
import re

import torch
from safetensors.torch import load_file

from tests.support.checkpoints import draw, edit_config, edit_tensors
from tests.support.models import tiny
from tests.support.oracle import model_class

HIDDEN = 128
_ONE_LAYER = {
    "deepseek_v32": dict(first_k_dense_replace=0),
    "glm_moe_dsa": dict(first_k_dense_replace=0, indexer_types=("full",)),
    "glm5_next": dict(layer_types=("indexed_attention",), mlp_layer_types=("sparse",)),
    "deepseek_v4": dict(num_hash_layers=0),
}


def _one_layer(family):
    return tiny(family, seed=1, num_hidden_layers=1, **_ONE_LAYER[family])


@functools.cache
def with_sparse_mtp(family):
    folder = tiny.__wrapped__(family)
    own = load_file(_one_layer(family) / "model.safetensors")
    if family == "deepseek_v4":
        at, names = "mtp.0.", {r"^layers\.0\.": "", r"^(?=norm\.|hc_head)": ""}
        front = dict(enorm=[HIDDEN], hnorm=[HIDDEN], e_proj=[HIDDEN] * 2, h_proj=[HIDDEN] * 2)
    else:
        at, names = (
            "model.layers.3.",
            {r".*layers\.0\.(?!hc_)": "", r".*model\.norm": "shared_head.norm"},
        )
        front = dict(enorm=[HIDDEN], hnorm=[HIDDEN], eh_proj=[HIDDEN, 2 * HIDDEN])
    added = {f"{at}{name}.weight": draw("other", shape) for name, shape in front.items()}
    for name, tensor in own.items():
        for pattern, replacement in names.items():
            if re.match(pattern, name):
                added[at + re.sub(pattern, replacement, name, count=1)] = tensor
    edit_tensors(folder, lambda tensors: tensors | added)
    edit_config(folder, num_nextn_predict_layers=1)
    return folder


def _plain_residual(streams):
    """In place of a hyper-connection: every stream stays a copy of one."""
    count = streams.shape[2]
    return torch.ones(count), torch.eye(count), streams[:, :, 0]


def _text_model(folder):
    model = model_class(folder).from_pretrained(folder, dtype=torch.float32).eval()
    return model.get_decoder(), model.lm_head


@torch.no_grad()
def sparse_draft_logits(family, tokens, drafts):
    """[drafts, vocabulary], for the tokens after these. Each draft is the likeliest of the last."""
    folder = with_sparse_mtp(family)
    (main, head), (layer, _) = _text_model(folder), _text_model(_one_layer(family))
    weights = {
        name.split(".")[-2]: tensor
        for name, tensor in load_file(folder / "model.safetensors").items()
        if re.search(r"\.([eh]norm|(e|h|eh)_proj)\.", name)
    }

    def normed(name, x):
        return torch.rms_norm(x, [HIDDEN], weights[name], main.config.rms_norm_eps)

    seen = {}
    if family == "glm5_next":
        layer.layers[0].attn_hc.forward = layer.layers[0].ffn_hc.forward = _plain_residual
    if family == "deepseek_v4":
        for model in (main, layer):
            model.hc_head.register_forward_pre_hook(lambda _, inputs: seen.update(out=inputs[0]))
        layer.layers[0].register_forward_pre_hook(lambda *_: (seen["in"],))

    def run(model, **inputs):
        result = model(**inputs, use_cache=False).last_hidden_state
        return result, seen.get("out", result)

    _, hidden = run(main, input_ids=torch.tensor([tokens[:-1]]))
    following, logits = list(tokens[1:]), []
    for _ in range(drafts):
        token = normed("enorm", main.embed_tokens(torch.tensor([following])))
        state = normed("hnorm", hidden)
        if family == "deepseek_v4":
            seen["in"] = (token @ weights["e_proj"].T)[:, :, None] + state @ weights["h_proj"].T
        else:
            token = torch.cat([token, state], dim=-1) @ weights["eh_proj"].T
        result, carried = run(layer, inputs_embeds=token)
        logits.append(head(result)[0, -1])
        following.append(int(logits[-1].argmax()))
        hidden = torch.cat([hidden, carried[:, -1:]], dim=1)
    return torch.stack(logits)
