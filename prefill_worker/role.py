"""Compute all of a prompt but its last token, then hold the cache until it has been read."""

from collections.abc import Iterator
from functools import partial

from prometheus_client import Metric

from baton.scheduler.events import Abort, LeaseEnded
from baton.scheduler.plan import Operation
from baton.scheduler.scheduler import Refused
from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from baton.worker.loop import StepLoop
from baton.worker.metrics import leases_held
from baton.worker.role import Link, Role
from kv_transfer.agent import Agent
from kv_transfer.leases import Leases


class PrefillRole(Role):
    name = "prefill"

    def __init__(self, loop: StepLoop, settings: Settings, worker_id: str, address: str) -> None:
        super().__init__(loop, settings, worker_id, address)
        self._agent = Agent(worker_id, loop.engine.pools)
        self._leases = Leases(settings.lease_seconds)
        self._lease_ids: dict[str, str] = {}

    def command(self, command: pb.Command, link: Link) -> None:
        if not command.HasField("prefill"):
            raise Refused(f"a prefill worker doesn't take {command.WhichOneof('kind')}")
        self.loop.submit(command.request_id, command.prefill.prompt, max_tokens=None)
        self.links[command.request_id] = link

    def abort(self, request_id: str) -> None:
        if request_id in self._lease_ids:
            # A read may be under way, but its reader will find the lease gone and discard it.
            self._leases.end(self._lease_ids[request_id])
        else:
            del self.links[request_id]
            self.loop.report(Abort(request_id))

    def operate(self, operation: Operation) -> None:
        """Publish a finished cache."""
        request_id, extent = operation.request_id, operation.extent
        self._lease_ids[request_id] = self._leases.grant(partial(self._forget, request_id))
        handoff = pb.Handoff(
            source_id=self.worker_id,
            source_address=self.address,
            lease_id=self._lease_ids[request_id],
            computed_tokens=extent.tokens,
            pages=extent.pages,
            state_slot=extent.slot,
        )
        self.links[request_id].send(pb.Update(request_id=request_id, handoff=handoff))

    def handshake(self) -> bytes:
        return self._agent.card.encode()

    def release(self, lease_id: str) -> bool:
        return self._leases.end(lease_id)

    def metrics(self) -> Iterator[Metric]:
        yield leases_held(len(self._leases))

    def _forget(self, request_id: str) -> None:
        del self.links[request_id], self._lease_ids[request_id]
        self.loop.report(LeaseEnded(request_id))
