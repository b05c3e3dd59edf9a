"""The threads that run kernels.

They go through a list of jobs, each taking tasks as it is ready for them. A job is over when its
tasks are. So a thread that loses its core, to the router for instance, holds nobody up: if it was
in the middle of repeatable tasks, another thread does them too.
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
from torch import Tensor

from baton.kernels.cpu import jit
from baton.kernels.cpu.jit import CLAIMED, COUNT, DONE, ENTRY, GRAIN, JOB_WORDS, REPEATABLE
from baton.kernels.cpu.memory import view

Jobs = NDArray[np.int64]
"""[jobs, JOB_WORDS]"""

# These are torch's own OpenMP threads. A second pool would compete with those for the worker's
# cores, and OpenMP gives each caller threads of its own, so engines can't collide.
# A thread polls for a while after its work (GOMP_SPINCOUNT), and then sleeps.
_IN_PARALLEL = ctypes.CDLL(torch._C.__file__).GOMP_parallel
_IN_PARALLEL.argtypes = [ctypes.c_void_p, ctypes.c_void_p, ctypes.c_uint, ctypes.c_uint]
_IN_PARALLEL.restype = None
_JOINED, _THREADS, _FIRST_JOB, _JOBS = range(4)
_LINE = 8
"""Words in a cache line. The control block has one for the above, then one per thread's claim."""
_SPIN_POLLS = 100_000
"""Polls, about 50 microseconds, before a thread supposes that another has lost its core."""


class ThreadPool:
    def __init__(self, size: int, allowed: Callable[[], int]) -> None:
        self.size = size
        """The most threads. How many to use is asked of `allowed` each time."""
        self.on_job: Callable[[Jobs, Tensor | None], None] | None = None
        self._allowed = allowed
        self._work = _compiled_work().address
        self._job = np.zeros((1, JOB_WORDS), np.int64)
        self._control = np.zeros(_LINE * (1 + size), np.int64)
        self._job_address, self._control_address = self._job.ctypes.data, self._control.ctypes.data

    def run(
        self,
        kernel: Callable[..., None],
        count: int,
        *arguments: Any,
        overwrites: Tensor | None = None,
    ) -> None:
        """Do the kernel's task for each index below `count`, without the GIL.

        Tensors and None become `View`s. A kernel that changes an activation in place must name it.
        """
        values = [view(x) if x is None or isinstance(x, Tensor) else x for x in arguments]
        kernel(self._job_address, count, *values)
        if self.on_job:
            self.on_job(self._job.copy(), overwrites)
        self._start(self._job, self._job_address, count > self._job[0, GRAIN])

    def replayer(self, jobs: Jobs) -> Callable[[], None]:
        """A function that runs these jobs again."""
        shared = bool((jobs[:, COUNT] > jobs[:, GRAIN]).any())
        return functools.partial(self._start, jobs, jobs.ctypes.data, shared)

    def _start(self, jobs: Jobs, address: int, shared: bool) -> None:
        threads = self._allowed() if shared else 1
        if threads > 1 and torch.get_num_threads() not in (1, threads):
            torch.set_num_threads(threads)  # Or OpenMP ends and starts threads at every switch.
        jobs[:, : DONE + 1] = 0
        self._control[: _JOBS + 1] = 0, threads, address, len(jobs)
        _IN_PARALLEL(self._work, self._control_address, threads, 0)


@functools.cache
def _compiled_work() -> Any:
    return jit.callback(_work)


def _work(control: int) -> None:
    """What each thread runs."""
    thread = _add(control, _JOINED, 1)
    threads = _read(control, _THREADS)
    jobs = _read(control, _JOBS)
    for index in range(jobs):
        job = _read(control, _FIRST_JOB) + 8 * JOB_WORDS * index
        count = _read(job, COUNT)
        polls = 0
        while _read(job, CLAIMED) < count:
            # Long runs keep memory streaming, and short ones at the end keep the threads level.
            size = max((count - _read(job, CLAIMED)) // (2 * threads), _read(job, GRAIN))
            size = size if threads > 1 else count
            first = _add(job, CLAIMED, size)
            if first < count:
                claim = (first * (count + 1) + min(first + size, count)) * jobs + index
                _replace(control, _LINE * (1 + thread), 0, claim)
                _run_claim(control, job, thread, claim, thread)
        while _read(job, DONE) < count:
            polls += 1
            if polls < _SPIN_POLLS:
                continue
            if _read(job, REPEATABLE):
                for other in range(threads):
                    claim = _read(control, _LINE * (1 + other))
                    if claim != 0 and claim % jobs == index:
                        _run_claim(control, job, other, claim, thread)
            if _read(job, DONE) < count:
                _sleep()


@jit.helper
def _run_claim(control: int, job: int, owner: int, claim: int, thread: int) -> None:
    """Do a claim's tasks, unless another thread finishes first. Only that one counts them."""
    first, end = divmod(claim // _read(control, _JOBS), _read(job, COUNT) + 1)
    for task in range(first, end):
        if _read(control, _LINE * (1 + owner)) == claim:
            _call(_read(job, ENTRY), job, task, thread)
    if _replace(control, _LINE * (1 + owner), claim, 0):
        _add(job, DONE, end - first)


def _word(builder: ir.IRBuilder, address: ir.Value, index: ir.Value) -> ir.Value:
    return builder.gep(builder.inttoptr(address, jit.WORD64.as_pointer()), [index])


@jit.primitive(types.intp(types.intp, types.intp))
def _read(builder: ir.IRBuilder, address: Any, index: Any) -> ir.Value:
    return builder.load_atomic(_word(builder, address, index), "acquire", 8)


@jit.primitive(types.intp(types.intp, types.intp, types.intp))
def _add(builder: ir.IRBuilder, address: Any, index: Any, amount: Any) -> ir.Value:
    """Returns what the word held before."""
    return builder.atomic_rmw("add", _word(builder, address, index), amount, "acq_rel")


@jit.primitive(types.boolean(types.intp, types.intp, types.intp, types.intp))
def _replace(builder: ir.IRBuilder, address: Any, index: Any, old: Any, new: Any) -> ir.Value:
    """Returns whether the word held `old`. If not, it is left as it is."""
    word = _word(builder, address, index)
    return builder.extract_value(builder.cmpxchg(word, old, new, "acq_rel", "acquire"), 1)


@jit.primitive(types.void(types.intp, types.intp, types.intp, types.intp))
def _call(builder: ir.IRBuilder, entry: Any, job: Any, task: Any, thread: Any) -> None:
    builder.call(builder.inttoptr(entry, jit.ENTRY_TYPE.as_pointer()), [job, task, thread])


@jit.primitive(types.void())
def _sleep(builder: ir.IRBuilder) -> None:
    kind = ir.FunctionType(cgutils.int32_t, [cgutils.int32_t])
    usleep = cgutils.get_or_insert_function(builder.module, kind, "usleep")
    builder.call(usleep, [cgutils.int32_t(1)])
