"""How a kernel is compiled, cached on disk and spread over threads."""

import contextlib
import ctypes
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import llvmlite.binding
import numba.extending
import torch
from llvmlite import ir
from numba.core import caching, cgutils, types

intrinsic: Callable[[Any], Callable[..., Any]] = numba.extending.intrinsic
"""For a function that takes types and emits LLVM. Its callers pass values, without the first."""

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.glob("*.py"))]

# Kernels run on torch's own OpenMP threads. A second pool would compete with those for the
# worker's cores, and OpenMP gives each calling thread its own team, so engines can't collide.
# A thread polls for some milliseconds after a kernel (GOMP_SPINCOUNT), and then sleeps.
_OPENMP = ctypes.CDLL(torch._C.__file__).GOMP_parallel
llvmlite.binding.add_symbol("baton_parallel", ctypes.cast(_OPENMP, ctypes.c_void_p).value)


class _Files(caching.IndexDataCacheFile):
    """A file for each key and no index, which two processes could update at once."""

    def load(self, key: str) -> Any:
        with contextlib.suppress(OSError):
            return self._load_data(key)

    def save(self, key: str, data: Any) -> None:
        with contextlib.suppress(OSError):
            self._save_data(key, data)


class _Cache(caching.FunctionCache):
    """numba's cache watches only a function's own file. This one watches the whole package."""

    def __init__(self, function: Callable[..., None]) -> None:
        super().__init__(function)
        self._cache_file = _Files(self.cache_path, function.__qualname__, None)

    def _index_key(self, signature: Any, codegen: Any) -> str:
        facts = (signature, codegen.magic_tuple(), numba.__version__, sys.version, _SOURCES)
        digest = hashlib.sha256(repr(facts).encode()).hexdigest()
        return f"{self._py_func.__qualname__}-{digest[:32]}.nbc"


def helper(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a function that kernels call. Its sums may be reordered, so that they vectorise."""
    fastmath = {"contract", "reassoc", "nsz"}
    return numba.njit(function, fastmath=fastmath, **_INNER_OPTIONS)


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a scalar function into the loops that call it, in the order that it is written."""
    return numba.njit(function, fastmath={"contract"}, forceinline=True, **_INNER_OPTIONS)


def kernel(grain: int = 1) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn `task(index, thread, *arguments)` into `run(count, threads, *arguments)`.

    `run` releases the GIL and does the task for each index below `count`. Threads claim `grain`
    indices at a time, so a count within the grain wakes none.
    """

    def decorate(task: Callable[..., None]) -> Callable[..., None]:
        spread = _spreader(helper(task), grain)

        def run(count: int, threads: int, *arguments: Any) -> None:
            spread(count, threads, arguments)

        run.__qualname__ = f"{task.__module__}.{task.__qualname__}"
        compiled: Any = numba.njit(run, nogil=True, **_OPTIONS)
        with contextlib.suppress(RuntimeError):  # With no folder to write to, compile each time.
            compiled._cache = _Cache(run)
        return compiled

    return decorate


def _spreader(task: Any, grain: int) -> Callable[..., None]:
    @intrinsic
    def spread(typing: Any, count: Any, threads: Any, arguments: Any) -> Any:
        task_types = (types.intp, types.intp, *arguments)
        task.compile(task_types)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            count, threads, arguments = values
            job = cgutils.make_anonymous_struct(
                builder, [count.type(0), count.type(0), count, arguments]
            )
            job = cgutils.alloca_once_value(builder, job)
            work = _emit_worker(
                context, builder.module, job.type, task.overloads[task_types], grain
            )
            several = builder.icmp_signed(">", threads, threads.type(1))
            enough = builder.icmp_signed(">", count, count.type(grain))
            with builder.if_else(builder.and_(several, enough)) as (together, alone):
                with together:
                    word = ir.IntType(32)
                    call = [work, job, builder.trunc(threads, word), word(0)]
                    kind = ir.FunctionType(ir.VoidType(), [value.type for value in call])
                    start = cgutils.get_or_insert_function(builder.module, kind, "baton_parallel")
                    builder.call(start, call)
                with alone:
                    builder.call(work, [job])

        return types.void(types.intp, types.intp, arguments), emit

    return spread


def _emit_worker(
    context: Any, module: ir.Module, job_type: ir.Type, task: Any, grain: int
) -> ir.Function:
    """What each thread runs. A job is (threads so far, next index, count, arguments)."""
    work = ir.Function(module, ir.FunctionType(ir.VoidType(), [job_type]), "work")
    work.linkage = "internal"
    entry, claim, run, done = (work.append_basic_block() for _ in range(4))
    builder = ir.IRBuilder(entry)
    joined, claimed, count, arguments = (
        cgutils.gep_inbounds(builder, work.args[0], 0, field) for field in range(4)
    )
    count, arguments = builder.load(count), cgutils.unpack_tuple(builder, builder.load(arguments))
    thread = builder.atomic_rmw("add", joined, count.type(1), "monotonic")
    builder.branch(claim)

    builder.position_at_end(claim)
    first = builder.atomic_rmw("add", claimed, count.type(grain), "monotonic")
    builder.cbranch(builder.icmp_signed("<", first, count), run, done)

    builder.position_at_end(run)
    last = builder.add(first, count.type(grain))
    last = builder.select(builder.icmp_signed("<", last, count), last, count)
    context.add_linking_libs([task.library])
    with cgutils.for_range(builder, last, start=first) as loop:
        values = [loop.index, thread, *arguments]
        context.call_internal_no_propagate(builder, task.fndesc, task.signature, values)
    builder.branch(claim)

    builder.position_at_end(done)
    builder.ret_void()
    return work
