"""CUDA graphs that share their memory, one for each part of a step and each batch shape."""

import gc
from collections.abc import Callable, Hashable, Iterator
from contextlib import contextmanager

import torch


class CudaGraphs:
    def __init__(self) -> None:
        self._graphs: dict[Hashable, torch.cuda.CUDAGraph] = {}
        # Graphs never run at the same time, so they share memory. Capture the largest first.
        self._pool = torch.cuda.graph_pool_handle()

    def capture(self, key: Hashable, step: Callable[[], None]) -> None:
        """`step` has run before in this shape, so that nothing is compiled under capture."""
        with self.capturing(key):
            step()

    @contextmanager
    def capturing(self, key: Hashable) -> Iterator[None]:
        graph = torch.cuda.CUDAGraph()
        # A finalizer that calls CUDA, as a graph's and a FlashInfer wrapper's do, ends a capture.
        collecting = gc.isenabled()
        gc.disable()
        try:
            # Other threads, NIXL's among them, may call CUDA meanwhile.
            with torch.cuda.graph(graph, pool=self._pool, capture_error_mode="thread_local"):
                yield
        finally:
            if collecting:
                gc.enable()
        self._graphs[key] = graph

    def replay(self, key: Hashable) -> None:
        self._graphs[key].replay()
