"""A real engine whose weights are drawn on the device, so that nothing is written or read."""

import json
import tempfile
from collections.abc import Iterator, Sequence
from contextlib import closing, contextmanager
from dataclasses import dataclass, field
from pathlib import Path
from unittest import mock

import torch
from torch import Tensor

from baton.cache.layout import Layout
from baton.engine import load_plan
from baton.engine.engine import Engine
from baton.engine_config import EngineConfig
from baton.models.quantization.weight_format import WeightFormat
from baton.parallel import Size, held
from benchmarks.gpu.workload import PAGE_SIZE, Workload


@dataclass(frozen=True, slots=True)
class _RandomCheckpoint:
    device: torch.device
    formats: dict[str, WeightFormat] = field(default_factory=dict)

    def read(self, name: str, shape: Sequence[Size]) -> Tensor:
        tensor = torch.ones(*map(held, shape), dtype=torch.bfloat16, device=self.device)
        # A large embedding keeps tokens distinct to the last layer, so they spread over experts.
        return tensor if len(shape) == 1 else tensor.normal_(std=1 if "embed" in name else 0.02)

    def check(self, *expected: object) -> None:
        pass

    def stored_as(self, name: str) -> torch.dtype:
        return torch.bfloat16

    def checksum(self, part: int, parts: int) -> int:
        return 0

    def check_unchanged(self) -> None:
        pass

    def fingerprint(self) -> str:
        return "random"


@contextmanager
def _folder(work: Workload) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as name:
        Path(name, "config.json").write_text(json.dumps(work.model))
        yield Path(name)


def cache_layout(work: Workload) -> Layout:
    config = EngineConfig(gpu=0, block_size=PAGE_SIZE)
    with _folder(work) as folder:
        return load_plan.LoadPlan.read(folder, config, weights=False).manifest.layout


@contextmanager
def random_engine(work: Workload, rows: int, tokens: int) -> Iterator[Engine]:
    """With pages for `rows` requests of `tokens` each. Noise in its cache stands in for prefill."""
    config = EngineConfig(
        gpu=0,
        block_size=PAGE_SIZE,
        num_blocks=1 + rows * (2 + tokens // PAGE_SIZE),
        max_model_len=tokens,
        max_num_seqs=rows,
        max_num_batched_tokens=work.token_budget,
        enable_prefix_caching=False,
        local_prefill_tokens=0,
    )
    weights = _RandomCheckpoint(work.device)
    with _folder(work) as folder, mock.patch.object(load_plan, "Checkpoint", return_value=weights):
        engine = Engine(folder, config)
    with closing(engine):
        for pool in engine.pools.tensors.values():
            pool.normal_()
        yield engine
