import os

import pytest

from baton.engine_config import Resources
from baton.errors import SetupError
from baton.settings import Settings
from deploy.resources import (
    divide,
    divide_cluster,
    gpu_fraction,
    gpu_ordinal,
    on_node,
    usable_cores,
)


@pytest.mark.parametrize(
    ("options", "cores", "gpus", "threads", "fraction", "sharers"),
    [
        ({}, 2, 0, 1, 0, 2),
        ({"prefill": 0}, 2, 0, 2, 0, 1),
        ({"prefill": 3, "decode": 4}, 2, 0, 1, 0, 7),
        ({"decode": 2}, 16, 0, 5, 0, 3),
        ({"max_decode": 3}, 8, 2, 2, 0.5, 2),
        ({"device": "cpu"}, 8, 4, 4, 0, 2),
        ({}, 8, 1, 4, 0.5, 2),
        ({"prefill": 0}, 8, 1, 8, 1, 1),
        ({}, 8, 8, 4, 1, 1),
        ({"decode": 2}, 8, 2, 2, 0.5, 2),
        ({"decode": 5}, 8, 1, 1, 0.1666, 6),
        ({"gpus_per_worker": 0.25}, 8, 1, 4, 0.25, 4),
        ({"gpus_per_worker": 0.4}, 8, 1, 4, 0.5, 2),
        ({"decode_tp": 2, "max_decode": 2}, 10, 0, 2, 0, 5),
        ({"prefill_tp": 2, "decode_tp": 4}, 12, 8, 2, 1, 1),
    ],
)
def test_each_rank_gets_its_part_of_the_cores_and_gpus(
    options, cores, gpus, threads, fraction, sharers
):
    resources = divide(Settings(model="m", **options), cores, gpus)
    assert resources == Resources(threads=threads, sharers=sharers, gpu=0 if fraction else None)
    assert gpu_fraction(resources) == fraction


@pytest.mark.parametrize(
    ("options", "gpus", "each"),
    [
        ({}, 0, 0),
        ({}, 1, 0.5),
        ({"max_decode": 8}, 2, 1),
        ({"device": "cuda"}, 0, 1),
        ({"gpus_per_worker": 1, "decode": 4}, 1, 1),
        ({"tensor_parallel_size": 4}, 2, 1),
        ({"tensor_parallel_size": 4}, 0, 0),
    ],
)
def test_a_cluster_may_get_its_gpus_later(options, gpus, each):
    assert gpu_fraction(divide_cluster(Settings(model="m", **options), gpus)) == each


def test_a_node_is_divided_among_the_workers_that_may_be_placed_on_it():
    cpu, gpu = Resources(sharers=9), Resources(gpu=0)
    assert on_node(cpu, ranks=5, nodes=2, cores=16) == Resources(threads=5, sharers=3)
    assert on_node(gpu, ranks=4, nodes=1, cores=16) == Resources(threads=4, gpu=0)
    assert on_node(cpu, ranks=12, nodes=2, cores=16, gang=4) == Resources(threads=2, sharers=8)


@pytest.mark.parametrize(
    ("options", "gpus", "message"),
    [
        ({"gpus_per_worker": 1}, 1, "don't fit on 1 GPU.*--prefill 0"),
        # 1.8 GPUs in all, but no GPU holds two.
        ({"gpus_per_worker": 0.6, "decode": 2}, 2, "3 workers .* don't fit on 2 GPUs"),
        ({"device": "cuda"}, 0, "--device cuda needs a GPU"),
        ({"gpus_per_worker": 1}, 0, "--gpus-per-worker needs a GPU"),
        ({"gpus_per_worker": 1, "device": "cpu"}, 2, "--device cpu"),
        ({"decode_tp": 2}, 2, r"needs 3 \(1 x 1 for prefill and 1 x 2 for decode\), but found 2"),
        ({"decode_tp": 2, "gpus_per_worker": 0.5}, 8, "each takes a GPU"),
    ],
)
def test_workers_that_cannot_be_placed_are_refused(options, gpus, message):
    with pytest.raises(SetupError, match=message):
        divide(Settings(model="m", **options), 8, gpus)


def test_gpu_ordinals_count_the_visible_gpus():
    assert gpu_ordinal(3, None) == 3
    assert gpu_ordinal("2", "5,2") == 1
    assert gpu_ordinal("GPU-b", "GPU-a,GPU-b") == 1


@pytest.mark.parametrize(
    ("groups", "files", "cores"),
    [
        ("", {}, 8),
        ("0::/", {"cpu.max": "max 100000"}, 8),
        ("0::/", {"cpu.max": "250000 100000"}, 2),
        ("0::/", {"cpu.max": "50000 100000"}, 1),
        ("0::/", {"cpu.max": "1600000 100000"}, 8),
        ("0::/a/b", {"a/cpu.max": "300000 100000", "a/b/cpu.max": "max 100000"}, 3),
        ("1:cpu:/", {"cpu/cpu.cfs_quota_us": "-1", "cpu/cpu.cfs_period_us": "1000"}, 8),
        ("1:cpu:/pod", {"cpu/cpu.cfs_quota_us": "4000", "cpu/cpu.cfs_period_us": "1000"}, 4),
    ],
)
def test_usable_cores_follow_affinity_and_quota(tmp_path, monkeypatch, groups, files, cores):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: set(range(8)))
    files = {f"sys/fs/cgroup/{name}": text for name, text in files.items()}
    for name, text in (files | {"proc/self/cgroup": groups}).items():
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        (tmp_path / name).write_text(text)
    assert usable_cores(tmp_path) == cores
