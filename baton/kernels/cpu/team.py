"""The threads that run kernels.

They go through a list of jobs, each taking tasks as it is ready for them. A job is over when its
tasks are, so a thread that has lost its core between tasks holds nobody up.
"""

import ctypes
import functools
from collections.abc import Callable
from typing import Any

import numpy as np
import torch
from llvmlite import ir
from numba.core import cgutils, types
from numpy.typing import NDArray

from baton.kernels.cpu import jit
from baton.kernels.cpu.jit import CLAIMED, COUNT, DONE, ENTRY, GRAIN, JOB_WORDS, WORD64, intrinsic

Jobs = NDArray[np.int64]
"""[jobs, JOB_WORDS]"""

# These are torch's own OpenMP threads. A second pool would compete with those for the worker's
# cores, and OpenMP gives each calling thread its own team, so engines can't collide.
# A thread polls for a while after its work (GOMP_SPINCOUNT), and then sleeps.
_IN_PARALLEL = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_IN_PARALLEL.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_IN_PARALLEL.restype = None
_JOINED, _THREADS, _FIRST_JOB, _JOBS = range(4)
_PATIENCE = 50_000
"""Polls before a thread gives up its core: it may be waiting for one that has none."""


class Team:
    def __init__(self, size: int, allowed: Callable[[], int]) -> None:
        self.size = size
        """The most threads. How many to use is asked of `allowed` each time."""
        self.on_job: Callable[[Jobs], None] | None = None
        self._allowed, self._work = allowed, _compiled_work().address
        self._job = np.zeros((1, JOB_WORDS), np.int64)
        self._order = np.zeros(4, np.int64)
        self._job_address, self._order_address = self._job.ctypes.data, self._order.ctypes.data

    def run(self, kernel: Callable[..., None], count: int, *arguments: Any) -> None:
        """Do the kernel's task for each index below `count`, without the GIL."""
        kernel(self._job_address, count, *arguments)
        if self.on_job:
            self.on_job(self._job.copy())
        self._start(self._job, self._job_address, count > self._job[0, GRAIN])

    def player(self, jobs: Jobs) -> Callable[[], None]:
        """A function that runs these jobs again."""
        shared = bool((jobs[:, COUNT] > jobs[:, GRAIN]).any())
        return functools.partial(self._start, jobs, jobs.ctypes.data, shared)

    def _start(self, jobs: Jobs, address: int, shared: bool) -> None:
        threads = self._allowed() if shared else 1
        jobs[:, : DONE + 1] = 0
        self._order[:] = 0, threads, address, len(jobs)
        _IN_PARALLEL(self._work, self._order_address, threads, 0)


@functools.cache
def _compiled_work() -> Any:
    return jit.callback(_work)


def _work(order: int) -> None:
    """What each thread runs."""
    thread, threads = _add(order, _JOINED, 1), _read(order, _THREADS)
    for index in range(_read(order, _JOBS)):
        job = _read(order, _FIRST_JOB) + 8 * JOB_WORDS * index
        count, polls = _read(job, COUNT), 0
        while _read(job, CLAIMED) < count:
            left = count - _read(job, CLAIMED)
            # Long runs keep memory streaming, and short ones at the end keep the threads level.
            size = max(left // (2 * threads), _read(job, GRAIN)) if threads > 1 else count
            first = _add(job, CLAIMED, size)
            if first < count:
                end = min(first + size, count)
                _call(_read(job, ENTRY), job, first, end, thread)
                _add(job, DONE, end - first)
        while _read(job, DONE) < count:
            polls += 1
            if polls > _PATIENCE:
                _doze()


def _word(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(address, WORD64.as_pointer()), [index])


@intrinsic
def _read(typing: Any, address: Any, index: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.load_atomic(_word(builder, *values), "acquire", 8)

    return types.intp(types.intp, types.intp), emit


@intrinsic
def _add(typing: Any, address: Any, index: Any, amount: Any) -> Any:
    """Returns what the word held before."""

    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> ir.Value:
        return builder.atomic_rmw("add", _word(builder, *values[:2]), values[2], "acq_rel")

    return types.intp(types.intp, types.intp, types.intp), emit


@intrinsic
def _call(typing: Any, entry: Any, job: Any, first: Any, end: Any, thread: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        builder.call(builder.inttoptr(values[0], jit.ENTRY_TYPE.as_pointer()), values[1:])

    return types.void(*[types.intp] * 5), emit


@intrinsic
def _doze(typing: Any) -> Any:
    def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
        kind = ir.FunctionType(cgutils.int32_t, [cgutils.int32_t])
        usleep = cgutils.get_or_insert_function(builder.module, kind, "usleep")
        builder.call(usleep, [cgutils.int32_t(1)])

    return types.void(), emit
