"""Reading text that arrives in pieces, as if it were all there.

Each step is a generator that yields when it needs more. So a parser is written as plain sequential
code, and what it finds can't depend on where the pieces were cut.
"""

from collections import deque
from collections.abc import Callable, Generator, Iterable, Sequence
from typing import TypeVar

T = TypeVar("T")
Step = Generator[None, None, T]
Sink = Callable[[str], object]

SPACE = " \t\r\n"
END = "\udbff"
"""As a marker, the end of a text that the model ended itself. No text spells it."""
_FIRST_CODE = 0xDC00
_PIECE_CHARS = 256
"""A step copies and searches `unread`, so reading is linear only while that is short."""


def unsettled_from(text: str, markers: Sequence[str]) -> int:
    """Where the end of the text that could still become a marker begins."""
    firsts = {marker[0] for marker in markers}
    for start in range(max(len(text) - max(map(len, markers), default=0), 0), len(text)):
        if text[start] in firsts and any(marker.startswith(text[start:]) for marker in markers):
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
        """A step has asked for more than there is."""
        self.record: list[str] | None = None
        """While this is a list, it gets all that is read."""
        self._known: dict[str, str] = {}
        self._backlog = deque[str]()
        self._closed = self._cut = False

    @property
    def cut(self) -> bool:
        """It has `ended`, at a limit or a stop string."""
        return self.ended and self._cut

    def feed(self, text: str) -> None:
        self._backlog += _pieces(text)

    def close(self, cut: bool) -> None:
        self._closed, self._cut = True, cut

    def push_back(self, text: str) -> None:
        """Have it read again."""
        self._backlog.extendleft(reversed(_pieces(text + self.unread)))
        self.unread, self.ended = "", False

    def spelled(self, text: str) -> str:
        """With its special tokens spelled out."""
        return text.translate({ord(code): tag for tag, code in self.codes.items()})

    def take(self, count: int) -> str:
        taken, self.unread = self.unread[:count], self.unread[count:]
        if self.record is not None:
            self.record.append(taken)
        return taken

    def next_character(self) -> Step[str]:
        """Empty at the end. Nothing is read."""
        if not self.unread:
            yield from self._more()
        return self.unread[:1]

    def peek(self, options: Sequence[str]) -> Step[str | None]:
        """Which of them comes next, after any white space. Nothing is read."""
        coded = {self._coded(option): option for option in options}
        space = []
        while True:
            text = self.unread.lstrip(SPACE)
            space.append(self.unread[: len(self.unread) - len(text)])
            self.unread = text
            text = text or (END if self.ended and not self.cut else "")
            found = next((coded[option] for option in coded if text.startswith(option)), None)
            if found or self.ended or not any(option.startswith(text) for option in coded):
                self.unread = "".join(space) + self.unread
                return found
            yield from self._more()

    def accept(self, options: Sequence[str]) -> Step[str | None]:
        """Likewise, and read the one that does."""
        if found := (yield from self.peek(options)):
            yield from self.until([found], discard)
        return found

    def skip_all(self, marker: str) -> Step[None]:
        """However often it comes next."""
        while (yield from self.accept([marker])):
            pass

    def skip(self, characters: str) -> Step[str]:
        skipped = []
        while (yield from self.next_character()) and self.unread[0] in characters:
            skipped.append(self.take(len(self.unread) - len(self.unread.lstrip(characters))))
        return "".join(skipped)

    def up_to(self, markers: Sequence[str], sink: Sink) -> Step[str | None]:
        """Pass on the text before the first marker, and return that. None if the text ends."""
        coded = list(map(self._coded, markers))
        while True:
            settled = unsettled_from(self.unread, () if self.ended else coded)
            hits = [(self.unread.find(each), each) for each in coded if each in self.unread]
            if hits and (first := min(hits))[0] <= settled:
                sink(self.take(first[0]))
                return markers[coded.index(first[1])]
            sink(self.take(settled))
            if self.ended:
                return None
            yield from self._more()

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

    def ahead(self, markers: Sequence[str], past: str = "") -> Step[tuple[str, str | None]]:
        """Likewise, but nothing is read. The marker can be END. `past` is skipped first."""
        record, read = self.record, list[str]()
        self.record = read
        if past:
            yield from self.accept([past])
        text, marker = yield from self.text_up_to(markers)
        marker = marker or (None if self.cut else END)
        self.push_back("".join(read))
        self.record = record
        return text, marker

    def within(self, markers: Sequence[str], read: Callable[["Scanner"], Step[T]]) -> Step[None]:
        """Have the text up to the first marker read as if it ended there."""
        inner = Scanner(self.codes)
        steps = read(inner)

        def feed(text: str) -> None:
            inner.feed(text)
            next(steps, None)

        marker = yield from self.up_to(markers, feed)
        inner.close(cut=self.cut and not marker)
        feed("")

    def _more(self) -> Step[None]:
        while not (self._backlog or self._closed):
            yield
        if self._backlog:
            self.unread += self._backlog.popleft()
        else:
            self.ended = True

    def _coded(self, marker: str) -> str:
        if (coded := self._known.get(marker)) is None:
            coded = marker
            for tag, code in self.codes.items():
                coded = coded.replace(tag, code)
            self._known[marker] = coded
        return coded


def _pieces(text: str) -> list[str]:
    return [text[start : start + _PIECE_CHARS] for start in range(0, len(text), _PIECE_CHARS)]
