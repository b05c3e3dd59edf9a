"""A Triton launch goes to the interpreter, or to the compiler, with the arguments that it has.

TRITON_INTERPRET would decide that once for the whole process, when a kernel is imported.
"""

import dataclasses
import functools
from types import FunctionType, SimpleNamespace

import numpy as np
import torch
import triton
import triton.compiler.code_generator  # Imported under the interpreter, it would keep its patches.
import triton.language as tl
from triton.backends.compiler import GPUTarget
from triton.runtime import interpreter
from triton.runtime.autotuner import Autotuner
from triton.runtime.jit import JITFunction

from tests.baton.kernels.cuda.simulator.graphs import launch

_compile = JITFunction.run
_binary_op = interpreter.InterpreterBuilder.binary_op


@functools.cache
def _interpreted(function):
    rewritten = interpreter.InterpretedFunction(function).rewrite()
    names = rewritten.__globals__ | {"range": _range}
    copy = FunctionType(rewritten.__code__, names, argdefs=rewritten.__defaults__)
    copy.__annotations__ = rewritten.__annotations__
    return copy


def _range(*bounds):
    """Compiled loops count in tensors, which fla relies on."""
    return (interpreter.interpreter_semantic.to_tensor(i) for i in range(*bounds))


def _typed_binary_op(builder, left, right, op):
    """The interpreter gives a comparison its operands' type, which a broadcast then keeps."""
    result = _binary_op(builder, left, right, op)
    return interpreter.TensorHandle(result.data, tl.int1) if result.data.dtype == bool else result


def _call(kernel, *args, **kwargs):
    return _interpreted(kernel.fn)(*args, **kwargs)


def _interpret(kernel, args, kwargs, grid):
    """The interpreter has no bf16 arithmetic, so it works on fp32 copies of those storages."""
    widened = {}

    def widen(value):
        if not isinstance(value, torch.Tensor) or value.dtype != torch.bfloat16:
            return value
        storage = value.untyped_storage()
        if storage.data_ptr() not in widened:
            whole = value.new_empty(0).set_(storage)
            widened[storage.data_ptr()] = whole, whole.float()
        _, wide = widened[storage.data_ptr()]
        return wide.as_strided(value.shape, value.stride(), value.storage_offset())

    executor = interpreter.GridExecutor(_interpreted(kernel.fn), kernel.arg_names, grid)
    language = interpreter._patch_lang(SimpleNamespace(__globals__={"tl": tl, "core": tl.core}))
    try:
        with np.errstate(all="ignore"):  # Kernels mask lanes after computing them.
            executor(*map(widen, args), **{name: widen(value) for name, value in kwargs.items()})
    finally:
        language.restore()
    for whole, wide in widened.values():
        whole.copy_(wide)


def install(monkeypatch):
    def run(kernel, *args, grid, warmup, **kwargs):
        launch(lambda: _interpret(kernel, args, kwargs, grid), kernel.fn.__name__)

    monkeypatch.setattr(JITFunction, "run", run)
    monkeypatch.setattr(JITFunction, "__call__", _call)
    monkeypatch.setattr(interpreter.InterpreterBuilder, "binary_op", _typed_binary_op)
    builder = interpreter.interpreter_builder
    precisions = (*builder.options.allowed_dot_input_precisions, "bf16x3")  # It runs all as fp32.
    options = dataclasses.replace(builder.options, allowed_dot_input_precisions=precisions)
    # Outside debug mode, the overflow checks are computed and then never asserted.
    monkeypatch.setattr(builder, "options", dataclasses.replace(options, sanitize_overflow=False))
    monkeypatch.setattr(Autotuner, "prune_configs", lambda tuner, kwargs: tuner.configs[-1:])


def compile_only(monkeypatch, capability):
    """From here on, launches compile and don't run. Returns the list that collects the kernels."""
    major, minor = capability
    target = GPUTarget("cuda", 10 * major + minor, 32)
    driver = SimpleNamespace(
        get_current_device=lambda: capability,  # Triton keeps one target for each device.
        get_current_stream=lambda device: 0,
        get_current_target=lambda: target,
    )
    compiled = []

    def run(kernel, *args, grid, warmup, **kwargs):
        compiled.append(_compile(kernel, *args, grid=grid, warmup=True, **kwargs))

    monkeypatch.setattr(triton.runtime.driver, "_active", driver)
    monkeypatch.setattr(JITFunction, "run", run)
    return compiled
