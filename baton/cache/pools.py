"""The memory behind a layout."""

from collections import Counter
from collections.abc import Mapping, Sequence

import torch

from baton import huge_pages
from baton.cache.layout import Field, Layout
from baton.scheduler.kinds import Kind
from baton.scheduler.plan import Copy


class Pools:
    def __init__(
        self,
        layout: Layout,
        entries: Mapping[Kind, int],
        device: torch.device,
        pinned: bool = False,
    ) -> None:
        self.layout = layout
        self.tensors = {
            field: huge_pages.empty((entries[field.group.kind], *shape), field.dtype, device)
            for field, shape in layout.entry_shapes.items()
        }
        for tensor in self.tensors.values():
            # Host memory that is never written costs nothing. A GPU kernel may read past a row.
            if device.type != "cpu":
                tensor.zero_()
            if pinned:  # torch's own pinned memory comes in powers of two, so up to twice this.
                status = torch.cuda.cudart().cudaHostRegister(tensor.data_ptr(), tensor.nbytes, 0)
                torch.cuda.check_error(status)
        self.views: list[torch.Tensor] = []
        """For each declaration, [entries, heads, *shape]."""
        layers = Counter[Field]()
        for field in layout.declared:
            self.views.append(self.tensors[field][:, :, layers[field]])
            layers[field] += 1


def copy_entries(copies: Sequence[Copy], device: Pools, host: Pools) -> None:
    """Queue the copies, in order. An entry is one run of bytes in each pool."""
    for copy in copies:
        sources = host if copy.from_host else device
        targets = host if copy.to_host else device
        for field, pool in targets.tensors.items():
            if field.group.kind == copy.kind:
                pool[copy.target].copy_(sources.tensors[field][copy.source], non_blocking=True)
