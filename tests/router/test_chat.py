import io
import json
import os
import pty
import signal
import subprocess
import sys

import pytest

from baton.errors import SetupError
from deploy.cli.chat import chat
from tests.router.cluster import free_ports, wait_until


@pytest.fixture
def terse(service, new_service, prefill, decode, folder, tmp_path):
    """A greedy service whose answers end, since one token in eight is an end token."""
    for file in [*folder.glob("tokenizer*"), *folder.glob("*.jinja")]:
        (tmp_path / file.name).symlink_to(file)
    generation = {"eos_token_id": list(range(0, 49_280, 8)), "temperature": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    return new_service(prefill, decode, folder=tmp_path)


def test_piped_lines_are_the_turns_of_one_conversation(terse, monkeypatch, capsys):
    messages = [{"role": "user", "content": "Hello"}]
    first = terse.client.generate(messages).text
    messages += [{"role": "assistant", "content": first}, {"role": "user", "content": "Go on"}]
    second = terse.client.generate(messages).text
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello\n\nGo on\n/clear\nHello"))
    chat(f"{terse.url}/")
    assert capsys.readouterr().out == f"{first}\n{second}\n{first}\n"


def test_reasoning_goes_to_standard_error(
    new_service, decode, folder, tmp_path, monkeypatch, capsys
):
    for file in folder.glob("tokenizer*"):
        (tmp_path / file.name).symlink_to(file)
    (tmp_path / "chat_template.jinja").write_text("{{ messages[0].content }}<think>")
    generation = {"eos_token_id": list(range(0, 49_280, 8)), "temperature": 0}
    (tmp_path / "generation_config.json").write_text(json.dumps(generation))
    service = new_service(decode, prefill=0, folder=tmp_path)
    reasoning = service.client.generate([{"role": "user", "content": "Hello"}]).reasoning
    monkeypatch.setattr("sys.stdin", io.StringIO("Hello"))
    chat(service.url)
    assert reasoning
    assert capsys.readouterr() == ("\n", reasoning)


def test_a_refusal_ends_a_piped_chat(service, monkeypatch):
    monkeypatch.setattr("sys.stdin", io.StringIO("word " * 5000))
    with pytest.raises(SetupError, match=r"^messages: .*maximum context length"):
        chat(service.url)


def test_an_unreachable_service_is_one_clear_line():
    url = f"http://127.0.0.1:{free_ports(1)[0]}"
    with pytest.raises(SetupError, match=rf"^no Baton service answers at {url} \(.*refused\).*$"):
        chat(url)


def test_ctrl_c_cuts_an_answer_short_and_ctrl_d_leaves(service, decode, cleanup):
    keyboard, terminal = pty.openpty()
    cleanup.callback(os.close, keyboard)
    cleanup.callback(os.close, terminal)
    code = (
        "import signal; signal.signal(signal.SIGINT, signal.default_int_handler);"
        f"from deploy.cli.chat import chat; chat({service.url!r})"
    )
    pipes = dict(stdin=terminal, stdout=subprocess.PIPE, stderr=subprocess.PIPE)
    process = cleanup.enter_context(subprocess.Popen([sys.executable, "-c", code], **pipes))
    cleanup.callback(process.kill)
    os.write(keyboard, b"Hello\n")
    process.stdout.read(20)
    process.send_signal(signal.SIGINT)
    wait_until(lambda: decode.held() == 0)
    assert process.poll() is None
    os.write(keyboard, b"\x04")
    _, errors = process.communicate(timeout=30)
    assert (process.returncode, b"Traceback" in errors) == (0, False)
