"""Losing a rank, under a back end whose abort never returns, as NCCL's doesn't under graphs."""

import threading
from concurrent.futures import Future
from pathlib import Path
from types import SimpleNamespace

import pytest

from baton.engine.executor import Executor, RankLost, Rendezvous, serve_rank
from baton.engine.rank import Rank
from baton.engine_config import EngineConfig
from baton.parallel import Group, Mesh

SECONDS = 20


def never_answer(rank):
    return Future()


def in_thread(function, *arguments):
    thread = threading.Thread(target=function, args=arguments, daemon=True)
    thread.start()
    return thread


def test_calls_fail_and_followers_leave_though_the_abort_hangs():
    aborts = threading.Semaphore(0)
    over = threading.Event()

    def abort():
        aborts.release()
        over.wait()

    first, second = (Rank(Path(), EngineConfig(ranks=2), number) for number in range(2))
    for rank in (first, second):
        rank.mesh = Mesh(Group(rank.number, 2, SimpleNamespace(abort=abort)))
    rendezvous = Rendezvous("127.0.0.1", "secret")
    following = in_thread(serve_rank, second, rendezvous.address, "secret")
    executor = Executor(first, rendezvous)
    (call,) = executor.tell_others("any", never_answer)
    try:
        giving_up = in_thread(executor.give_up, RankLost("a rank is silent"))
        assert isinstance(call.exception(SECONDS), RankLost)
        for thread in (giving_up, following):
            thread.join(SECONDS)
            assert not thread.is_alive()
        with pytest.raises(RankLost, match="silent"):
            executor.tell_others("any", never_answer)
        assert aborts.acquire(timeout=SECONDS)
        assert aborts.acquire(timeout=SECONDS)
    finally:
        over.set()
