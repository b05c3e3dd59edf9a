"""A client's JSON schema, rewritten into one that llguidance takes."""

import re
from collections.abc import Callable
from typing import Any

from router.text.formats.base import Json
from router.text.formats.schemas import UNENFORCED

ANY_OBJECT: Json = {"type": "object"}

_FORMATS = (
    "date", "date-time", "duration", "email", "hostname", "ipv4", "ipv6", "time", "uri", "uuid",
)  # fmt: skip
"""llguidance's. To JSON Schema, a format that a validator doesn't know is a note."""
_ANYTHING: tuple[Any, ...] = (True, {})
_IDLE: dict[str, tuple[Any, ...]] = {
    "propertyNames": (*_ANYTHING, {"type": "string"}),
    "uniqueItems": (False,),
    "minProperties": (0,),
    "unevaluatedItems": _ANYTHING,
    "unevaluatedProperties": _ANYTHING,
    "dependencies": ({},),
    "dependentRequired": ({},),
    "dependentSchemas": ({},),
}
"""With one of these values, the keyword allows everything."""
_NOTES = ("default", "description", "examples", "title")
"""These are most of a tool's bytes."""
_NOTHING: Json = {"allOf": [False]}
_LOOKS_AROUND = re.compile(r"\(\?<?[=!]|\\[bBk1-9]")
_MAPS = ("$defs", "definitions", "patternProperties", "properties")
_PARTS = (
    "additionalItems", "additionalProperties", "allOf", "anyOf", "items", "oneOf", "prefixItems",
    "propertyNames",
)  # fmt: skip


def exact(schema: Json) -> Json:
    """It allows the same values, and lacks the keywords that rule out none."""

    def rewrite(node: Json) -> Json:
        kept = {key: value for key, value in node.items() if not _is_idle(key, value)}
        if isinstance(options := kept.get("anyOf"), list):
            kept["anyOf"] = [each for each in options if each != _NOTHING]
        return _NOTHING if kept.get("not") in _ANYTHING else kept  # How zod writes `undefined`.

    return _rewritten(schema, rewrite)


def loosened(schema: Json) -> Json:
    """It allows more values: it lacks what llguidance can't enforce."""

    def rewrite(node: Json) -> Json:
        kept = {key: value for key, value in node.items() if key not in UNENFORCED}
        if "oneOf" in kept:
            kept.setdefault("anyOf", kept.pop("oneOf"))
        if _LOOKS_AROUND.search(str(kept.get("pattern"))):
            del kept["pattern"]
        return kept

    return _rewritten(schema, rewrite)


def _is_idle(keyword: str, value: Any) -> bool:
    if keyword == "format":
        return value not in _FORMATS
    if keyword == "$schema":  # llguidance would look for any other.
        return "json-schema.org/draft" not in str(value)
    return keyword in _NOTES or value in _IDLE.get(keyword, ())


def _rewritten(schema: Any, rewrite: Callable[[Json], Json]) -> Any:
    """Each schema in it, from the inside out. A property's name or a constant is no keyword."""
    if isinstance(schema, list):
        return [_rewritten(each, rewrite) for each in schema]
    if not isinstance(schema, dict):
        return schema
    node = dict(schema)
    for keyword, value in schema.items():
        if keyword in _PARTS:
            node[keyword] = _rewritten(value, rewrite)
        elif keyword in _MAPS and isinstance(value, dict):
            node[keyword] = {name: _rewritten(each, rewrite) for name, each in value.items()}
    return rewrite(node)
