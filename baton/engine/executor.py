"""How rank 0 has the other ranks do what it does.

It sends each a function and its arguments, over a connection that the cluster's secret opens. Only
descriptions of work travel this way. Tensors go through the process group, or through NIXL.
"""

import contextlib
import itertools
import socket
import threading
from collections.abc import Callable, Iterable
from concurrent.futures import FIRST_EXCEPTION, Future, InvalidStateError, wait
from functools import partial
from multiprocessing import AuthenticationError
from multiprocessing.connection import Connection, Listener, answer_challenge, deliver_challenge
from typing import Any, TypeVar

import torch.distributed as dist

from baton.engine.rank import Lane, Rank
from baton.network import family

T = TypeVar("T")
_ABORT_SECONDS = 2


class RankLost(RuntimeError):
    pass


class Rendezvous:
    """Where a worker's other ranks find its first. Tell them the `address`."""

    def __init__(self, ip: str, secret: str) -> None:
        self.ip = ip
        self._listener = Listener((ip, 0), family(ip).name, backlog=64, authkey=secret.encode())
        self.address = ip, int(self._listener.address[1])
        # Left to itself, the store would listen on every address.
        store = socket.create_server((ip, 0), family=family(ip))
        _, port, *_ = store.getsockname()
        self.store_address = ip, port
        self._store = dist.TCPStore(
            ip, port, is_master=True, wait_for_workers=False, master_listen_fd=store.detach()
        )

    def gather(self, count: int) -> list[Connection]:
        """Blocks. In order of rank."""
        joined: dict[int, Connection] = {}
        with self._listener:
            while len(joined) < count:
                with contextlib.suppress(AuthenticationError, EOFError, ConnectionError):
                    connection = _without_delay(self._listener.accept())
                    joined[connection.recv()] = connection
        return [joined[number] for number in sorted(joined)]


class Executor:
    """All the ranks, as the first sees them. Any thread may call."""

    def __init__(self, first: Rank, rendezvous: Rendezvous | None) -> None:
        self.first = first
        self.lost = Future[None]()
        """Fails when another rank is gone. It never succeeds."""
        self._rendezvous = rendezvous  # Its store serves the process group.
        self._others = rendezvous.gather(first.config.ranks - 1) if rendezvous else []
        self._calls: dict[int, Future[Any]] = {}
        self._numbers = itertools.count()
        self._lock = threading.Lock()
        for rank, connection in enumerate(self._others, start=1):
            threading.Thread(target=self._listen, args=(rank, connection), daemon=True).start()

    def tell_others(
        self, lane: Lane, function: Callable[..., Any], *arguments: Any
    ) -> list[Future[Any]]:
        """Each calls `function(rank, *arguments)`. If that gives a future, it is awaited."""
        futures = []
        for connection in self._others:
            with self._lock:
                if self.lost.done():
                    self.lost.result()
                number = next(self._numbers)
                self._calls[number] = future = Future[Any]()
                with contextlib.suppress(OSError):  # The listener fails the call.
                    connection.send((number, lane, function, arguments))
            futures.append(future)
        return futures

    def start(self, lane: Lane, function: Callable[..., T], *arguments: Any) -> list[Future[T]]:
        others = self.tell_others(lane, function, *arguments)
        return [self.first.lanes[lane].submit(function, self.first, *arguments), *others]

    def everywhere(self, lane: Lane, function: Callable[..., T], *arguments: Any) -> list[T]:
        """Each rank's result. Blocks, but only until one of them fails."""
        return results(self.start(lane, function, *arguments))

    def close(self) -> None:
        """The other ranks leave."""
        for connection in self._others:
            hang_up(connection)

    def give_up(self, cause: RankLost) -> None:
        """Without one of the ranks, the rest are of no use. Every call fails, now and later."""
        try:
            self.lost.set_exception(cause)
        except InvalidStateError:  # Another thread is giving up.
            return
        self.close()  # This also ends a send that is blocked.
        with self._lock:
            while self._calls:
                _, call = self._calls.popitem()
                call.set_exception(cause)
        self.first.abort()

    def _listen(self, rank: int, connection: Connection) -> None:
        with contextlib.suppress(EOFError, OSError):
            while True:
                number, error, result = connection.recv()
                if future := self._calls.pop(number, None):
                    future.set_exception(error) if error else future.set_result(result)
        self.give_up(RankLost(f"rank {rank} is gone"))


def results(futures: Iterable[Future[T]]) -> list[T]:
    futures = list(futures)
    for future in wait(futures, return_when=FIRST_EXCEPTION).done:
        future.result()
    return [future.result() for future in futures]


def serve_rank(rank: Rank, address: tuple[str, int], secret: str) -> None:
    """Serve as one of the other ranks, until the first is gone or a step fails here."""
    connection = connect(address, secret)
    lock = threading.Lock()

    def answer(number: int, lane: Lane, future: Future[Any]) -> None:
        error = future.exception()
        if error is None and isinstance(future.result(), Future):
            future.result().add_done_callback(partial(answer, number, lane))
            return
        with lock, contextlib.suppress(OSError):
            connection.send((number, error, None if error else future.result()))
            if error and lane == "step":  # The others may be waiting for it in a collective.
                hang_up(connection)

    with contextlib.suppress(EOFError, OSError):
        connection.send(rank.number)
        while True:
            number, lane, function, arguments = connection.recv()
            future = rank.lanes[lane].submit(function, rank, *arguments)
            future.add_done_callback(partial(answer, number, lane))
    rank.abort().join(_ABORT_SECONDS)


def connect(address: tuple[str, int], secret: str) -> Connection:
    """The standard library's `Client` takes every address for IPv4."""
    connection = Connection(socket.create_connection(address).detach())
    answer_challenge(connection, secret.encode())
    deliver_challenge(connection, secret.encode())
    return _without_delay(connection)


def hang_up(connection: Connection) -> None:
    """Unlike closing it, this also ends another thread's read."""
    with contextlib.suppress(OSError), _as_socket(connection) as each:
        each.shutdown(socket.SHUT_RDWR)


def _as_socket(connection: Connection) -> socket.socket:
    return socket.fromfd(connection.fileno(), socket.AF_INET, socket.SOCK_STREAM)


def _without_delay(connection: Connection) -> Connection:
    with _as_socket(connection) as each:
        each.setsockopt(socket.IPPROTO_TCP, socket.TCP_NODELAY, 1)
    return connection
