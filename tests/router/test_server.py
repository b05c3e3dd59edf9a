import socket

import grpc
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc

from baton.errors import SetupError
from tests.router.cluster import Service, free_ports, wait_until

SERVING = health_pb2.HealthCheckResponse.SERVING


def health(service):
    """What `ready`, the HTTP routes and gRPC's health service say."""
    check = health_pb2_grpc.HealthStub(service.channel).Check
    requests = [health_pb2.HealthCheckRequest(service=name) for name in ("", "baton.v1.Inference")]
    over_grpc = [check(request).status == SERVING for request in requests]
    over_http = [service.http(path).status == 200 for path in ("/health", "/-/healthz")]
    probed = "success" in service.http("/-/healthz").text  # What KubeRay greps for.
    return {service.router.fleet.ready, *over_http, probed, *over_grpc}


def test_health_waits_for_all_workers_and_then_follows_decode(
    new_service, new_wire, prefill, decode
):
    wire = new_wire(decode)
    service = new_service()
    assert health(service) == {False}
    service.set_workers(wire)
    assert health(service) == {False}
    service.set_workers(prefill, wire)
    assert health(service) == {True}
    service.set_workers(wire)
    assert health(service) == {True}
    wire.cut()
    wait_until(lambda: health(service) == {False})
    service.set_workers(wire)
    assert service.workers() == []
    service.set_workers(wire, decode)
    assert health(service) == {True}


def test_a_worker_that_doesnt_answer_is_left_out_of_the_metrics(
    new_service, new_wire, prefill, decode
):
    wire = new_wire(prefill)
    service = new_service(wire, decode)
    wire.stall()
    status, page = service.http("/metrics")
    assert (status, 'role="decode"' in page, 'role="prefill"' in page) == (200, True, False)


@pytest.mark.parametrize(("busy", "spare"), [("port", "grpc_port"), ("grpc_port", "port")])
def test_a_port_of_another_router_is_refused(service, loop, folder, busy, spare):
    port = getattr(service.settings, busy)
    (spare_port,) = free_ports(1)
    flag = busy.replace("_", "-")
    with pytest.raises(SetupError, match=rf"^.*:{port} \(--{flag}\): address already in use$"):
        Service(loop, folder, **{busy: port, spare: spare_port})
    socket.create_server(("127.0.0.1", spare_port)).close()


def test_stopping_ends_streams_and_frees_the_ports(loop, folder, new_service, decode):
    service = Service(loop, folder, prefill=0)
    service.set_workers(decode)
    stream = service.client.stream("Hello", ignore_eos=True)
    next(stream)
    loop.run(service.router.stop())
    with pytest.raises(grpc.RpcError) as caught:
        list(stream)
    assert caught.value.code() == grpc.StatusCode.UNAVAILABLE
    service.stop()
    wait_until(lambda: decode.held() == 0)
    new_service(port=service.settings.port, grpc_port=service.settings.grpc_port)


def test_a_proxy_in_the_environment_is_not_used(new_service, decode, monkeypatch):
    (closed_port,) = free_ports(1)
    for name in ("http_proxy", "https_proxy", "grpc_proxy"):
        monkeypatch.setenv(name, f"http://127.0.0.1:{closed_port}")
    for name in ("no_proxy", "no_grpc_proxy"):
        monkeypatch.delenv(name, raising=False)
    service = new_service(decode)
    assert len(service.client.generate("Hello", max_tokens=1).token_ids) == 1
