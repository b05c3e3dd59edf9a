"""Single steps of an engine on the CPU, with no scheduler."""

import time
from dataclasses import replace
from pathlib import Path

import torch

from baton.engine.engine import Engine
from baton.engine.step import RequestState
from baton.engine_config import EngineConfig
from baton.sampling.params import SamplingParams
from baton.scheduler.plan import Plan, Row, RowKind

CONTEXT, PAGE_SIZE, MOST_ROWS = 512, 16, 32
PAGES = MOST_ROWS * CONTEXT // PAGE_SIZE


def decode_rows(batch: int) -> list[Row]:
    """Rows whose pages are scattered over the pool, as they are in a busy worker."""
    pages = 1 + torch.randperm(PAGES).view(MOST_ROWS, -1)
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
            req_index=1 + index,
            slot=None,
            new_pages=held,
            held_pages=len(held),
        )
        for index, held in enumerate(pages[:batch].tolist())
    ]


def prefill_rows() -> list[Row]:
    prompt = dict(offset=0, length=CONTEXT, known=CONTEXT, tokens=range(1000, 1000 + CONTEXT))
    return [replace(decode_rows(1)[0], kind=RowKind.PREFILL, **prompt)]


def load(folder: Path, config: EngineConfig) -> Engine:
    engine = Engine(folder, replace(config, block_size=PAGE_SIZE, num_blocks=1 + PAGES))
    engine.warm_up()
    # A step's cost doesn't depend on what the cache holds, so noise stands in for a prefill.
    for pool in engine.pools.tensors.values():
        pool.copy_(torch.randn(pool.shape[1:]))
    return engine


def step_seconds(engine: Engine, rows: list[Row]) -> float:
    """From the launch until the step completes."""
    requests = {row.request_id: RequestState(SamplingParams()) for row in rows}
    start = time.perf_counter()
    engine.launch(Plan(0, rows), requests).result()
    return time.perf_counter() - start
