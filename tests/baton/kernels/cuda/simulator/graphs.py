"""`torch.cuda.graph` as record and replay.

As in a real graph, a replay runs no Python of ours: only the recorded operations, with the
arguments and storages that they had. What would wait for the device is refused while recording.
"""

import contextlib

import torch
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import (
    TorchDispatchMode,
    _disable_current_modes,
    _get_current_dispatch_mode,
)
from torch.utils._pytree import tree_leaves

from tests.baton.kernels.cuda.simulator.counting import Operations

aten = torch.ops.aten
_DATA_DEPENDENT = {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape}
_INDEXING = {aten.index, aten.index_put, aten.index_put_}


class CaptureError(RuntimeError):
    pass


class Graph:
    def __init__(self):
        self.steps = []

    def replay(self):
        launch(lambda: [step() for step in self.steps], "graph")


def launch(kernel, name="FlashInfer"):
    """Run a kernel that isn't torch's. A graph records it whole."""
    mode = _get_current_dispatch_mode()
    if isinstance(mode, Operations):
        mode.names.append(name)
        return
    if isinstance(mode, _Recorder):
        mode.graph.steps.append(kernel)
    with _disable_current_modes(), torch._C.DisableTorchFunction():
        kernel()


class _Recorder(TorchDispatchMode):
    def __init__(self, graph, capability):
        super().__init__()
        self.graph, self._capability = graph, capability

    def _needs_host(self, op, args):
        if op.overloadpacket in _INDEXING:
            return any(index is not None and index.dtype == torch.bool for index in args[1])
        if op.overloadpacket is aten._grouped_mm:
            return args[0].dtype != torch.bfloat16 or self._capability[0] not in (9, 10)
        # lift_fresh is how an array or a list becomes a tensor.
        return op is aten.lift_fresh.default or bool(_DATA_DEPENDENT & set(op.tags))

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        kwargs = kwargs or {}
        if self._needs_host(op, args):
            raise CaptureError(f"{op} needs the host")
        result = op(*args, **kwargs)

        def again():
            for old, new in zip(tree_leaves(result), tree_leaves(op(*args, **kwargs)), strict=True):
                if isinstance(old, torch.Tensor) and old is not new:
                    old.copy_(new)

        if not op.is_view:
            self.graph.steps.append(again)
        return result


class _NoReadback(TorchFunctionMode):
    """On a CPU these never reach the dispatcher."""

    def __torch_function__(self, func, types, args=(), kwargs=None):
        if func.__name__ in ("tolist", "numpy", "cpu", "__array__"):
            raise CaptureError(f"{func.__name__} needs the host")
        return func(*args, **(kwargs or {}))


def install(monkeypatch, capability):
    @contextlib.contextmanager
    def capture(graph, pool=None, stream=None, capture_error_mode="global"):
        with _Recorder(graph, capability), _NoReadback():
            yield

    monkeypatch.setattr(torch.cuda, "CUDAGraph", Graph)
    monkeypatch.setattr(torch.cuda, "graph", capture)
    monkeypatch.setattr(torch.cuda, "graph_pool_handle", object)
