import asyncio
import os
import subprocess
import sys
from unittest import mock

import pytest
import torch

from baton.cache.layout import FULL, STATE, Field, Layout
from baton.cache.pools import Pools
from baton.errors import SetupError
from baton.scheduler.plan import Extent
from kv_transfer import agent, board
from kv_transfer.agent import Agent
from kv_transfer.handshake import AgentMetadata, TransferError
from kv_transfer.leases import LeaseManager
from tests.support.fleet import cluster
from tests.support.models import tiny


@pytest.fixture(autouse=True)
def loopback_only(monkeypatch):
    monkeypatch.setenv("UCX_NET_DEVICES", "lo")


def agent_and_pools(pages, slots, kv_dtype=torch.bfloat16):
    layout = Layout()
    for _ in range(2):
        layout.declare(Field("kv", FULL, 2, (4, 8), kv_dtype))
        layout.declare(Field("state", STATE, 3, (5,), torch.float32))
    pools = Pools(layout, dict(kv=pages, state=slots), torch.device("cpu"))
    for tensor in pools.tensors.values():
        tensor.normal_()
    return Agent(os.urandom(8).hex(), pools), pools


@pytest.mark.parametrize("transport", ["all", "tcp"])
def test_a_read_fills_its_target_and_nothing_else(transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transport)
    source, theirs = agent_and_pools(pages=9, slots=4)
    reader, ours = agent_and_pools(pages=6, slots=3)
    (their_kv, their_state), (kv, state) = theirs.tensors.values(), ours.tensors.values()
    expected_kv, expected_state = kv.clone(), state.clone()
    expected_kv[[5, 1, 2]], expected_state[2] = their_kv[[3, 8, 7]], their_state[3]

    (metadata,) = AgentMetadata.decode(AgentMetadata([source.metadata], {}).encode()).ranks
    reader.connect("source", [metadata])
    moved = reader.read("source", Extent(11, (3, 8, 7), 3), Extent(11, (5, 1, 2), 2))
    reader.disconnect("source")

    assert moved == 3 * 2 * 2 * 4 * 8 * 2 + 2 * 3 * 5 * 4
    assert torch.equal(kv, expected_kv)
    assert torch.equal(state, expected_state)


@pytest.mark.parametrize("transport", ["all", "tcp"])
def test_a_reader_sees_a_lease_only_until_its_pages_are_freed(transport, monkeypatch):
    monkeypatch.setenv("UCX_TLS", transport)
    (source, _), (reader, _) = agent_and_pools(2, 2), agent_and_pools(2, 2)
    reader.connect("source", [source.metadata])
    leases, seen = LeaseManager(30, source.board), []

    async def lend():
        lease_id = leases.grant(lambda _: seen.append(reader.sees_lease("source", lease_id)))
        seen.append(reader.sees_lease("source", lease_id))
        leases.release(lease_id)

    asyncio.run(lend())
    assert seen == [True, False]
    assert not reader.sees_lease("source", "never granted")
    reader.disconnect("source")


def test_a_lease_is_never_taken_for_another_in_its_slot(monkeypatch):
    (source, _), (reader, _) = agent_and_pools(2, 2), agent_and_pools(2, 2)
    reader.connect("source", [source.metadata])
    monkeypatch.setattr(board, "SLOTS", 1)
    leases = LeaseManager(30, source.board)
    older, newer = leases.grant(), leases.grant()
    assert leases.release(older)
    assert not reader.sees_lease("source", older)
    assert reader.sees_lease("source", newer)
    reader.disconnect("source")


def test_a_back_end_that_cant_start_says_what_it_needs(monkeypatch):
    monkeypatch.setenv("UCX_TLS", "absent")
    with pytest.raises(SetupError, match=r"--nixl-backend ucx can't start .*UCX_TLS"):
        agent_and_pools(2, 2)


@pytest.mark.anyio
async def test_a_worker_starts_the_back_end_that_it_is_given(monkeypatch):
    monkeypatch.setenv("FI_PROVIDER", "absent")  # So that it also fails where there is an EFA.
    with pytest.raises(SetupError, match=r"--nixl-backend libfabric can't start .*fi_info"):
        async with cluster(tiny("llama"), prefill=0, nixl_backend="libfabric"):
            pass


def test_pools_of_equal_size_but_another_dtype_do_not_pair():
    source, _ = agent_and_pools(4, 2, torch.float16)
    reader, _ = agent_and_pools(4, 2, torch.bfloat16)
    with pytest.raises(TransferError, match=r"torch.float16.*torch.bfloat16"):
        AgentMetadata([source.metadata], {}).check_pairs_with(AgentMetadata([reader.metadata], {}))


def test_another_protocol_version_is_refused():
    with pytest.raises(TransferError, match="protocol version"):
        AgentMetadata.decode(AgentMetadata([], {}, version=0).encode())


@pytest.mark.parametrize(
    ("gpu", "given", "expected"),
    [
        (0, {}, {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on", "UCX_CUDA_IPC_CACHE": "n"}),
        (0, {"UCX_CUDA_IPC_CACHE": "y"}, {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "on"}),
        (0, {"UCX_CUDA_IPC_ENABLE_GET_ZCOPY": "off"}, {"UCX_CUDA_IPC_CACHE": "n"}),
        (None, {}, {}),
    ],
)
def test_a_gpus_agent_reads_by_cuda_ipc_and_keeps_no_mapping(monkeypatch, gpu, given, expected):
    seen = {}

    def nixl_agent(*_):
        seen.update(os.environ)
        return mock.Mock(get_agent_metadata=bytes)

    monkeypatch.setattr(os, "environ", dict(given))
    monkeypatch.setattr(agent, "nixl", mock.Mock(nixl_agent=nixl_agent))
    monkeypatch.setattr(agent, "regions_of", lambda _: [mock.Mock(gpu=gpu)])
    monkeypatch.setattr(torch.cuda, "set_device", lambda _: None)
    agent_and_pools(2, 2)
    assert seen == given | expected


def test_log_handlers_survive_the_import():
    code = """
import logging.handlers, sys
buffer = logging.handlers.MemoryHandler(1, target=logging.StreamHandler(sys.stdout))
logging.getLogger("host").addHandler(buffer)
import kv_transfer.agent
logging.getLogger("host").error("still open")
"""
    assert subprocess.check_output([sys.executable, "-c", code], text=True) == "still open\n"
