"""How many operations a stretch of code gives the GPU. Only torch's are carried out."""

import torch
from torch.utils._python_dispatch import TorchDispatchMode

aten = torch.ops.aten
_ALLOCATIONS = {aten.empty, aten.new_empty, aten.empty_like, aten.empty_strided}


class Operations(TorchDispatchMode):
    """Views and allocations are free.

    A replay, or a call to Triton, FlashInfer or NCCL, is one.
    """

    def __init__(self):
        super().__init__()
        self.names = []

    def __torch_dispatch__(self, op, types, args=(), kwargs=None):
        result = op(*args, **(kwargs or {}))
        if op.overloadpacket in _ALLOCATIONS:
            return result.zero_()  # No kernel will write it, and it may be used as an index.
        if not op.is_view and op.overloadpacket is not aten._unsafe_view:
            self.names.append(op.overloadpacket.__name__)
        return result
