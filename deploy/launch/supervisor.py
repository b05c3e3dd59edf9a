"""Runs a command in a temporary folder, and sees that neither it nor the folder outlives stdin.

Ray's own clean-up can't be interrupted safely, and its processes leave their process group. This
process does nothing else, so it can clean up at any moment, whatever was killed.
"""

import contextlib
import ctypes
import os
import select
import signal
import subprocess
import sys
import tempfile
import time

import psutil

PR_SET_CHILD_SUBREAPER = 36
# A Unix socket's path has at most 107 bytes, and Ray adds up to 68 to the folder's.
LONGEST_TEMP_ROOT = 24


def supervise(grace_seconds: float, command: list[str]) -> int:
    terminated: list[int] = []
    signal.signal(signal.SIGTERM, lambda number, _: terminated.append(number))
    # Orphans become our children, not init's, so none can slip away.
    ctypes.CDLL(None).prctl(PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
    hang_up = select.poll()
    hang_up.register(sys.stdin, select.POLLHUP)

    root = None if len(os.fsencode(tempfile.gettempdir())) <= LONGEST_TEMP_ROOT else "/tmp"
    with tempfile.TemporaryDirectory(prefix="baton-", dir=root) as folder:
        try:
            child = subprocess.Popen(command, cwd=folder, env=os.environ | {"TMPDIR": folder})
            while child.poll() is None and not terminated and not hang_up.poll(200):
                pass
            deadline = time.monotonic() + grace_seconds
            while child.poll() is None and not terminated and time.monotonic() < deadline:
                time.sleep(0.05)
            status = child.returncode or 0
        finally:
            _kill_descendants()
    if status < 0:
        print(f"error: The service was killed: {signal.strsignal(-status)}.", file=sys.stderr)
    return 1 if status < 0 else status


def _kill_descendants() -> None:
    with contextlib.suppress(ChildProcessError):
        while True:
            for process in psutil.Process().children(recursive=True):
                with contextlib.suppress(psutil.NoSuchProcess):
                    process.kill()
            while os.waitid(os.P_ALL, 0, os.WEXITED | os.WNOHANG):  # Raises once no child is left.
                pass
            time.sleep(0.02)


if __name__ == "__main__":
    _, grace, *command = sys.argv
    sys.exit(supervise(float(grace), command))
