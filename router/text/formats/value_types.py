"""Which of JSON's types an argument can have, by a schema that nothing has checked."""

import re
from typing import Any
from urllib.parse import unquote

from router.text.formats.base import Json

TYPES = {str: "string", bool: "boolean", type(None): "null", list: "array", dict: "object"}
_NUMBERS = frozenset({"integer", "number"})
_ALL = _NUMBERS.union(TYPES.values())
_MAX_DEPTH = 64
_INDEX = re.compile("0|[1-9][0-9]{0,8}")


class Parameters:
    """A tool's, also those behind references and in the branches of a union."""

    def __init__(self, root: Json) -> None:
        self.declared: dict[str, list[Any]] = {}
        self.required: list[Any] = []
        self._root, self._others = root, list[Any]()
        self._known: dict[int, frozenset[str]] = {}
        unseen, seen = [root], set[int]()
        while unseen:
            if not isinstance(node := unseen.pop(), dict) or id(node) in seen:
                continue
            seen.add(id(node))
            for key, schema in _part(node, "properties", dict).items():
                self.declared.setdefault(key, []).append(schema)
            self.required += _part(node, "required", list)
            self._others += _part(node, "patternProperties", dict).values()
            self._others.append(node.get("additionalProperties"))
            unseen.append(resolve(_part(node, "$ref", str), root))
            for keyword in ("allOf", "anyOf", "oneOf"):
                unseen += _part(node, keyword, list)

    def types(self, key: str) -> frozenset[str]:
        schemas = self.declared.get(key, self._others)
        found = {_types_of(each, self._root, self._known) for each in schemas}
        return frozenset[str]().union(*found - {_ALL}) or _ALL


def types_of(schema: Any, root: Json) -> frozenset[str]:
    """All of them, if the schema doesn't say."""
    return _types_of(schema, root, {})


def _types_of(schema: Any, root: Json, known: dict[int, frozenset[str]]) -> frozenset[str]:
    """`known` holds the parts of `root` that have been read, by identity."""

    def find(node: Any, depth: int) -> frozenset[str]:
        if not isinstance(node, dict) or depth > _MAX_DEPTH:
            return frozenset() if node is False else _ALL
        if id(node) in known:
            return known[id(node)]
        known[id(node)] = types = _ALL  # References can form a cycle.
        names = node.get("type")
        names = map(str, names if isinstance(names, list) else [names])
        types &= _with_integer(set(names) & _ALL) or _ALL
        if values := [node["const"]] if "const" in node else _part(node, "enum", list):
            types &= _with_integer(set(map(type_of, values)))
        for part in [resolve(_part(node, "$ref", str), root), *_part(node, "allOf", list)]:
            types &= find(part, depth + 1)
        for keyword in ("anyOf", "oneOf"):
            if options := _part(node, keyword, list):
                types &= frozenset().union(*(find(each, depth + 1) for each in options))
        known[id(node)] = types
        return types

    return find(schema, 0) or _ALL


def type_of(value: Any) -> str:
    return "integer" if type(value) is int else TYPES.get(type(value), "number")


def resolve(pointer: str, root: Json) -> Any:
    """None if it points at nothing in `root`."""
    start, *keys = unquote(pointer).split("/")
    node: Any = root if start == "#" else None
    for key in keys:
        if isinstance(node, list) and _INDEX.fullmatch(key) and int(key) < len(node):
            node = node[int(key)]
        elif isinstance(node, dict):
            node = node.get(key.replace("~1", "/").replace("~0", "~"))
        else:
            return None
    return node


def _with_integer(names: set[str]) -> set[str]:
    return names | _NUMBERS if "number" in names else names


def _part(schema: Json, keyword: str, kind: type) -> Any:
    """Empty if it is missing, or of another kind."""
    return schema[keyword] if isinstance(schema.get(keyword), kind) else kind()
