"""Reading text that arrives in pieces, as if it were all there.

Each step is a generator that yields when it needs more. So a parser is written as plain sequential
code, and what it finds can't depend on where the pieces were cut.
"""

import json
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
_NESTING = {"{": 1, "[": 1, "}": -1, "]": -1}
_FIRST_CODE = 0xDC00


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
    def __init__(self, special: Iterable[str] = ()) -> None:
        self.codes = {tag: chr(_FIRST_CODE + index) for index, tag in enumerate(special)}
        """A `special` token arrives as a lone surrogate, so no text can pass for it."""
        self.unread = ""
        self.ended = False
        self.record: list[str] | None = None
        """While this is a list, it gets all that is read."""

    def spelled(self, text: str) -> str:
        """With its special tokens spelled out."""
        return text.translate({ord(code): tag for tag, code in self.codes.items()})

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(taken)
        return taken

    def peek(self, options: Sequence[str]) -> Step[str | None]:
        """Which of them comes next, after any white space. Nothing is read."""
        coded = {self._coded(option): option for option in options}
        while True:
            text = self.unread.lstrip(SPACE)
            if found := next((option for option in coded if text.startswith(option)), None):
                return coded[found]
            if self.ended or not any(option.startswith(text) for option in coded):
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

    def up_to(self, markers: Sequence[str], sink: Sink) -> Step[str | None]:
        """Pass on the text before the first marker, and return that. None if the text ends."""
        coded = list(map(self._coded, markers))
        while True:
            if hits := [(self.unread.find(each), each) for each in coded if each in self.unread]:
                start, marker = min(hits)
                sink(self.take(start))
                return markers[coded.index(marker)]
            sink(self.take(unsettled_from(self.unread, () if self.ended else coded)))
            if self.ended:
                return None
            yield

    def until(self, markers: Sequence[str], sink: Sink) -> Step[str | None]:
        """Likewise, and read the marker too."""
        marker = yield from self.up_to(markers, sink)
        self.take(len(self._coded(marker or "")))
        return marker

    def text_up_to(self, markers: Sequence[str]) -> Step[tuple[str, str | None]]:
        """The text before the first marker, and that marker, which is left unread."""
        pieces: list[str] = []
        marker = yield from self.up_to(markers, pieces.append)
        return "".join(pieces), marker

    def text_until(self, markers: Sequence[str]) -> Step[tuple[str, str | None]]:
        """Likewise, and read the marker too."""
        pieces: list[str] = []
        marker = yield from self.until(markers, pieces.append)
        return "".join(pieces), marker

    def within(self, markers: Sequence[str], read: Callable[["Scanner"], Step[T]]) -> Step[None]:
        """Have the text up to the first marker read as if it ended there."""
        inner = Scanner(self.codes)
        steps = read(inner)

        def feed(text: str) -> None:
            inner.unread += text
            next(steps, None)

        yield from self.up_to(markers, feed)
        inner.ended = True
        feed("")

    def json_value(self, sink: Sink) -> Step[bool]:
        """Pass on the object, array or string that starts here. False if it breaks off."""
        depth, quoted, escaped = 0, False, False
        codes = set(self.codes.values())
        while True:
            for position, character in enumerate(self.unread):
                if character in codes or (character in "<`" and not quoted):
                    sink(self.take(position))  # The model has gone on to its closing marker.
                    return False
                if quoted:
                    quoted = escaped or character != '"'
                    escaped = not escaped and character == "\\"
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

    def _coded(self, marker: str) -> str:
        for tag, code in self.codes.items():
            marker = marker.replace(tag, code)
        return marker
