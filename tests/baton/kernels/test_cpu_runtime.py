"""What surrounds the CPU kernels: threads, compilation and the cache of compiled code."""

import os
import shutil
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import llvmlite.binding
import pytest
import torch

import baton
from baton.kernels.cpu import CpuKernels
from tests.support.models import tiny

ROOT = Path(__file__).parents[3]
QUANTIZED = Path(__file__).with_name("test_cpu_quantized.py")
QUANTIZED_PRODUCTS = "test_products or every_code or a_row_has or dot_product"

SERVE = """
import sys
from pathlib import Path

from numba.core.dispatcher import Dispatcher

from baton.kernels import cpu
from baton.sampling.params import SamplingParams
from tests.support.engine import generate, make_engine

def compiled():
    modules = cpu.attention, cpu.linear, cpu.pointwise, cpu.recurrent, cpu.sampling
    functions = [value for module in modules for value in vars(module).values()]
    return sum(len(value.signatures) for value in functions if isinstance(value, Dispatcher))

for folder in sys.argv[1:]:
    before = compiled()
    engine = make_engine(Path(folder), dtype="auto", threads=2)
    engine.warm_up()
    warm = compiled()
    prompts = [[5] * length for length in (1, 2, 17, 130)]
    for options in {}, dict(temperature=0.7), dict(temperature=1, top_k=3):
        sampling = SamplingParams(**options)
        generate(engine, prompts, 3, sampling)
        generate(engine, prompts[:1], 3, sampling)
    assert before < warm == compiled(), (before, warm, compiled())
    engine.close()
"""

THREADS = """
import time
from concurrent.futures import ThreadPoolExecutor

import psutil
import torch

from baton.kernels.cpu import CpuKernels

x = torch.ones(300, 300)
matrix = CpuKernels(1).pack(x)
for threads in 1, 2:
    others = {thread.id for thread in psutil.Process().threads()}
    caller = ThreadPoolExecutor(1, initializer=torch.set_num_threads, initargs=(threads,))
    for work in (CpuKernels(threads).linear, x, matrix), (x.exp,):
        caller.submit(*work).result()
        time.sleep(0.3)
        started = {thread for thread in psutil.Process().threads() if thread.id not in others}
        assert len(started) == threads, started
        time.sleep(0.2)
        assert started <= set(psutil.Process().threads()), "a thread used CPU time while idle"
"""

BORROW = """
import os

import torch

from baton.kernels.cpu import CpuKernels

torch.set_num_threads(2)
kernels, x, seen = CpuKernels(4), torch.ones(300, 300), []
matrix = kernels.pack(x)
for _ in range(5):
    kernels.linear(x + x, matrix)
    seen.append(set(os.listdir("/proc/self/task")))
assert seen[-1] == seen[-2], seen
"""

SILU = """
import sys

import torch

from baton.kernels.cpu import CpuKernels, pointwise

x = torch.tensor([[1.0, 1.0]], dtype=getattr(torch, sys.argv[1]))
value = CpuKernels(1).activate(x, "swiglu").item()
print(f"{value:.2f}", "cached" if pointwise.swiglu.stats.cache_hits else "compiled")
"""


def python(*arguments, cwd=ROOT, **variables):
    environment = {key: value for key, value in os.environ.items() if key != "NUMBA_CACHE_DIR"}
    done = subprocess.run(
        [sys.executable, *map(str, arguments)],
        cwd=cwd,
        env=environment | variables,
        capture_output=True,
        text=True,
        timeout=300,
    )
    assert done.returncode == 0, done.stdout + done.stderr
    return done.stdout.strip()


@pytest.fixture
def checkout(tmp_path):
    """A copy of the package with nothing compiled."""
    ignore = shutil.ignore_patterns("__pycache__")
    shutil.copytree(Path(baton.__file__).parent, tmp_path / "baton", ignore=ignore)
    return tmp_path


def test_two_callers_run_at_once():
    def all_right(threads):
        kernels = CpuKernels(threads)
        x, weight = torch.randint(8, (50, 200)), torch.randint(8, (300, 200))
        expected = (x @ weight.T).float()
        matrix = kernels.pack(weight.float())
        return all(torch.equal(kernels.linear(x.float(), matrix), expected) for _ in range(100))

    with ThreadPoolExecutor(2) as callers:
        assert list(callers.map(all_right, [2, 3])) == [True, True]


def test_kernels_and_torch_share_their_threads_which_sleep_when_idle():
    python("-c", THREADS)


def test_borrowed_threads_outlast_torchs_operations():
    python("-c", BORROW)


def test_threads_must_be_positive():
    with pytest.raises(ValueError, match="at least 1, not 0"):
        CpuKernels(0)


def test_no_request_compiles_after_the_warm_up():
    python("-c", SERVE, tiny("deepseek_v3"), tiny("nemotron_h"))


def test_the_cache_survives_a_race_and_follows_every_source_file(checkout):
    def silu(dtype):
        return python("-c", SILU, dtype, cwd=checkout)

    with ThreadPoolExecutor(2) as pool:
        assert list(pool.map(silu, ["float32", "bfloat16"])) == ["0.73 compiled"] * 2
        assert list(pool.map(silu, ["float32", "bfloat16"])) == ["0.73 cached"] * 2
    source = checkout / "baton/kernels/cpu/vectors.py"
    source.write_text(source.read_text().replace("exp(-x)", "exp(x)"))
    assert silu("float32") == "0.27 compiled"


def test_a_package_that_cant_be_written_to_is_cached_elsewhere_or_not_at_all(checkout):
    # A file in the folder's place stops even root, which permissions don't.
    blocked = checkout / "baton/kernels/cpu/__pycache__"
    blocked.touch()
    for home in blocked, checkout / "home":
        result = python("-c", SILU, "float32", cwd=checkout, XDG_CACHE_HOME=str(home))
        assert result == "0.73 compiled"
    assert list((checkout / "home").rglob("*swiglu*"))


def test_the_kernels_are_right_on_the_architecture_s_oldest_cpu():
    """On x86-64 that has no AVX, FMA or F16C, and the narrow tiles."""
    tests = Path(__file__).with_name("test_cpu.py")
    chosen = "widens_exactly or ((test_attention or test_linear) and dtype1)"
    chosen += f" or {QUANTIZED_PRODUCTS}"
    python("-m", "pytest", tests, QUANTIZED, "-k", chosen, NUMBA_CPU_NAME="generic")


@pytest.mark.parametrize(
    ("name", "features", "chosen"),
    [
        ("haswell", ["avx2", "fma", "f16c"], QUANTIZED_PRODUCTS),
        ("skylake-avx512", ["avx512f", "avx512bw", "f16c"], f"int8 and ({QUANTIZED_PRODUCTS})"),
    ],
    ids=["AVX2", "AVX-512"],
)
@pytest.mark.sampled("AVX2")
def test_quantized_products_are_right_without_vnni(name, features, chosen):
    if not all(map(llvmlite.binding.get_host_cpu_features().get, features)):
        pytest.skip(f"this CPU can't run {name}'s code")
    target = dict(NUMBA_CPU_NAME=name, NUMBA_CPU_FEATURES="+" + ",+".join(features))
    python("-m", "pytest", "--noconftest", QUANTIZED, "-k", chosen, **target)
