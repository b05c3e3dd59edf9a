import json
import re
import shutil
import socket
import subprocess
import sys
from importlib import metadata
from pathlib import Path

import pytest

from baton.settings import Settings
from deploy.config import NOT_FLAGS, flag
from deploy.ray_compat import cluster
from tests.support.models import tiny
from tests.support.service import BATON, Service, free_ports

FLAGS = {flag(name) for name in Settings.model_fields if name not in ("model", *NOT_FLAGS)}


def baton(*arguments):
    return subprocess.run([BATON, *arguments], capture_output=True, text=True, timeout=60)


def refusal(model, *flags, env=None):
    """The error of a `baton serve` that must fail before Ray starts."""
    with Service(model, *flags, env=env) as service:
        assert service.process.wait(120) == 1
        (line,) = (line for line in service.output.splitlines() if not line.endswith(" ..."))
    assert line.startswith("error: ")
    return line


def test_version():
    assert baton("--version").stdout == f"baton {metadata.version('baton-serve')}\n"


def test_every_setting_is_a_flag_and_is_documented():
    page = Path(__file__).parents[2] / "docs/configuration.md"
    assert set(re.findall(r"--[a-z-]+", baton("serve", "--help").stdout)) >= FLAGS
    assert set(re.findall(r"--[a-z-]+", page.read_text())) >= FLAGS


@pytest.mark.parametrize(
    ("module", "heavy"),
    [
        ("deploy.cli.commands", {"huggingface_hub", "ray", "torch", "transformers"}),
        ("deploy.app", {"torch", "transformers"}),
    ],
)
def test_imports_stay_light(module, heavy):
    code = f"import sys, {module}; print(*sys.modules)"
    loaded = subprocess.check_output([sys.executable, "-c", code], text=True).split()
    assert module in loaded
    assert not heavy & set(loaded)


@pytest.mark.parametrize(
    ("flags", "message"),
    [
        (["--prot", "1"], "No such option: --prot"),
        (["--decode", "0"], "--decode: Input should be greater than or equal to 1"),
        (["--dtype", "int3"], "--dtype: Input should be 'auto', "),
        (["--port", "7", "--grpc-port", "7"], "must differ"),
        (["--detach"], "--detach needs --address"),
        (["--gpu-memory", "80GiB"], "--gpu-memory needs --dry-run"),
        (["--routers", "2"], "--routers needs --address"),
        (["--config", "absent.yaml"], "absent.yaml can't be read"),
        (["--chat-template", "absent.jinja"], "no file absent.jinja"),
        (["--ssl-certfile", "absent.pem"], "--ssl-certfile: there is no file absent.pem"),
        ([], "There is no folder ./absent"),
    ],
)
def test_bad_arguments_get_one_line(flags, message):
    assert message in refusal("./absent", *flags)


@pytest.mark.parametrize("option", ["--port", "--grpc-port"])
def test_a_busy_port_gets_one_line(option):
    with socket.create_server(("127.0.0.1", 0)) as taken:
        port = taken.getsockname()[1]
        line = refusal("./absent", option, port)
    assert line == f"error: Port {port} is in use: choose another with {option}."


def test_an_absent_cluster_gets_one_line():
    address = f"127.0.0.1:{free_ports(1)[0]}"
    line = refusal("./absent", "--address", address, env=cluster.ENVIRONMENT)
    assert line == f"error: can't join Ray at {address}: Connection refused"


def test_an_unknown_architecture_gets_one_line(tmp_path):
    shutil.copytree(tiny("llama", text=True), tmp_path, dirs_exist_ok=True)
    config = json.loads((tmp_path / "config.json").read_text())
    (tmp_path / "config.json").write_text(json.dumps(config | {"model_type": "abacus"}))
    assert "abacus" in refusal(tmp_path)


def test_a_model_without_a_tokenizer_gets_one_line():
    assert "tokenizer" in refusal(tiny("llama"))
