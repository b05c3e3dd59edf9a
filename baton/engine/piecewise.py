"""Piecewise CUDA graphs, for steps whose rows have any lengths.

Most of a model treats each token alone, so it can be captured for a bucket of tokens. The rest is
what layers pass to `ForwardContext.by_rows`. Each such call is a *gap* between two graphs, and
runs eagerly on the step's own batch, which has no padding.

No graph holds a cache's address. So padding can't write to one, and the graphs can be captured
before the pools are sized.
"""

from collections.abc import Callable, Hashable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass
from types import SimpleNamespace
from typing import cast

import torch
from torch import Tensor

from baton.engine.graphs import CudaGraphs
from baton.kernels.interface import Batch
from baton.layers.basic import ByRows, ForwardContext
from baton.layers.causal_lm import CausalLM


@dataclass(frozen=True, slots=True)
class _Gap:
    function: ByRows
    inputs: Sequence[Tensor]
    result: Tensor


class PiecewiseGraphs:
    """What lives from one graph to a later one is in their shared pool, where torch keeps it safe
    only if they replay in the order of capture, with no other bucket's between them."""

    def __init__(self, model: CausalLM, buckets: Sequence[int], trial: ForwardContext) -> None:
        """`trial` is a prepared step on scratch, which fits the smallest bucket."""
        self._model, self._most = model, max(buckets)
        self.graphs = CudaGraphs()
        self._tokens = torch.zeros(self._most, dtype=torch.int64, device=model.kernels.device)
        self._buffers: dict[Hashable, Tensor] = {}
        self._gaps: list[_Gap] = []
        for bucket in sorted(buckets, reverse=True):
            self._rehearse(bucket, trial)
            self._capture(bucket)
        self._padded = {self._tokens, *(gap.result for gap in self._gaps)}

    def forward(self, context: ForwardContext, bucket: int) -> Tensor:
        """As `CausalLM.forward`. The result is good until the next step."""
        count = len(context.batch.tokens)
        self._tokens[:count] = context.batch.tokens
        for buffer in self._padded:  # Padding tokens that are all alike choose the same experts.
            buffer[count:bucket].zero_()
        self.graphs.replay((bucket, 0))
        for piece, gap in enumerate(self._gaps, 1):
            gap.result[:count] = gap.function(context, *(one[:count] for one in gap.inputs))
            self.graphs.replay((bucket, piece))
        return self._hidden[:count]

    def _rehearse(self, bucket: int, trial: ForwardContext) -> None:
        """Compile the kernels, find the gaps, and make their buffers outside the graphs' pool."""
        count = len(trial.batch.tokens)
        self._gaps.clear()

        def run_gap(function: ByRows, inputs: Sequence[Tensor]) -> Tensor:
            kept = [self._keep(place, one) for place, one in enumerate(inputs)]
            result = self._keep("result", function(trial, *(one[:count] for one in kept)))
            self._gaps.append(_Gap(function, kept, result))
            return result[:bucket].clone()

        self._hidden = self._keep("hidden", self._run_model(bucket, run_gap))

    def _capture(self, bucket: int) -> None:
        gaps = enumerate(self._gaps, 1)

        def skip_gap(_: ByRows, inputs: Sequence[Tensor]) -> Tensor:
            piece, gap = next(gaps)
            for buffer, one in zip(gap.inputs, inputs, strict=True):
                buffer[:bucket] = one
            capture.close()
            capture.enter_context(self.graphs.capturing((bucket, piece)))
            return gap.result[:bucket].clone()  # The next gap may have the same buffer.

        with ExitStack() as capture:
            capture.enter_context(self.graphs.capturing((bucket, 0)))
            self._hidden[:bucket] = self._run_model(bucket, skip_gap)

    def _run_model(self, bucket: int, gap: Callable[[ByRows, Sequence[Tensor]], Tensor]) -> Tensor:
        # With no rows and no cache, a layer that reads either outside a gap fails at the start.
        batch = cast(Batch, SimpleNamespace(tokens=self._tokens[:bucket]))
        return self._model.forward(ForwardContext(batch, cache=(), rotation=None, gap=gap))

    def _keep(self, role: Hashable, tensor: Tensor) -> Tensor:
        """Copy it to the start of a buffer that all layers and buckets share, and return that.

        To hold on to the tensor itself would take memory for each layer in each bucket.
        """
        key = role, tensor.shape[1:], tensor.dtype
        if key not in self._buffers:
            self._buffers[key] = tensor.new_zeros(self._most, *tensor.shape[1:])
        self._buffers[key][: len(tensor)] = tensor
        return self._buffers[key]
