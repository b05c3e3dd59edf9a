"""Serve's controller, Ray's folder and the model's path change under one service, in order."""

import contextlib
import json
import shutil
import subprocess
import tempfile
from pathlib import Path
from urllib.error import HTTPError

import psutil
import pytest

from tests.support.exactness import EXACT, assert_exact_and_split
from tests.support.models import tiny
from tests.support.operations import find, ids, ranks, run
from tests.support.service import Service, wait_until
from tests.support.traffic import Traffic


@pytest.fixture(scope="module")
def folder():
    return tiny("llama", text=True)


@pytest.fixture(scope="module")
def link(folder, tmp_path_factory):
    link = tmp_path_factory.mktemp("models") / "current"
    link.symlink_to(folder)
    return link


@pytest.fixture(scope="module")
def temp_root():
    with tempfile.TemporaryDirectory(dir="/tmp") as root:  # Short enough for Ray's sockets.
        yield Path(root)


@pytest.fixture(scope="module")
def service(link, temp_root):
    flags = [*EXACT, "--prefill-tp", 2, "--drain-seconds", 240]
    with Service(link, *flags, env={"TMPDIR": str(temp_root)}) as service:
        yield service.wait_ready()


def status(service):
    """None while the controller doesn't answer."""
    with contextlib.suppress(HTTPError):
        return json.loads(service.get("/admin/status"))


def test_a_restart_of_serves_controller_replaces_nothing_and_loses_no_stream(service, folder):
    run(service, "scale", "--decode", 2)
    replicas = {each for role in ("prefill", "decode", "router") for each in ranks(service, role)}
    workers = service.workers()
    (controller,) = ranks(service, "ServeController")
    with Traffic(service, clients=2) as traffic:
        controller.kill()
        wait_until(lambda: set(ranks(service, "ServeController")) - {controller}, 120)
        recovering = wait_until(lambda: status(service), 120)
        wait_until(lambda: all(worker["pid"] for worker in status(service)["workers"]), 120)
    traffic.assert_exact(folder)
    assert [worker["state"] for worker in recovering["workers"]] == ["ready"] * 3
    assert len(replicas) == 5
    assert all(process.is_running() for process in replicas)
    assert ids(service, "prefill") | ids(service, "decode") == {each["id"] for each in workers}
    assert service.metric("baton_migrations_total") == 0
    assert "2 decode (pinned)" in run(service, "status")
    assert "Traceback" not in service.output


def test_a_worker_that_dies_with_the_controller_is_replaced_and_no_other(service, folder):
    prefills, (dead, kept) = ids(service, "prefill"), service.workers()[1:]
    (controller,) = ranks(service, "ServeController")
    with Traffic(service, clients=2) as traffic:
        controller.kill()
        psutil.Process(dead["pid"]).kill()
        wait_until(lambda: len(ids(service, "decode") - {dead["id"]}) == 2, 240)
    traffic.assert_exact(folder)
    assert kept["id"] in ids(service, "decode")
    assert ids(service, "prefill") == prefills


def test_the_new_controller_scales_and_drains(service, folder):
    run(service, "scale", "--decode", 1)
    (old,) = ids(service, "decode")
    with Traffic(service, clients=1) as traffic:
        run(service, "drain", old)
    traffic.assert_exact(folder)
    assert len(ids(service, "decode") - {old}) == 1


@pytest.mark.skipif(not shutil.which("systemd-tmpfiles"), reason="needs systemd-tmpfiles")
def test_systemd_leaves_rays_folder_alone(service, temp_root):
    (temp_root / "stale").touch()
    rule = f"d {temp_root} - - - 0"
    subprocess.run(["systemd-tmpfiles", "--clean", "-"], input=rule, text=True, check=True)
    assert not (temp_root / "stale").exists()
    assert list(temp_root.glob("baton-*/token"))


def test_a_restart_loads_a_symlinks_new_target(service, link):
    new = tiny("llama", text=True, seed=1)
    link.unlink()
    link.symlink_to(new)
    run(service, "restart")
    assert_exact_and_split(service, new, recurrent=False)


def test_the_loss_of_rays_folder_is_reported_and_the_workers_serve_on(service, link):
    rays_folder = Path(find(service, "gcs_server").cwd())
    wait_until(
        lambda: shutil.rmtree(rays_folder, ignore_errors=True) or not rays_folder.exists(), 60
    )
    service.wait_for_output(f"warning: {rays_folder}", 60)
    assert "no worker can start" in run(service, "status")
    assert_exact_and_split(service, link.resolve(), recurrent=False, seed=1)
    assert service.output.count("no worker can start") == 1
    assert service.stop() == 0
    assert not service.processes()
    assert "Traceback" not in service.output
