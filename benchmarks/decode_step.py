"""The whole decode step on one CPU thread: the tuned kernels against the `reference` ones.

Run `python -m benchmarks.decode_step` from a checkout. The two engines take turns, so a change in
the machine's speed affects both.
"""

import statistics
from contextlib import closing
from dataclasses import replace
from pathlib import Path

import torch
from transformers.utils import logging

from baton.engine_config import EngineConfig
from benchmarks.steps import CONTEXT, decode_rows, load, step_seconds
from tests.support.models import smollm, smollm_mla

BATCH, ROUNDS = 8, 21
MODELS = {"SmolLM2-135M": smollm, "SmolLM2-135M as MLA": smollm_mla}


def compare(name: str, folder: Path) -> None:
    shared = EngineConfig(threads=1, max_num_seqs=BATCH, max_model_len=2 * CONTEXT)
    plain = replace(shared, kernels="reference", dtype="float32")
    rows = decode_rows(BATCH)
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
