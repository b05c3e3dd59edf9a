"""How long a flip takes, against the start of one more worker, while two streams run."""

import statistics
import time
from collections.abc import Callable
from typing import Any

from benchmarks.spread import spread
from deploy.remote import Remote
from tests.support.models import SMOLLM
from tests.support.operations import ids
from tests.support.service import Service, wait_until
from tests.support.traffic import Traffic

ROUNDS = 3


def main() -> None:
    with Service(SMOLLM, "--prefill", 1, "--decode", 2) as service:
        remote = Remote(service.wait_ready().url)

        def ready(role: str) -> int:
            return sum((w["role"], w["state"]) == (role, "ready") for w in service.workers())

        def seconds(path: str, body: dict[str, Any], is_done: Callable[[], bool]) -> float:
            time.sleep(3)
            began = time.monotonic()
            remote.call(path, body)
            wait_until(is_done, 300)
            return time.monotonic() - began

        flips, starts = [], []
        with Traffic(service, clients=2):
            for _ in range(ROUNDS):
                worker = {"worker": min(ids(service, "decode"))}
                flips.append(seconds("/admin/flip", worker, lambda: ready("prefill") == 2))
                flips.append(seconds("/admin/flip", worker, lambda: ready("decode") == 2))
                starts.append(seconds("/admin/scale", {"decode": 3}, lambda: ready("decode") == 3))
                service.command("scale", "--decode", 2).check_returncode()
    print(f"A flip: {spread(flips)} s. A start: {spread(starts)} s.")
    print(f"The slowest flip, over the median start: {max(flips) / statistics.median(starts):.3f}")


if __name__ == "__main__":
    main()
