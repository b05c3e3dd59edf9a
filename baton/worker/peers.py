"""The calls that one worker makes to another."""

from typing import Any

import grpc

from baton.scheduler.plan import Extent
from baton.v1 import worker_pb2 as pb
from baton.v1.worker_pb2_grpc import WorkerStub
from baton.worker.messages import handoff_message
from baton.worker.wire import credentials, open_channel


class PeerClient:
    """Raises ConnectionError if the peer doesn't answer."""

    def __init__(self, address: str, secret: str, timeout_seconds: float) -> None:
        self._address = address
        self._options = dict(timeout=timeout_seconds, metadata=credentials(secret))
        self._channel = open_channel(address)
        self._stub = WorkerStub(self._channel)

    async def handshake(self) -> bytes:
        return (await self._call(self._stub.Handshake, pb.Empty())).metadata

    async def renew(self, lease_id: str) -> bool:
        return (await self._call(self._stub.Renew, pb.Lease(id=lease_id))).held

    async def release(self, lease_id: str) -> bool:
        return (await self._call(self._stub.Release, pb.Lease(id=lease_id))).held

    async def checksum(self, metadata: bytes, extent: Extent) -> int:
        handoff = handoff_message("", "", "", extent)
        request = pb.Reading(reader=pb.Peer(metadata=metadata), handoff=handoff)
        return (await self._call(self._stub.Checksum, request)).value

    async def until_lost(self) -> None:
        """Returns when the connection has failed or ended. gRPC ends one after 30 idle minutes."""
        self._channel.get_state(try_to_connect=True)
        states = grpc.ChannelConnectivity
        for passing in (states.IDLE, states.CONNECTING, states.READY):
            await self._channel.wait_for_state_change(passing)

    async def close(self) -> None:
        await self._channel.close()

    async def _call(self, method: Any, request: object) -> Any:
        try:
            return await method(request, **self._options)
        except grpc.aio.AioRpcError as error:
            raise ConnectionError(f"{self._address} gave {error.code().name}") from error
