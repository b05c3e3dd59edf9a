"""JSON as models write it, passed on as JSON. What is JSON already stays as it is.

These are put right: single quotes, bare keys, Python's constants, line breaks in a string, a comma
too many, a key with no value, and brackets that are still open where the call ends.
"""

import json
import re
from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any

from router.protocol.schema import MAX_NESTING
from router.text.scanner import SPACE, Scanner, Sink, Step

QUOTES = "\"'"
_PYTHON = {"True": "true", "False": "false", "None": "null"}
_BARE = re.compile(r"""[^"':<{\[]+""")


@dataclass(frozen=True, slots=True)
class JsonReader:
    """A method returns False if its part breaks off. What it has read is passed on even then."""

    scanner: Scanner
    ends: Sequence[str] = ()
    """What can follow the call."""
    quote: str = ""
    """A notation's own, around a string that has no escapes. Then a bare word is a string too."""

    def value(self, sink: Sink, depth: int = 0) -> Step[bool]:
        yield from self.scanner.skip(SPACE)
        if opening := (yield from self.scanner.peek(["{", "["])):
            return depth < MAX_NESTING and (yield from self._container(opening, sink, depth))
        return (yield from self._scalar(sink, is_key=False))

    def text(self, is_key: bool = False) -> Step[str | None]:
        """A string's value. None if something else comes next."""
        pieces: list[str] = []
        yield from self.scanner.skip(SPACE)
        whole = yield from self._scalar(pieces.append, is_key)
        written = "".join(pieces)
        return json.loads(written) if whole and written[0] == '"' and is_json(written) else None

    def _container(self, opening: str, sink: Sink, depth: int) -> Step[bool]:
        scanner, closing = self.scanner, "}" if opening == "{" else "]"
        sink(scanner.take(1))
        comma, filled = "", False
        while True:
            space = yield from self._space()
            if mark := (yield from scanner.peek([closing])):
                break
            lead = [comma, space]  # Written only if a value follows.
            if opening == "{" and not (yield from self._key(lead.append)):
                sink("".join(lead))
                return False
            if opening == "[" or not (yield from scanner.peek([",", "}"])):
                sink("".join(lead))
                filled = yield from self.value(sink, depth + 1)
                if not filled:
                    return False
            space = yield from self._space()
            mark = yield from scanner.peek([",", closing, *self.ends])
            if mark != ",":
                break
            scanner.take(1)
            comma = f"{space},{' ' * bool(self.quote)}" if filled else ""
        if mark == closing:
            sink(space + scanner.take(1))
        elif mark:
            sink(closing)
        return mark is not None

    def _key(self, sink: Sink) -> Step[bool]:
        if not (yield from self._scalar(sink, is_key=True)):
            return False
        sink((yield from self._space()))
        if not (yield from self.scanner.accept([":"])):
            return False
        sink(":" + ((yield from self._space()) or " " * bool(self.quote)))
        return True

    def _space(self) -> Step[str]:
        space = yield from self.scanner.skip(SPACE)
        return "" if self.quote else space

    def _scalar(self, sink: Sink, is_key: bool) -> Step[bool]:
        scanner, own = self.scanner, [self.quote] if self.quote else []
        if quote := (yield from scanner.accept([*QUOTES, *own])):
            return (yield from self._string(quote, sink))
        text, _ = yield from scanner.text_up_to([*",]}\n", *":" * is_key, *own, *self.ends])
        word = text.rstrip(SPACE)
        if scanner.cut:
            sink('"' * bool(is_key and word) + escaped(word))
            return False
        if not is_key and is_json(literal := _PYTHON.get(word, word)):
            sink(literal)
            return True
        is_string = bool((is_key or self.quote) and _BARE.fullmatch(word))
        sink(f'"{escaped(word)}"' if is_string else word)
        return is_string

    def _string(self, quote: str, sink: Sink) -> Step[bool]:
        scanner, marks = self.scanner, [quote] if quote == self.quote else [quote, "\\"]
        sink('"')
        while (mark := (yield from scanner.until(marks, lambda t: sink(escaped(t))))) == "\\":
            character = scanner.take(len((yield from scanner.next_character())))
            sink("'" if character == "'" else "\\" + character)
        sink('"' if mark else "")
        return mark is not None


def repaired(text: str) -> str | None:
    """As JSON. None if it isn't one whole value."""
    if is_json(text):
        return text.strip(SPACE)
    scanner, pieces = Scanner(), list[str]()
    scanner.feed(text)
    scanner.close(cut=False)

    def read() -> Step[None]:
        whole = yield from JsonReader(scanner).value(pieces.append)
        if not whole or (yield from scanner.text_up_to([]))[0].strip(SPACE):
            pieces.clear()

    next(read(), None)
    return "".join(pieces) if is_json("".join(pieces)) else None


def escaped(text: str) -> str:
    """As inside a JSON string."""
    return json.dumps(text, ensure_ascii=False)[1:-1]


def is_json(text: str) -> bool:
    def refuse(constant: str) -> Any:
        raise ValueError(constant)

    try:
        json.loads(text, parse_constant=refuse)
    except (ValueError, RecursionError):
        return False
    return True
