"""What a replica settles before its worker starts."""

import asyncio
import socket
from pathlib import Path

import grpc
import psutil
import pytest
from ray.serve._private import replica as serve_replica

from deploy.ray_compat.replica import confine_serve_port
from deploy.serve.gang import Gang


class MemoryStore:
    def __init__(self):
        self.values = {}

    async def put(self, key, value):
        self.values[key] = value

    async def get(self, key):
        return self.values.get(key)


def test_a_nodes_ranks_load_the_first_ranks_folder_though_a_link_has_changed():
    store, first = MemoryStore(), ("10.0.0.1", 7)
    asyncio.run(Gang(store, "worker", 0).publish("worker", [first[1]], first[0], Path("/old")))
    second = Gang(store, "worker", 1)
    assert asyncio.run(second.find("worker", "10.0.0.1", Path("/new"))) == ([first], Path("/old"))
    assert asyncio.run(second.find("worker", "10.0.0.2", Path("/own"))) == ([first], Path("/own"))


@pytest.mark.anyio
async def test_serves_own_port_keeps_to_an_ipv6_nodes_address(monkeypatch):
    try:
        socket.create_server(("::1", 0), family=socket.AF_INET6).close()
    except OSError:
        pytest.skip("this machine has no IPv6 loopback")
    monkeypatch.setattr("ray.util.get_node_ip_address", lambda: "::1")
    name = "add_port_to_grpc_server"
    monkeypatch.setattr(serve_replica, name, getattr(serve_replica, name))  # To undo the patch.
    confine_serve_port()
    server = grpc.aio.server()
    port = serve_replica.add_port_to_grpc_server(server, "[::]:0")
    await server.start()
    addresses = [each.laddr for each in psutil.Process().net_connections()]
    await server.stop(None)
    assert [address.ip for address in addresses if address.port == port] == ["::1"]
