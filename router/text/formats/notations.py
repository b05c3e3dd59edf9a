"""How a call's arguments are written: as JSON, or with a pair of tags around each."""

import functools
import json
import re
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import ClassVar

from router.protocol.conversation import Function
from router.text.formats import schemas
from router.text.formats.base import AnswerParts, Json
from router.text.formats.loose_json import QUOTES, JsonReader, escaped, repaired
from router.text.formats.value_types import Parameters, type_of, types_of
from router.text.rules import Length, OnlyJson, Rules, Text
from router.text.scanner import END, SPACE, Scanner, Sink, Step, discard

_KEY = re.compile(r'[^"<]+')
_FIRST_CHARACTERS = {"array": r"\[", "object": r"\{", "integer": r"0-9\-", "number": r"0-9\-"}


class Notation:
    """JSON. The others read it too, and are forced to it by a schema that they can't express."""

    quote: ClassVar[str] = ""

    def tags(self) -> list[str]:
        return [self.quote] if self.quote else []

    def read(self, scanner: Scanner, answer: AnswerParts, ends: Sequence[str]) -> Step[bool]:
        """Add the arguments to the open call, as JSON. False if they break off.

        `ends` can follow them. The first is what closes the calls.
        """
        if not answer.schema.get("required") and (yield from scanner.peek(ends)):
            answer.add_arguments("{}")
            return True
        whole = yield from read_object(JsonReader(scanner, ends, self.quote), answer.add_arguments)
        # If they go on, a brace or a quote has closed them too early.
        return whole and (answer.forced or not (yield from scanner.peek([",", '"'])))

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
    after_each: str = "\n"

    @property
    def _start(self) -> str:
        return self.opening.partition("KEY")[0].rstrip(QUOTES)

    def tags(self) -> list[str]:
        return [self.closing]

    def read(self, scanner: Scanner, answer: AnswerParts, ends: Sequence[str]) -> Step[bool]:
        if (yield from scanner.peek(["{", '"'])):
            return (yield from super().read(scanner, answer, ends))
        parameters, given = Parameters(answer.schema), set[str]()
        add, comma = answer.add_arguments, ""

        def wanted(key: str) -> bool:
            return key not in given and (key in parameters.declared or not parameters.declared)

        def read_text(sink: Sink) -> Step[bool]:
            if not answer.forced:
                return (yield from self._free_text(scanner, sink, wanted, ends))
            yield from self._skip_padding(scanner)
            closers = [self.padding + self.closing, self.closing]
            return bool((yield from scanner.until(closers, sink)))

        add("{")
        while (yield from scanner.accept([self._start])):
            text, opened = yield from self._read_opening(scanner, answer.forced, ends)
            key = self._key(text)
            lead = f'{comma}"{escaped(key)}'
            repeated = key in given and not answer.forced
            if not opened or repeated or not _KEY.fullmatch(key):
                add(lead)
                return False
            given.add(key)
            types, pieces = self._types(text, parameters.types(key)), list[str]()
            if types == {"string"}:
                add(f'{lead}": "')
                if not (yield from read_text(lambda text: add(escaped(text)))):
                    return False
                add('"')
            elif not (yield from read_text(pieces.append)):
                text = "".join(pieces)
                add(f'{lead}": ' + (f'"{escaped(text)}' if "string" in types else text))
                return False
            elif value := _typed("".join(pieces), types, key in parameters.required):
                add(f'{lead}": {value}')
            else:
                continue
            comma = ", "
        find = scanner.peek if self.end == ends[0] else scanner.accept
        whole = (yield from find([self.end])) or (
            (given or not parameters.required) and (yield from scanner.peek(ends))
        )
        add("}" if whole else "")
        return bool(whole)

    def _read_opening(
        self, scanner: Scanner, forced: bool, ends: Sequence[str]
    ) -> Step[tuple[str, bool]]:
        """The rest of an argument's opening: the text in it, and whether it is whole."""
        text, mark = yield from scanner.text_up_to([">", "\n"])
        if mark not in (">", self.padding):
            return text, False
        scanner.take(mark == ">")
        if not forced:
            yield from scanner.skip_all(f"{self._start}{text}>")
        return text, True

    def _key(self, text: str) -> str:
        """From the text in its opening."""
        return text.strip(SPACE + QUOTES)

    def _types(self, text: str, allowed: frozenset[str]) -> frozenset[str]:
        """Those that a value is read as, by the text in its opening and by its schema."""
        return allowed

    def _opens(self, scanner: Scanner, starts_line: bool) -> Step[bool]:
        """Whether the opener that comes next stands as an argument's would."""
        yield from ()
        return starts_line

    def _free_text(
        self, scanner: Scanner, sink: Sink, wanted: Callable[[str], bool], ends: Sequence[str]
    ) -> Step[bool]:
        """A value that no grammar has shaped. It can quote tags, or lack its closer: not both.

        A `wanted` key is one that can still come. False if the value never ends.
        """
        start, closing, last = self._start, self.closing, (self.end, ends[0])
        if (yield from scanner.peek([start])) and wanted((yield from self._next_key(scanner))):
            return True
        yield from self._skip_padding(scanner)
        markers = [self.padding + closing, closing, start, self.end, *ends]
        markers += ["\n" + tag for tag in (start, *last)]
        quotes, depth = False, 0  # The depth counts the quoted arguments that are open.
        while marker := (yield from scanner.up_to(markers, sink)):
            tag, starts_line = marker.lstrip("\n"), marker[0] == "\n"
            if tag == start and (yield from self._opens(scanner, starts_line)):
                if not quotes and wanted((yield from self._next_key(scanner))):
                    return True
                depth += 1
            if tag in last and not quotes and (yield from self._ends_call(scanner, ends)):
                return True
            yield from scanner.until([marker], discard)
            if tag == closing and depth:
                depth -= 1
            elif tag == closing:
                may_repeat = not quotes and (starts_line or not self.padding)
                while may_repeat and (yield from scanner.peek([closing])):
                    marker += (yield from scanner.skip(SPACE)) + closing
                    yield from scanner.accept([closing])
                following = yield from scanner.peek([start, self.end, *ends])
                if following == start and quotes:
                    closes = wanted((yield from self._next_key(scanner)))
                    closes = closes or (yield from scanner.ahead([closing]))[1] is None
                elif following == self.end and not (starts_line or scanner.unread[0] in SPACE):
                    # Templates put the two on two lines. On one, they may both be quoted.
                    closes = (yield from scanner.ahead([closing, start, *ends[1:2]]))[1] != closing
                else:
                    closes = bool(following) or scanner.cut
                if closes:
                    return True
            sink(marker)
            quotes = True
        return False

    def _ends_call(self, scanner: Scanner, ends: Sequence[str]) -> Step[bool]:
        """Whether the tag that comes next does: no value's tag follows before another call."""
        text, following = yield from scanner.ahead([self.closing, self._start])
        if following != self._start:
            return following == END
        text = scanner.spelled(text)
        return any(tag in text for tag in ends if not tag.startswith("</"))

    def _next_key(self, scanner: Scanner) -> Step[str]:
        text, _ = yield from scanner.ahead([">", self.closing], past=self._start)
        return self._key(text.partition("\n")[0])

    def _skip_padding(self, scanner: Scanner) -> Step[None]:
        if (yield from scanner.next_character()) == self.padding:
            scanner.take(1)

    def _own_rule(self, rules: Rules, schema: Json) -> str:
        members, others = schemas.members(schema, schema)
        after, parts = rules.literal(self.after_each), []
        for key, value, required in members:
            opening = functools.partial(rules.key, key=key)
            member = rules.rule(f"{self._member_rule(rules, opening, value, schema)} {after}")
            parts.append(member if required else f"{member}?")
        if others is not None:
            opening = functools.partial(rules.other_key, keys=[member.key for member in members])
            parts.append(f"({self._member_rule(rules, opening, others, schema)} {after})*")
        return " ".join(parts)

    def _member_rule(
        self, rules: Rules, opening: Callable[[str], str], schema: Json, root: Json
    ) -> str:
        """`opening` puts its key in a form."""
        return f"{opening(self.opening + self.padding)} {self._value_rule(rules, schema, root)}"

    def _value_rule(self, rules: Rules, schema: Json, root: Json) -> str:
        """Whatever it allows, `_typed` must read as a value that fits the schema."""
        types, options = types_of(schema, root), schemas.alternatives(schema, root)
        if options == [{}]:
            return rules.closed([Length(0, None)], self.closing, self.padding)
        texts: list[str | Length | Text] = []
        if types in ({"string"}, {"string", "null"}):
            for option in options:
                null = option.get("type") == "null"
                texts += ["null"] if null else schemas.strings(option, self.closing)
            return rules.closed(texts, self.closing, self.padding)
        value = rules.json(schemas.standalone(schema, root))
        if {"type": "boolean"} in options:
            value = f'({value} | "True" | "False")'  # As Qwen3.5's template prints them.
        value += " " + rules.literal(self.padding + self.closing)
        # In a union, a string is bare if it can't be taken for one of the other types.
        if {"type": "string"} in options and ({"type": "boolean"} in options) == (
            "boolean" in types
        ):
            taken = "".join(_FIRST_CHARACTERS.get(name, "") for name in sorted(types))
            texts.append(Text(rf"""/[^\s"'<{taken}](?s:.*)/"""))
        for option in options:
            if option.keys() == {"type", "enum"} and option["type"] == "string":
                words = (each for each in option["enum"] if isinstance(each, str))
                texts += [each for each in words if each.isidentifier() and not repaired(each)]
        return f"({value} | {rules.closed(texts, self.closing, self.padding)})" if texts else value


def _typed(text: str, types: frozenset[str], required: bool) -> str:
    """A value that was written bare, as JSON. Empty if it is as good as left out."""
    if "string" not in types and not text.strip(SPACE):
        return "" if not required else "null" if "null" in types else '""'
    # Templates print earlier calls' values as Python does, and models follow them.
    if literal := repaired(text):
        found = type_of(json.loads(literal))
        keeps_quotes = found == "string" and (types == {"string", "null"} or text[0] != '"')
        if "string" not in types or (found in types and not keeps_quotes):
            return literal
    return f'"{escaped(text)}"'


def read_object(reader: JsonReader, sink: Sink) -> Step[bool]:
    """Some models quote it, and some write null for an empty one."""
    start = yield from reader.scanner.peek(["{", '"', "null"])
    if start in ("{", None):
        return start is not None and (yield from reader.value(sink))
    pieces: list[str] = []
    whole = yield from reader.value(pieces.append)
    text = "".join(pieces)
    if whole and (literal := repaired(text)):
        text = repaired(json.loads(literal) or "{}") or text
    sink(text)
    return whole
