"""A node whose address is IPv6."""

import dataclasses
import socket

import pytest

from baton.worker.spec import WorkerSpec
from tests.support.fleet import cluster
from tests.support.models import tiny
from tests.support.oracle import random_prompt

pytestmark = pytest.mark.anyio


@pytest.fixture(autouse=True)
def on_ipv6(monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")

    def spec(**fields):
        return dataclasses.replace(WorkerSpec(**fields), ip="::1")

    monkeypatch.setattr("tests.support.workers.WorkerSpec", spec)
    monkeypatch.setenv("UCX_TCP_AF_PRIO", "inet6")


async def test_a_worker_of_two_ranks_hands_over_exactly():
    async with cluster(tiny("llama"), prefill=0, decode=1) as service:
        await service.add("prefill", tensor_parallel_size=2)
        assert all(server.address.startswith("[::1]:") for server in service.servers)
        await service.exact(random_prompt(40), 3)
        assert service.metric("kv_transfer_bytes_total", "decode") > 0
