"""Keys, TLS, overload, deadlines, and what errors and logs give away."""

import json
import logging
import re
import ssl
import subprocess
from concurrent.futures import ThreadPoolExecutor

import grpc
import httpx2
import openai
import pytest
from grpc_health.v1 import health_pb2, health_pb2_grpc
from grpc_reflection.v1alpha.proto_reflection_descriptor_database import (
    ProtoReflectionDescriptorDatabase,
)
from starlette.responses import JSONResponse
from starlette.routing import Route

import baton
from baton.errors import SetupError
from baton.settings import Settings
from router import server
from router.api import admin
from router.text.detokenizer import Detokenizer
from tests.router.cluster import MODEL, wait_until

HELLO = {"model": MODEL, "messages": [{"role": "user", "content": "Hello"}], "max_tokens": 2}
CHAT = "/v1/chat/completions"
VERBS = ["GET", "POST"]


def fetch(service, path, **headers):
    return httpx2.get(service.url + path, headers=headers, trust_env=False)


def code_of(call, *arguments, **options):
    with pytest.raises(grpc.RpcError) as caught:
        call(*arguments, **options)
    return caught.value.code()


@pytest.fixture
def hosts_route(monkeypatch):
    route = Route("/added", lambda _: JSONResponse("by the host"), methods=VERBS)
    monkeypatch.setattr(server, "worker_routes", lambda fleet: [*admin.worker_routes(fleet), route])


@pytest.mark.usefixtures("hosts_route")
def test_a_key_guards_everything_but_health_and_metrics(new_service, decode, monkeypatch):
    service = new_service(decode, prefill=0, api_key="sesame")
    for path in ("/v1/models", "/tokenizer_info", "/admin/workers", "/admin/added"):
        for wrong in ("", "Bearer sesam", "Bearer sesame2", "Basic sesame", b"Bearer \xff"):
            assert fetch(service, path, authorization=wrong).status_code == 401
        assert fetch(service, path, authorization="bearer sesame").status_code == 200
    for path in ("/health", "/-/healthz", "/metrics"):
        assert fetch(service, path).status_code == 200
    with pytest.raises(openai.AuthenticationError, match="key is wrong"):
        service.openai.chat.completions.create(**HELLO)
    assert service.openai.with_options(api_key="sesame").chat.completions.create(**HELLO).choices

    refused = grpc.StatusCode.UNAUTHENTICATED
    assert code_of(service.client.generate, "Hello") == code_of(service.client.get_model) == refused
    assert code_of(ProtoReflectionDescriptorDatabase(service.channel).get_services) == refused
    assert health_pb2_grpc.HealthStub(service.channel).Check(health_pb2.HealthCheckRequest()).status
    monkeypatch.setenv("BATON_API_KEY", "sesame")
    with (
        baton.Client(service.address) as right,
        baton.Client(service.address, api_key="x") as wrong,
    ):
        assert right.generate("Hello", max_tokens=1).token_ids
        assert code_of(wrong.tokenize, "Hello") == refused


def admin_statuses(service, key=None):
    """Of reading, and of a change."""
    headers = {"authorization": f"Bearer {key}"} if key else {}
    url = f"{service.url}/admin/added"
    answers = [httpx2.request(verb, url, headers=headers, trust_env=False) for verb in VERBS]
    return [answer.status_code for answer in answers]


@pytest.mark.usefixtures("hosts_route")
def test_a_clients_key_reads_admin_and_changes_nothing(new_service):
    service = new_service(api_key="sesame", admin_key="master")
    assert admin_statuses(service) == admin_statuses(service, "maste") == [401, 401]
    assert admin_statuses(service, "sesame") == [200, 403]
    assert admin_statuses(service, "master") == [200, 200]
    assert fetch(service, "/v1/models", authorization="Bearer master").status_code == 401
    assert admin_statuses(new_service(api_key="sesame"), "sesame") == [200, 403]


@pytest.mark.usefixtures("hosts_route")
def test_on_loopback_with_no_key_admin_is_open_unless_it_has_its_own(new_service):
    assert admin_statuses(new_service()) == [200, 200]
    assert admin_statuses(new_service(admin_key="master")) == [200, 403]


@pytest.mark.usefixtures("hosts_route")
def test_beyond_loopback_a_key_is_needed_unless_that_is_waived(new_service, decode, monkeypatch):
    # The router believes that it is reachable from outside, while its sockets stay on loopback.
    monkeypatch.setattr("ipaddress.IPv4Address.is_loopback", False)
    with pytest.raises(SetupError, match="set BATON_API_KEY"):
        new_service()
    service = new_service(decode, prefill=0, no_api_key=True, admin_key="master")
    assert service.http(CHAT, HELLO).status == 200
    assert service.http("/admin/workers").status == 403
    assert admin_statuses(service) == [403, 403]
    assert admin_statuses(service, "master") == [200, 200]


def test_a_web_page_needs_a_key_or_an_allowed_origin(service, new_service, decode):
    def post(service, origin, **headers):
        options = dict(json=HELLO, headers=dict(origin=origin, **headers), trust_env=False)
        return httpx2.post(service.url + CHAT, **options).status_code

    page = "https://example.com"
    assert post(service, page) == post(service, "null") == 403
    assert fetch(service, "/admin/workers", origin=page).status_code == 403
    allowing = new_service(decode, prefill=0, allowed_origins="http://a.test, https://Example.com/")
    assert (post(allowing, page), post(allowing, f"{page}.test")) == (200, 403)
    assert fetch(allowing, "/admin/workers", origin=page).status_code == 403
    keyed = new_service(decode, prefill=0, api_key="sesame")
    assert post(keyed, page, authorization="Bearer sesame") == 200


def make_certificate(folder, name, *options):
    chain, key = folder / f"{name}.crt", folder / f"{name}.key"
    command = "openssl req -x509 -newkey ec -pkeyopt ec_paramgen_curve:P-256 -subj /CN=test"
    files = ["-addext", "subjectAltName=IP:127.0.0.1", "-out", chain, "-keyout", key]
    subprocess.run([*command.split(), *files, *options], check=True, capture_output=True)
    return chain, key


def test_tls_covers_http_and_grpc(new_service, decode, tmp_path):
    chain, key = make_certificate(tmp_path, "ours", "-nodes")
    service = new_service(decode, prefill=0, ssl_certfile=chain, ssl_keyfile=key)
    url = service.url.replace("http", "https")
    trust = ssl.create_default_context(cafile=chain)
    assert httpx2.post(url + CHAT, json=HELLO, verify=trust, trust_env=False).status_code == 200
    with baton.Client(service.address, tls=chain) as client:
        assert client.generate("Hello", max_tokens=1).token_ids
    with pytest.raises(httpx2.TransportError):
        fetch(service, "/health")
    assert code_of(service.client.get_model) == grpc.StatusCode.UNAVAILABLE


def test_a_bad_certificate_is_refused_at_the_start(folder, tmp_path):
    chain, key = make_certificate(tmp_path, "ours", "-nodes")
    locked_chain, locked_key = make_certificate(tmp_path, "locked", "-passout", "pass:secret")
    for certfile, keyfile, problem in [
        (tmp_path / "absent", key, "can't read .*absent"),
        (chain, None, "private key"),
        (locked_chain, key, "private key that matches"),
        (locked_chain, locked_key, "encrypted"),
    ]:
        with pytest.raises(SetupError, match=problem):
            server.check(folder, Settings(model=MODEL, ssl_certfile=certfile, ssl_keyfile=keyfile))


def test_a_full_queue_refuses_at_once_and_the_admitted_finish(new_service, new_wire, decode):
    wire = new_wire(decode)
    service = new_service(wire, prefill=0, max_num_queued_reqs=3, hang_seconds=600)
    (link,) = service.router.fleet.links.values()
    running = service.client.stream("Hello", ignore_eos=True)
    next(running)
    wire.stall()
    # A request that is refused, or that runs out of time, gives its place back.
    assert service.http("/v1/completions", {"prompt": ["a", "b", ""]}).status == 400
    late = code_of(service.client.generate, "Hello", max_tokens=1, timeout=0.3)
    assert late == grpc.StatusCode.DEADLINE_EXCEEDED
    wait_until(lambda: link.requests == 1)
    with ThreadPoolExecutor() as pool:
        admitted = [pool.submit(service.http, CHAT, HELLO) for _ in range(3)]
        wait_until(lambda: link.requests == 4)
        with pytest.raises(openai.RateLimitError) as caught:
            service.openai.chat.completions.create(**HELLO, stream=True)
        assert caught.value.response.headers["retry-after"] == "1"
        assert code_of(service.client.generate, "Hello") == grpc.StatusCode.RESOURCE_EXHAUSTED
        running.close()
        wire.resume()
        assert [each.result().status for each in admitted] == [200] * 3
    assert service.http(CHAT, HELLO).status == 200
    assert service.total("baton_request_failures_total", code="429") == 2


def test_slo_targets_are_counted(new_service, decode):
    service = new_service(decode, prefill=0, ttft_slo_ms=1e-6, itl_slo_ms=1e9)
    service.client.generate("Hello", max_tokens=3, ignore_eos=True)
    assert service.total("baton_slo_requests_total") == 2
    assert service.total("baton_slo_requests_total", slo="ttft", met="false") == 1
    assert service.total("baton_slo_requests_total", slo="itl", met="true") == 1


def test_the_id_that_a_client_sees_is_the_one_in_the_log(service, caplog):
    caplog.set_level(logging.INFO, "router")
    answer = service.openai.chat.completions.create(**HELLO)
    assert answer.id == f"chatcmpl-{answer._request_id}"
    assert f"request {answer._request_id}." in caplog.text


def test_a_bug_shows_no_traceback_and_logs_no_prompt(service, decode, monkeypatch, caplog):
    secret = "-".join(["private", "words"])
    extend = Detokenizer.extend

    def faulty(self, output):
        if self.length:
            raise KeyError(secret)
        return extend(self, output)

    caplog.set_level(logging.INFO)
    monkeypatch.setattr(Detokenizer, "extend", faulty)
    request = HELLO | {"messages": [{"role": "user", "content": secret}], "max_tokens": 500}
    stream = service.openai.chat.completions.create(**request, stream=True)
    next(stream)
    with pytest.raises(openai.APIError) as midway:
        next(stream)
    with pytest.raises(grpc.RpcError) as over_grpc:
        service.client.generate(secret)
    status, text = service.http(CHAT, request)
    assert (status, over_grpc.value.code()) == (500, grpc.StatusCode.INTERNAL)
    whole = json.loads(text)["error"]["message"]
    for message in (midway.value.message, over_grpc.value.details(), whole):
        (request_id,) = re.fullmatch("an internal error; .* request (.{32})", message).groups()
        assert f"request {request_id} failed with KeyError" in caplog.text
    assert service.http(CHAT, request | {"tool_choice": secret}).status == 400
    assert secret not in caplog.text
    wait_until(lambda: decode.held() == 0)
    caplog.get_records("call").clear()
