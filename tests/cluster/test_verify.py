"""The `baton verify` command, from its start to its exit status."""

import re
import subprocess

import pytest

from tests.support.models import tiny
from tests.support.service import BATON, START_SECONDS

FLAGS = "--dtype float32 --device cpu --max-num-seqs 20"


@pytest.mark.parametrize(
    ("flags", "failed", "passed"),
    [
        ("", [], 13),
        # With no time to recover, its only decode worker isn't waited for.
        ("--prefill 0 --recovery-seconds 0", ["decode worker's death", "swapped model"], 6),
    ],
)
def test_only_a_set_up_that_loses_streams_fails_and_for_that_alone(flags, failed, passed, tmp_path):
    folder = tiny("nemotron_h", text=True, hidden_size=32, mamba_num_heads=2, chunk_size=16)
    config = tmp_path / "unequal.yaml"
    config.write_text("{num_blocks: 200, prefill_overrides: {num_blocks: 100}}")
    command = [BATON, "verify", folder, *FLAGS.split(), *flags.split(), "--config", config]
    run = subprocess.run(command, capture_output=True, text=True, timeout=2 * START_SECONDS)
    print(run.stdout, run.stderr)
    results = dict(re.findall(r"^(.+?)  +(pass|FAIL|skip)  ", run.stdout, re.MULTILINE))
    assert run.returncode == bool(failed)
    assert ("Prefill workers hold 1585" in run.stderr) == (not flags)
    assert [check for check, result in results.items() if result == "FAIL"] == failed
    results.pop("prefill worker's death", None)  # The kill may come too late to count.
    assert list(results.values()).count("pass") == passed
