"""The `baton verify` command, from its start to its exit status."""

import re
import subprocess

import pytest

from tests.support.models import tiny
from tests.support.service import BATON, START_SECONDS

FLAGS = "--dtype float32 --device cpu --max-model-len 300 --num-blocks 200 --max-num-seqs 20"


@pytest.mark.parametrize(("recovery_seconds", "status"), [(300, 0), (0, 1)])
def test_only_a_set_up_that_loses_streams_fails_and_for_that_alone(recovery_seconds, status):
    """With no time to recover, its only decode worker isn't waited for."""
    folder = tiny("nemotron_h", text=True, hidden_size=32, mamba_num_heads=2, chunk_size=16)
    command = [BATON, "verify", folder, *FLAGS.split(), f"--recovery-seconds={recovery_seconds}"]
    run = subprocess.run(command, capture_output=True, text=True, timeout=2 * START_SECONDS)
    print(run.stdout, run.stderr)
    results = dict(re.findall(r"^(.+?)  +(pass|FAIL|skip)  ", run.stdout, re.MULTILINE))
    assert run.returncode == status
    assert results.pop("decode worker's death") == ("FAIL" if status else "pass")
    assert results.pop("prefill worker's death") != "FAIL"  # The kill may come too late to count.
    assert list(results.values()) == ["pass"] * 5
