"""A worker's NIXL agent: it exposes the worker's pools, and reads from its peers' into them."""

import contextlib
import os
import socket
import time
import zlib
from collections import Counter
from collections.abc import Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch

from baton.cache.layout import Kind
from baton.cache.pools import Pools
from baton.scheduler.plan import Extent
from kv_transfer.handshake import Card, Region, TransferError, entry_indices, regions_of

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")  # It is read on import.
import nixl

_IDLE_WAKE_MICROSECONDS = 100_000


def _quiet_agent(name: str) -> Any:
    """NIXL's wrapper makes an agent that spins while idle and takes no locks. Swap its core."""
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = nixl._bindings.nixlAgentConfig()
    config.useProgThread, config.pthrDelay = True, _IDLE_WAKE_MICROSECONDS
    config.syncMode = nixl._bindings.NIXL_THREAD_SYNC_STRICT
    agent.agent = nixl._bindings.nixlAgent(name, config)
    agent.create_backend("UCX", {})
    return agent


@contextlib.contextmanager
def _as_transfer_error() -> Iterator[None]:
    try:
        yield
    except Exception as error:  # NIXL's errors share no base class.
        if not type(error).__name__.startswith("nixl"):
            raise
        raise TransferError(f"NIXL reported {error}") from error


@dataclass(frozen=True, slots=True)
class Remote:
    name: str
    regions: list[Region]
    descriptors: Any


class Agent:
    """Its methods block, and may be called from any thread."""

    def __init__(self, name: str, pools: Pools, identity: Mapping[str, str]) -> None:
        """`name` must be new at each start, since peers remember what it stood for."""
        self._pools = pools  # Registered memory must outlive the agent.
        self._regions = regions_of(pools)
        self._select_gpu()
        self._nixl = _quiet_agent(name)
        self._nixl.register_memory(list(pools.tensors.values()))
        self._descriptors = self._describe("", self._regions)
        self.card = Card(
            self._nixl.get_agent_metadata(), self._regions, identity, socket.gethostname()
        )

    def connect(self, card: Card) -> Remote:
        card.check_pairs_with(self.card)
        self._select_gpu()
        with _as_transfer_error():
            name = self._nixl.add_remote_agent(card.agent_metadata)
            name = name.decode() if isinstance(name, bytes) else name
            return Remote(name, card.regions, self._describe(name, card.regions))

    def disconnect(self, remote: Remote) -> None:
        with contextlib.suppress(TransferError), _as_transfer_error():  # It may be gone already.
            remote.descriptors.release()
            self._nixl.remove_remote_agent(remote.name)

    def read(self, remote: Remote, source: Extent, target: Extent) -> Counter[Kind]:
        """Copy pool to pool, and return the bytes moved. State moves if the target has a slot.

        A transfer can't be cancelled, so there is no timeout: until this returns or raises, bytes
        may still land in the target.
        """
        with_state = target.slot is not None
        ours = entry_indices(self._regions, target, with_state)
        theirs = entry_indices(remote.regions, source, with_state)
        if not len(ours):  # NIXL refuses an empty read.
            return Counter()
        self._select_gpu()
        with _as_transfer_error():
            handle = self._nixl.make_prepped_xfer(
                "READ", self._descriptors, ours, remote.descriptors, theirs
            )
            try:
                self._complete(handle)
            finally:
                handle.release()
        return self.measure(target)

    def measure(self, extent: Extent) -> Counter[Kind]:
        """Its bytes."""
        total = Counter[Kind]()
        for region in self._regions:
            entries = len(extent.pages) if region.kind == "kv" else extent.slot is not None
            total[region.kind] += entries * region.entry_bytes
        return total

    def checksum(self, extent: Extent) -> int:
        """Of its bytes, so it means the same in any dtype."""
        value = 0
        for field, pool in self._pools.tensors.items():
            for entry in extent.pages if field.kind == "kv" else filter(None, [extent.slot]):
                value = zlib.crc32(pool[entry].view(torch.uint8).cpu().numpy().data, value)
        return value

    def _complete(self, handle: Any) -> None:
        started = time.monotonic()
        state = self._nixl.transfer(handle)
        while state == "PROC":
            time.sleep(min(0.05, (time.monotonic() - started) / 20))  # Adds 5% at most.
            state = self._nixl.check_xfer_state(handle)
        if state != "DONE":
            raise TransferError("NIXL reported a failed read")

    def _describe(self, agent_name: str, regions: list[Region]) -> Any:
        """One descriptor for each entry of each region."""
        runs = [(r.address, r.entry_bytes, r.gpu or 0, r.entry_bytes, r.entries) for r in regions]
        memory = "DRAM" if regions[0].gpu is None else "VRAM"
        return self._nixl.prep_xfer_dlist(agent_name, np.array(runs, np.uint64), memory)

    def _select_gpu(self) -> None:
        if (gpu := self._regions[0].gpu) is not None:
            torch.cuda.set_device(gpu)
