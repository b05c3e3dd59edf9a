"""Rewrite a tiny checkpoint in a quantized format, beside a twin that has its values in fp32.

Scales are far apart, so that one on the wrong block or the wrong matrix shows.
"""

import json
import re
import shutil

import torch

from tests.support.checkpoints import edit_config, edit_tensors

E2M1 = torch.tensor([0, 0.5, 1, 1.5, 2, 3, 4, 6, -0.0, -0.5, -1, -1.5, -2, -3, -4, -6])
E4M3 = torch.float8_e4m3fn
# As published, the delta net's one-per-head projections stay as they are.
PROJECTION = r"(_proj(?!_(a|b|ba)\.)\w*|\.w[123])\.weight$"
_STACK = re.compile(r"(.*\.experts)\.(gate_up|down)_proj")


def _scales(weight, block, largest):
    """[rows, blocks], up to twice what each block needs."""
    needed = weight.unflatten(-1, (-1, block)).abs().amax(-1) / largest
    return needed * 2 ** torch.rand(needed.shape)


def _bytes(nibbles):
    return (nibbles[..., 0::2] + 16 * nibbles[..., 1::2]).to(torch.uint8)


def _e2m1(weight, scales):
    each = scales.repeat_interleave(weight.shape[-1] // scales.shape[-1], -1)
    codes = ((weight / each)[..., None] - E2M1).abs().argmin(-1)
    return _bytes(codes), E2M1[codes] * each


def _nvfp4(weight, outer=None):
    scales = _scales(weight, 16, 6)
    outer = torch.tensor(outer) if outer else scales.max() / 448 * 8 ** torch.rand(())
    inner = (scales / outer).to(E4M3)
    return inner, outer, *_e2m1(weight, inner.float() * outer)


def modelopt_nvfp4(weight, outer=None):
    inner, outer, codes, values = _nvfp4(weight, outer)
    parts = dict(weight=codes, weight_scale=inner, weight_scale_2=outer)
    return parts | dict(input_scale=torch.tensor(0.3)), values


def compressed_nvfp4(weight):
    inner, outer, codes, values = _nvfp4(weight)
    parts = dict(weight_packed=codes, weight_scale=inner, weight_global_scale=1 / outer[None])
    return parts | dict(input_global_scale=torch.tensor([3.0])), values


def modelopt_fp8(weight):
    scale = weight.abs().max() / 448 * 8 ** torch.rand(())
    codes = (weight / scale).to(E4M3)
    parts = dict(weight=codes, weight_scale=scale, input_scale=torch.tensor(0.3))
    return parts, codes.float() * scale


def compressed_fp8(weight):
    scales = (1.01 * _scales(weight, weight.shape[1], 448)).bfloat16()
    codes = (weight / scales).to(E4M3)
    return dict(weight=codes, weight_scale=scales), codes.float() * scales


def compressed_int4(weight):
    scales = _scales(weight, 32, 7).bfloat16()
    each = scales.repeat_interleave(32, -1)
    codes = (weight / each).round().clamp(-8, 7)
    packed, shape = _bytes(codes + 8).view(torch.int32), torch.tensor(weight.shape)
    return dict(weight_packed=packed, weight_scale=scales, weight_shape=shape), codes * each


def _compressed(**weights):
    groups = dict(group_0=dict(targets=["Linear"], weights=dict(symmetric=True, **weights)))
    return dict(quant_method="compressed-tensors", config_groups=groups, ignore=["lm_head"])


CONFIGS = dict(
    modelopt_nvfp4=dict(quant_method="modelopt", quant_algo="NVFP4", ignore=["lm_head"]),
    modelopt_fp8=dict(quant_method="modelopt", quant_algo="FP8", ignore=["lm_head"]),
    compressed_nvfp4=_compressed(type="float", num_bits=4, strategy="tensor_group", group_size=16),
    compressed_fp8=_compressed(type="float", num_bits=8, strategy="channel"),
    compressed_int4=_compressed(type="int", num_bits=4, strategy="group", group_size=32),
)
WRITERS = {
    writer.__name__: writer
    for writer in (modelopt_nvfp4, modelopt_fp8, compressed_nvfp4, compressed_fp8, compressed_int4)
}


def _expert_by_expert(shard):
    """The makers' libraries write a tensor for each matrix of each expert."""
    for name in list(shard):
        if stack := _STACK.fullmatch(name):
            matrices = stack[2].split("_")
            for number, expert in enumerate(shard.pop(name)):
                for matrix, weight in zip(matrices, expert.chunk(len(matrices)), strict=True):
                    shard[f"{stack[1]}.{number}.{matrix}_proj.weight"] = weight
    return shard


def _twin(folder, twin, quantize):
    """`quantize` edits a shard in place, and returns the values that it then holds."""
    values = {}

    def edit(shard):
        values.update(quantize(shard))
        return shard

    shutil.copytree(folder, twin)
    with torch.random.fork_rng():
        torch.manual_seed(0)
        edit_tensors(folder, edit)
    edit_tensors(twin, lambda shard: {name: values.get(name, old) for name, old in shard.items()})


def write_mixed(folder, twin, writers):
    """Each matrix gets the writer of the first pattern that its name matches. No config changes."""

    def quantize(shard):
        stacks = {name: shard[name].shape for name in shard if _STACK.fullmatch(name)}
        values = {}
        for name in list(_expert_by_expert(shard)):
            writer = next((writers[key] for key in writers if re.search(key, name)), None)
            values[name] = shard[name].float()
            if writer and not re.search("vis(ion|ual)", name):
                parts, values[name] = writer(shard.pop(name).float())
                shard |= {name.removesuffix("weight") + end: part for end, part in parts.items()}
        for name, shape in stacks.items():
            at, matrices = _STACK.fullmatch(name).groups()
            keys = [
                f"{at}.{n}.{m}_proj.weight" for n in range(shape[0]) for m in matrices.split("_")
            ]
            values[name] = torch.cat([values[key] for key in keys]).view(shape)
        return values

    _twin(folder, twin, quantize)


def write_format(folder, twin, name):
    if name == "mxfp4":
        _twin(folder, twin, _mxfp4)
        edit_config(folder, quantization_config=dict(quant_method="mxfp4"))
        return
    write_mixed(folder, twin, {PROJECTION: WRITERS[name]})
    if name == "modelopt_fp8":  # As in its older releases.
        own = dict(quantization=dict(quant_algo="FP8", exclude_modules=["lm_head"]))
        (folder / "hf_quant_config.json").write_text(json.dumps(own))
    else:
        edit_config(folder, quantization_config=CONFIGS[name])


def _mxfp4(shard):
    values = {}
    for name in [name for name in shard if _STACK.fullmatch(name)]:
        weight = shard.pop(name).float().mT
        exponents = _scales(weight, 32, 6).log2().round()
        codes, rounded = _e2m1(weight, 2**exponents)
        shard[f"{name}_blocks"] = codes.unflatten(-1, (-1, 16)).contiguous()
        shard[f"{name}_scales"] = (exponents + 127).to(torch.uint8).contiguous()
        values[name] = rounded.mT.contiguous()
    return values


def write_deepseek_v4(folder, twin):
    """As published: FP4 experts typed int8, FP8 blocks elsewhere, and e8m0 scales for both."""

    def quantize(shard):
        values = {}
        for name in [name for name in shard if re.search(r"(?<!compressor)\.w[qo123k]", name)]:
            weight = shard[name].float()
            if ".experts." in name:
                scales = 2 ** _scales(weight, 32, 6).log2().round()
                codes, values[name] = _e2m1(weight, scales)
                shard[name] = codes.view(torch.int8)
            else:
                rows, columns = (torch.arange(size) // 128 for size in weight.shape)
                scales = 2.0 ** torch.randint(-7, -3, (rows[-1] + 1, columns[-1] + 1))
                shard[name] = (weight / scales[rows[:, None], columns]).to(E4M3)
                values[name] = shard[name].float() * scales[rows[:, None], columns]
            shard[name.replace(".weight", ".scale")] = scales.to(torch.float8_e8m0fnu)
        return values

    _twin(folder, twin, quantize)
    fp8 = dict(quant_method="fp8", fmt="e4m3", scale_fmt="ue8m0", weight_block_size=[128, 128])
    edit_config(folder, quantization_config=fp8, expert_dtype="fp4")
