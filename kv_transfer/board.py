"""The leases that stand, in memory that peers can read with no call to this worker."""

import hashlib
from collections.abc import Callable

import torch

SLOTS, SLOT_BYTES = 4096, 16


class LeaseBoard:
    """A lease's mark shows that it stands. A missing one shows nothing: two may share a slot."""

    def __init__(self) -> None:
        self.memory = torch.zeros(2, SLOTS, SLOT_BYTES, dtype=torch.uint8, device="cpu")
        """This worker's slots, then as many for copies of its peers'."""
        self._own, self._copies = self.memory.numpy()

    def post(self, lease_id: str) -> None:
        slot, mark = _locate(lease_id)
        self._own[slot].data[:] = mark

    def erase(self, lease_id: str) -> None:
        slot, mark = _locate(lease_id)
        if self._own[slot].tobytes() == mark:
            self._own[slot] = 0

    def erase_all(self) -> None:
        self._own[:] = 0

    def peer_shows(self, lease_id: str, copy_slot: Callable[[int], None]) -> bool:
        """`copy_slot` reads a slot of the peer's into the copy with the same number."""
        slot, mark = _locate(lease_id)
        self._copies[slot] = 0
        copy_slot(slot)
        return bool(self._copies[slot].tobytes() == mark)


def _locate(lease_id: str) -> tuple[int, bytes]:
    mark = hashlib.blake2b(lease_id.encode(), digest_size=SLOT_BYTES).digest()
    return int.from_bytes(mark, "little") % SLOTS, mark
