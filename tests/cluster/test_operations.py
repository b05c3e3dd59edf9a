"""Scaling, draining and stopping, in order, on one service and then a second beside it."""

import json
import re
import signal
import subprocess
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from baton.errors import SetupError
from deploy.remote import Remote, ServiceError
from tests.support.exactness import EXACT, assert_exact_and_split, complete
from tests.support.models import tiny
from tests.support.operations import healthy, ids, long_request, run
from tests.support.oracle import assert_exact, random_prompt
from tests.support.service import Service, wait_until
from tests.support.traffic import Traffic

KEY = "open-sesame"
# Any queue at all misses this first target, and no step misses the second.
SCALING = ["--max-prefill", 2, "--max-decode", 2, "--ttft-slo-ms", 1, "--itl-slo-ms", 60_000]
PATIENT = ["--drain-seconds", 240]  # Enough for a loaded machine.
SELF_SIGN = (
    "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -nodes -subj /CN=test "
    "-addext subjectAltName=IP:127.0.0.1 -keyout key.pem -out cert.pem"
)


@pytest.fixture(scope="module")
def folder():
    return tiny("nemotron_h", text=True)


@pytest.fixture(scope="module")
def service(folder):
    with Service(folder, *EXACT, *SCALING, *PATIENT, api_key=KEY) as service:
        yield service.wait_ready()


def status(service):
    return json.loads(service.get("/admin/status"))


def test_the_admin_key_is_made_and_saved_and_the_api_key_stops_nothing(service):
    file = service.key_folder / "admin-key"
    assert f"Admin key   in {file}" in service.output
    assert (file.stat().st_mode & 0o777, file.parent.stat().st_mode & 0o777) == (0o600, 0o700)
    with pytest.raises(SetupError, match="needs the admin key"):
        Remote(service.url, KEY).call("/admin/stop", {})
    logs = Path(re.search(r"Logs +(.+)", service.output)[1]).parent
    texts = [each.read_bytes() for each in logs.rglob("*") if each.is_file()]
    texts.append(service.output.encode())
    assert len(texts) > 10
    assert not [key for key in (KEY.encode(), file.read_bytes()) if key in b"".join(texts)]


def test_status_shows_the_workers_and_their_link(service, folder):
    assert_exact_and_split(service, folder, recurrent=True)
    (prefill,), (decode,) = ids(service, "prefill"), ids(service, "decode")
    table = run(service, "status")
    assert "1 prefill (auto, 1 to 2)" in table
    hashes = r"[0-9a-f]{12} +[0-9a-f]+"
    assert re.search(
        rf"^{decode} +decode +ready +127.0.0.1 +\d+ +{hashes} +\d+ +0 +0 +0% ", table, re.M
    )
    assert re.search(rf"^{prefill} +{decode} +\w+ +[\d.]+ MB +[\d,]+ MB/s$", table, re.M)
    assert KEY not in service.output + service.get("/admin/status")


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["scale"], "Give --prefill N"),
        (["scale", "--decode", 0], "decode: Input should be greater than or equal to 1"),
        (["drain", "decode-absent"], "no worker 'decode-absent' is running"),
        (["stop", "--admin-key", "wrong"], "needs its key: use --admin-key"),
    ],
)
def test_a_bad_command_gets_one_line(service, arguments, message):
    result = service.command(*arguments)
    (line,) = result.stderr.splitlines()
    assert result.returncode == 1
    assert message in line


def test_a_prompt_heavy_load_adds_a_prefill_worker_and_no_decode_worker(service):
    with Traffic(service, clients=8, prompt_tokens=1500, max_tokens=1):
        wait_until(lambda: status(service)["roles"]["prefill"]["wanted"] == 2, 120)
    wait_until(lambda: len(ids(service, "prefill")) == 2, 120)
    assert [worker["role"] for worker in status(service)["workers"]].count("decode") == 1


def test_scaling_down_under_load_loses_no_stream(service, folder):
    assert "2 decode (pinned)" in run(service, "scale", "--decode", 2)
    with Traffic(service, clients=4) as traffic:
        run(service, "scale", "--prefill", 1, "--decode", 1)
    traffic.assert_exact(folder)
    assert [worker["role"] for worker in service.workers()] == ["prefill", "decode"]


def test_draining_the_only_decode_worker_moves_its_streams(service):
    (old,), prefills = ids(service, "decode"), ids(service, "prefill")
    moved = service.metric("baton_migrations_total")
    with Traffic(service, max_tokens=500):
        run(service, "drain", old)
    assert service.metric("baton_migrations_total") > moved
    assert len(ids(service, "decode") - {old}) == len(ids(service, "decode")) == 1
    assert ids(service, "prefill") == prefills
    assert "Lost" not in service.output


def test_a_second_service_runs_beside_it_until_it_is_stopped(service, folder, tmp_path):
    flags, env = service.join_flags()
    other_folder = tiny("llama", text=True)
    prompt = random_prompt(30)
    flags += [*EXACT, *PATIENT, "--prefill", 0, "--max-decode", 2, "--detach"]
    with Service(other_folder, *flags, env=env) as namesake:
        assert namesake.process.wait(120) == 1
        assert "already runs 'baton'" in namesake.output
    subprocess.run(SELF_SIGN.split(), cwd=tmp_path, check=True, capture_output=True)
    flags += ["--name", "other", "--ssl-certfile", "cert.pem", "--ssl-keyfile", "key.pem"]
    options = dict(cwd=tmp_path, env=env, api_key="another", issuer=tmp_path / "cert.pem")
    with Service(other_folder, *flags, **options) as other:
        assert other.process.wait(300) == 0, other.output
        assert f"{other.url}/v1" in other.output
        run(other, "chat")
        with pytest.raises(SetupError, match="SSL_CERT_FILE"):
            Remote(other.url, "another").call("/admin/status")
        assert_exact(other_folder, prompt, *complete(other, prompt))
        (worker,) = other.workers()
        assert len(service.workers()) == 2
        with ThreadPoolExecutor() as pool:
            answer = long_request(other, pool, 600)
            assert run(other, "stop") == "Stopped.\n"
        assert answer.result()["usage"]["completion_tokens"] == 600
        wait_until(lambda: not psutil.pid_exists(worker["pid"]), 60)
    assert_exact_and_split(service, folder, recurrent=True, seed=2)


def test_sigterm_finishes_the_streams_and_refuses_new_requests(service):
    remote = Remote(service.url, KEY)
    with ThreadPoolExecutor() as pool:
        answer = long_request(service, pool, 1500)
        service.process.send_signal(signal.SIGTERM)
        wait_until(lambda: not healthy(service), 60)
        with pytest.raises(ServiceError, match="the service is stopping"):
            remote.call("/v1/completions", {"prompt": "Hello"})
    assert answer.result()["usage"]["completion_tokens"] == 1500
    assert service.process.wait(120) == 0
    assert not service.processes()
    assert "Traceback" not in service.output
