"""The routes and their bodies, described from the classes that read them."""

import functools
import html
import json
from importlib import metadata

from pydantic.json_schema import models_json_schema

from router.api.dialects.base import Dialect, Json
from router.api.dialects.completions import ChatDialect, CompletionDialect
from router.api.dialects.messages import MessagesDialect
from router.api.dialects.messages_body import MessagesBody
from router.api.dialects.responses import ResponsesDialect
from router.api.openai_requests import Body, DetokenizeBody, TokenizeBody

DIALECTS: dict[str, type[Dialect]] = {
    "/v1/completions": CompletionDialect,
    "/v1/chat/completions": ChatDialect,
    "/v1/responses": ResponsesDialect,
    "/v1/messages": MessagesDialect,
}
_POSTS: dict[str, type[Body]] = {
    **{path: dialect.body_class for path, dialect in DIALECTS.items()},
    "/v1/messages/count_tokens": MessagesBody,
    "/tokenize": TokenizeBody,
    "/detokenize": DetokenizeBody,
}
_GETS = ("/v1/models", "/v1/models/{name}", "/tokenizer_info", "/version", "/health", "/metrics")
_REFERENCE = "#/components/schemas/{model}"


@functools.cache
def version() -> str:
    return metadata.version("baton-serve")


@functools.cache
def description() -> Json:
    """In OpenAPI 3.1. Blocks."""
    bodies = [(body, "validation") for body in dict.fromkeys(_POSTS.values())]
    references, schemas = models_json_schema(bodies, ref_template=_REFERENCE)  # type: ignore[arg-type]
    answered = {"responses": {"200": {"description": "The answer."}}}
    paths: Json = {}
    for path, body in _POSTS.items():
        content = {"application/json": {"schema": references[body, "validation"]}}
        paths[path] = {"post": {"requestBody": {"required": True, "content": content}, **answered}}
    paths |= {path: {"get": answered} for path in _GETS}
    name = {"name": "name", "in": "path", "required": True, "schema": {"type": "string"}}
    paths["/v1/models/{name}"]["parameters"] = [name]
    key = {"key": {"type": "http", "scheme": "bearer"}}
    return {
        "openapi": "3.1.0",
        "info": {"title": "Baton", "version": version()},
        "paths": paths,
        "components": {"schemas": schemas["$defs"], "securitySchemes": key},
        "security": [{"key": []}, {}],
    }


@functools.cache
def page() -> str:
    """It loads nothing from elsewhere. Blocks."""
    lines = ["<!doctype html><meta charset=utf-8><title>Baton</title>"]
    lines.append(f"<h1>Baton {version()}</h1><p><a href=openapi.json>openapi.json</a><ul>")
    for path, body in _POSTS.items():
        lines.append(f"<li>POST {path}: <a href=#{body.__name__}>{body.__name__}</a>")
    lines += [*(f"<li>GET {path}" for path in _GETS), "</ul>"]
    for name, schema in description()["components"]["schemas"].items():
        lines.append(f"<h2 id={name}>{name}</h2><table>")
        for field, rule in schema.get("properties", {}).items():
            shown = json.dumps({key: value for key, value in rule.items() if key != "title"})
            lines.append(f"<tr><th align=left>{field}<td><code>{html.escape(shown)}</code>")
        lines.append("</table>")
    return "\n".join(lines)
