"""The memory behind a layout."""

from collections import Counter

import torch

from baton.cache.layout import Field, Layout


class Pools:
    def __init__(self, layout: Layout, pages: int, slots: int, device: torch.device) -> None:
        # Host memory that is never written costs nothing. A GPU kernel may read past a row's end.
        allocate = torch.empty if device.type == "cpu" else torch.zeros
        entries = {"kv": pages, "state": slots}
        self.tensors = {
            field: allocate(entries[field.kind], *shape, dtype=field.dtype, device=device)
            for field, shape in layout.entry_shapes.items()
        }
        self.views: list[torch.Tensor] = []
        """For each declaration, [entries, heads, *shape]."""
        layers = Counter[Field]()
        for field in layout.declared:
            self.views.append(self.tensors[field][:, :, layers[field]])
            layers[field] += 1
