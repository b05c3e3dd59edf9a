"""A request's record, begun from what each server knows before it reads the body."""

from collections.abc import Iterable

from grpc.aio import ServicerContext
from starlette.types import Scope

from router.api.openapi import DIALECTS
from router.records.record import CALLER_HEADERS, RequestRecord

_GENERATE = "/baton.v1.Inference/Generate"
_NAMES = {name.encode(): name for name in CALLER_HEADERS}


def http_record(request_id: str, scope: Scope) -> RequestRecord:
    method, path = scope["method"], scope["path"]
    pairs = ((_NAMES[k], v.decode("latin-1")) for k, v in scope["headers"] if k in _NAMES)
    generates = method == "POST" and path in DIALECTS
    return RequestRecord(request_id, method, path, _by_name(pairs), generates)


def grpc_record(request_id: str, path: str, call: ServicerContext) -> RequestRecord:
    pairs = ((k, v) for k, v in call.invocation_metadata() or () if k in CALLER_HEADERS)
    return RequestRecord(request_id, None, path, _by_name(pairs), path == _GENERATE)


def _by_name(pairs: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    headers: dict[str, list[str]] = {}
    for name, value in pairs:
        headers.setdefault(name, []).append(value)
    return headers
