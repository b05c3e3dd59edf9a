"""The time to plan a step with 256 running requests, as the queue and the cache grow.

python -m benchmarks.planning
"""

import itertools
import statistics
import time

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import Finish, StepCompleted, TokensProduced
from baton.scheduler.scheduler import Scheduler

RUNNING, PAGE, STEPS, TURN = 256, 16, 400, 40
CASES = [(0, 0), (10_000, 0), (0, 200_000), (10_000, 200_000)]


class Worker:
    """Requests end and start all the time, and each new page evicts a cached one."""

    def __init__(self, waiting: int, cached_pages: int, recurrent: bool) -> None:
        config = SchedulerConfig(
            page_size=PAGE,
            pages=RUNNING * 48 + cached_pages,
            slots=4 * RUNNING if recurrent else None,
            token_budget=8192,
            max_rows=RUNNING,
            prefix_caching=True,
            host_pages=0,
            local_prefill_tokens=0,
        )
        self.rows: list[int] = []
        self._scheduler = Scheduler(config)
        self._numbers = itertools.count()
        self._left: dict[str, int] = {}
        for _ in range(config.pages // 500):
            self._submit(500 * PAGE, 1)
        while self._left:
            self.step(replace=False)
        for index in range(RUNNING + waiting):
            self._submit(256 + index % PAGE, 20 + index % RUNNING)
        for _ in range(20):
            self.step()

    def step(self, replace: bool = True) -> float:
        scheduler = self._scheduler
        started = time.thread_time()
        plan = scheduler.plan()
        seconds = time.thread_time() - started
        self.rows.append(len(plan.rows))
        for row in plan.rows:
            if row.produces:
                scheduler.report(TokensProduced(row.request_id, (7,)))
                self._left[row.request_id] -= 1
                if not self._left[row.request_id]:
                    scheduler.report(Finish(row.request_id))
                    del self._left[row.request_id]
                    if replace:
                        self._submit(256, RUNNING)
        scheduler.report(StepCompleted(plan.step))
        scheduler.cache_changes()
        return seconds

    def _submit(self, length: int, output: int) -> None:
        number = next(self._numbers)
        self._scheduler.submit(str(number), [number] * length, length + output)
        self._left[str(number)] = output


def main() -> None:
    print(f"{RUNNING} running; CPU time of a plan in ms, over {STEPS} steps in turns of {TURN}")
    print("model       waiting  more cached pages  median    p90  against the first")
    for recurrent in (False, True):
        workers = [Worker(*case, recurrent) for case in CASES]
        times: list[list[float]] = [[] for _ in workers]
        for _ in range(STEPS // TURN):
            for worker, seconds in zip(workers, times, strict=True):
                seconds += [worker.step() for _ in range(TURN)]
        assert all(statistics.median(w.rows[-STEPS:]) == RUNNING for w in workers)
        for (waiting, cached), seconds in zip(CASES, times, strict=True):
            median = statistics.median(seconds)
            p90 = statistics.quantiles(seconds, n=10)[-1]
            print(
                f"{'recurrent' if recurrent else 'attention':<10}{waiting:9}{cached:19}"
                f"{1000 * median:8.2f}{1000 * p90:7.2f}{median / statistics.median(times[0]):19.2f}"
            )


if __name__ == "__main__":
    main()
