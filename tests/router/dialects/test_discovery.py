"""The routes with which clients and browsers find out what they may call."""

import json
import re
from importlib import metadata

import httpx2
import jsonschema

from tests.router.cluster import MODEL
from tests.router.dialects.clients import ASKED, BODIES, MESSAGES, MESSAGES_TOOL, RESPONSES

PAGE = "https://example.com"


def test_a_slash_after_models_still_lists_them(service):
    assert service.http("/v1/models/") == service.http("/v1/models")


def test_the_version(service):
    assert json.loads(service.http("/version").text) == {"version": metadata.version("baton-serve")}


def test_the_description_has_real_routes_and_takes_real_bodies(service):
    description = json.loads(service.http("/openapi.json").text)
    assert BODIES.keys() < description["paths"].keys()
    for path, operations in description["paths"].items():
        body = b"[]" if "post" in operations else None
        assert service.http(path.format(name=MODEL), body).status == (400 if body else 200), path
    parts = [{"role": "user", "content": [{"type": "text", "text": "Hi"}]}]
    for path, body in [
        *BODIES.items(),
        (RESPONSES, {"input": ASKED, "tool_choice": "auto"}),
        (MESSAGES, {"messages": parts, "system": "Hi", "tools": [MESSAGES_TOOL]}),
        ("/v1/chat/completions", {"messages": parts, "stop": "."}),
    ]:
        content = description["paths"][path]["post"]["requestBody"]["content"]
        schema = content["application/json"]["schema"] | {"components": description["components"]}
        validator = jsonschema.Draft202012Validator(schema)
        validator.validate(body)
        assert not validator.is_valid(body | {"stream": 5})
    page = service.http("/docs").text
    assert all(path in page for path in description["paths"])
    assert not re.search("<script|<link|src=", page)


def test_only_allowed_pages_get_cors_and_never_for_admin(service, new_service, decode, script):
    def preflight(service, path, origin=PAGE):
        asks = {"access-control-request-method": "POST"}
        asks |= {"access-control-request-headers": "x-api-key", "origin": origin}
        reply = httpx2.options(service.url + path, headers=asks, trust_env=False)
        return reply.is_success, reply.headers.get("access-control-allow-origin")

    script.answer = "Yes."
    allowing = new_service(decode, prefill=0, allowed_origins=PAGE, api_key="sesame")
    assert preflight(allowing, MESSAGES) == (True, PAGE)
    assert preflight(allowing, MESSAGES, f"{PAGE}.test") == (False, None)
    assert preflight(allowing, "/admin/workers") == preflight(service, MESSAGES) == (False, None)
    for key, status in [("sesame", 200), ("wrong", 401)]:
        options = dict(headers={"origin": PAGE, "x-api-key": key}, trust_env=False)
        reply = httpx2.post(allowing.url + MESSAGES, json=BODIES[MESSAGES], **options)
        assert (reply.status_code, reply.headers["access-control-allow-origin"]) == (status, PAGE)
        admin = httpx2.get(f"{allowing.url}/admin/workers", **options)
        assert "access-control-allow-origin" not in admin.headers
