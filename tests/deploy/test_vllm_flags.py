import shlex

import pytest

from baton.errors import SetupError
from baton.settings import Settings
from deploy.cli import dry_run
from deploy.config import load_settings
from deploy.vllm_flags import argv, tables
from router.text.tool_formats import REASONING_PARSERS, TOOL_FORMATS
from tests.support.recipes import RECIPES, run_baton, words_of


@pytest.fixture
def parse(monkeypatch):
    """The settings that a dry run would get, or else the error."""
    for name in ("BATON_API_KEY", "BATON_ADMIN_KEY", "VLLM_API_KEY"):
        monkeypatch.delenv(name, raising=False)
    monkeypatch.setattr(dry_run, "report", lambda settings, _: settings.model_dump_json())

    def parse(line):
        words = shlex.split(line) if isinstance(line, str) else line
        output, error = run_baton("serve", "--dry-run", *words)
        return error or Settings.model_validate_json(output)

    return parse


@pytest.mark.parametrize("name", RECIPES)
def test_a_recipe_parses_or_says_why_not(name, parse, tmp_path):
    recipe = RECIPES[name]
    settings = parse(words_of(recipe, tmp_path))
    if "refused" in recipe:
        assert recipe["refused"] in settings
        return
    assert "/" in settings.model
    assert settings.tool_call_parser in ("auto", *TOOL_FORMATS)
    assert settings.reasoning_parser in ("auto", *REASONING_PARSERS)


YARN = {"rope_type": "yarn", "factor": 4.0}


@pytest.mark.parametrize(
    ("line", "expected"),
    [
        ("m -tp 2 -dp=4 -ep", dict(tensor_parallel_size=2, data_parallel_size=4)),
        ("--max_num_seqs 3 --model m", dict(max_num_seqs=3)),
        ("--model=m --enforce_eager", dict(enforce_eager=True)),
        ("m --max-model-len 32k", dict(max_model_len=32000)),
        ("m --max-model-len 32K", dict(max_model_len=32768)),
        ("m --max-num-batched-tokens 32.3k", dict(max_num_batched_tokens=32300)),
        ("m --max-model-len -1 --dtype half", dict(dtype="float16")),
        ("m --num-gpu-blocks-override 9 -q int8", dict(num_blocks=9, quantization="int8")),
        ("m --tool-call-parser qwen3_xml", dict(tool_call_parser="qwen3_coder")),
        ("m --generation-config vllm", dict(ignore_generation_config=True)),
        ("m --generation-config auto --no-enable-lora -O3 -cc.mode=3 -pp 1", {}),
        ("m --served-model-name a b,c d", dict(served_model_name="a", model_aliases=("b,c", "d"))),
        ("--served-model-name a m", dict(served_model_name="a")),
        ("--api-key -k_1.x=2 m", dict(api_key="-k_1.x=2")),
        ("--async-scheduling m", {}),
        ("--served-model-name a m --limit-mm-per-prompt image=0 video=0",
         dict(served_model_name="a")),
        ("--config /dev/null --limit-mm-per-prompt {} m", {}),
        ("--port 1 -- m", dict(port=1)),
        ("""m --allowed-origins '["http://a", "http://b"]'""",
         dict(allowed_origins="http://a,http://b")),
        ("m --allowed-origins '*'", dict(allowed_origins="*")),
        ("""m -sc '{"method": "deepseek_mtp"}' --speculative_config.num_speculative_tokens=2""",
         dict(speculative="mtp", num_speculative_tokens=2)),
        ("""m --speculative-config '{"model": "ngram", "prompt_lookup_max": 4}'""",
         dict(speculative="ngram")),
        ("m --structured-outputs-config.reasoning_parser qwen3", dict(reasoning_parser="qwen3")),
        ("""m --hf-overrides '{"a": "1"}' --rope-scaling '{"rope_type": "yarn", "factor": 4.0}'""",
         dict(hf_overrides={"a": "1", "rope_scaling": YARN})),
        ("m --hf-overrides.a_b.c False --hf-overrides.d+ x,y --hf-overrides.d+ z",
         dict(hf_overrides={"a_b": {"c": False}, "d": ["x", "y", "z"]})),
    ],
)  # fmt: skip
def test_spellings(line, expected, parse):
    assert parse(line) == Settings(model="m", **expected)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        ("--seed 1", "--seed 1 isn't supported: give each request a `seed`."),
        ("--ssl-cert-reqs 2", "let a proxy"),
        ("--hf-token hunter2", "set HF_TOKEN"),
        ("--api-key first hunter2", "takes one key"),
        ("--hf-tokn=hunter2", "No such option: --hf-tokn."),
        ("--otlp-traces-endpoint https://me:hunter2@host", "must be like"),
        ("--load-format dummy", "--load-format dummy isn't supported"),
        ("-q awq", "use --quantization int8"),
        ("--default-chat-template-kwargs.enable_thinking false", "`chat_template_kwargs`"),
        ("--override-generation-config {}", "generation_config.json"),
        ("--generation-config ./mine", "takes auto or vllm"),
        ("--reasoning-parser-plugin mine.py", "runs no plug-ins"),
        ("--kv-transfer-config.kv_connector LMCacheConnectorV1", "--host-blocks"),
        ("""--kv-transfer-config '{"kv_connector": "NixlConnector", "kv_role": "kv_producer"}'""",
         "asks for one role"),
        ("-sc.method eagle", 'use the method mtp or ngram, not "eagle"'),
        ("-sc.method mtp -sc.model org/draft", "no draft model"),
        ("--structured-outputs-config.disable_any_whitespace true", "isn't supported"),
        ("--hf-overrides [1]", "takes a JSON object"),
        ("--swap-space --port 1", "--swap-space needs a value"),
        ("--max-model-len 1.5K", "--max-model-len: Input should be a valid integer"),
        ("--model other", "unexpected extra argument"),
        ("--prot 1", "No such option: --prot. Did you mean '--port'?"),
        ("--max-model 1", "Did you mean '--max-model-len'?"),
        ("--sequence-parallel-size 2", "--sequence-parallel-size. `baton serve --help` lists"),
    ],
)  # fmt: skip
def test_refusals(flags, message, parse):
    error = parse(f"m {flags}")
    assert message in error
    assert "hunter2" not in error


def test_what_is_ignored_is_named_once(parse, caplog, monkeypatch):
    monkeypatch.setenv("VLLM_API_KEY", "hunter2")
    parse("m --async-scheduling --stream-interval 2 --stream-interval 3 -q fp8 -tp 2")
    scheduling, quantization, key = caplog.messages
    assert scheduling.startswith("note: ignoring --async-scheduling, --stream-interval: ")
    assert "a 16-bit one stays" in quantization
    assert key == "note: ignoring VLLM_API_KEY: Baton reads BATON_API_KEY."


def test_a_word_that_may_be_the_model_is_never_taken_as_an_alias():
    words = ["--config", "f", "--served-model-name", "a", "m"]
    assert argv.translate(words, {"--config": True})[0][-2:] == ["--", "m"]
    with pytest.raises(SetupError, match="may be a model or a value"):
        argv.translate(words, {"--config": True}, needs_model=False)


def test_no_table_hides_a_setting():
    entries = " ".join([*tables.IGNORED.values(), *tables.REFUSED.values()]).split()
    names = {entry.partition("=")[0] for entry in entries} | tables.RENAMED.keys()
    assert {name.replace("-", "_") for name in names} & {*Settings.model_fields} == {"quantization"}


def test_a_vllm_config_file(tmp_path, caplog):
    (file := tmp_path / "vllm.yaml").write_text("""
        model: m
        served-model-name: [a, b]
        max-model-len: 8K
        no-enable-prefix-caching: true
        async-scheduling: true
        enable-lora: false
        speculative-config: {method: mtp, num_speculative_tokens: 2}
        hf-overrides:
          rope_scaling: {rope_type: yarn, factor: 4.0}
        allowed-origins: [http://a, http://b]
        decode_overrides: {max-num-batched-tokens: 1k}
    """)
    assert load_settings({}, file) == Settings(
        model="m",
        served_model_name="a",
        model_aliases=("b",),
        max_model_len=8192,
        enable_prefix_caching=False,
        speculative="mtp",
        num_speculative_tokens=2,
        hf_overrides={"rope_scaling": YARN},
        allowed_origins="http://a,http://b",
        decode_overrides={"max_num_batched_tokens": "1000"},
    )
    (notice,) = caplog.messages
    assert "vllm.yaml: ignoring --async-scheduling" in notice
    assert load_settings({"max_model_len": "auto"}, file).max_model_len is None
