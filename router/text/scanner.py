"""Reading text that arrives in pieces, as if it were all there.

Each step is a generator that yields when it needs more. So a parser is written as plain sequential
code, and what it finds can't depend on where the pieces were cut.
"""

import json
from collections.abc import Callable, Generator, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}


def unsettled_from(text: str, markers: Sequence[str]) -> int:
    """Where the end of the text that could still become a marker begins."""
    if markers:
        for start in range(len(text)):
            tail = text[start:]
            if any(marker.startswith(tail) for marker in markers):
                return start
    return len(text)


def discard(_: str) -> None:
    pass


class Scanner:
    def __init__(self) -> None:
        self.unread = ""
        self.ended = False
        self.record: list[str] | None = None
        """While this is a list, it gets all that is read."""

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(taken)
        return taken

    def peek(self, options: Sequence[str]) -> Step[str | None]:
        """Which of them comes next, after any white space. Nothing is read."""
        while True:
            text = self.unread.lstrip(SPACE)
            if found := next((option for option in options if text.startswith(option)), None):
                return found
            if self.ended or not any(option.startswith(text) for option in options):
                return None
            yield

    def skip(self, characters: str) -> Step[None]:
        while True:
            self.take(len(self.unread) - len(self.unread.lstrip(characters)))
            if self.unread or self.ended:
                return
            yield

    def accept(self, character: str) -> Step[bool]:
        while not (self.unread or self.ended):
            yield
        return self.unread.startswith(character) and bool(self.take(1))

    def until(self, markers: Sequence[str], sink: Sink) -> Step[str | None]:
        """Pass on the text before the first marker, and read that. None at the end of the text."""
        while True:
            if hits := [(self.unread.find(each), each) for each in markers if each in self.unread]:
                start, marker = min(hits)
                sink(self.take(start))
                self.take(len(marker))
                return marker
            sink(self.take(unsettled_from(self.unread, () if self.ended else markers)))
            if self.ended:
                return None
            yield

    def text_before(self, markers: Sequence[str]) -> Step[str | None]:
        """The text before the first marker, if one comes."""
        pieces: list[str] = []
        found = yield from self.until(markers, pieces.append)
        return "".join(pieces) if found else None

    def json_value(self, sink: Sink) -> Step[bool]:
        """Pass on the object, array or string that starts here. False if it breaks off."""
        depth, quoted, escaped = 0, False, False
        while True:
            for position, character in enumerate(self.unread):
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
                elif character in "<`":  # The model has gone on to its closing marker.
                    sink(self.take(position))
                    return False
                else:
                    quoted = character == '"'
                    depth += _NESTING.get(character, 0)
                if depth == 0 and not quoted:
                    sink(self.take(position + 1))
                    return True
            sink(self.take(len(self.unread)))
            if self.ended:
                return False
            yield

    def json_string(self) -> Step[str | None]:
        yield from self.skip(SPACE)
        pieces: list[str] = []
        if self.unread.startswith('"') and (yield from self.json_value(pieces.append)):
            try:
                return json.loads("".join(pieces), strict=False)
            except ValueError:
                pass
        return None
