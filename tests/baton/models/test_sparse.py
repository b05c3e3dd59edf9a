"""What is particular to the sparse-attention families, against `transformers`."""

import json
import shutil

import pytest
import torch

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from baton.errors import SetupError
from baton.spec_decode.ngram import Drafter
from tests.baton.models.test_families import check
from tests.baton.models.test_loader import refusal, run
from tests.baton.models.test_ranks import TOKENS, assert_exact_on, logits_on_each_rank
from tests.support.checkpoints import SPARSE_FAMILIES, edit_config, edit_tensors, quantize
from tests.support.drafts import SPOILED, run_scripted
from tests.support.engine import generate, make_engine
from tests.support.formats import write_deepseek_v4
from tests.support.models import tiny, tiny_in_format
from tests.support.oracle import TOLERANCE, assert_exact, random_prompt
from tests.support.sparse_mtp import sparse_draft_logits, with_sparse_mtp

EACH_FAMILY = pytest.mark.parametrize("family", SPARSE_FAMILIES)


@pytest.fixture
def copy_of(tmp_path):
    return lambda family: shutil.copytree(tiny(family), tmp_path / "copy")


@pytest.mark.parametrize("page_size", [6, 16, 128])
def test_v4_with_its_published_groups_and_window_in_pages_of_any_size(page_size):
    folder = tiny("deepseek_v4", compress_rate_hca=128, sliding_window=128)
    check(folder, 381, block_size=page_size, max_num_batched_tokens=100)


@pytest.mark.parametrize(
    ("family", "changes"),
    [
        ("glm_moe_dsa", dict(indexer_types=None, index_topk_pattern="FSS", attention_bias=True)),
        ("glm_moe_dsa", dict(indexer_types=None, index_topk_freq=2, index_skip_topk_offset=1)),
        ("glm5_next", dict(indexer_types=("full", "full", "shared"), rms_norm_eps=0.05)),
        ("glm5_next", dict(index_kpool=5, hc_mult=3, hc_sinkhorn_iters=2, hc_eps=0.01)),
        ("deepseek_v4", dict(rope_scaling=None, num_hash_layers=3, rms_norm_eps=0.05)),
    ],
)
def test_variant_is_exact(family, changes):
    check(tiny(family, **changes), 50)


@EACH_FAMILY
def test_the_tests_would_notice_attention_that_is_not_sparse(family, copy_of):
    edit_config(dense := copy_of(family), index_topk=400)
    prompt = random_prompt(50)
    with pytest.raises(AssertionError, match="off by"):
        assert_exact(tiny(family), prompt, *generate(make_engine(dense), [prompt], 6)[0])


@EACH_FAMILY
def test_rejected_drafts_leave_no_trace_in_a_group(family):
    folder = tiny(family)
    prompts = [random_prompt(length) for length in (1, 18, 27)]
    engine = make_engine(folder, speculative="ngram", num_speculative_tokens=3)
    plain = generate(make_engine(folder), prompts, 25)
    for pool in engine.pools.tensors.values():
        pool.fill_(float("nan"))
    driver, results = run_scripted(engine, prompts, plain, spoiled=SPOILED["partly accepted"])
    for prompt, result in zip(prompts, results, strict=True):
        assert_exact(folder, prompt, *result)
    assert 0 < driver.stats.accepted < driver.stats.drafted
    assert engine.decode_steps["eager"] == 0


@EACH_FAMILY
def test_mtp_drafts_are_those_of_the_reference(family, monkeypatch):
    monkeypatch.setattr(Drafter, "expect", lambda _, count: 100 * count)
    folder, prompt = with_sparse_mtp(family), random_prompt(45)
    engine = make_engine(folder, speculative="mtp", max_num_batched_tokens=20)
    runner, found = engine.runner, []
    advance_mtp = runner._advance_mtp

    def spy(batch, hidden, picks, req_indices):
        advance_mtp(batch, hidden, picks, req_indices)
        if len(req_indices):
            found.append(runner.model.logits(runner._draft_hidden[req_indices])[0])

    runner._advance_mtp = spy
    ((tokens, logprobs),) = generate(engine, [prompt], 3)
    assert_exact(tiny(family), prompt, tokens, logprobs)
    for step in range(2):
        expected = sparse_draft_logits(family, prompt + tokens[: 1 + step], drafts=3)
        assert (torch.stack(found[3 * step : 3 * step + 3]) - expected).abs().max() <= TOLERANCE
    expected = sparse_draft_logits(family, TOKENS, drafts=1)
    assert (logits_on_each_rank(folder, 2, "mtp")[:, -1] - expected).abs().max() <= TOLERANCE


def test_v4_in_its_published_fp4_and_fp8(copy_of, tmp_path):
    write_deepseek_v4(folder := copy_of("deepseek_v4"), twin := tmp_path / "twin")
    plan = LoadPlan.read(folder, EngineConfig())
    assert {"MXFP4", "block FP8"} <= set(map(plan.label, plan.precisions))
    assert LoadPlan.read(folder, EngineConfig(), weights=False).precisions == plan.precisions
    assert_exact(twin, random_prompt(30), *run(folder))
    assert_exact_on(2, folder, twin)


@pytest.mark.parametrize("family", ["deepseek_v32", "glm5_next"])
def test_block_fp8(family, copy_of, tmp_path):
    quantize(folder := copy_of(family), tmp_path / "twin")
    assert_exact(tmp_path / "twin", random_prompt(30), *run(folder))


def test_glm_in_nvfp4():
    folder, twin = tiny_in_format("glm_moe_dsa", "modelopt_nvfp4")
    assert_exact(twin, random_prompt(30), *run(folder))


@pytest.mark.parametrize("family", ["glm_moe_dsa", "deepseek_v4"])
def test_an_fp8_cache_rounds_as_the_reference_does(family):
    prompt = random_prompt(18)  # Under the top-k, so that rounding changes no choice.
    (ours,), (theirs,) = (
        generate(make_engine(tiny(family), kv_cache_dtype="fp8", kernels=kernels), [prompt], 2)
        for kernels in ("tuned", "reference")
    )
    assert ours == (theirs[0], pytest.approx(theirs[1], abs=TOLERANCE))
    with pytest.raises(AssertionError, match="off by"):
        assert_exact(tiny(family), prompt, *ours)


def test_a_table_that_names_no_expert_stops_the_start(copy_of):
    name = "layers.0.ffn.gate.tid2eid"
    edit_tensors(folder := copy_of("deepseek_v4"), lambda s: s | {name: s[name].int() + 1})
    with pytest.raises(SetupError, match="tid2eid has a number outside 0 to 7"):
        make_engine(folder)


@pytest.mark.parametrize(
    ("family", "changes", "message"),
    [
        ("deepseek_v4", dict(model_type="deepseek_v41"), '"deepseek_v41"'),
        ("deepseek_v4", dict(compress_ratios=[0, 2, 128]), "compress_ratios"),
        ("deepseek_v4", dict(swiglu_limit=7.0), "swiglu_limit"),
        ("deepseek_v32", dict(index_topk_freq=4), "index_topk_freq"),
        ("glm_moe_dsa", dict(indexer_types=["shared", "full", "full"]), "no indexer before it"),
        ("glm5_next", dict(index_kpool=3), "it must divide 20"),
    ],
)
def test_what_would_be_misread_is_refused(family, changes, message, copy_of):
    edit_config(folder := copy_of(family), **changes)
    assert message in refusal(folder)


@pytest.mark.parametrize(
    ("outer", "inner"),
    [
        ("kimi_k3", "kimi_linear"),
        ("minimax_m3_vl", "minimax_m2"),
        ("qwen4_exp", "qwen3_5_moe_text"),
    ],
)
def test_a_later_model_is_not_taken_for_the_relative_that_it_wraps(outer, inner, copy_of):
    file = copy_of(inner) / "config.json"
    file.write_text(json.dumps(dict(model_type=outer, text_config=json.loads(file.read_text()))))
    assert f'model_type = "{outer}"' in refusal(file.parent)
