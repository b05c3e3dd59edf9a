import json
import re
import subprocess
from pathlib import Path

import pytest
from safetensors.torch import load_file

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.settings import Settings
from deploy.cli.dry_run import report
from tests.support.checkpoints import WRAPPERS
from tests.support.engine import make_engine
from tests.support.models import tiny
from tests.support.service import BATON


@pytest.fixture
def config_only(tmp_path):
    def config_only(family, **changes):
        config = json.loads((tiny(family) / "config.json").read_text())
        (tmp_path / "config.json").write_text(json.dumps(config | changes))
        return str(tmp_path)

    return config_only


def rows(text):
    return dict(re.split(r"  +", line, maxsplit=1) for line in text.splitlines())


def test_the_figures_are_those_of_the_loaded_model(config_only):
    limits = dict(num_blocks=40, num_state_slots=5, block_size=8, dtype="float32")
    found = rows(report(Settings(model=config_only("kimi_linear"), device="cpu", **limits)))
    tensors = load_file(tiny("kimi_linear") / "model.safetensors").values()
    assert found["Parameters"] == f"{sum(tensor.numel() for tensor in tensors):,}"
    # One MLA layer's latent; three KDA layers of 4 heads, with their q, k and v windows.
    config = json.loads((tiny("kimi_linear") / "config.json").read_text())
    token = 4 * (config["kv_lora_rank"] + config["qk_rope_head_dim"])
    state = 4 * 3 * 4 * (128 * 128 + 3 * 128 * 3)
    assert found["KV per token"].startswith(f"{token:,} bytes")
    assert found["State per request"].startswith(f"{state:,} bytes")
    assert found["Hand-off at 32k tokens"] == f"{(32768 * token + state) / 2**20:.1f} MiB"
    longest = make_engine(tiny("kimi_linear"), max_model_len=None, **limits).sizes.max_model_len
    pools = rf"40 pages .* and 5 state slots .* up to {longest} tokens"
    assert re.fullmatch(pools, found["Pools of a decode worker"])
    assert found["Fits this machine's memory"] == "yes"


@pytest.mark.parametrize("family", WRAPPERS)
def test_a_multimodal_model_counts_without_its_tower(family, config_only):
    found = rows(report(Settings(model=config_only(family), device="cpu")))
    tensors = load_file(tiny(family) / "model.safetensors")
    text = [tensor for name, tensor in tensors.items() if re.search("language_model|lm_head", name)]
    assert len(text) < len(tensors)
    assert found["Parameters"] == f"{sum(tensor.numel() for tensor in text):,}"
    assert found["Model"].endswith(f"({family})")


@pytest.mark.parametrize(
    ("family", "published", "sizes"),
    [
        ("qwen2", 7_615_616_512, dict(
            vocab_size=152064, hidden_size=3584, intermediate_size=18944, num_hidden_layers=28,
            num_attention_heads=28, num_key_value_heads=4)),
        ("qwen3_moe", 30_532_122_624, dict(
            vocab_size=151936, hidden_size=2048, moe_intermediate_size=768, num_hidden_layers=48,
            num_attention_heads=32, num_key_value_heads=4, num_experts=128)),
        ("gpt_oss", 20_914_757_184, dict(
            vocab_size=201088, hidden_size=2880, intermediate_size=2880, num_hidden_layers=24,
            num_attention_heads=64, num_key_value_heads=8, num_local_experts=32, layer_types=None)),
    ],
)  # fmt: skip
def test_a_published_model_has_its_published_count(family, published, sizes, config_only):
    found = rows(report(Settings(model=config_only(family, **sizes), device="cpu")))
    assert found["Parameters"] == f"{published:,}"


def test_window_layers_count_by_their_window(config_only):
    model = config_only("gpt_oss", sliding_window=128)
    found = rows(report(Settings(model=model, device="cpu", dtype="float32")))
    layer = 4 * 2 * 2 * 64  # Keys and values of two heads. One layer is full, and two slide.
    assert found["KV per token"].startswith(f"{layer:,} bytes")
    assert found["Window KV per token"].startswith(f"{2 * layer:,} bytes")
    # The last page, and the window before its first token.
    assert found["Hand-off at 1k tokens"] == f"{(1024 + 2 * (16 + 128)) * layer / 2**20:.1f} MiB"


def test_weights_that_an_fp8_config_leaves_out_count_as_16_bits(config_only):
    def weight_bytes(*modules):
        fp8 = dict(quant_method="fp8", fmt="float8_e4m3fn", weight_block_size=[128, 128])
        model = config_only(
            "qwen3_5", quantization_config=fp8 | {"modules_to_not_convert": modules}
        )
        return LoadPlan.read(Path(model), EngineConfig(gpu=0), weights=False).weight_bytes

    more = weight_bytes("model.language_model.layers.0.mlp.up_proj") - weight_bytes()
    assert more == 256 * (128 * (2 - 1) - 4 - 4)


def test_each_format_has_its_packed_bytes_and_its_kernel(config_only, tmp_path):
    sizes = dict(hidden_size=1024, moe_intermediate_size=1024, num_experts=64, num_hidden_layers=1)
    model = config_only("qwen3_moe", **sizes)
    layers = {"mlp.experts": "NVFP4", "lm_head": "NVFP4", "self_attn": "FP8"}
    layers = {name: dict(quant_algo=algorithm) for name, algorithm in layers.items()}
    own = dict(quantization=dict(quant_algo="MIXED_PRECISION", quantized_layers=layers))
    (tmp_path / "hf_quant_config.json").write_text(json.dumps(own))
    found = rows(report(Settings(model=model), "80GiB"))
    row = 1024 // 2 + 1024 // 16 + 4
    assert found["Experts in NVFP4"].startswith(
        f"{64 * 3 * 1024 * row / 2**20:.1f} MiB, Triton; on B"
    )
    assert "Triton; on Blackwell, FlashInfer" in found["Dense layers in NVFP4"]
    assert found["Dense layers in FP8"].endswith(", Triton")
    found = rows(report(Settings(model=model, device="cpu")))
    assert found["Experts in NVFP4"].endswith("unpacked in registers")


def test_two_ranks_hold_half_of_the_experts_each(config_only):
    model = Path(config_only("qwen3_moe", num_experts=384))
    plan = LoadPlan.read(model, EngineConfig(ranks=2), weights=False)
    assert sum("layers.1.mlp.experts" in name for name in plan.shard.tensors) == 3 * 192


def test_a_model_that_does_not_fit_is_an_answer(config_only):
    command = [BATON, "serve", config_only("llama", vocab_size=10**12), "--device", "cpu"]
    found = rows(subprocess.check_output([*command, "--dry-run"], text=True))
    assert found["Fits this machine's memory"].startswith("no: the weights take")
    assert found["State per request"] == "none"


def test_a_model_that_cannot_be_served_is_an_error(config_only):
    with pytest.raises(SetupError, match="abacus"):
        report(Settings(model=config_only("llama", model_type="abacus")))


def test_each_role_has_its_own_share_of_a_supposed_gpu(config_only):
    model = config_only("llama", vocab_size=10**7, num_attention_heads=4, num_key_value_heads=2)
    found = rows(report(Settings(model=model, decode_tp=2, num_blocks=4096), "141GB"))

    def size(row):
        number, unit = re.search(r"([\d,.]+) ([KMG])iB", found[row]).groups()
        return float(number.replace(",", "")) * 1024 ** "KMG".index(unit)

    for row in ("Weights", "Pools"):
        half = size(f"{row} of a prefill worker") / 2
        assert size(f"{row} of a decode rank") == pytest.approx(half, rel=0.1)
    assert found["Fits 3 GPUs of 131.3 GiB"] == "yes"
    found = rows(report(Settings(model=model, tensor_parallel_size=2), "1.5GiB"))
    assert "on each of 2 ranks, but a rank can have 0 B" in found["Fits 4 GPUs of 1.5 GiB"]


@pytest.mark.parametrize("size", ["", "80", "0GB", "-1GB", "lots", "1e999GB"])
def test_a_gpu_memory_that_is_no_size_is_an_error(size):
    with pytest.raises(SetupError, match="--gpu-memory: give a size"):
        report(Settings(model="any"), size)
