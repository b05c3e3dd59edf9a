"""What `baton serve` costs before its first request: time to ready, memory, and idle CPU.

Run `python -m benchmarks.idle MODEL [FLAGS]` from a checkout. The flags are `baton serve`'s.
"""

import re
import sys
import time

import psutil

from tests.support.service import Service

SETTLE_SECONDS, IDLE_SECONDS = 5, 20
NAMES = re.compile(
    r"(?<=:)(prefill|decode|router)\b|ServeController|(?<=launch\.)(supervisor|driver)"
    r"|gcs_server|raylet|log_monitor|(Dashboard|RuntimeEnv)Agent"
)


def name(process: psutil.Process) -> str:
    found = NAMES.search(" ".join(process.cmdline()))
    return found[0] if found else process.name()


def cpu_seconds(process: psutil.Process) -> float:
    """From the process's CPU clock, since the usual counters tick only every 10 ms."""
    return time.clock_gettime(~process.pid << 3 | 2)  # As clock_getcpuclockid(3) makes it.


def report(service: Service) -> None:
    time.sleep(SETTLE_SECONDS)
    before = {process: cpu_seconds(process) for process in service.processes()}
    time.sleep(IDLE_SECONDS)
    shares = {each: (cpu_seconds(each) - was) / IDLE_SECONDS for each, was in before.items()}
    print(f"{'Process':<18}{'Resident MiB':>14}{'Idle CPU':>10}")
    for process in sorted(shares, key=shares.__getitem__, reverse=True):
        mib = process.memory_info().rss / 2**20
        print(f"{name(process):<18}{mib:>14,.0f}{shares[process]:>10.2%}")
    print(f"{'All, of one core':<32}{sum(shares.values()):>10.2%}")


def main() -> None:
    if len(sys.argv) < 2:
        sys.exit(__doc__)
    started = time.monotonic()
    with Service(*sys.argv[1:]) as service:
        service.wait_ready()
        print(f"Ready after {time.monotonic() - started:.1f} s")
        report(service)


if __name__ == "__main__":
    main()
