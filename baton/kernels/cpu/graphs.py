"""What graphs are to a GPU: a static step is recorded once, and replayed with no layer's Python.

Kernels that follow each other replay in one call. The few torch operations between them replay
one by one.
"""

import itertools
import math
from collections import defaultdict
from collections.abc import Callable, Hashable
from functools import partial
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

from baton.kernels.cpu.jit import REPEATABLE
from baton.kernels.cpu.thread_pool import Jobs, ThreadPool

_aten = torch.ops.aten
_ALLOCATIONS = (_aten.empty, _aten.new_empty, _aten.empty_like)
_THROUGH_THE_HOST = (_aten.lift_fresh, _aten._local_scalar_dense, _aten.nonzero)


class CpuGraphs:
    def __init__(self, pool: ThreadPool) -> None:
        self._pool = pool
        self._graphs: dict[Hashable, tuple[list[Callable[[], object]], list[Tensor]]] = {}
        self._buffers: dict[str, list[Tensor]] = defaultdict(list)

    def run_graph(self, name: str, shape: Hashable, step: Callable[[], None]) -> None:
        """The first time, `step` itself runs. Graphs of one name share their memory."""
        if graph := self._graphs.get((name, shape)):
            recorded, _buffers = graph
            for action in recorded:
                action()
            return
        recorder = _Recorder(self._buffers[name])
        self._pool.on_job = recorder.add_job
        try:
            with recorder, _NoReading():
                step()
        finally:
            self._pool.on_job = None
        actions: list[Any] = []
        for of_torch, run in itertools.groupby(recorder.actions, callable):
            if of_torch:
                actions += run
            else:
                actions.append(self._pool.replayer(recorder.join(list(run))))
        # A job has only addresses, so the graph has to keep its buffers alive.
        self._graphs[name, shape] = actions, list(self._buffers[name])


class _Recorder(TorchDispatchMode):
    """Gives every new tensor a place of its own, where each replay will put it too."""

    def __init__(self, buffers: list[Tensor]) -> None:
        super().__init__()
        self.actions: list[Any] = []
        self._overwritten: set[tuple[int, int]] = set()
        self._buffers = buffers
        self._used = 0

    def add_job(self, job: Jobs, overwrites: Tensor | None) -> None:
        if overwrites is not None:
            memory = overwrites.untyped_storage()
            self._overwritten.add((memory.data_ptr(), memory.data_ptr() + memory.nbytes()))
        self.actions.append(job)

    def join(self, run: list[Jobs]) -> Jobs:
        """A thread may repeat a task long after its job, so that job's tensors mustn't change."""
        jobs = np.concatenate(run)
        for start, end in self._overwritten:
            jobs[((jobs >= start) & (jobs < end)).any(1), REPEATABLE] = 0
        return jobs

    @classmethod
    def _should_skip_dynamo(cls) -> bool:
        return False  # Or torch imports its compiler, which takes seconds.

    def __torch_dispatch__(self, op: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if op.overloadpacket is _aten.index:
            _tensor, indices = args
            if any(index is not None and index.dtype == torch.bool for index in indices):
                _refuse(op)
        if op.overloadpacket in _THROUGH_THE_HOST:
            _refuse(op)
        again = partial(op, *args, **(kwargs or {}))
        result = again()
        if op.is_view:
            return result
        if op._schema.is_mutable:
            self.actions.append(again)
            return result
        if op.overloadpacket in _ALLOCATIONS:
            return self._place(result)
        places = [self._place(one).copy_(one) for one in _each(result)]
        self.actions.append(partial(_refill, places, again))
        return places[0] if isinstance(result, Tensor) else tuple(places)

    def _place(self, like: Tensor) -> Tensor:
        index = self._used
        size = like.numel() * like.element_size()
        if index == len(self._buffers) or len(self._buffers[index]) < size:
            capacity = 2 ** math.ceil(math.log2(max(size, 64)))  # So that few shapes outgrow it.
            self._buffers[index : index + 1] = [torch.empty(capacity, dtype=torch.uint8)]
        self._used += 1
        return self._buffers[index][:size].view(like.dtype).view(like.shape)


class _NoReading(TorchFunctionMode):
    """These two never reach the dispatcher."""

    def __torch_function__(self, func: Any, types: Any, args: Any = (), kwargs: Any = None) -> Any:
        if func in (Tensor.tolist, Tensor.numpy):
            _refuse(func.__name__)
        return func(*args, **(kwargs or {}))


def _refuse(operation: object) -> None:
    raise RuntimeError(f"a static step can't use {operation}: a replay wouldn't follow its values")


def _each(result: Any) -> Any:
    return (result,) if isinstance(result, Tensor) else result


def _refill(places: list[Tensor], operation: Callable[[], Any]) -> None:
    for place, value in zip(places, _each(operation()), strict=True):
        place.copy_(value)
