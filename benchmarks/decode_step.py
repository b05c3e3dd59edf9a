"""The whole decode step on one CPU thread: the tuned kernels against the `reference` ones.

Run `python -m benchmarks.decode_step` from a checkout. The two engines take turns, so a change in
the machine's speed affects both. A step runs from `Engine.launch` until its samples have landed.
"""

import statistics
import time
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from transformers.utils import logging

from baton.engine.config import EngineConfig
from baton.engine.engine import Engine
from baton.sampling import Sampling
from baton.scheduler.plan import Plan, Row, RowKind
from tests.support.models import smollm, smollm_mla

BATCH, CONTEXT, PAGE_SIZE = 8, 512, 16
ROUNDS = 21
MODELS = {"SmolLM2-135M": smollm, "SmolLM2-135M as MLA": smollm_mla}
GREEDY = Sampling(temperature=0)


def decode_rows() -> list[Row]:
    """Rows whose pages are scattered over the pool, as they are in a busy worker."""
    pages = 1 + torch.randperm(BATCH * CONTEXT // PAGE_SIZE).view(BATCH, -1)
    return [
        Row(
            request_id=str(index),
            kind=RowKind.DECODE,
            offset=CONTEXT - 1,
            length=1,
            known=1,
            tokens=(1000 + index,),
            successors=(),
            produces=1,
            seat=1 + index,
            slot=None,
            new_pages=held,
            held_pages=len(held),
        )
        for index, held in enumerate(pages.tolist())
    ]


def load(folder: Path, config: EngineConfig) -> Engine:
    engine = Engine(folder, config)
    engine.warm_up()
    # A step's cost doesn't depend on what the cache holds, so noise stands in for a prefill.
    for pool in engine.pools.tensors.values():
        pool.normal_()
    return engine


def step_seconds(engine: Engine, rows: list[Row]) -> float:
    settings = {row.request_id: GREEDY for row in rows}
    start = time.perf_counter()
    engine.launch(Plan(0, rows), settings).result()
    return time.perf_counter() - start


def compare(name: str, folder: Path) -> None:
    shared = EngineConfig(
        threads=1,
        max_num_seqs=BATCH,
        max_model_len=2 * CONTEXT,
        block_size=PAGE_SIZE,
        num_blocks=1 + BATCH * CONTEXT // PAGE_SIZE,
    )
    plain = replace(shared, kernels="reference", dtype="float32")
    rows = decode_rows()
    with closing(load(folder, plain)) as reference, closing(load(folder, shared)) as tuned:
        rounds = [(step_seconds(reference, rows), step_seconds(tuned, rows)) for _ in range(ROUNDS)]
    slow, fast = (1000 * statistics.median(seconds) for seconds in zip(*rounds, strict=True))
    low, middle, high = statistics.quantiles([before / after for before, after in rounds])
    print(f"{name:<22}{slow:>13.1f}{fast:>10.1f}{middle:>7.2f}x ({low:.2f} to {high:.2f})")


def main() -> None:
    torch.manual_seed(0)
    logging.disable_progress_bar()
    print(f"Batch {BATCH}, context {CONTEXT}, one thread; medians of {ROUNDS} steps")
    print(f"{'Model':<22}{'reference ms':>13}{'tuned ms':>10}   ratio (quartiles)")
    for name, folder in MODELS.items():
        compare(name, folder())


if __name__ == "__main__":
    main()
