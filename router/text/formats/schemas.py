"""As much of JSON Schema as a notation needs that doesn't write its values in JSON."""

import re
from typing import Any, NamedTuple
from urllib.parse import unquote

from router.protocol.conversation import Function
from router.text.formats.base import Json
from router.text.rules import Length, OnlyJson

_NOTES = {
    "$comment", "$defs", "$schema", "default", "definitions", "deprecated", "description",
    "discriminator", "examples", "nullable", "readOnly", "title", "writeOnly",
}  # fmt: skip
"""Keywords that allow any value."""
_TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_BARE_KEY = re.compile(r"[\w.$@-]+")
_MAX_STEPS = 256


class Member(NamedTuple):
    key: str
    schema: Json
    required: bool


def arguments_schema(function: Function) -> Json:
    schema = function.parameters or {"properties": {}, "additionalProperties": False}
    return {"type": "object"} | schema


def alternatives(schema: Any, root: Json) -> list[Json]:
    """A value fits the schema if it fits one of these, which have one type where that is known."""
    found: list[Json] = []
    unseen = [schema]
    for _ in range(_MAX_STEPS):  # References can form a cycle.
        if not unseen:
            break
        match node := _bare(unseen.pop()):
            case {"$ref": str(pointer)} if len(node) == 1:
                unseen.append(_resolve(pointer, root))
            case {"anyOf": [*some]} | {"oneOf": [*some]} | {"allOf": [_] as some} if len(node) == 1:
                unseen += reversed(some)
            case {"const": value, **rest} if "enum" not in rest:
                unseen.append(rest | {"enum": [value]})
            case {"enum": [*values]} if not isinstance(node.get("type"), str):
                present = {_TYPES.get(type(value), "number") for value in values}
                names = node["type"] if isinstance(node.get("type"), list) else sorted(present)
                kept = (name for name in map(str, names) if name in {*present, "integer"})
                found += [node | {"type": name} for name in kept]
            case {"type": [*names]}:
                found += [node | {"type": name} for name in names]
            case _:
                found.append(node)
    if unseen or not found:
        raise OnlyJson
    return found


def types_of(schema: Any, root: Json) -> set[str]:
    """Empty if that isn't known."""
    try:
        names = [option.get("type") for option in alternatives(schema, root)]
    except OnlyJson:
        return set()
    return set(map(str, names)) if all(names) else set()


def members(schema: Json) -> list[Member]:
    """Of an object that needs no others."""
    match _bare(schema):
        case {"type": "object", "properties": dict(properties), **rest}:
            required = rest.pop("required", [])
            if (
                not rest.pop("additionalProperties", False)
                and not rest
                and properties.keys() >= set(required)
                and all(map(_BARE_KEY.fullmatch, properties))
                and all(isinstance(each, dict) for each in properties.values())
            ):
                return [Member(key, each, key in required) for key, each in properties.items()]
    raise OnlyJson


def strings(option: Json, closing: str) -> list[str | Length]:
    """What one of the `alternatives` allows, for a string that has no escapes."""
    match option:
        case {"enum": [*values]} if len(option) == 2:
            texts = [value for value in values if isinstance(value, str)]
            if texts and not any(closing in text for text in texts):
                return [*texts]
        case _ if option.keys() <= {"type", "minLength", "maxLength"}:
            return [length(option.get("minLength", 0), option.get("maxLength"))]
    raise OnlyJson


def length(least: Any, most: Any) -> Length:
    if type(least) is int and (most is None or (type(most) is int and most >= max(least, 1))):
        return Length(least, most)
    raise OnlyJson


def standalone(schema: Json, root: Json) -> Json:
    """A part of `root`, with copies of what it refers to."""
    numbers: dict[str, int] = {}
    unseen: list[str] = []

    def copy(node: Any) -> Any:
        match node:
            case {"$ref": str(pointer), **rest}:
                if pointer not in numbers:
                    numbers[pointer] = len(numbers)
                    unseen.append(pointer)
                return {"$ref": f"#/$defs/{numbers[pointer]}"} | copy(rest)
            case dict():
                return {key: copy(value) for key, value in node.items()}
            case list():
                return list(map(copy, node))
        return node

    part, definitions = copy(_bare(schema)), {}
    while unseen:
        pointer = unseen.pop()
        definitions[str(numbers[pointer])] = copy(_bare(_resolve(pointer, root)))
    return part | {"$defs": definitions} if definitions else part


def _bare(schema: Any) -> Json:
    if not isinstance(schema, dict):
        raise OnlyJson
    return {k: v for k, v in schema.items() if k not in _NOTES and not k.startswith("x-")}


def _resolve(pointer: str, root: Json) -> Any:
    start, *keys = unquote(pointer).split("/")
    node: Any = root if start == "#" else None
    for key in keys:
        node = node.get(key.replace("~1", "/").replace("~0", "~")) if type(node) is dict else None
    return node
