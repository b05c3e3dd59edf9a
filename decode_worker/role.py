"""Reserve room, pull a prompt's cache into it, resume from the last token, and stream."""

import asyncio
import logging
from collections import Counter
from collections.abc import Iterator
from typing import get_args

from prometheus_client import Metric
from prometheus_client.core import CounterMetricFamily

from baton.cache.layout import Kind
from baton.engine.engine import Mode
from baton.sampling import Sample
from baton.scheduler.events import Abort, Finish, TokensProduced, TransferDone
from baton.scheduler.plan import Extent, Operation
from baton.scheduler.scheduler import Refused
from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from baton.worker.loop import StepLoop
from baton.worker.metrics import labelled_counter, leases_held
from baton.worker.role import Link, Role
from baton.worker.service import PeerClient
from decode_worker.stream import Stream, sampling_of
from kv_transfer.agent import Agent
from kv_transfer.handshake import TransferError
from kv_transfer.puller import Handoff, Puller

logger = logging.getLogger(__name__)


class DecodeRole(Role):
    name = "decode"

    def __init__(self, loop: StepLoop, settings: Settings, worker_id: str, address: str) -> None:
        super().__init__(loop, settings, worker_id, address)
        self._puller = Puller(Agent(worker_id, loop.engine.pools), PeerClient)
        self._streams: dict[str, Stream] = {}
        self._reserved: dict[str, Extent] = {}  # Until a pull starts, or is called off.
        self._pulls: set[asyncio.Task[None]] = set()
        self._bytes_pulled = Counter[Kind]()
        self._failed_pulls = 0

    def command(self, command: pb.Command, link: Link) -> None:
        request_id = command.request_id
        match command.WhichOneof("kind"):
            case "generate":
                request = command.generate
                self.loop.submit(request_id, request.prompt, request.max_tokens, request.receive)
                self.loop.sampling[request_id] = sampling_of(request)
                self._streams[request_id], self.links[request_id] = Stream(request), link
            case "pull":
                if target := self._reserved.pop(request_id, None):
                    pull = asyncio.create_task(self._pull(request_id, command.pull, target))
                    self._pulls.add(pull)
                    pull.add_done_callback(self._pulls.discard)
            case "compute_locally":
                self._call_off_transfer(request_id)
            case other:
                raise Refused(f"a decode worker doesn't take {other}")

    def abort(self, request_id: str) -> None:
        self._forget(request_id)
        self.loop.report(Abort(request_id))
        self._call_off_transfer(request_id)

    def operate(self, operation: Operation) -> None:
        """Tell the router that there is room, so that the prefill may start."""
        request_id = operation.request_id
        self._reserved[request_id] = operation.extent
        self.links[request_id].send(pb.Update(request_id=request_id, reserved=pb.Reserved()))

    def deliver(self, request_id: str, sample: Sample) -> None:
        if request_id not in self._streams:  # This step was planned before the request ended.
            return
        output = self._streams[request_id].output(sample)
        self.links[request_id].send(pb.Update(request_id=request_id, output=output))
        self.loop.report(TokensProduced(request_id, (sample.token,)))
        if output.finish_reason:
            self._forget(request_id)
            self.loop.report(Finish(request_id))

    def metrics(self) -> Iterator[Metric]:
        yield leases_held(0)
        yield labelled_counter(
            "baton_decode_steps",
            "Steps with decode rows, by how they ran.",
            "mode",
            {mode: self.loop.engine.decode_steps[mode] for mode in get_args(Mode)},
        )
        yield labelled_counter(
            "baton_kv_transfer_bytes",
            "Bytes pulled from other workers.",
            "kind",
            {kind: self._bytes_pulled[kind] for kind in get_args(Kind)},
        )
        yield CounterMetricFamily(
            "baton_kv_transfer_failures", "Pulls that had to be discarded.", self._failed_pulls
        )

    async def close(self) -> None:
        await self._puller.close()

    async def _pull(self, request_id: str, message: pb.Handoff, target: Extent) -> None:
        slot = message.state_slot if message.HasField("state_slot") else None
        source = Extent(message.computed_tokens, tuple(message.pages), slot)
        handoff = Handoff(message.source_id, message.source_address, message.lease_id, source)
        success = False
        try:
            self._bytes_pulled += await self._puller.pull(handoff, target)
            success = True
        except TransferError as error:
            if request_id in self._streams:  # An abort ends the lease too, and that is no fault.
                self._failed_pulls += 1
                logger.warning(
                    "%s will compute request %s itself, since its pull from %s failed: %s",
                    *(self.worker_id, request_id, handoff.source_id, error),
                )
        finally:
            self.loop.report(TransferDone(request_id, success))

    def _call_off_transfer(self, request_id: str) -> None:
        if self._reserved.pop(request_id, None):
            self.loop.report(TransferDone(request_id, success=False))

    def _forget(self, request_id: str) -> None:
        del self._streams[request_id], self.links[request_id], self.loop.sampling[request_id]
