"""Lending cores, through the real locks."""

import subprocess
import sys
import tempfile

import pytest

from baton.engine.cores import Cores

BUSY = """
from baton.engine.cores import Cores
Cores(1, 2).set_busy(True)
print(flush=True)
input()
"""


@pytest.fixture(autouse=True)
def machine(tmp_path, monkeypatch):
    monkeypatch.setenv("TMPDIR", str(tmp_path))
    monkeypatch.setattr(tempfile, "tempdir", None)


def test_busy_workers_divide_all_the_cores():
    first, *others = workers = [Cores(3, 12) for _ in range(4)]
    first.set_busy(True)
    allowed = [first.allowed()]
    for other in others:
        other.set_busy(True)
        allowed.append(first.allowed())
    others[0].set_busy(False)
    others[1].close()
    assert [*allowed, first.allowed()] == [12, 6, 4, 3, 6]
    for worker in workers:
        worker.close()


def test_a_worker_that_is_killed_gives_its_cores_back():
    cores = Cores(1, 2)
    pipes = dict(stdin=subprocess.PIPE, stdout=subprocess.PIPE)
    with subprocess.Popen([sys.executable, "-c", BUSY], **pipes) as other:
        other.stdout.readline()
        while_busy = cores.allowed()
        other.kill()
    assert (while_busy, cores.allowed()) == (1, 2)
    cores.close()


def test_without_a_total_or_a_folder_a_worker_keeps_to_its_own(monkeypatch):
    assert Cores(2, None).allowed() == 2
    monkeypatch.setattr(tempfile, "tempdir", "/no such folder")
    cores = Cores(2, 8)
    cores.set_busy(True)
    assert cores.allowed() == 2


def test_only_a_busy_prefill_worker_counts_as_prompts_that_wait():
    decode, other = Cores(1, 2), Cores(1, 2)
    other.set_busy(True)
    assert not decode.prompts_wait()
    other.set_busy(True, prefill=True)
    assert decode.prompts_wait()
    assert (decode.allowed(), other.allowed()) == (1, 2)
    other.set_busy(False, prefill=True)
    assert not decode.prompts_wait()
    other.close()
