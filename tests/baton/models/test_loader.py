"""Checkpoints as they are published, and as they go wrong."""

import json
import logging
import shutil
import subprocess
import sys

import pytest
import torch

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.model_config import ModelConfig
from baton.models import loader
from tests.support.checkpoints import edit_config, edit_tensors, make_checkpoint, quantize
from tests.support.engine import generate, make_engine
from tests.support.models import tiny
from tests.support.oracle import assert_exact, random_prompt

UP = "model.layers.1.mlp.up_proj.weight"
PROMPT = random_prompt(30)


@pytest.fixture
def copy_of(tmp_path):
    return lambda family, **options: shutil.copytree(tiny(family, **options), tmp_path / family)


def run(folder, **changes):
    return generate(make_engine(folder, **changes), [PROMPT], 5)[0]


def refusal(folder):
    with pytest.raises(SetupError) as caught:
        LoadPlan.read(folder, EngineConfig())
    assert "\n" not in str(caught.value)
    return str(caught.value)


@pytest.mark.parametrize(
    ("family", "sharded", "block"),
    [
        ("deepseek_v3", False, (128, 128)),
        ("deepseek_v3", True, (48, 80)),
        ("qwen3", True, (128, 128)),
        ("minimax_m2", False, (128, 128)),
        ("qwen3_5", True, (48, 80)),
        ("qwen3_next", False, (48, 80)),
        ("qwen3_5_moe", False, (32, 80)),
        ("gpt_oss", False, (32, 80)),
    ],
)
def test_fp8_equals_the_same_weights_widened(family, sharded, block, copy_of, tmp_path):
    folder = copy_of(family, sharded=sharded)
    quantize(folder, tmp_path / "wide", block)
    assert_exact(tmp_path / "wide", PROMPT, *run(folder))


@pytest.mark.parametrize(
    "dtypes", [[torch.float16], [torch.bfloat16, torch.float32, torch.float16]]
)
def test_float32_loses_nothing_of_any_stored_dtype(dtypes, copy_of):
    def respell(shard):
        finer = [(name, tensor.float() * 1.003) for name, tensor in shard.items()]
        return {name: tensor.to(dtypes[i % len(dtypes)]) for i, (name, tensor) in enumerate(finer)}

    folder = copy_of("deepseek_v3")
    edit_tensors(folder, respell)
    assert_exact(folder, PROMPT, *run(folder))


@pytest.mark.parametrize(
    ("family", "names", "changes"),
    [
        ("deepseek_v3", ["model.layers.3.enorm.weight"], dict(num_nextn_predict_layers=1)),
        ("deepseek_v3", ["model.layers.3.eh_proj.weight", "model.layers.3.hnorm.weight"], {}),
        ("nemotron_h", ["mtp.layers.0.enorm.weight"], {}),
        ("nemotron_h", [], dict(time_step_limit=[0.0, 1e308])),
        ("nemotron_h", [], dict(head_dim=None, attention_head_dim=128)),
        ("nemotron_h", [], dict(hybrid_override_pattern=None, layers_block_type=[
            "mamba", "mlp", "mamba", "attention", "moe", "mamba", "moe"])),
        ("deepseek_v3", [], dict(model_type="kimi_k2")),
        ("llama", ["model.layers.0.self_attn.rotary_emb.inv_freq"], {}),
    ],
)  # fmt: skip
def test_spare_tensors_and_other_spellings_change_nothing(family, names, changes, copy_of):
    folder = copy_of(family)
    edit_tensors(folder, lambda shard: shard | dict.fromkeys(names, torch.ones(4)))
    edit_config(folder, **changes)
    assert_exact(tiny(family), PROMPT, *run(folder))


def test_yarn_added_to_a_saved_config_keeps_its_theta_and_extends_the_context(copy_of, tmp_path):
    yarn = dict(type="yarn", factor=4.0, original_max_position_embeddings=8192)
    folder = copy_of("qwen3", new_config=True)
    edit_config(folder, rope_scaling=yarn)
    make_checkpoint("qwen3", tmp_path / "published", tokenizer=None, rope_scaling=yarn)
    assert_exact(tmp_path / "published", PROMPT, *run(folder))
    assert LoadPlan.read(folder, EngineConfig()).spec.max_model_len == 32768


def test_overrides_act_as_if_they_were_in_the_config(copy_of):
    yarn = dict(type="yarn", factor=4.0, original_max_position_embeddings=64)
    edit_config(edited := copy_of("qwen3"), rope_scaling=yarn)
    overridden = run(tiny("qwen3"), hf_overrides={"rope_scaling": yarn})
    assert_exact(edited, PROMPT, *overridden)
    with pytest.raises(AssertionError):
        assert_exact(tiny("qwen3"), PROMPT, *overridden)


def test_overrides_merge_into_a_text_config_and_change_the_identity():
    def plan(**overrides):
        return LoadPlan.read(tiny("qwen3_5"), EngineConfig(hf_overrides=overrides))

    plain, changed = plan(), plan(text_config={"rope_parameters": {"rope_theta": 7.0}})
    rope = plain.spec.config.values["rope_parameters"]
    assert changed.spec.config.values["rope_parameters"] == rope | {"rope_theta": 7.0}
    assert changed.identity() != plain.identity()
    for unread in ("rope_scaling", "max_position_embeddings", "eos_token_id"):
        with pytest.raises(SetupError, match=f"--hf-overrides.* {unread}"):
            plan(**{unread: 1})


@pytest.mark.parametrize(
    ("values", "overrides", "message"),
    [
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_theta": 5e6}, "from rope_parameters"),
        ({"rope_parameters": {"rope_theta": 1e6}}, {"rope_parameters": {"factor": 4}}, "give its"),
        ({"rope_scaling": {"factor": 2}}, {"rope_parameters": {"factor": 4}}, "reads rope_scaling"),
    ],
)
def test_an_override_that_would_be_unread_or_lose_theta_is_refused(values, overrides, message):
    with pytest.raises(SetupError, match=message):
        ModelConfig(values).overridden(overrides)


def test_a_yarn_key_that_transformers_ignores_is_ignored_aloud(tmp_path, caplog):
    yarn = dict(
        rope_type="yarn", factor=4.0, original_max_position_embeddings=256, attn_factor=0.878
    )
    make_checkpoint(
        "qwen3", tmp_path, tokenizer=None, max_position_embeddings=1024, rope_scaling=yarn
    )
    assert_exact(tmp_path, PROMPT, *run(tmp_path))
    assert "RoPE setting attn_factor is ignored" in caplog.text


def test_a_stored_copy_of_a_tied_head_must_be_a_copy(copy_of):
    folder = copy_of("qwen3")
    edit_tensors(folder, lambda s: s | {"lm_head.weight": s["model.embed_tokens.weight"]})
    assert_exact(tiny("qwen3"), PROMPT, *run(folder))
    edit_tensors(folder, lambda s: s | {"lm_head.weight": 2 * s["lm_head.weight"]})
    assert "tie_word_embeddings = true, but lm_head.weight differs" in refusal(folder)


def test_a_wrapper_has_the_say_on_dtype_and_tying_and_its_whole_config_is_its_identity(copy_of):
    folder = copy_of("gemma4")
    edit_config(folder, torch_dtype=None, tie_word_embeddings=False, max_position_embeddings=500)
    before = LoadPlan.read(folder, EngineConfig())
    file = folder / "config.json"
    file.write_text(json.dumps(json.loads(file.read_text()) | dict(torch_dtype="float16")))
    after = LoadPlan.read(folder, EngineConfig())
    assert (before.precisions[UP], after.precisions[UP]) == (torch.bfloat16, torch.float16)
    assert before.identity()["config.json"] != after.identity()["config.json"]
    assert after.spec.max_model_len == 500


def test_a_wrapper_needs_no_tower_but_its_text_model_is_checked(copy_of):
    folder = copy_of("qwen3_5")
    edit_tensors(folder, lambda s: {k: v for k, v in s.items() if "visual" not in k})
    assert_exact(tiny("qwen3_5"), PROMPT, *run(folder))
    edit_tensors(folder, lambda s: s | {"model.language_model.spare": torch.ones(4)})
    assert "has model.language_model.spare, which" in refusal(folder)


def test_an_fp8_block_cannot_hold_both_a_gate_and_an_up(copy_of, tmp_path):
    quantize(folder := copy_of("qwen3_5_moe"), tmp_path / "wide", (96, 128))
    assert "gate_up_proj has 128 rows" in refusal(folder)


def test_a_config_with_a_byte_order_mark_loads(copy_of):
    file = copy_of("llama") / "config.json"
    file.write_bytes(b"\xef\xbb\xbf" + file.read_bytes().replace(b"\n", b"\r\n"))
    assert_exact(tiny("llama"), PROMPT, *run(file.parent))


@pytest.mark.parametrize(
    ("edit", "message"),
    [
        (lambda s: {k: v for k, v in s.items() if k != UP}, f"lacks {UP},"),
        (lambda s: s | {"model.layers.3.mlp.x": s[UP]}, "has model.layers.3.mlp.x, which"),
        (lambda s: s | {UP[:-6] + "bias": s[UP][0]}, "up_proj.bias, which config.json has no use"),
        (
            lambda s: s | {UP: s[UP].T.contiguous()},
            "[128, 256], but config.json implies [256, 128]",
        ),
        (lambda s: s | {UP: s[UP].to(torch.uint8)}, f"{UP} has shape [256, 128], but"),
        (lambda s: s | {UP: s[UP].to(torch.int8)}, f"{UP} is I8, where Baton reads BF16"),
        (lambda s: s | {UP: s[UP].to(torch.float8_e4m3fn)}, f"lacks {UP}_scale, for FP8"),
    ],
)
def test_wrong_tensors_are_named(edit, message, copy_of):
    folder = copy_of("llama")
    edit_tensors(folder, edit)
    assert message in refusal(folder)


def test_an_fp8_weight_needs_its_scales(copy_of, tmp_path):
    folder = copy_of("llama")
    scale = f"{UP}_scale_inv"
    quantize(folder, tmp_path / "wide")
    edit_tensors(folder, lambda s: s | {scale: s[scale][:1]})
    assert f"{scale} has shape [1, 1], but config.json implies [2, 1]" in refusal(folder)
    edit_tensors(folder, lambda s: {k: v for k, v in s.items() if k != scale})
    assert f"lacks {scale}" in refusal(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("llama", dict(model_type="gpt2"), '"gpt2", but Baton supports "deepseek_v2", '),
        ("llama", dict(model_type=None), "lacks model_type"),
        ("llama", dict(architectures=["LlamaForSequenceClassification"]), "only text generators"),
        ("llama", dict(hidden_size="128"), 'hidden_size = "128", but it must be a whole number'),
        ("llama", dict(num_key_value_heads=3), "it must divide 4"),
        (
            "llama",
            dict(num_hidden_layers=2),
            "has model.layers.2.input_layernorm.weight and 8 more",
        ),
        ("llama", dict(hidden_act="gelu"), 'hidden_act = "gelu", but Baton supports "silu"'),
        ("llama", dict(sliding_window=64), "sliding_window"),
        ("llama", dict(partial_rotary_factor=0.5), "partial_rotary_factor"),
        ("llama", dict(rope_scaling=dict(type="dynamic", factor=2)), '"dynamic", but Baton supp'),
        ("llama", dict(rope_scaling=dict(type="default", mrope_section=[8])), "mrope_section"),
        ("llama", dict(rope_scaling=dict(type="linear")), "lacks factor"),
        ("llama", dict(is_causal=False), "is_causal"),
        ("llama", dict(per_layer_config={"0": dict(skip=["mlp"])}), "per_layer_config"),
        ("llama", dict(architectures=["LlavaForConditionalGeneration"]), "only text generators"),
        ("qwen2", dict(dual_chunk_attention_config=dict(chunk_size=64)), "dual_chunk_attention"),
        ("qwen3", dict(use_sliding_window=True, max_window_layers=0), "lacks sliding_window"),
        ("qwen3", dict(layer_types=["sliding_attention"] * 3), "use_sliding_window isn't true"),
        ("qwen3", dict(layer_types=["chunked_attention"] * 3), "only the entries full_attention"),
        ("qwen3_moe", dict(num_experts_per_tok=9), "aren't that many experts"),
        ("qwen3_5", dict(model_type="qwen4_text"), 'text_config has model_type = "qwen4_text"'),
        ("qwen3_5", dict(attn_output_gate=False), "attn_output_gate"),
        ("qwen3_5", dict(output_gate_type="sigmoid"), "output_gate_type"),
        ("qwen3_5", dict(linear_key_head_dim=64), "must equal linear_value_head_dim"),
        ("qwen3_5", dict(linear_num_key_heads=3), "it must divide 4"),
        ("qwen3_5_moe", dict(norm_topk_prob=False), "norm_topk_prob"),
        (
            "qwen3_5_moe",
            dict(num_experts=7),
            "has shape [8, 128], but config.json implies [7, 128]",
        ),
        ("qwen3_next", dict(partial_rotary_factor=0.1), "RoPE turns pairs"),
        ("qwen3_next", dict(partial_rotary_factor=2), "RoPE turns pairs"),
        ("minimax_m2", dict(qk_norm_type="per_head"), "qk_norm_type"),
        ("minimax_m2", dict(attn_type_list=[1, 0, 1]), "attn_type_list"),
        ("minimax_m2", dict(shared_intermediate_size=64), "shared_intermediate_size"),
        ("gpt_oss", dict(swiglu_limit=10), "swiglu_limit"),
        ("gpt_oss", dict(swiglu_alpha=1), "swiglu_alpha"),
        ("gpt_oss", dict(sliding_window=0), "sliding_window = 0, but it must be at least 1"),
        ("gemma4", dict(hidden_size_per_layer_input=None), "hidden_size_per_layer_input = 256"),
        ("gemma4", dict(num_kv_shared_layers=1), "num_kv_shared_layers"),
        ("gemma4", dict(use_bidirectional_attention="all"), "use_bidirectional_attention"),
        ("gemma4", dict(hidden_activation="gelu"), "hidden_activation"),
        ("gemma4", dict(per_layer_config={"01": dict(sliding_window=8)}), "sliding_window = 8"),
        ("gemma4", dict(rope_parameters=dict(full_attention={})), "nothing for sliding_attention"),
        ("gemma4", dict(rope_parameters=dict(full_attention=dict(type="longrope"))), "every layer"),
        ("muse_glimmer", dict(layer_rope_theta=[1e4, 0, 5e5]), "each must be rope_theta"),
        ("muse_glimmer", dict(attention_bias=True), "attention_bias"),
        ("deepseek_v2", dict(norm_topk_prob=True), "norm_topk_prob"),
        ("deepseek_v3", dict(scoring_func="softmax"), "scoring_func"),
        ("deepseek_v3", dict(moe_layer_freq=2), "moe_layer_freq"),
        ("deepseek_v3", dict(num_experts_per_tok=9), "can't reach that many"),
        ("nemotron_h", dict(hybrid_override_pattern="M-M*EMX"), "only the entries M, "),
        ("nemotron_h", dict(mlp_hidden_act="silu"), "mlp_hidden_act"),
        ("granitemoehybrid", dict(position_embedding_type="alibi"), "position_embedding_type"),
        ("granitemoehybrid", dict(layer_types=["mamba"]), "num_hidden_layers entries"),
        ("kimi_linear", dict(mla_use_nope=False), "mla_use_nope"),
        ("kimi_linear", dict(num_hidden_layers=5), "must name each layer once"),
    ],
)
def test_a_config_that_would_change_the_result_is_refused(family, changes, message, copy_of):
    folder = copy_of(family)
    edit_config(folder, **changes)
    assert message in refusal(folder)


def test_damaged_folders_are_explained(copy_of):
    folder = copy_of("llama", sharded=True)
    shard = sorted(folder.glob("*.safetensors"))[1]
    shard.write_bytes(shard.read_bytes()[:-100])
    assert f"{shard} is truncated" in refusal(folder)
    shard.unlink()
    assert f"{shard} is missing" in refusal(folder)
    (folder / "model.safetensors.index.json").unlink()
    assert "has no weights" in refusal(folder)
    (folder / "pytorch_model.bin").touch()
    assert "only pickled weights" in refusal(folder)
    modelopt = {"quantization": {"quant_algo": "INT4_AWQ"}}
    (folder / "hf_quant_config.json").write_text(json.dumps(modelopt))
    assert "hf_quant_config.json's quantization has quant_algo" in refusal(folder)
    (folder / "config.json").write_text("{")
    assert "isn't valid JSON" in refusal(folder)
    (folder / "config.json").unlink()
    assert "config.json: No such file" in refusal(folder)


def test_a_slow_load_reports_its_progress(monkeypatch, caplog):
    monkeypatch.setattr(loader, "_PROGRESS_SECONDS", 0)
    with caplog.at_level(logging.INFO, loader.__name__):
        make_engine(tiny("llama"))
    percents = [record.args[0] for record in caplog.records if record.name == loader.__name__]
    assert percents == sorted(percents)
    assert (percents[0], percents[-1]) == (0, 99)


MEASURE = """
import sys
from pathlib import Path
from tests.support.engine import make_engine

def memory(kind):
    return int(Path("/proc/self/status").read_text().split(kind)[1].split()[0]) * 1024

make_engine(Path(sys.argv[1]), dtype="auto")  # So that only the weights are new below.
before = memory("VmRSS:")
engine = make_engine(Path(sys.argv[2]), dtype="auto")
print(memory("VmHWM:") - before, memory("VmRSS:") - before)
"""


def test_loading_streams_and_leaves_one_copy(tmp_path):
    sizes = dict(hidden_size=512, moe_intermediate_size=512, n_routed_experts=32, vocab_size=16000)
    make_checkpoint("deepseek_v3", tmp_path, tokenizer=None, sharded="24MB", **sizes)
    shards = [file.stat().st_size for file in tmp_path.glob("*.safetensors")]
    command = [sys.executable, "-c", MEASURE, tiny("deepseek_v3"), tmp_path]
    peak, kept = map(int, subprocess.check_output(command).split())
    packed = sum(shards) * 12.25 / 16
    assert 0.9 * packed < kept < 1.1 * packed
    assert peak < packed + max(shards)
