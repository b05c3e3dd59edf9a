"""What a dry run, and a Serve config's build on the head, refuse."""

import shutil
import socket

import pytest
from tokenizers import Tokenizer, models

from baton.errors import SetupError
from baton.settings import Settings
from deploy.app import check_on_head
from deploy.cli.dry_run import report
from deploy.preflight import check_without_weights
from tests.deploy.test_dry_run import rows
from tests.support.models import tiny

OF_ANY_FOLDER = [
    (dict(tool_call_parser="abacus"), "--tool-call-parser abacus is unknown"),
    (dict(reasoning_parser="abacus"), "--reasoning-parser abacus is unknown"),
    (dict(chat_template="absent.jinja"), "--chat-template: there is no file"),
    (dict(ssl_certfile=__file__), "must hold a PEM certificate"),
]


@pytest.fixture(scope="module")
def whole(tmp_path_factory):
    """With a tokenizer that is quick to read."""
    folder = shutil.copytree(tiny("llama"), tmp_path_factory.mktemp("models") / "whole")
    Tokenizer(models.BPE({"a": 0}, [])).save(str(folder / "tokenizer.json"))
    return str(folder)


@pytest.fixture
def bare(tmp_path):
    shutil.copy(tiny("llama") / "config.json", tmp_path)
    return str(tmp_path)


@pytest.mark.parametrize("check", [report, check_without_weights])
@pytest.mark.parametrize(
    ("changes", "message"),
    [
        *OF_ANY_FOLDER,
        (dict(chat_template="broken.jinja"), "can't use the chat template"),
        (dict(max_model_len=10**9), "the model's limit is"),
        (dict(tensor_parallel_size=7), "can't be divided among 7 ranks"),
        (dict(hf_overrides={"num_hidden_layers": 9}), "the checkpoint lacks model.layers"),
        (dict(model="./absent"), "There is no folder"),
    ],
)
def test_what_a_start_refuses(check, changes, message, whole, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "broken.jinja").write_text("{% if %}")
    with pytest.raises(SetupError, match=message):
        check(Settings(**dict(model=whole, device="cpu") | changes))


@pytest.mark.parametrize(("changes", "message"), OF_ANY_FOLDER)
def test_a_dry_run_of_a_config_alone_checks_what_it_can(changes, message, bare):
    with pytest.raises(SetupError, match=message):
        report(Settings(model=bare, device="cpu", **changes))


def test_a_dry_run_says_what_it_did_not_check(whole, bare):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        found = rows(report(Settings(model=whole, device="cpu", port=taken.getsockname()[1])))
    assert "Not checked" not in found
    assert "is in use" in found["Can listen"]
    unchecked = rows(report(Settings(model=bare), "80GiB"))["Not checked"]
    assert all(part in unchecked for part in ("tokenizer", "chat template", "weights", "ports"))


def test_a_head_needs_no_gpu_no_weights_and_no_room(whole, tmp_path):
    shutil.copytree(whole, tmp_path, ignore=shutil.ignore_patterns("*.safe*"), dirs_exist_ok=True)
    huge = dict(model=str(tmp_path), hf_overrides={"vocab_size": 10**12}, host_blocks=10**12)
    check_without_weights(Settings(device="cuda", **huge))
    with pytest.raises(SetupError, match="2 pages hold a request of at most"):
        check_without_weights(Settings(device="cuda", num_blocks=2, max_model_len=64, **huge))


def test_with_several_routers_their_files_may_be_elsewhere():
    elsewhere = dict(model="/absent", routers=2, ssl_certfile=__file__, ssl_keyfile="/absent.pem")
    check_without_weights(Settings(**elsewhere))
    with pytest.raises(SetupError, match="abacus"):
        check_without_weights(Settings(tool_call_parser="abacus", **elsewhere))


def test_a_serve_config_beyond_loopback_needs_the_heads_key(whole, monkeypatch):
    settings = Settings(model=whole, host="0.0.0.0")
    monkeypatch.delenv("BATON_API_KEY", raising=False)
    with pytest.raises(SetupError, match="set BATON_API_KEY"):
        check_on_head(settings)
    monkeypatch.setenv("BATON_API_KEY", "key")
    check_on_head(settings)
