"""Rewrite `tests/data/quantized` with the libraries of each format's maker.

`formats.py` could share a misreading with the loader. These checkpoints can't: each is exported by
its maker's library, and `logits.json` is from the weights that the same library reads back.

    pip install nvidia-modelopt==0.49.0 compressed-tensors==0.21.0 accelerate
    python -m tests.support.makers
"""

import copy
import json
import shutil
import tempfile
from pathlib import Path

import torch
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM

from tests.support.checkpoints import make_checkpoint

FOLDER = Path(__file__).parents[1] / "data" / "quantized"
TOKENS = [3, 11, 7, 2, 14, 9]


def modelopt(model, folder, recipe):
    import modelopt.torch.quantization as mtq
    from modelopt.torch.export import export_hf_checkpoint
    from modelopt.torch.export.quant_utils import from_quantized_weight
    from modelopt.torch.quantization.qtensor import NVFP4QTensor

    config = copy.deepcopy(getattr(mtq, recipe))
    config["quant_cfg"] += mtq.FP8_KV_CFG["quant_cfg"]
    mtq.quantize(model, config, lambda calibrated: calibrated(torch.tensor([TOKENS])))
    export_hf_checkpoint(model, export_dir=folder)
    saved, values = load_file(folder / "model.safetensors"), {}
    for name, codes in saved.items():
        if (scale := saved.get(f"{name}_scale")) is None:
            continue
        if codes.dtype == torch.uint8:
            shape = torch.Size([len(codes), 2 * codes.shape[1]])
            values[name] = NVFP4QTensor(shape, torch.float32, codes).dequantize(
                scale=scale, double_scale=saved[f"{name}_scale_2"], block_sizes={-1: 16}
            )
        else:
            values[name] = from_quantized_weight(codes, scale, "fp8", torch.float32)
    return values


def compressed_tensors(model, folder, preset, **changes):
    from compressed_tensors import ModelCompressor, quantization
    from compressed_tensors.quantization.lifecycle.forward import fake_quantize
    from compressed_tensors.quantization.utils import calculate_qparams, generate_gparam

    scheme = quantization.preset_name_to_scheme(preset, ["Linear"])
    scheme.weights = rules = scheme.weights.model_copy(update=changes)
    config = quantization.QuantizationConfig(config_groups={"group_0": scheme}, ignore=["lm_head"])
    quantization.apply_quantization_config(model, config)
    values = {}
    for name, layer in model.named_modules():
        if not hasattr(layer, "weight_scale"):
            continue
        weight, outer = layer.weight.float(), None
        if hasattr(layer, "weight_global_scale"):
            outer = layer.weight_global_scale.copy_(generate_gparam(weight.min(), weight.max()))
            layer.input_global_scale.fill_(1)
        rows, columns = layer.weight_scale.shape
        largest = weight.view(rows, len(weight) // rows, columns, -1).abs().amax((1, 3))
        layer.weight_scale.copy_(calculate_qparams(-largest, largest, rules, outer)[0])
        layer.weight.data = weight  # So that nothing is rounded to 16 bits on the way.
        scale = layer.weight_scale.float()
        values[f"{name}.weight"] = fake_quantize(weight, scale, None, rules, global_scale=outer)
    compressor = ModelCompressor.from_pretrained_model(model)
    compressor.compress_model(model)
    model.save_pretrained(folder)
    compressor.update_config(folder)
    return values


EXPORTS = dict(
    modelopt_nvfp4=lambda *at: modelopt(*at, "NVFP4_DEFAULT_CFG"),
    modelopt_fp8=lambda *at: modelopt(*at, "FP8_DEFAULT_CFG"),
    compressed_nvfp4=lambda *at: compressed_tensors(*at, "NVFP4"),
    compressed_fp8=lambda *at: compressed_tensors(*at, "FP8_DYNAMIC"),
    compressed_block_fp8=lambda *at: compressed_tensors(*at, "FP8_BLOCK", block_structure=[32, 32]),
    compressed_int4=lambda *at: compressed_tensors(*at, "W4A16", group_size=32),
)


@torch.no_grad()
def main():
    with tempfile.TemporaryDirectory() as source:
        sizes = dict(hidden_size=64, intermediate_size=64, head_dim=16, vocab_size=16)
        make_checkpoint("llama", Path(source), tokenizer=None, num_hidden_layers=1, **sizes)
        for name, export in EXPORTS.items():
            shutil.rmtree(folder := FOLDER / name, ignore_errors=True)
            values = export(AutoModelForCausalLM.from_pretrained(source), folder)
            twin = AutoModelForCausalLM.from_pretrained(source, dtype=torch.float32)
            assert len(values) == 7
            twin.load_state_dict(twin.state_dict() | values)
            logits = twin(torch.tensor([TOKENS])).logits[0].double().round(decimals=6)
            (folder / "logits.json").write_text(json.dumps(logits.tolist()) + "\n")
            (folder / "generation_config.json").unlink(missing_ok=True)


if __name__ == "__main__":
    main()
