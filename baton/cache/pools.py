"""The memory behind a layout."""

from collections import Counter
from collections.abc import Sequence

import torch

from baton import huge_pages
from baton.cache.layout import Field, Layout
from baton.scheduler.plan import Copy


class Pools:
    def __init__(
        self, layout: Layout, pages: int, slots: int, device: torch.device, pinned: bool = False
    ) -> None:
        self.layout = layout
        entries = {"kv": pages, "state": slots}
        self.tensors = {
            field: huge_pages.empty((entries[field.kind], *shape), field.dtype, device)
            for field, shape in layout.entry_shapes.items()
        }
        # Host memory that is never written costs nothing. A GPU kernel may read past a row's end.
        for tensor in self.tensors.values() if device.type != "cpu" else ():
            tensor.zero_()
        for tensor in self.tensors.values() if pinned else ():
            # torch's own pinned memory comes in powers of two, which could nearly double this.
            torch.cuda.check_error(
                torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
            )
        self.views: list[torch.Tensor] = []
        """For each declaration, [entries, heads, *shape]."""
        layers = Counter[Field]()
        for field in layout.declared:
            self.views.append(self.tensors[field][:, :, layers[field]])
            layers[field] += 1


def copy_entries(copies: Sequence[Copy], device: Pools, host: Pools) -> None:
    """Queue the copies, in order. An entry is one run of bytes in each pool."""
    for copy in copies:
        sources, targets = (
            host if on_host else device for on_host in (copy.from_host, copy.to_host)
        )
        for field, pool in targets.tensors.items():
            if field.kind == copy.kind:
                pool[copy.target].copy_(sources.tensors[field][copy.source], non_blocking=True)
