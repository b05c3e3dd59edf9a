"""How a call's arguments are written: as JSON, or with a pair of tags around each."""

import json
from dataclasses import dataclass
from typing import Any

from router.protocol.conversation import Function
from router.text.formats import schemas
from router.text.formats.base import AnswerParts, Json
from router.text.formats.schemas import Member
from router.text.rules import Length, OnlyJson, Rules
from router.text.scanner import SPACE, Scanner, Sink, Step

QUOTES = "\"'"
_PYTHON = {"True": "true", "False": "false", "None": "null"}


class Notation:
    """JSON. The others read it too, and are forced to it by a schema that they can't express."""

    def tags(self) -> list[str]:
        return []

    def read(self, scanner: Scanner, answer: AnswerParts, schema: Json) -> Step[bool]:
        """Add the arguments to the open call, as JSON. False if they break off."""
        return (yield from read_json(scanner, answer.add_arguments))

    def rule(self, rules: Rules, function: Function) -> str:
        schema = schemas.arguments_schema(function)
        try:
            return self._own_rule(rules, schema)
        except OnlyJson:
            return rules.json(schema)

    def _own_rule(self, rules: Rules, schema: Json) -> str:
        return rules.json(schema)


@dataclass(frozen=True)
class TaggedNotation(Notation):
    """A string stands bare between its tags, so only the schema tells 5 from "5"."""

    opening: str
    """With KEY to fill in."""
    closing: str
    end: str
    """What follows the last argument."""
    padding: str = ""
    """On both sides of a value."""

    def tags(self) -> list[str]:
        return [self.closing]

    def read(self, scanner: Scanner, answer: AnswerParts, schema: Json) -> Step[bool]:
        if (yield from scanner.peek(["{", '"'])):
            return (yield from super().read(scanner, answer, schema))
        start = self.opening.partition("KEY")[0].rstrip(QUOTES)
        properties = schema.get("properties")
        properties = properties if isinstance(properties, dict) else {}
        add, comma = answer.add_arguments, ""
        add("{")
        while True:
            stray, tag = yield from scanner.text_until([start, self.end])
            if tag or not any(each.startswith(stray.lstrip(SPACE)) for each in (start, self.end)):
                answer.add_stray(stray)
            if tag != start:
                add("}" if tag else "")
                return tag is not None
            key, whole = yield from scanner.text_until([">"])
            key = key.strip(QUOTES)
            add(f'{comma}"{escaped(key)}' + ('": ' if whole else ""))
            comma = ", "
            if whole:
                yield from self._value(scanner, add, schemas.types_of(properties.get(key), schema))

    def _value(self, scanner: Scanner, add: Sink, types: set[str]) -> Step[None]:
        ends = [self.padding + self.closing, self.closing]
        if self.padding:
            yield from scanner.accept(self.padding)
        if types == {"string"}:
            add('"')
            if (yield from scanner.until(ends, lambda text: add(escaped(text)))):
                add('"')
            return
        text, whole = yield from scanner.text_until(ends)
        if not whole:
            add(f'"{escaped(text)}' if "string" in types else text)
        elif types == {"string", "null"} and as_json(text) != "null":
            add(f'"{escaped(text)}"')
        else:
            add(as_json(text))

    def _own_rule(self, rules: Rules, schema: Json) -> str:
        return " ".join(self._member(rules, member, schema) for member in schemas.members(schema))

    def _member(self, rules: Rules, member: Member, root: Json) -> str:
        if schemas.types_of(member.schema, root) in ({"string"}, {"string", "null"}):
            texts: list[str | Length] = []
            for option in schemas.alternatives(member.schema, root):
                null = option["type"] == "null"
                texts += ["null"] if null else schemas.strings(option, self.closing)
            value = rules.closed(texts, self.closing, self.padding)
        else:
            value = rules.json(schemas.standalone(member.schema, root))
            if {"type": "boolean"} in schemas.alternatives(member.schema, root):
                value = f'({value} | "True" | "False")'  # As Qwen3.5's template prints them.
            value += " " + rules.literal(self.padding + self.closing)
        opening = rules.literal(self.opening.replace("KEY", member.key) + self.padding)
        return rules.rule(f'{opening} {value} "\\n"') + ("" if member.required else "?")


def read_json(scanner: Scanner, sink: Sink) -> Step[bool]:
    """An object. Some models quote it."""
    start = yield from scanner.peek(["{", '"'])
    yield from scanner.skip(SPACE)
    if start == "{":
        return (yield from scanner.json_value(sink))
    pieces: list[str] = []
    whole = start is not None and (yield from scanner.json_value(pieces.append))
    text = "".join(pieces)
    try:
        text = json.loads(text, strict=False)
    except ValueError:
        whole = False
    sink(text)
    return whole and bool(text)


def escaped(text: str) -> str:
    """As inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def as_json(text: str) -> str:
    """A value that was written bare. It is a string if it is nothing else."""
    # Templates print earlier calls' values as Python does, and models follow them.
    literal = _PYTHON.get(text.strip(SPACE), text.strip(SPACE))
    return literal if is_json(literal) else f'"{escaped(text)}"'


def is_json(text: str) -> bool:
    def refuse(constant: str) -> Any:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
