"""As much of JSON Schema as a notation needs that doesn't write its values in JSON."""

import re
from typing import Any, NamedTuple

from llguidance import regex_to_lark

from router.protocol.conversation import Function
from router.text.formats.base import Json
from router.text.formats.value_types import TYPES, resolve
from router.text.rules import ANYTHING, Length, OnlyJson, Text

UNENFORCED = {
    "$dynamicAnchor", "$dynamicRef", "$recursiveAnchor", "$recursiveRef", "contains",
    "dependencies", "dependentRequired", "dependentSchemas", "else", "if", "maxContains",
    "maxProperties", "minContains", "minProperties", "not", "propertyNames", "then",
    "unevaluatedItems", "unevaluatedProperties", "uniqueItems",
}  # fmt: skip
"""Keywords that llguidance enforces in few schemas, or in none."""
_NUMERIC = {"exclusiveMaximum", "exclusiveMinimum", "maximum", "minimum", "multipleOf"}
_BY_TYPE = {
    "array": {"additionalItems", "items", "maxItems", "minItems", "prefixItems"},
    "integer": _NUMERIC,
    "number": _NUMERIC,
    "object": {"additionalProperties", "patternProperties", "properties", "required"},
    "string": {"format", "maxLength", "minLength", "pattern"},
}
_GENERAL = {"$ref", "allOf", "anyOf", "const", "enum", "oneOf", "type", *UNENFORCED}
_DATE = (
    "[1-9][0-9]{3}-((0[1-9]|1[0-2])-(0[1-9]|1[0-9]|2[0-8])|(0[13-9]|1[0-2])-(29|30)"
    "|(0[13578]|1[02])-31)|([1-9][0-9](0[48]|[2468][048]|[13579][26])|2000)-02-29"
)
_CLOCK = "([01][0-9]|2[0-3]):[0-5][0-9]"
_TIME = rf"{_CLOCK}:[0-5][0-9](\.[0-9]+)?(Z|[+-]{_CLOCK})"
_HOST = r"[a-zA-Z0-9]+([.-][a-zA-Z0-9]+)*"
_PATH = r"([a-zA-Z0-9._~!$&'()*+,;=:@/?-]|%[0-9a-fA-F]{2})*"
_FORMATS = {
    "date": _DATE,
    "time": _TIME,
    "date-time": f"({_DATE})T{_TIME}",
    "uuid": "[0-9a-fA-F]{8}(-[0-9a-fA-F]{4}){3}-[0-9a-fA-F]{12}",
    "email": rf"[a-zA-Z0-9_+-]+(\.[a-zA-Z0-9_+-]+)*@{_HOST}",
    "uri": f"[a-z][a-z0-9+.-]*:(//({_HOST}(:[0-9]+)?)?([/?]{_PATH})?|[a-zA-Z0-9+]{_PATH})"
    f"(#{_PATH})?",
}
"""The usual ways to write each. llguidance has its own expressions only for JSON."""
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
                unseen.append(resolve(pointer, root))
            case {"anyOf": [*some]} | {"oneOf": [*some]} | {"allOf": [_] as some} if len(node) == 1:
                unseen += reversed(some)
            case {"const": value, **rest} if "enum" not in rest:
                unseen.append(rest | {"enum": [value]})
            case {"enum": [*values]} if not isinstance(node.get("type"), str):
                present = {TYPES.get(type(value), "number") for value in values}
                names = node["type"] if isinstance(node.get("type"), list) else sorted(present)
                kept = (name for name in map(str, names) if name in {*present, "integer"})
                found += [node | {"type": name} for name in kept]
            case {"type": [*names]}:
                found += [_bare(node | {"type": name}) for name in names]
            case _:
                found.append(node)
    if unseen or not found:
        raise OnlyJson
    return found


def members(schema: Json, root: Json) -> tuple[list[Member], Json | None]:
    """An object's, and the schema of any others. One that lists some has others only if it says."""
    if "$ref" in schema:  # The root, to which `arguments_schema` has added a type.
        found = alternatives({key: each for key, each in schema.items() if key != "type"}, root)
        schema = found[0] if len(found) == 1 else {}
    rest = _bare(schema)
    properties, required = rest.pop("properties", None), rest.pop("required", [])
    others = rest.pop("additionalProperties", properties is None)
    properties = {key: {} if each is True else each for key, each in (properties or {}).items()}
    if (
        rest == {"type": "object"}
        and properties.keys() >= set(required)
        and all(re.fullmatch(r"[\w.$@-]+", key) for key in properties)
        and all(isinstance(each, dict) for each in properties.values())
    ):
        listed = [Member(key, each, key in required) for key, each in properties.items()]
        return listed, {True: {}, False: None}[others] if isinstance(others, bool) else others
    raise OnlyJson


def strings(option: Json, closing: str) -> list[str | Length | Text]:
    """What one of the `alternatives` allows, for a string that has no escapes."""
    if option.keys() == {"type", "enum"}:
        texts = [value for value in option["enum"] if isinstance(value, str)]
        if texts and not any(closing in text for text in texts):
            return [*texts]
    elif option.keys() <= {"type", *_BY_TYPE["string"]}:
        chars = length(option.get("minLength", 0), option.get("maxLength"))
        parts = [_anywhere(option["pattern"])] if "pattern" in option else []
        if option.get("format") in _FORMATS:
            parts.append(f"/{regex_to_lark(_FORMATS[option['format']], '')}/")
        elif "format" in option:
            raise OnlyJson
        if parts and chars != (0, None):
            parts.append(f"/(?s:.){chars}/")
        return [Text(" & ".join(parts)) if parts else chars]
    raise OnlyJson


def _anywhere(pattern: str) -> str:
    """A schema's pattern can match any part of a string, unless it has an anchor."""
    before = "" if "^" in pattern.replace("[^", "") else f"/{ANYTHING}/"
    after = "" if "$" in pattern else f"/{ANYTHING}/"
    return f"({before} /{regex_to_lark(pattern or '()', 'dw')}/ {after})"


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
        definitions[str(numbers[pointer])] = copy(_bare(resolve(pointer, root)))
    return part | {"$defs": definitions} if definitions else part


def _bare(schema: Any) -> Json:
    """With only the keywords that bear on a value of its type."""
    if not isinstance(schema, dict):
        raise OnlyJson
    name = schema.get("type")
    own = [_BY_TYPE.get(name, set())] if isinstance(name, str) else _BY_TYPE.values()
    keywords = _GENERAL.union(*own)
    return {key: value for key, value in schema.items() if key in keywords}
