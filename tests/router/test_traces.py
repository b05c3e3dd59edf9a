"""One trace a request, as a receiver gets it."""

import contextlib
import itertools
import logging
import os
import threading
import time
from concurrent.futures import ThreadPoolExecutor

import pytest
from pydantic import ValidationError

from baton.settings import Settings
from router.records import otlp
from router.records.spans import MAX_CHOICES_TRACED
from tests.router.cluster import MODEL, Service, wait_until
from tests.router.test_request_log import ROUTES, SECRET, generate_over_grpc, post
from tests.support.otlp import Receiver

SPLIT = ["queue", "queue", "prefill", "transfer"]
PARENT_ID = "00f067aa0ba902b7"
_numbers = itertools.count(1)


@pytest.fixture(autouse=True)
def environment(monkeypatch):
    for name in [name for name in os.environ if name.startswith("OTEL_")]:
        monkeypatch.delenv(name)
    monkeypatch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
    monkeypatch.setenv("no_proxy", "127.0.0.1")


@pytest.fixture(scope="module")
def receiver():
    with contextlib.closing(Receiver()) as receiver:
        yield receiver


@pytest.fixture(scope="module")
def traced_router(loop, folder, receiver):
    with pytest.MonkeyPatch.context() as patch:
        patch.setenv("OTEL_BSP_SCHEDULE_DELAY", "10")
        patch.setenv("no_proxy", "127.0.0.1")
        service = Service(loop, folder, otlp_traces_endpoint=receiver.grpc_url)
    yield service
    service.stop()


@pytest.fixture
def traced(traced_router, receiver, prefill, decode):
    traced_router.set_workers(prefill, decode)
    wait_until(lambda: len(traced_router.workers()) == 2)
    receiver.spans.clear()
    return traced_router


def new_parent(flags="01"):
    return {"traceparent": f"00-{next(_numbers):032x}-{PARENT_ID}-{flags}"}


def root_of(receiver, parent):
    """The request's span is sent after all of its others."""
    trace_id = bytes.fromhex(parent["traceparent"].split("-")[1])

    def found():
        ids = trace_id, PARENT_ID
        return [s for s in receiver.spans if (s.trace_id, s.parent_span_id.hex()) == ids]

    wait_until(found)
    (root,) = found()
    return root


def names(spans):
    return [span.name for span in spans]


def assert_consecutive_within(parent, spans):
    ends = [(span.start_time_unix_nano, span.end_time_unix_nano) for span in spans]
    times = [parent.start_time_unix_nano, *itertools.chain(*ends), parent.end_time_unix_nano]
    assert times == sorted(times)


def complete(service, headers, **fields):
    fields = dict(prompt=f"{next(_numbers)} {SECRET} " * 10, max_tokens=4, temperature=0) | fields
    options = dict(extra_headers=headers, extra_body={"ignore_eos": True})
    return service.openai.completions.create(model=MODEL, **fields, **options)


def test_a_request_that_migrated_is_one_connected_trace(
    traced, receiver, prefill, decode, new_worker, new_wire, caplog
):
    caplog.set_level(logging.INFO, "router")
    wire = new_wire(doomed := new_worker("decode"))
    traced.set_workers(prefill, wire)
    wait_until(lambda: len(traced.workers()) == 2)
    prefill_id, doomed_id = (row["id"] for row in traced.workers())
    parent = new_parent() | {"tracestate": "vendor=1", "x-request-id": "order 7"}
    with doomed.gate() as steps:
        steps.release(3)
        stream = complete(traced, parent, max_tokens=20, stream=True)
        first = next(stream)
        traced.set_workers(prefill, wire, decode)
        wire.cut()
        assert list(stream)[-1].choices[0].finish_reason == "length"
    traced.set_workers(prefill, decode)
    _, heir_id = (row["id"] for row in traced.workers())

    root = root_of(receiver, parent)
    *before, move, after = top = receiver.children(root)
    during = receiver.children(move)
    assert names(top) == [*SPLIT, "decode", "move", "decode"]
    assert names(during) == SPLIT
    assert len(receiver.spans) == 1 + len(top) + len(during)
    assert {(span.trace_id, span.trace_state) for span in receiver.spans} == {
        (root.trace_id, "vendor=1")
    }
    assert_consecutive_within(root, top)
    assert_consecutive_within(move, during)
    assert abs(root.end_time_unix_nano / 1e9 - time.time()) < 60

    request_id = first.id.removeprefix("cmpl-")
    for number, (spans, own) in enumerate([(before, doomed_id), ([*during, after], heir_id)]):
        assert [span["baton.worker"] for span in spans] == [own, prefill_id, prefill_id, own, own]
        assert {span["baton.attempt"] for span in spans} == {f"{request_id}.{number}"}
    assert move["baton.reason"] == f"{doomed_id} was lost"
    assert (root["baton.request_id"], root["baton.caller_id"]) == (request_id, "order 7")
    assert (root["gen_ai.usage.output_tokens"], root["baton.outcome"]) == (20, "ok")
    assert root["gen_ai.response.finish_reasons"] == ["length"]
    assert " moves=1 " in caplog.text


def test_a_failed_hand_off_is_a_retry(traced, receiver, prefill, decode, new_wire):
    traced.set_workers(wire := new_wire(prefill), decode)
    with ThreadPoolExecutor(1) as pool, prefill.gate():
        answer = pool.submit(complete, traced, parent := new_parent())
        wait_until(prefill.held)
        wire.cut()
        answer.result()
    *_, retry, _ = top = receiver.children(root_of(receiver, parent))
    assert names(top) == ["queue", "queue", "retry", "decode"]
    assert names(receiver.children(retry)) == ["queue", "prefill"]
    wait_until(lambda: prefill.held() == 0)


@pytest.mark.parametrize("slow", ["prefill", "decode", "colocated"])
def test_time_goes_to_the_stage_that_took_it(traced, receiver, prefill, decode, monkeypatch, slow):
    """The router sees no message when a prompt is admitted, or when a transfer ends."""
    if slow == "colocated":
        traced.set_workers(decode)
    runner = (prefill if slow == "prefill" else decode)._server.role.loop.engine.runner
    run = runner.run
    monkeypatch.setitem(vars(runner), "run", lambda *batch: time.sleep(0.2) or run(*batch))
    queued = -decode.total("baton_request_queue_time_seconds_sum")
    complete(traced, parent := new_parent(), max_tokens=1)
    queued += decode.total("baton_request_queue_time_seconds_sum")
    root = root_of(receiver, parent)
    assert_consecutive_within(root, spans := receiver.children(root))
    seconds = {span.name: span.seconds for span in spans}
    assert seconds["decode" if slow == "decode" else "prefill"] >= 0.2
    if slow == "colocated":
        assert names(spans) == ["queue", "prefill", "decode"]
        assert seconds["queue"] == pytest.approx(queued, abs=1e-6)


@pytest.mark.parametrize("path", [*ROUTES, "grpc"])
def test_every_api_continues_the_callers_trace_and_sends_no_text(traced, receiver, path, caplog):
    caplog.set_level(logging.INFO, "router")
    parent = new_parent()
    if path == "grpc":
        generate_over_grpc(traced, parent)
    else:
        assert post(traced, path, ROUTES[path], parent).status_code == 200
    root = root_of(receiver, parent)
    assert root.name == ("baton.v1.Inference/Generate" if path == "grpc" else f"POST {path}")
    assert (root.kind, root.service, root.protocol) == (root.SPAN_KIND_SERVER, "baton", "grpc")
    is_chat = path not in ("grpc", "/v1/completions")
    assert root["gen_ai.operation.name"] == ("chat" if is_chat else "text_completion")
    assert (root["gen_ai.request.model"], root["gen_ai.request.max_tokens"]) == (MODEL, 3)
    assert names(receiver.children(root))[-1] == "decode"
    assert SECRET not in "".join(str(each.span) for each in receiver.spans)
    wait_until(lambda: f"trace_id={root.trace_id.hex()}" in caplog.text)


def test_only_a_failure_of_ours_is_an_error(traced, receiver):
    body = ROUTES["/v1/completions"]
    bad, unserved = new_parent(), new_parent()
    assert SECRET in post(traced, "/v1/completions", body | {SECRET: 1}, bad).text
    traced.set_workers()
    wait_until(lambda: not traced.workers())
    post(traced, "/v1/completions", body, unserved)
    roots = root_of(receiver, bad), root_of(receiver, unserved)
    assert [
        (root["http.response.status_code"], root["error.type"], root.status.code) for root in roots
    ] == [(400, "InvalidRequest", 0), (503, "Unavailable", roots[0].status.STATUS_CODE_ERROR)]
    assert SECRET not in str(roots[0].span)


def test_many_choices_make_a_bounded_trace(traced, receiver):
    complete(traced, parent := new_parent(), n=MAX_CHOICES_TRACED + 2, max_tokens=1)
    root = root_of(receiver, parent)
    decodes = [span for span in receiver.children(root) if span.name == "decode"]
    assert sorted(span["baton.choice"] for span in decodes) == list(range(MAX_CHOICES_TRACED))
    assert names(receiver.children(root)).count("prefill") == 1
    assert root["gen_ai.request.choice.count"] == MAX_CHOICES_TRACED + 2


def test_the_caller_decides_on_sampling_and_a_bad_parent_starts_a_trace(traced, receiver, caplog):
    complete(traced, new_parent(flags="00"))
    complete(traced, new_parent(flags="00") | {"tracestate": f"{SECRET} \t!"})
    complete(traced, {"traceparent": "00-" + "x" * 600})
    wait_until(lambda: any(not span.parent_span_id for span in receiver.spans))
    assert len({span.trace_id for span in receiver.spans}) == 1
    assert not [record for record in caplog.records if record.levelno >= logging.WARNING]


def send_one_span(flag=None):
    """Whether traces are on."""
    if provider := otlp.start_export(Settings(model=MODEL, otlp_traces_endpoint=flag)):
        provider.get_tracer("test").start_span("one").end()
        provider.shutdown()
    return provider is not None


@pytest.mark.parametrize(
    ("flag", "variables", "expected"),
    [
        (None, "EXPORTER_OTLP_ENDPOINT={grpc} SERVICE_NAME=mine", [("grpc", "mine")]),
        (None, "EXPORTER_OTLP_TRACES_ENDPOINT={grpc} TRACES_EXPORTER=otlp", [("grpc", "baton")]),
        (None, "EXPORTER_OTLP_TRACES_ENDPOINT={http}/v1/traces", [("http", "baton")]),
        (
            None,
            "EXPORTER_OTLP_ENDPOINT={http} EXPORTER_OTLP_PROTOCOL=http/protobuf",
            [("http", "baton")],
        ),
        ("{http}/v1/traces", "EXPORTER_OTLP_TRACES_ENDPOINT={grpc}", [("http", "baton")]),
        ("{grpc}", "RESOURCE_ATTRIBUTES=service.name=mine", [("grpc", "mine")]),
        ("{grpc}", "TRACES_SAMPLER=traceidratio TRACES_SAMPLER_ARG=0", []),
    ],
)
def test_the_usual_variables(receiver, monkeypatch, flag, variables, expected):
    urls = dict(grpc=receiver.grpc_url, http=receiver.http_url)
    for variable in variables.format(**urls).split():
        monkeypatch.setenv(*f"OTEL_{variable}".split("=", 1))
    receiver.spans.clear()
    assert send_one_span(flag and flag.format(**urls))
    assert [(s.protocol, s.service) for s in receiver.spans if s.name == "one"] == expected


@pytest.mark.parametrize(
    ("variable", "warning"),
    [
        ("OTEL_SDK_DISABLED=TRUE", None),
        ("OTEL_TRACES_EXPORTER=none", None),
        ("OTEL_TRACES_EXPORTER=zipkin", "OTEL_TRACES_EXPORTER must be otlp or none"),
        ("OTEL_EXPORTER_OTLP_PROTOCOL=http/json", "must be grpc or http/protobuf"),
        ("OTEL_EXPORTER_OTLP_COMPRESSION=zip", "OTEL_EXPORTER_OTLP_COMPRESSION"),
    ],
)
def test_what_turns_traces_off(receiver, monkeypatch, caplog, variable, warning):
    monkeypatch.setenv(*variable.split("="))
    assert not send_one_span(receiver.grpc_url)
    assert [warning in line for line in caplog.messages] == ([True] if warning else [])


def test_traces_are_off_by_default(monkeypatch):
    monkeypatch.setenv("OTEL_SERVICE_NAME", "mine")
    assert otlp.start_export(Settings(model=MODEL)) is None


@pytest.mark.parametrize("url", ["", "http://", "ftp://host:21", "http://host:port", "a b"])
def test_a_bad_endpoint_is_refused(url):
    with pytest.raises(ValidationError, match="must be like http://HOST:4317"):
        Settings(model=MODEL, otlp_traces_endpoint=url)


def test_a_receiver_that_hangs_holds_up_no_stream_and_no_stop(loop, folder, decode, monkeypatch):
    monkeypatch.setattr(otlp, "FLUSH_SECONDS", 0.1)
    monkeypatch.setenv("OTEL_EXPORTER_OTLP_TIMEOUT", "600")
    threads = set(threading.enumerate())
    with contextlib.closing(Receiver()) as receiver:
        receiver.answering.clear()
        service = Service(loop, folder, prefill=0, otlp_traces_endpoint=receiver.grpc_url)
        (sender,) = (t for t in set(threading.enumerate()) - threads if "Otel" in t.name)
        service.set_workers(decode)
        complete(service, {})
        wait_until(receiver.called.is_set)
        assert complete(service, {}).usage.completion_tokens == 4
        started_at = time.monotonic()
        service.stop()
        assert time.monotonic() - started_at < 10  # The SDK alone takes 30.
        assert not receiver.spans
        receiver.answering.set()
        sender.join()
        assert names(receiver.spans).count("POST /v1/completions") == 2
