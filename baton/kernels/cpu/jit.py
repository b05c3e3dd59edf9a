"""How a kernel is compiled, and cached on disk."""

import contextlib
import functools
import hashlib
import sys
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numba.extending
from llvmlite import ir
from numba.core import caching, cgutils, types
from numba.core.ccallback import CFunc

intrinsic: Callable[[Any], Callable[..., Any]] = numba.extending.intrinsic
"""For a function that takes types and emits LLVM. Its callers pass values, without the first."""

_OPTIONS: dict[str, Any] = {"error_model": "numpy", "no_cfunc_wrapper": True, "_nrt": False}
_INNER_OPTIONS: dict[str, Any] = _OPTIONS | {"no_cpython_wrapper": True}
_SOURCES = [path.read_bytes() for path in sorted(Path(__file__).parent.rglob("*.py"))]

CLAIMED, DONE, COUNT, GRAIN, REPEATABLE, ENTRY = range(6)
"""A job's first words: its tasks claimed, done and in all; `kernel`'s options; and its code."""
_ARGUMENTS = 8
JOB_WORDS = 96
WORD64 = ir.IntType(64)
ENTRY_TYPE = ir.FunctionType(ir.VoidType(), [WORD64] * 3)
"""Takes the job's address, the task's index and the thread's number."""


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


def by_type(choose: Callable[..., Any]) -> Callable[..., Any]:
    """For a function that takes types, and returns the plain function to compile for them."""
    options: Any = _INNER_OPTIONS
    numba.extending.overload(choose, jit_options=options, strict=False)(choose)
    return choose


def inline(function: Callable[..., Any]) -> Callable[..., Any]:
    """Compile a scalar function into the loops that call it, in the order that it is written."""
    return numba.njit(function, fastmath={"contract"}, forceinline=True, **_INNER_OPTIONS)


def primitive(signature: Any) -> Callable[[Callable[..., Any]], Callable[..., Any]]:
    """An `intrinsic` whose types are fixed, from `emit(builder, *values)`."""

    def decorate(emit: Callable[..., Any]) -> Callable[..., Any]:
        @functools.wraps(emit)  # numba reads the parameters' names.
        def typed(*_: Any) -> Any:
            return signature, lambda _context, builder, _types, values: emit(builder, *values)

        return intrinsic(typed)

    return decorate


def callback(function: Callable[[int], None]) -> Any:
    """Compile a C function of one address."""
    compiled = CFunc(function, ((types.intp,), types.void), {}, {"_nrt": False})
    _keep(compiled, function)
    compiled.compile()
    return compiled


def kernel(
    grain: int = 1, repeatable: bool = False
) -> Callable[[Callable[..., None]], Callable[..., None]]:
    """Turn `task(index, thread, *arguments)` into a kernel, which a `ThreadPool` runs.

    Calling the kernel only writes a job. Threads claim at least `grain` of its tasks at a time.
    A `repeatable` task stores only its final results, so two threads may run the same one at once.
    """

    def decorate(task: Callable[..., None]) -> Callable[..., None]:
        write = _job_writer(helper(task), grain, repeatable)

        def describe(job: int, count: int, *arguments: Any) -> None:
            write(job, count, arguments)

        describe.__qualname__ = f"{task.__module__}.{task.__qualname__}"
        compiled: Any = numba.njit(describe, **_OPTIONS)
        _keep(compiled, describe)
        return compiled

    return decorate


def _keep(compiled: Any, function: Callable[..., None]) -> None:
    with contextlib.suppress(RuntimeError):  # With no folder to write to, compile each time.
        compiled._cache = _Cache(function)


def _job_writer(task: Any, grain: int, repeatable: bool) -> Callable[..., None]:
    @intrinsic
    def write(typing: Any, job: Any, count: Any, arguments: Any) -> Any:
        task_types = (types.intp, types.intp, *arguments)
        task.compile(task_types)

        def emit(context: Any, builder: ir.IRBuilder, signature: Any, values: Any) -> None:
            job, count, arguments = values
            assert context.get_abi_sizeof(arguments.type) <= 8 * (JOB_WORDS - _ARGUMENTS)
            entry = _emit_entry(context, builder.module, arguments.type, task.overloads[task_types])
            fields = {
                COUNT: count,
                GRAIN: WORD64(grain),
                REPEATABLE: WORD64(int(repeatable)),
                ENTRY: builder.ptrtoint(entry, WORD64),
                _ARGUMENTS: arguments,
            }
            for word, value in fields.items():
                builder.store(value, _field(builder, job, word, value.type))

        return types.void(types.intp, types.intp, arguments), emit

    return write


def _field(builder: ir.IRBuilder, job: ir.Value, word: int, kind: ir.Type) -> ir.Value:
    return builder.inttoptr(builder.add(job, WORD64(8 * word)), kind.as_pointer())


def _emit_entry(context: Any, module: ir.Module, argument_type: ir.Type, task: Any) -> ir.Function:
    entry = ir.Function(module, ENTRY_TYPE, "entry")
    entry.linkage = "internal"
    job, index, thread = entry.args
    builder = ir.IRBuilder(entry.append_basic_block())
    arguments = builder.load(_field(builder, job, _ARGUMENTS, argument_type))
    arguments = cgutils.unpack_tuple(builder, arguments)
    context.add_linking_libs([task.library])
    values = [index, thread, *arguments]
    context.call_internal_no_propagate(builder, task.fndesc, task.signature, values)
    builder.ret_void()
    return entry
