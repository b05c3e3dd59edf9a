import json
import math
from types import SimpleNamespace
from unittest import mock

import torch
import torch._dynamo  # Recording a graph imports it, which fails once torch.cuda is patched.
from torch.autograd import DeviceType

from baton.engine.load_plan import LoadPlan
from baton.engine_config import EngineConfig
from benchmarks.gpu import decode, mla, prefill, report
from benchmarks.gpu.__main__ import PARTS
from benchmarks.gpu.workload import V2_LITE, Workload

CPU = torch.device("cpu")
NARROW = dict(
    vocab_size=64, hidden_size=64, num_hidden_layers=1, num_attention_heads=2, kv_lora_rank=128,
    first_k_dense_replace=0, moe_intermediate_size=32, n_routed_experts=4, num_experts_per_tok=2,
)  # fmt: skip
TINY = Workload(
    V2_LITE | NARROW, CPU, rounds=1, calls=1, batches=(1,), traced_batches=(1,), decode_context=16,
    decode_steps=2, mla_batch=2, long_context=20, prompts=1, prompt_tokens=2, token_budget=2,
    copy_bytes=4096, gemm_side=16,
)  # fmt: skip


def assert_counts_follow_from_the_loaders_tensors(folder):
    (folder / "config.json").write_text(json.dumps(V2_LITE))
    manifest = LoadPlan.read(folder, EngineConfig(gpu=0), weights=False).manifest
    assert round(manifest.parameters / 1e9, 1) == 15.7  # As published.
    pages = 128 * 4096 // 16
    assert mla.cache_bytes(Workload(V2_LITE, CPU)) == pages * manifest.layout.entry_bytes("kv")

    per_token = sum(
        math.prod(shape) * (6 if ".experts." in name else 64) // 64
        for name, shape in manifest.shapes.items()
        if ".layers." in name and len(shape) == 2
    )
    pairs = int(torch.ones(2048, 2048).tril().count_nonzero())
    scores, values = 27 * 16 * pairs * 192, 27 * 16 * pairs * 128
    products = 2048 * per_token + scores + values + math.prod(manifest.shapes["lm_head.weight"])
    assert prefill.prompt_flops(V2_LITE, 2048) == 2 * products


def profiler_that_saw(*spans):
    profiler = mock.MagicMock()
    profiler.return_value.__enter__.return_value.events.return_value = [
        SimpleNamespace(device_type=device, time_range=SimpleNamespace(start=start, end=end))
        for device, start, end in spans
    ]
    return profiler


def test_every_part_runs_on_the_simulator_and_counts_right(monkeypatch, tmp_path, capsys):
    assert_counts_follow_from_the_loaders_tensors(tmp_path)

    monkeypatch.setenv("FLASHINFER_NO_DOWNLOAD", "1")
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")
    from tests.baton.kernels.cuda import simulator

    simulator.install(monkeypatch, simulator.HOPPER)
    gpu, host = DeviceType.CUDA, DeviceType.CPU
    spans = (gpu, 17, 20), (gpu, 10, 15), (gpu, 11, 12), (gpu, 14, 16), (host, 0, 30)
    monkeypatch.setattr(decode, "profile", profiler_that_saw(*spans))
    for part in PARTS:
        report.run(part, TINY)

    rows = [" ".join(line.split()) for line in capsys.readouterr().out.splitlines()]
    assert [row.split()[0] for row in rows] == ["MLA", "Graph's", "Host", "Prefill,", "GPU", "NIXL"]
    assert "90.0% 95%, missed" in rows[4]
