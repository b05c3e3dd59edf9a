"""Checkpoints with scales for an FP8 cache, and `transformers` with such a cache."""

import functools
import re
import shutil

import torch
from transformers import AutoModelForCausalLM, DynamicCache

from tests.support.checkpoints import edit_tensors

E4M3 = torch.float8_e4m3fn
_OUT = re.compile(r"(?P<prefix>.*\.(?P<layer>\d+)\.\w+\.)o_proj\.weight")


def rounded(x, scale):
    return (x / scale).clamp(-448, 448).to(E4M3).float() * scale


def every_rounding():
    """fp32 values: each e4m3, each tie and its neighbours, and some that are too large."""
    exact = torch.arange(256, dtype=torch.uint8).view(E4M3).float()
    ties = exact / 2 + exact.roll(1) / 2
    large = torch.tensor([449, 463, 464, 465, 480, 1e6, 3e38, torch.inf]).repeat(8)
    near = ties.nextafter(exact), ties.nextafter(exact.roll(1))
    return torch.cat([exact, ties, *near, large, -large])


def scales_of(layer):
    """They differ between layers, and between keys and values."""
    return 0.03 * (1 + layer), 0.05 / (1 + layer)


def with_scales(source, folder, scales=scales_of, names=("k_scale", "v_scale")):
    """A copy whose attention layers each have `scales(layer)`."""

    def add(tensors):
        return tensors | {
            match["prefix"] + name: torch.as_tensor(scale)
            for match in filter(None, map(_OUT.fullmatch, tensors))
            for name, scale in zip(names, scales(int(match["layer"])), strict=False)
        }

    edit_tensors(shutil.copytree(source, folder), add)
    return folder


class _RoundingCache(DynamicCache):
    """In MLA, its keys are the latents and its values the rotary keys. One scale serves both."""

    def __init__(self, config, scales):
        super().__init__(config=config)
        self._latent, self._scales = hasattr(config, "kv_lora_rank"), scales

    def update(self, keys, values, layer, *args, **kwargs):
        scales = [max(self._scales(layer))] * 2 if self._latent else self._scales(layer)
        return super().update(*map(rounded, (keys, values), scales), layer, *args, **kwargs)


_load = functools.lru_cache(maxsize=1)(AutoModelForCausalLM.from_pretrained)


@torch.no_grad()
def oracle_logprobs(folder, prompt, output, scales=scales_of):
    """Of each output token, from a checkpoint that has no scales of its own."""
    model = _load(folder, dtype=torch.float32)
    tokens = torch.tensor([[*prompt, *output[:-1]]])
    logits = model(tokens, cache=_RoundingCache(model.config, scales)).logits[0, -len(output) :]
    return logits.log_softmax(-1)[range(len(output)), output]
