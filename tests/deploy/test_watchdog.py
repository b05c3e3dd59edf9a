import signal
import subprocess
import sys

import pytest

PROGRAM = """
import asyncio, os, signal, time
from deploy.serve.watchdog import watch

async def main():
    faults = []
    task = asyncio.create_task(watch(2, lambda: faults and 1 / 0))
    await asyncio.sleep(0)
    {}

asyncio.run(main())
"""


@pytest.mark.parametrize(
    ("then", "status"),
    [
        ("os.kill(os.getpid(), signal.SIGSTOP)", -signal.SIGKILL),
        ("time.sleep(50)", -signal.SIGKILL),
        ("faults.append(1); await asyncio.sleep(50)", 1),
        ("await asyncio.to_thread(time.sleep, 3)", 0),  # A long step.
    ],
)
def test_only_a_hung_or_failed_process_is_ended(then, status):
    command = [sys.executable, "-c", PROGRAM.format(then)]
    assert subprocess.run(command, timeout=40).returncode == status
