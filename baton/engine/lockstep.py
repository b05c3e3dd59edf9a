"""How the attention groups of one worker take their steps together.

Each group has its own scheduler, and its first rank has a connection to the worker's hub. In a
*round* every group gives the hub one value and gets back all of them. A group that has no step of
its own learns that a round has begun, and joins it with padding. Between rounds nothing polls.
"""

import contextlib
import threading
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from dataclasses import dataclass
from multiprocessing.connection import Connection, wait
from typing import Any, TypeVar

from baton.engine.executor import RankLost, Rendezvous, connect, hang_up
from baton.engine.rank import Address

T = TypeVar("T")


@dataclass(frozen=True, slots=True)
class HubAddress:
    groups: Address
    store: Address
    """Where the ranks that exchange tokens find each other."""


@dataclass(frozen=True, slots=True)
class Heartbeat:
    number: int
    """0 until the group serves."""
    step_thread_seconds: float
    drained: bool


class Hub:
    """It runs beside the worker's first rank. When any group leaves, it drops the others."""

    def __init__(self, ip: str, secret: str, groups: int) -> None:
        self._rendezvous = Rendezvous(ip, secret)
        self.address = HubAddress(self._rendezvous.address, self._rendezvous.store_address)
        threading.Thread(target=self._run, args=(groups,), name="baton-hub", daemon=True).start()

    def _run(self, groups: int) -> None:
        members = self._rendezvous.gather(groups)
        with contextlib.suppress(EOFError, OSError):
            self._relay(members)
        for member in members:
            hang_up(member)

    def _relay(self, members: list[Connection]) -> None:
        given: dict[Any, deque[object]] = {member: deque() for member in members}
        beats: dict[Any, Heartbeat] = {member: Heartbeat(0, 0, False) for member in members}
        while True:
            sender: Any
            for sender in wait(members):
                kind, value = sender.recv()
                if kind == "beat":
                    beats[sender] = value
                    sender.send(("beats", list(beats.values())))
                    continue
                is_first = len(given[sender]) == max(map(len, given.values()))
                given[sender].append(value)
                if all(given.values()):
                    values = [queue.popleft() for queue in given.values()]
                    for member in members:
                        member.send(("gathered", values))
                elif is_first:
                    for member in members:
                        member.send(("begun", None))


class Lockstep:
    """One group's end. Any thread may call."""

    def __init__(self, hub: HubAddress, ip: str, secret: str, group: int) -> None:
        self.hub, self.ip = hub, ip
        self.beats: list[Heartbeat] = []
        """The latest of every group, this one included."""
        self.on_round: Callable[[], object] = lambda: None
        """Called in another thread, when a round has begun without this group."""
        self.lost = Future[None]()
        self._joined = self._begun = 0
        self._waiting: deque[Future[Any]] = deque()
        self._lock = threading.Lock()
        self._connection = connect(hub.groups, secret)
        self._connection.send(group)
        threading.Thread(target=self._listen, name="baton-lockstep", daemon=True).start()

    @property
    def is_behind(self) -> bool:
        return self._joined < self._begun

    def gather(self, value: T) -> Future[list[T]]:
        """Join the next round. The values are in the order of the groups."""
        future = Future[list[T]]()
        with self._lock:
            if self.lost.done():
                self.lost.result()
            self._joined += 1
            self._waiting.append(future)
            self._send("value", value)
        return future

    def beat(self, beat: Heartbeat) -> None:
        with self._lock:
            self._send("beat", beat)

    def close(self) -> None:
        hang_up(self._connection)

    def _send(self, kind: str, value: object) -> None:
        with contextlib.suppress(OSError):  # The listener reports it.
            self._connection.send((kind, value))

    def _listen(self) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                kind, value = self._connection.recv()
                if kind == "gathered":
                    self._waiting.popleft().set_result(value)
                elif kind == "beats":
                    self.beats = value
                else:
                    self._begun += 1
                    if self.is_behind:
                        self.on_round()
        error = RankLost("another attention group is gone")
        with self._lock:
            self.lost.set_exception(error)
            while self._waiting:
                self._waiting.popleft().set_exception(error)
