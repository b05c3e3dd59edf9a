"""Quantized checkpoints, against `transformers` on the same values in fp32."""

import functools
import json
import math
import re
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import load_file
from transformers.integrations.mxfp4 import convert_moe_packed_tensors

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.kernels.quantized import Encoding
from baton.models import tensor_files
from baton.models.quantization import int8
from tests.baton.models.test_loader import MEASURE, PROMPT, refusal, run
from tests.baton.models.test_ranks import assert_exact_on, logits_on_each_rank
from tests.support import formats, makers
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint, quantize
from tests.support.engine import generate, make_engine
from tests.support.formats import CONFIGS, WRITERS, write_mixed
from tests.support.models import tiny, tiny_in_format
from tests.support.oracle import TOLERANCE, assert_exact, reference_logprobs

UP = "model.layers.1.mlp.up_proj.weight"
EXPERTS = "model.layers.1.mlp.experts"
EVERY_FORMAT = [*(("qwen3_moe", name) for name in WRITERS), ("gpt_oss", "mxfp4")]
SCALES = [
    ("llama", "modelopt_nvfp4", f"{UP}_scale"),
    ("llama", "modelopt_nvfp4", f"{UP}_scale_2"),
    ("llama", "modelopt_fp8", f"{UP}_scale"),
    ("llama", "compressed_nvfp4", f"{UP}_scale"),
    ("llama", "compressed_nvfp4", f"{UP}_global_scale"),
    ("llama", "compressed_fp8", f"{UP}_scale"),
    ("llama", "compressed_int4", f"{UP}_scale"),
    ("gpt_oss", "mxfp4", f"{EXPERTS}.down_proj_scales"),
]


@pytest.fixture
def copy_of(tmp_path):
    return lambda folder: shutil.copytree(folder, tmp_path / "copy")


@pytest.mark.parametrize(
    ("family", "name"),
    [
        *EVERY_FORMAT,
        ("deepseek_v3", "modelopt_nvfp4"),
        ("kimi_k25", "compressed_int4"),
        ("qwen3_5_moe", "modelopt_nvfp4"),
        ("gemma4", "compressed_nvfp4"),
        ("nemotron_h", "modelopt_fp8"),
    ],
)
def test_a_format_is_exact_on_one_rank_and_two(family, name):
    folder, twin = tiny_in_format(family, name)
    assert_exact(twin, PROMPT, *run(folder))
    assert_exact_on(2, folder, twin)


def test_gemmas_experts_may_be_under_moe(copy_of):
    source, twin = tiny_in_format("gemma4", "compressed_nvfp4")
    folder = copy_of(source)
    edit_tensors(folder, lambda s: {key.replace(".experts.", ".moe.experts."): s[key] for key in s})
    assert_exact_on(2, folder, twin)


def test_the_twin_is_far_from_the_model_that_it_rounds():
    folder, _ = tiny_in_format("qwen3_moe", "compressed_fp8")
    with pytest.raises(AssertionError, match="off by"):
        assert_exact(tiny("qwen3_moe"), PROMPT, *run(folder))


@pytest.mark.parametrize("name", makers.EXPORTS)
def test_a_checkpoint_from_its_makers_library(name):
    folder = makers.FOLDER / name
    expected = torch.tensor(json.loads((folder / "logits.json").read_text())).log_softmax(-1)
    prompts = [makers.TOKENS[: end + 1] for end in range(len(makers.TOKENS))]
    answers = generate(make_engine(folder), prompts, 1)
    for row, ((token,), (logprob,)) in zip(expected, answers, strict=True):
        assert token == row.argmax()
        assert logprob == pytest.approx(row[token].item(), abs=TOLERANCE)
    estimate = LoadPlan.read(folder, EngineConfig(), weights=False)
    assert estimate.precisions == LoadPlan.read(folder, EngineConfig()).precisions


def test_transformers_reads_mxfp4_as_the_tests_write_it():
    packed, wide = (
        load_file(at / "model.safetensors") for at in tiny_in_format("gpt_oss", "mxfp4")
    )
    name = f"{EXPERTS}.gate_up_proj"
    values = convert_moe_packed_tensors(packed[f"{name}_blocks"], packed[f"{name}_scales"])
    assert torch.equal(values.float(), wide[name])


def test_each_matrix_has_the_format_of_its_tensors_whatever_the_config_lists(copy_of, tmp_path):
    folder, twin = copy_of(tiny("qwen3_5_moe", vocab_size=1001)), tmp_path / "twin"
    writers = {
        r"in_proj_(qkv|z)\.weight|k_proj\.weight": formats.modelopt_fp8,
        r"q_proj\.weight|lm_head|experts\.\d": formats.modelopt_nvfp4,
        r"shared_expert\.up_proj": formats.compressed_fp8,
    }
    write_mixed(folder, twin, writers)
    edit_config(folder, quantization_config=CONFIGS["modelopt_nvfp4"])
    plan = LoadPlan.read(folder, EngineConfig())
    assert plan.identity()["weights' formats"] == "FP8, NVFP4, bfloat16, float32"
    assert plan.label("lm_head.weight") == "NVFP4"
    assert_exact(twin, PROMPT, *run(folder))
    assert_exact_on(2, folder, twin)


@pytest.mark.parametrize("algorithm", ["FP8_PB_WO", "FP8_BLOCK_SCALES", "NVFP4"])
def test_modelopt_may_hold_block_fp8_in_two_spellings_listed_or_not(algorithm, copy_of, tmp_path):
    folder, twin = copy_of(tiny("llama")), tmp_path / "twin"
    quantize(folder, twin)

    def respell(shard):
        for name in [name for name in shard if re.search(r"layers\.1\..*_scale_inv", name)]:
            shard[name.removesuffix("_inv")] = shard.pop(name)[:, None, :, None]
        return shard

    edit_tensors(folder, respell)
    mixed = dict(quant_algo="MIXED_PRECISION", quantized_layers={"mlp": {"quant_algo": algorithm}})
    edit_config(folder, quantization_config=mixed)
    assert LoadPlan.read(folder, EngineConfig()).label(UP) == "block FP8"
    assert_exact_on(2, folder, twin)


@pytest.mark.parametrize("ratio", [1.1, 10])
def test_an_experts_gate_and_up_keep_their_own_global_scales(ratio, copy_of, tmp_path):
    folder, twin = copy_of(tiny("qwen3_moe")), tmp_path / "twin"
    writers = {
        rf"experts\.\d+\.{name}_proj": functools.partial(formats.modelopt_nvfp4, outer=outer)
        for name, outer in dict(gate=0.001, up=0.001 * ratio).items()
    }
    write_mixed(folder, twin, writers)
    assert_exact(twin, PROMPT, *run(folder))


def test_a_layers_experts_in_unlike_formats_are_widened(copy_of, tmp_path):
    folder, twin = copy_of(tiny("qwen3_moe")), tmp_path / "twin"
    writers = {rf"{EXPERTS}\.2\.up": formats.modelopt_fp8, r"experts\.\d": formats.modelopt_nvfp4}
    write_mixed(folder, twin, writers)
    plan = LoadPlan.read(folder, EngineConfig())
    labels = [plan.label(f"{EXPERTS}.0.{name}_proj.weight") for name in ("gate", "down")]
    assert labels == ["bfloat16", "NVFP4"]
    assert_exact(twin, PROMPT, *run(folder))


@pytest.mark.parametrize(("name", "block"), [("modelopt_nvfp4", 16), ("compressed_int4", 32)])
def test_widths_of_three_blocks_agree_on_one_rank_and_two(name, block):
    """Two ranks divide the dense layer within a block, and the experts between them."""
    widths = dict(intermediate_size=3 * block, moe_intermediate_size=3 * block)
    folder, twin = tiny_in_format("deepseek_v3", name, **widths)
    assert_exact(twin, PROMPT, *run(folder))
    assert_exact_on(2, folder, twin)


def test_ranks_cannot_divide_a_byte():
    sizes = dict(num_attention_heads=16, num_key_value_heads=1, head_dim=16, intermediate_size=48)
    folder, _ = tiny_in_format("llama", "modelopt_nvfp4", **sizes)
    with pytest.raises(SetupError, match=r"down_proj\.weight has two weights in a byte"):
        logits_on_each_rank(folder, 16)


@pytest.mark.parametrize(("family", "name"), EVERY_FORMAT)
def test_a_rank_reads_only_its_share(family, name, monkeypatch):
    sizes = []
    preadv = tensor_files.os.preadv
    monkeypatch.setattr(tensor_files.os, "preadv", lambda *a: sizes.append(preadv(*a)) or sizes[-1])
    folder, _ = tiny_in_format(family, name)
    logits_on_each_rank(folder, 2)
    assert 0.9 < sum(sizes) / (folder / "model.safetensors").stat().st_size < 1.05


@pytest.mark.parametrize(("family", "name", "scale"), SCALES)
def test_a_bad_scale_stops_the_start_by_name(family, name, scale, copy_of):
    folder = copy_of(tiny_in_format(family, name)[0])
    good = load_file(folder / "model.safetensors")[scale].clone()
    bad = good.float()
    bad.view(-1)[-1] = 255 if good.dtype == torch.uint8 else math.nan
    edit_tensors(folder, lambda s: s | {scale: bad.to(good.dtype)})
    with pytest.raises(SetupError, match=f"{scale} gives a scale that isn't finite"):
        make_engine(folder)
    edit_tensors(folder, lambda s: s | {scale: torch.ones(3, 5).to(good.dtype)})
    assert f"{scale} has shape [3, 5], but" in refusal(folder)
    edit_tensors(folder, lambda s: {key: value for key, value in s.items() if key != scale})
    assert f"lacks {scale}," in refusal(folder)


def test_a_scale_that_divides_cannot_be_zero(copy_of):
    folder = copy_of(tiny_in_format("llama", "compressed_nvfp4")[0])
    edit_tensors(folder, lambda s: s | {f"{UP}_global_scale": torch.zeros(1)})
    with pytest.raises(SetupError, match="_global_scale gives a scale that isn't finite"):
        make_engine(folder)


@pytest.mark.parametrize(
    ("tensor", "reason"),
    [
        (f"{UP}_zero_point", "zero points"),
        (f"{UP}_g_idx", "reordered inputs"),
        (UP.replace("weight", "pre_quant_scale"), "scaled inputs"),
    ],
)
def test_a_tensor_that_would_change_the_weights_is_refused(tensor, reason, copy_of):
    folder = copy_of(tiny_in_format("llama", "compressed_int4")[0])
    edit_tensors(folder, lambda s: s | {tensor: torch.ones(4)})
    assert f"has {tensor}, but Baton reads no format with {reason}" in refusal(folder)


def int4(**changes):
    config = json.loads(json.dumps(CONFIGS["compressed_int4"]))
    config["config_groups"]["group_0"]["weights"] |= changes
    return config


@pytest.mark.parametrize(
    ("config", "message"),
    [
        (dict(quant_method="awq"), 'quant_method = "awq"'),
        (dict(load_in_4bit=True), "lacks quant_method"),
        (dict(quant_algo="W4A8_AWQ"), 'quant_algo = "W4A8_AWQ"'),
        (dict(quant_algo="NVFP4", pre_quant_scale=True), "pre_quant_scale = true"),
        (dict(quant_algo="MIXED_PRECISION", quantized_layers={"a": {"quant_algo": "X"}}), '"X"'),
        (int4(symmetric=False), "zero points"),
        (int4(actorder="group"), "reordered inputs"),
        (int4(num_bits=3), "num_bits = 3"),
        (int4(type="float"), "group_size = 32"),
        (int4() | dict(transform_config=dict(config_groups={})), "transform_config"),
        (int4() | dict(sparsity_config=dict(format="sparse-24-bitmask")), "sparse-24"),
        (int4() | dict(ignore=["re:("]), "bad regular expression"),
    ],
)
def test_what_a_config_asks_for_and_baton_lacks_is_named(config, message, copy_of):
    edit_config(folder := copy_of(tiny("llama")), quantization_config=config)
    assert message in refusal(folder)


def test_int8_and_an_fp8_cache_refuse_checkpoints_that_they_do_not_suit(copy_of):
    folder = copy_of(tiny_in_format("llama", "compressed_int4")[0])
    with pytest.raises(SetupError, match=r"for 16-bit checkpoints, but .*q_proj\.weight is INT4"):
        LoadPlan.read(folder, EngineConfig(quantization="int8"))
    edit_config(folder, quantization_config=int4() | dict(kv_cache_scheme=dict(type="int")))
    with pytest.raises(SetupError, match="cache scales are for INT8"):
        LoadPlan.read(folder, EngineConfig(kv_cache_dtype="fp8"))


def test_a_checkpoint_whose_cache_format_is_none_takes_an_fp8_cache(copy_of):
    folder = copy_of(tiny_in_format("llama", "modelopt_nvfp4")[0])
    edit_config(folder, quantization_config=dict(quant_algo="NVFP4", kv_cache_quant_algo="none"))
    assert LoadPlan.read(folder, EngineConfig(kv_cache_dtype="fp8")).spec.kv_dtype == formats.E4M3


@pytest.mark.parametrize("family", ["qwen3", "deepseek_v3", "gpt_oss", "granitemoehybrid"])
def test_int8_rounds_every_large_matrix_and_loses_what_rounding_must(family, copy_of):
    plan = LoadPlan.read(tiny(family), EngineConfig(quantization="int8"))
    wide = [name for name, (_, use) in plan.manifest.tensors.items() if use != "fp32"]
    wide = [name for name in wide if not isinstance(plan.precisions[name], Encoding)]
    assert all("kv_b_proj" in name for name in wide)

    def to_8_bits(name, weight):
        if weight.ndim == 1 or re.search(r"bias|conv1d|router|gate\.weight", name):
            return weight
        blocks = weight.float().split(32, -1)
        steps = [block.abs().amax(-1, keepdim=True) / 127 for block in blocks]
        return torch.cat([(b / s).round() * s for b, s in zip(blocks, steps, strict=True)], -1)

    twin = copy_of(tiny(family))
    edit_tensors(twin, lambda shard: {name: to_8_bits(name, shard[name]) for name in shard})
    prompts = [PROMPT[:end] for end in range(1, len(PROMPT))]
    answers = generate(make_engine(tiny(family), quantization="int8"), prompts, 1)
    chosen = range(len(prompts)), [token for (token,), _ in answers]
    exact, rounded = (
        reference_logprobs(folder, PROMPT[:1], PROMPT[1:])[chosen]
        for folder in (tiny(family), twin)
    )
    ours = torch.tensor([logprob for _, (logprob,) in answers])
    # Rounding the inputs too makes the error 1.4 times as large.
    assert TOLERANCE < (ours - exact).abs().median() < 2.5 * (rounded - exact).abs().median()


def test_int8_rounds_a_ranks_share_as_it_does_the_whole():
    weight = torch.randn(20, 128) * torch.logspace(-1, 1, 128)
    assert torch.equal(int8.quantize(weight).widen()[:, :64], int8.quantize(weight[:, :64]).widen())


def test_format_and_cache_type_are_part_of_the_identity():
    configs = [{}, dict(quantization="int8"), dict(kv_cache_dtype="fp8")]
    found = [LoadPlan.read(tiny("llama"), EngineConfig(**each)).identity() for each in configs]
    assert len(set(map(json.dumps, found))) == 3
    spelled = LoadPlan.read(tiny("llama"), EngineConfig(kv_cache_dtype="fp8_e4m3"))
    assert spelled.identity() == found[-1]


def test_weights_stay_packed_and_loading_widens_none(tmp_path):
    sizes = dict(hidden_size=512, moe_intermediate_size=512, num_experts=48, vocab_size=1000)
    make_checkpoint("qwen3_moe", folder := tmp_path / "large", tokenizer=None, **sizes)

    def random_nvfp4(weight):
        rows, columns = weight.shape
        codes = torch.randint(256, (rows, columns // 2), dtype=torch.uint8)
        scales = torch.ones(rows, columns // 16).to(formats.E4M3)
        return dict(weight=codes, weight_scale=scales, weight_scale_2=torch.tensor(0.01)), weight

    write_mixed(folder, tmp_path / "twin", {formats.PROJECTION: random_nvfp4})
    small, _ = tiny_in_format("qwen3_moe", "modelopt_nvfp4")
    peak, kept = map(
        int, subprocess.check_output([sys.executable, "-c", MEASURE, small, folder]).split()
    )
    on_disk = (folder / "model.safetensors").stat().st_size
    assert 0.9 * on_disk < kept <= peak < 1.25 * on_disk
    assert kept < 1.1 * on_disk
    assert LoadPlan.read(folder, EngineConfig()).weight_bytes == pytest.approx(on_disk, rel=0.03)
