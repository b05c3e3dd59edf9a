"""Replay a trace through the real placement, scheduler and prefix cache, with no model.

    python -m benchmarks.placement mooncake_conversation.jsonl

The trace is Mooncake's: each line has a time in ms, a length, and the ids of 512-token blocks. Here
a block is one page of 4 tokens. Workers compute at a fixed rate, and the router hears of their
caches only when a step completes.
"""

import argparse
import heapq
import itertools
import json
from pathlib import Path

from baton.scheduler.config import SchedulerConfig
from baton.scheduler.events import LeaseEnded, StepCompleted
from baton.scheduler.plan import Publish
from baton.scheduler.scheduler import Scheduler
from baton.v1 import worker_pb2 as pb
from router.dispatch import placement

PAGE, BLOCK, WORKERS, BUDGET = 4, 512, 4, 64
Trace = list[tuple[float, list[int]]]


def read_trace(path: Path) -> Trace:
    trace = []
    for line in path.read_text().splitlines():
        request = json.loads(line)
        tokens = [block for block in request["hash_ids"] for _ in range(PAGE)]
        length = max(2, -(-request["input_length"] * PAGE // BLOCK))
        trace.append((request["timestamp"] / 1000, tokens[:length]))
    return trace


class Worker:
    def __init__(self, pages: int) -> None:
        limits = dict(page_size=PAGE, pages=pages + 1, token_budget=BUDGET, max_rows=64)
        limits |= dict(host_pages=0, local_prefill_tokens=0)
        self.scheduler = Scheduler(
            SchedulerConfig(**limits, prefill_only=True, prefix_caching=True)
        )
        self.view = placement.WorkerView(pb.Description(page_size=PAGE, page_bytes=1))
        self.loads: dict[str, int] = {}
        self.step: int | None = None
        self.hits = self.computed = self.requests = 0

    def complete(self) -> None:
        assert self.step is not None
        self.scheduler.report(StepCompleted(self.step))
        self.step = None
        changes = self.scheduler.cache_changes().pages
        stored = [key for key, there in changes.items() if there]
        removed = changes.keys() - stored
        self.view.update(pb.Updates(pages=pb.CacheChanges(stored=stored, removed=removed)))

    def launch(self) -> int:
        """Returns the step's tokens."""
        while True:
            plan = self.scheduler.plan()
            for operation in plan.operations:
                assert isinstance(operation, Publish)
                self._hand_off(operation)
            if plan.rows or not plan.operations:
                break
        self.step = plan.step if plan.rows else None
        self.computed += (tokens := sum(row.length for row in plan.rows))
        return tokens

    def _hand_off(self, publish: Publish) -> None:
        request_id = publish.request_id
        left = (self.scheduler.length(request_id) or 0) - 1 - publish.extent.tokens
        self.view.tokens += left - self.loads[request_id]
        self.loads[request_id] = left
        if not publish.partial:
            self.hits += self.scheduler.cached_tokens(request_id)
            self.scheduler.report(LeaseEnded(request_id))


def replay(trace: Trace, count: int, pages: int, rate: float, by_cache: bool) -> list[Worker]:
    """`pages` and `rate`, in tokens a second, are for all the workers together."""
    workers = [Worker(pages // count) for _ in range(count)]
    owners = {worker.view: worker for worker in workers}
    turns = itertools.cycle(workers)
    events: list[tuple[float, int, Worker | None]] = [
        (t, i, None) for i, (t, _) in enumerate(trace)
    ]
    order = itertools.count(len(trace))
    while events:
        now, index, worker = heapq.heappop(events)
        if worker is not None:
            worker.complete()
        else:
            prompt = placement.Prompt(trace[index][1], b"", PAGE, hits=True)
            worker = next(turns)
            work = prompt.to_cover
            if by_cache:
                view, work = placement.pick_prefill(list(owners), prompt, offered=0)
                worker = owners[view]
            worker.scheduler.submit(str(index), prompt.tokens)
            worker.loads[str(index)] = work
            worker.requests = worker.requests + 1
            worker.view.tokens += work
        if worker.step is None and (tokens := worker.launch()):
            heapq.heappush(events, (now + tokens * count / rate, next(order), worker))
    return workers


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("trace", type=Path)
    trace = read_trace(parser.parse_args().trace)
    tokens = sum(len(prompt) - 1 for _, prompt in trace)
    print(f"{len(trace)} requests, {WORKERS} workers. Tokens, requests: the most over the mean.")
    print(
        "  cache  busy  pooled hits | Baton: of pooled  tokens  requests | round-robin: of pooled"
    )
    for pages, busy in itertools.product((4_000, 16_000, 64_000), (0.3, 0.9)):
        rate = tokens / trace[-1][0] / busy  # Without any hit, the workers are this busy.
        (pooled,) = replay(trace, 1, pages, rate, by_cache=False)
        ours, turns = (replay(trace, WORKERS, pages, rate, by_cache) for by_cache in (True, False))
        share, fair = (sum(w.hits for w in workers) / pooled.hits for workers in (ours, turns))
        loads = [w.computed for w in ours], [w.requests for w in ours]
        work, requests = (max(load) * WORKERS / sum(load) for load in loads)
        print(
            f"{pages * BLOCK / 1e6:6.1f}M{busy:6.0%}{pooled.hits / tokens:13.1%} |{share:17.1%}"
            f"{work:8.2f}{requests:10.2f} |{fair:23.1%}"
        )


if __name__ == "__main__":
    main()
