"""A rank's NIXL agent: it exposes the rank's pools, and reads from other workers' into them."""

import base64
import contextlib
import os
import socket
import time
import zlib
from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from typing import Any
from unittest import mock

import numpy as np
import torch

from baton.cache.pools import Pools
from baton.errors import SetupError
from baton.scheduler.plan import Extent
from kv_transfer.board import SLOT_BYTES, SLOTS, LeaseBoard
from kv_transfer.handshake import RankMetadata, Region, TransferError, regions_of
from kv_transfer.plan import Move, Route

os.environ.setdefault("NIXL_LOG_LEVEL", "WARN")  # It is read on import.
# NIXL calls dictConfig on import, which would close every log handler of the process.
with mock.patch("logging.config.dictConfig"):
    import nixl

_IDLE_WAKE_MICROSECONDS = 100_000
_UCX_GPU_DEFAULTS = {
    # Otherwise reads of GPU memory go over TCP wherever there is no NVLink, even on one card.
    "UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on",
    # The cache would keep a dead peer's pool mapped, and so allocated, until this process ends.
    "UCX_CUDA_IPC_CACHE": "n",
}
_BACKEND_NEEDS = {
    "ucx": "UCX_TLS and UCX_NET_DEVICES, if set, must name what this node has",
    "libfabric": "it needs libfabric, hwloc, NVIDIA's driver and an adapter that `fi_info` lists; "
    "with NIXL_LOG_LEVEL=INFO, NIXL names a library that it can't load",
}


def _quiet_agent(name: str, backend: str) -> Any:
    """NIXL's wrapper makes an agent that spins while idle and takes no locks. Swap its core."""
    agent = nixl.nixl_agent(name, nixl.nixl_agent_config(enable_prog_thread=False, backends=[]))
    config = nixl._bindings.nixlAgentConfig()
    config.useProgThread = True
    config.pthrDelay = _IDLE_WAKE_MICROSECONDS
    config.syncMode = nixl._bindings.NIXL_THREAD_SYNC_STRICT
    agent.agent = nixl._bindings.nixlAgent(name, config)
    try:
        with _as_transfer_error():
            agent.create_backend(backend.upper(), {})
    except TransferError as error:
        needs = _BACKEND_NEEDS[backend]
        raise SetupError(f"--nixl-backend {backend} can't start ({error}): {needs}") from error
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
class _List:
    """A descriptor for each of some pieces in each entry of its pool."""

    agent: str
    """Whose pools. Empty for this agent's own."""
    handle: Any
    firsts: dict[tuple[int, int], int]
    """For a piece and its offset, the index of its descriptor in entry 0."""


@dataclass(slots=True)
class _Remote:
    route: Route
    ours: _List
    theirs: dict[int, _List]
    """For each of its ranks that has anything for this one."""
    board: Any = None
    """A descriptor for each slot of its lease board. Only first ranks use boards."""


class Agent:
    """Its methods block, and may be called from any thread, but for one peer only from one."""

    def __init__(self, name: str, pools: Pools, rank: int = 0, backend: str = "ucx") -> None:
        """`name` must be new at each start, since peers remember what it stood for."""
        self._pools = list(pools.tensors.values())  # Registered memory must outlive the agent.
        self._rank = rank
        self._regions = regions_of(pools)
        self._remotes: dict[str, _Remote] = {}
        self._select_gpu()
        if self._regions[0].gpu is not None:  # Without a GPU, UCX warns that they are unused.
            for variable, value in _UCX_GPU_DEFAULTS.items():
                os.environ.setdefault(variable, value)
        self._nixl = _quiet_agent(f"{name}/{rank}", backend)
        self._nixl.register_memory(self._pools)
        self.board = LeaseBoard()
        self._nixl.register_memory([self.board.memory])
        own, copies = (half.data_ptr() for half in self.board.memory)
        self._board_copies = self._describe_board("", copies)
        metadata = base64.b64encode(self._nixl.get_agent_metadata()).decode()
        self.metadata = RankMetadata(metadata, socket.gethostname(), self._regions, own)

    def connect(self, peer: str, ranks: Sequence[RankMetadata]) -> None:
        route = Route(self._rank, self._regions, [rank.regions for rank in ranks])
        self._select_gpu()
        with _as_transfer_error():
            offsets = [piece.offset for piece in route.pieces]
            ours = self._describe("", self._regions, route, enumerate(offsets))
            self._remotes[peer] = remote = _Remote(route, ours, {})
            for rank, metadata in enumerate(ranks):
                sources = [dict(piece.sources) for piece in route.pieces]
                if held := [(n, each[rank]) for n, each in enumerate(sources) if rank in each]:
                    name = self._nixl.add_remote_agent(base64.b64decode(metadata.agent_metadata))
                    name = name.decode() if isinstance(name, bytes) else name
                    remote.theirs[rank] = self._describe(name, metadata.regions, route, held)
                    if rank == self._rank == 0:
                        remote.board = self._describe_board(name, metadata.board_address)

    def disconnect(self, peer: str) -> None:
        if remote := self._remotes.pop(peer, None):
            remote.ours.handle.release()
            if remote.board is not None:
                remote.board.release()
            for descriptors in remote.theirs.values():
                with contextlib.suppress(TransferError), _as_transfer_error():  # It may be gone.
                    descriptors.handle.release()
                    self._nixl.remove_remote_agent(descriptors.agent)

    def read(self, peer: str, source: Extent, target: Extent) -> int:
        """Copy pool to pool, and return the bytes moved.

        A transfer can't be cancelled, so there is no timeout: until this returns or raises, bytes
        may still arrive in the target.
        """
        remote = self._remotes[peer]
        lists = defaultdict[int, tuple[list[int], list[int]]](lambda: ([], []))
        moved = 0
        for move in remote.route.moves(source, target):
            piece = remote.route.pieces[move.piece]
            moved += piece.length * len(move.target_entries)
            here = remote.ours.firsts[move.piece, piece.offset]
            there = remote.theirs[move.source_rank].firsts[move.piece, move.source_offset]
            ours, theirs = lists[move.source_rank]
            ours += [here + entry for entry in move.target_entries]
            theirs += [there + entry for entry in move.source_entries]
        self._select_gpu()
        # In turn, so that after a failure none is under way.
        for rank, (ours, theirs) in lists.items():
            self._copy(remote.ours.handle, ours, remote.theirs[rank].handle, theirs)
        return moved

    def sees_lease(self, peer: str, lease_id: str) -> bool:
        """Whether the peer's board shows, at some time during this call, that the lease stands."""
        board = self._remotes[peer].board
        self._select_gpu()
        return self.board.peer_shows(
            lease_id, lambda slot: self._copy(self._board_copies, [slot], board, [slot])
        )

    def checksum_read(self, peer: str, source: Extent, target: Extent) -> int:
        """Of the bytes that `read` has put here. It means the same in any dtype."""
        route = self._remotes[peer].route
        return sum(
            self._crc(route, move, move.target_entries, route.pieces[move.piece].offset)
            for move in route.moves(source, target)
        )

    def checksum_lent(self, routes: Sequence[Route], source: Extent) -> int:
        """Of the bytes that readers on these routes took from here."""
        return sum(
            self._crc(route, move, move.source_entries, move.source_offset)
            for route in routes
            for move in route.moves(source, source)
            if move.source_rank == self._rank
        )

    def _crc(self, route: Route, move: Move, entries: Sequence[int], offset: int) -> int:
        piece = route.pieces[move.piece]
        crc = hash((route.rank, move.piece, move.source_rank)) % 2**32
        for entry in entries:
            data = self._pools[piece.region][entry].view(-1).view(torch.uint8)
            crc = zlib.crc32(data[offset:][: piece.length].cpu().numpy().data, crc)
        return crc

    def _copy(self, ours: Any, targets: list[int], theirs: Any, sources: list[int]) -> None:
        """NIXL merges descriptors that follow each other in memory at both ends."""
        with _as_transfer_error():
            handle = self._nixl.make_prepped_xfer(
                "READ", ours, np.array(targets, np.int32), theirs, np.array(sources, np.int32)
            )
            try:
                self._complete(handle)
            finally:
                handle.release()

    def _complete(self, handle: Any) -> None:
        started = time.monotonic()
        state = self._nixl.transfer(handle)
        while state == "PROC":
            time.sleep(min(0.05, (time.monotonic() - started) / 20))  # Adds 5% at most.
            state = self._nixl.check_xfer_state(handle)
        if state != "DONE":
            raise TransferError("NIXL reported a failed read")

    def _describe(
        self, name: str, regions: list[Region], route: Route, places: Iterable[tuple[int, int]]
    ) -> _List:
        runs, firsts, count = [], {}, 0
        for number, offset in places:
            piece = route.pieces[number]
            pool = regions[piece.region]
            address = pool.address + offset
            runs.append((address, piece.length, pool.gpu or 0, pool.entry_bytes, pool.entries))
            firsts[number, offset] = count
            count += pool.entries
        memory = "DRAM" if regions[0].gpu is None else "VRAM"
        handle = self._nixl.prep_xfer_dlist(name, np.array(runs, np.uint64), memory)
        return _List(name, handle, firsts)

    def _describe_board(self, name: str, address: int) -> Any:
        run = address, SLOT_BYTES, 0, SLOT_BYTES, SLOTS
        return self._nixl.prep_xfer_dlist(name, np.array([run], np.uint64), "DRAM")

    def _select_gpu(self) -> None:
        if (gpu := self._regions[0].gpu) is not None:
            torch.cuda.set_device(gpu)
