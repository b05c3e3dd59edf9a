import pytest

from baton.errors import SetupError
from baton.settings import Settings
from deploy.config import load_settings, settings_from_arguments


@pytest.fixture
def load(tmp_path):
    def load(text, encoding="utf-8", **flags):
        path = tmp_path / "baton.yaml"
        path.write_bytes(text.encode(encoding))
        return load_settings(flags, path)

    return load


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_files_as_people_save_them(load, encoding):
    text = "model: modèle\r\nmax-model-len: 64\r\nmax_num_seqs: 3\r\nenforce-eager: yes\r\n"
    assert load(text + "revision: 1.10\r\nnum_blocks: null\r\n", encoding) == Settings(
        model="modèle", max_model_len=64, max_num_seqs=3, enforce_eager=True, revision="1.10"
    )


def test_an_empty_file_or_block_sets_nothing(load):
    assert load("# Nothing yet.\n", model="m") == Settings(model="m")
    assert load("prefill_overrides:\n", model="m") == Settings(model="m")


def test_a_negated_switch_that_is_false_turns_nothing_on(load):
    assert load("no-trust-remote-code: false", model="m") == Settings(model="m")


def test_a_key_with_no_space_after_its_colon_is_refused_and_not_repeated(load):
    with pytest.raises(SetupError, match=r"put a space after the colon of api-key\.$"):
        load("{model: m, api-key:secret}")


def test_flags_win(load):
    text = "model: a\nport: 1\nenforce_eager: true\ndecode_overrides: {num_blocks: 5}"
    settings = load(text, model="b", enforce_eager=False, num_blocks="9").for_role("decode")
    assert (settings.model, settings.port, settings.enforce_eager) == ("b", 1, False)
    assert settings.num_blocks == 9


def test_the_key_comes_from_a_flag_the_environment_or_the_file(load, monkeypatch):
    monkeypatch.setenv("BATON_API_KEY", "")
    assert load("api_key: filed", model="m").api_key == "filed"
    monkeypatch.setenv("BATON_API_KEY", "exported")
    assert load("api_key: filed", model="m").api_key == "exported"
    assert load("", model="m", api_key="flagged").api_key == "flagged"
    assert "exported" not in repr(load("", model="m"))


def test_a_bad_key_is_not_repeated(load, monkeypatch):
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    with pytest.raises(SetupError, match="api_key") as caught:
        load("api_key: [[hunter2]]", model="m")
    assert "hunter2" not in str(caught.value)


def test_variables_are_expanded_as_text(load, monkeypatch):
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    monkeypatch.setenv("X", "a: ${HOME} #")
    settings = load("model: /m/${X}/$${X}/$x\napi-key: ${X}")
    assert (settings.model, settings.api_key) == ("/m/a: ${HOME} #/${X}/$x", "a: ${HOME} #")
    monkeypatch.setenv("X", "")
    with pytest.raises(SetupError, match="X has no value"):
        load("api-key: ${X}", model="m")


@pytest.mark.parametrize("key", ["speed", "unpinned", "context-parallel-size", "max-tokens"])
def test_only_a_near_miss_gets_a_suggestion(load, key):
    with pytest.raises(SetupError, match=f"unknown key '{key}'.$"):
        load(f"{key}: 1", model="m")


def test_overrides_reach_one_role(load):
    settings = load("model: m\nmax_num_seqs: 8\nprefill-overrides:\n  max-num-seqs: 2\n")
    assert settings.for_role("prefill").max_num_seqs == 2
    assert settings.for_role("decode").max_num_seqs == 8


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("max-modle-len: 5", "unknown key 'max-modle-len'. Did you mean 'max_model_len'?"),
        ("decode_overrides: {num_block: 5}", "Did you mean 'num_blocks'?"),
        ("decode_overrides: {block_size: 8}", "block_size can't be set for one role"),
        ("decode_overrides: {num_blocks: 0}", "decode_overrides: num_blocks: Input should be"),
        ("decode_overrides: 3", "decode_overrides must hold `name: value` lines"),
        ("max_num_seqs: 1\nmax-num-seqs: 2", "max_num_seqs is given twice"),
        ("port: 1\nhost: a\nport: 2", "line 3: port is given twice"),
        ("tp: 1\ntensor-parallel-size: 2", "tensor_parallel_size is given twice"),
        ("seed: 1", "baton.yaml: --seed 1 isn't supported"),
        ("headless: true", "--headless isn't supported"),
        ("api-key: ${BATON_UNSET}", "api-key: the variable BATON_UNSET has no value"),
        ("api-key: ${HOME:-key}", "write a variable as ${NAME}"),
        ("api-key: $HOME", "write a variable as ${NAME}"),
        ("port: eighty", "baton.yaml: port: Input should be a valid integer"),
        ("lease_seconds: inf", "lease_seconds: Input should be a finite number"),
        ("decode: 3\nmax-decode: 2", "--decode is 3, but --max-decode is 2"),
        ("min-prefill: 3\nmax-prefill: 2", "--min-prefill is 3, but --max-prefill is 2"),
        ("prefill: 0\nmax-prefill: 2", "can't be combined with --prefill 0"),
        ("max-num-seqs: 9\ndecode_overrides: {max-num-batched-tokens: 8}", "can't exceed a decode"),
        ("{speculative: ngram, num-speculative-tokens: 8, max-num-batched-tokens: 8}", "be below"),
        ("address: local", "--address must be auto"),
        ("name: a/b", "name: String should match"),
        ("- port", "must hold `name: value` lines"),
        ("port: 1\n\thost: x", "isn't valid YAML: line 2"),
        ("port: \0", "isn't valid YAML"),
    ],
)
def test_a_mistake_gets_one_line(load, text, message):
    with pytest.raises(SetupError) as caught:
        load(text, model="m")
    assert message in str(caught.value)
    assert "\n" not in str(caught.value)


def test_bounds_default_to_the_starting_count(load):
    settings = load("prefill: 2\nmin-prefill: 1\nmin-decode: 3\nmax-decode: 5", model="m")
    assert settings.worker_counts() == {"prefill": 2, "decode": 3}
    assert [settings.worker_bounds(role) for role in ("prefill", "decode")] == [(1, 2), (3, 5)]
    assert settings.most_workers() == 7


def test_serve_arguments_are_spelled_like_a_file():
    arguments = {"model": "m", "max-model-len": 64, "decode-overrides": {"num-blocks": 5}}
    settings = settings_from_arguments(arguments).for_role("decode")
    assert (settings.max_model_len, settings.num_blocks) == (64, 5)
    with pytest.raises(SetupError, match=r"args: unknown key 'decoders'. Did you mean 'decode'"):
        settings_from_arguments({"model": "m", "decoders": 2})
    with pytest.raises(SetupError, match="name is for `baton serve`"):
        settings_from_arguments({"model": "m", "name": "x"})


def test_a_model_is_needed(load):
    with pytest.raises(SetupError, match="Name a model"):
        load("port: 1")
