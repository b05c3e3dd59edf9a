"""`make test-gpu`'s runner, on stand-in groups."""

import os
import subprocess
import sys
import textwrap
import time

import psutil
import pytest

from tests.gpu.harness import kit, results
from tests.gpu.harness.runner import LOG, RESULTS, Group, Runner

HEADING = dict(scope="stand-ins")
STAND_INS = {
    "passes": """
        def test_one(record_property): record_property("speed", "7 tokens/s")
        def test_two(): pytest.skip("needs CUDA")
    """,
    "fails": """
        def test_one(): assert 1 == 2
        def test_two(): pass
    """,
    "crashes": """
        def test_one(): pass
        def test_two(): ctypes.string_at(0)
        def test_three(): pass
    """,
    "hangs": """
        def test_one():
            signal.signal(signal.SIGTERM, signal.SIG_IGN)
            code = "import time\\ndef hung_child(): time.sleep(600)\\nhung_child()"
            print("child", subprocess.Popen([sys.executable, "-c", code]).pid)
        def test_two(): time.sleep(600)
        def test_three(): pass
    """,
    "crashes_on_import": "os.abort()",
    "cannot_import": "import a_missing_package",
    "skips": "def test_one(): pytest.skip('no reason')",
}


@pytest.fixture
def group(tmp_path):
    def make(name, share=1, required=False):
        file = tmp_path / f"test_{name}.py"
        imports = "import ctypes, os, pytest, signal, subprocess, sys, time\n"
        file.write_text(imports + textwrap.dedent(STAND_INS[name]))
        return Group(name, (str(file),), share, required)

    return make


def run(out, groups, seconds=300):
    return Runner(out, time.monotonic() + seconds, dict(os.environ)).run(groups, HEADING)


def outcomes(out):
    return [
        (record["group"], (record["test"] or "").partition("::test_")[2], record["outcome"])
        for record in results.read(out / RESULTS)
        if "test" in record
    ]


def test_a_fault_costs_only_its_own_group(group, tmp_path):
    names = ["crashes", "fails", "crashes_on_import", "cannot_import", "passes"]
    assert not run(tmp_path, [group(name) for name in names])
    assert outcomes(tmp_path) == [
        ("crashes", "one", "passed"),
        ("crashes", "two", "crashed"),
        ("crashes", "three", "skipped"),
        ("fails", "one", "failed"),
        ("fails", "two", "passed"),
        ("crashes_on_import", "", "crashed"),
        ("cannot_import", "", "failed"),
        ("passes", "one", "passed"),
        ("passes", "two", "needs CUDA"),
    ]
    log = (tmp_path / LOG).read_text()
    for line in ("Segmentation fault", "assert 1 == 2", "a_missing_package", "speed: 7 tokens/s"):
        assert line in log


def test_a_hang_is_ended_with_its_children_and_the_next_group_runs(group, tmp_path):
    assert not run(tmp_path, [group("hangs"), group("passes", share=9)], seconds=80)
    assert outcomes(tmp_path)[:4] == [
        ("hangs", "one", "passed"),
        ("hangs", "two", "timed out"),
        ("hangs", "three", "skipped"),
        ("passes", "one", "passed"),
    ]
    log = (tmp_path / LOG).read_text()
    assert "in test_two" in log
    assert "in hung_child" in log
    child = int(log.partition("child ")[2].split()[0])
    assert not psutil.pid_exists(child) or psutil.Process(child).status() == "zombie"


def test_what_the_deadline_leaves_out_is_listed(group, tmp_path):
    assert not run(tmp_path, [group("hangs", share=1000), group("passes")], seconds=6)
    *_, last, summary = results.read(tmp_path / RESULTS)
    assert last == dict(group="passes", test=None, outcome="skipped", why="the deadline had come")
    assert summary["passed"] is False


def test_nothing_runs_after_a_required_group_fails(group, tmp_path):
    assert not run(tmp_path, [group("fails", required=True), group("passes")])
    assert outcomes(tmp_path)[-1] == ("passes", "", "skipped")


def test_a_run_of_only_the_required_group_fails(group, tmp_path):
    assert not run(tmp_path, [group("passes", required=True)])


def test_a_run_adds_to_the_files_and_is_judged_alone(group, tmp_path):
    assert not run(tmp_path, [group("skips")])
    assert run(tmp_path, [group("passes")])
    assert [name for name, *_ in outcomes(tmp_path)] == ["skips", "passes", "passes"]
    assert results.read(tmp_path / RESULTS)[-3]["figures"] == {"speed": "7 tokens/s"}


def test_the_preflight_names_all_that_is_missing_at_once(tmp_path):
    for module in ("torch", "nixl", "grpc", "flashinfer", "fla", "transformers", "triton"):
        (tmp_path / f"{module}.py").write_text(f"raise ImportError('no {module} here')")
    bare = dict(PYTHONPATH=str(tmp_path), PATH="", CUDA_HOME=str(tmp_path))
    command = [sys.executable, "-m", "tests.gpu", "--no-kit", "--out", tmp_path]
    ended = subprocess.run(command, cwd=kit.ROOT, env=bare, capture_output=True, text=True)
    assert ended.returncode == 1
    for missing in ("no torch", "no nixl", "no grpc", "nvcc", "a C compiler", "a C++ compiler"):
        assert missing in ended.stdout
    assert ("serving", "", "skipped") in outcomes(tmp_path)
