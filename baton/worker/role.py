"""What a worker's step loop and gRPC service ask of the role that they host."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, ClassVar, Protocol

from prometheus_client import Metric

from baton.cache.handoff import Traffic
from baton.engine.step import Scores
from baton.sampling.params import Sample
from baton.scheduler.plan import Extent, Publish, Receive
from baton.scheduler.scheduler import Refused
from baton.settings import RoleName, Settings
from baton.v1 import worker_pb2 as pb
from baton.worker.link import RouterLink
from baton.worker.loop import StepLoop
from baton.worker.messages import logprobs_message
from baton.worker.peers import PeerClient


class Leases(Protocol):
    def __len__(self) -> int: ...

    @property
    def oldest_seconds(self) -> float: ...

    def renew(self, lease_id: str) -> bool: ...

    def release(self, lease_id: str) -> bool: ...


class Transfers(Protocol):
    """`kv_transfer`'s endpoint, which this package may not import."""

    metadata: bytes
    traffic: Traffic

    @property
    def leases(self) -> Leases: ...

    def checksum(self, metadata: bytes, extent: Extent) -> int: ...

    async def close(self) -> None: ...


@dataclass(frozen=True, slots=True)
class WorkerContext:
    """Where a role serves."""

    worker_id: str
    address: str
    folder: Path
    tokenizer: str
    """The hash of the folder's vocabulary, when the model was loaded."""
    settings: Settings
    secret: str
    version: int

    def dial(self, address: str) -> PeerClient:
        return PeerClient(address, self.secret, self.settings.hang_seconds)


class WrongRole(Refused):
    """The router hadn't yet heard of a flip."""


class Role(ABC):
    name: ClassVar[RoleName]
    transfers: Transfers
    endpoint_class: ClassVar[Callable[..., Transfers]]

    def __init__(self, loop: StepLoop, context: WorkerContext, earlier: "Role | None") -> None:
        """It takes over from the `earlier` role. With none, it runs off the event loop."""
        self.loop, self.context = loop, context
        self.transfers = (
            earlier.transfers
            if earlier
            else type(self).endpoint_class(
                context.worker_id, loop.engine, context.dial, context.settings
            )
        )
        loop.scheduler.set_prefill_only(self.name == "prefill")
        self.draining: bool = bool(earlier and earlier.draining)
        self.next_role = self.name
        self.routers: set[RouterLink] = earlier.routers if earlier else set()
        self.links: dict[str, RouterLink] = {}
        """For each request that is here, the router that sent it."""

    @abstractmethod
    def command(self, command: pb.Command, link: RouterLink) -> None:
        """Anything but an abort. Raises `Refused`, having changed nothing."""

    @abstractmethod
    def abort(self, request_id: str, tainted: bool = False) -> None:
        """The request is in `links`."""

    @abstractmethod
    def admitted(self, request_id: str) -> None:
        """It has its allocation. A victim is admitted again."""

    @abstractmethod
    def operate(self, operation: Publish | Receive) -> None:
        """Carry out a plan's transfer."""

    def deliver(self, request_id: str, samples: Sequence[Sample]) -> None:
        raise AssertionError(f"a {self.name} worker sampled a token")

    def metrics(self) -> Iterator[Metric]:
        """Those that only this role has."""
        yield from ()

    def send(self, request_id: str, **kind: Any) -> None:
        self.links[request_id].send(pb.Update(request_id=request_id, **kind))

    def deliver_scores(self, scores: Scores) -> None:
        request_id = scores.request_id
        if request_id not in self.links:
            return
        if fault := next((sample.fault for sample in scores.samples if sample.fault), None):
            self.fail(request_id, pb.Failure(message=fault.message), tainted=True)
            return
        entries = map(logprobs_message, scores.samples)
        self.send(request_id, scores=pb.Scores(position=scores.position, logprobs=entries))

    def fail(self, request_id: str, failure: pb.Failure, tainted: bool = False) -> None:
        if request_id in self.links:
            self.send(request_id, failure=failure)
            self.abort(request_id, tainted)

    def announce_cache(self) -> None:
        changes = self.loop.scheduler.cache_changes()
        for link in self.routers:
            link.add_changes(changes)

    def announce_status(self) -> None:
        for link in self.routers:
            link.send_status(self.status(link))

    def status(self, reader: RouterLink | None = None) -> pb.Status:
        now = self.loop.scheduler.gauges()
        stats = self.loop.stats
        return pb.Status(
            role=self.name,
            next_role=self.next_role,
            draining=self.draining or self.next_role != self.name,
            waiting=now.waiting,
            running=now.running,
            cache_usage=max(now.page_usage, now.window_usage, now.slot_usage),
            queued_tokens=now.queued_tokens,
            free_pages=now.free_pages,
            free_window_pages=now.free_window_pages,
            foreign_requests=sum(link is not reader for link in self.links.values()),
            prompt_tokens=stats.prompt_tokens,
            generated_tokens=stats.generated_tokens,
            steps=stats.steps,
            busy_seconds=stats.step_seconds.sum,
            peers=[
                pb.PeerLink(source_id=key, transport=p.transport, bytes=p.bytes, seconds=p.seconds)
                for key, p in self.transfers.traffic.peers.items()
            ],
        )
