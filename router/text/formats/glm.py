"""GLM's calls: a bare name, then a pair of tags around each key and each value, on one line."""

from collections.abc import Sequence
from dataclasses import dataclass

from router.text.formats.base import AnswerParts
from router.text.formats.inline import InlineFormat
from router.text.formats.loose_json import QUOTES
from router.text.formats.notations import TaggedNotation
from router.text.scanner import END, SPACE, Scanner, Step

CALL, END_CALL = "<tool_call>", "</tool_call>"
_KEY, _END_KEY, _VALUE, _END_VALUE = "<arg_key>", "</arg_key>", "<arg_value>", "</arg_value>"
_TAGS = (_KEY, _END_KEY, _VALUE, _END_VALUE)
_MAX_NAMES = 64
"""A call with no opening is found by its name, and each name is a search for every token."""


class GlmNotation(TaggedNotation):
    def tags(self) -> list[str]:
        return list(_TAGS)

    def _read_opening(
        self, scanner: Scanner, forced: bool, ends: Sequence[str]
    ) -> Step[tuple[str, bool]]:
        yield from scanner.skip_all(_KEY)
        text, mark = yield from scanner.text_up_to([*_TAGS, *ends])
        if mark not in (_END_KEY, _VALUE):
            return text, False
        yield from scanner.skip_all(_END_KEY)
        yield from (scanner.accept([_VALUE]) if forced else scanner.skip_all(_VALUE))
        return text, True

    def _next_key(self, scanner: Scanner) -> Step[str]:
        """Empty if no tag ends it."""
        text, mark = yield from scanner.ahead(_TAGS, past=_KEY)
        return self._key(text) if mark in (_END_KEY, _VALUE) else ""

    def _opens(self, scanner: Scanner, starts_line: bool) -> Step[bool]:
        return any(map(str.isalnum, (yield from self._next_key(scanner))))


@dataclass(frozen=True, kw_only=True)
class GlmFormat(InlineFormat):
    """Each call has its own `opening` and `closing`, and no marker of its own around its name."""

    def _starts(self, answer: AnswerParts) -> list[str]:
        names = list(answer.format.functions)[:_MAX_NAMES]
        return [self.opening, *(name + _KEY for name in names)]

    def _calls(self, scanner: Scanner, answer: AnswerParts, record: list[str]) -> Step[str | None]:
        if (yield from scanner.peek(["{"])):  # As most other models write a call.
            return (yield from super()._calls(scanner, answer, record))
        ends, completed = [self.closing, self.opening, END], answer.completed
        yield from scanner.skip(SPACE)
        name, _ = yield from scanner.text_up_to([*_TAGS, *ends, "{", *SPACE])
        following = yield from scanner.peek([_KEY, "{", self.closing, self.opening])
        # With no key after it, a word that names no tool is more likely prose.
        if not (following and answer.open_call(name.strip(QUOTES), known=following != _KEY)):
            return None
        whole = yield from self.notation.read(scanner, answer, ends)
        if not answer.end_call(whole, scanner.cut):
            return None
        answer.content.resume()
        if scanner.cut:
            scanner.take(len(scanner.unread))  # It can only be the start of a tag.
        if answer.completed == completed or answer.over:
            return None
        stray, marker = yield from scanner.text_up_to(ends)
        self._add_stray(scanner, answer, stray)
        return marker or (None if scanner.cut else END)


GLM = GlmFormat(
    template_markers=(CALL, _KEY),
    opening=CALL,
    call="NAMEARGUMENTS",
    separator=END_CALL + CALL,
    closing=END_CALL,
    notation=GlmNotation(f"{_KEY}KEY{_END_KEY}{_VALUE}", _END_VALUE, END_CALL, after_each=""),
    end_tokens=("<|user|>", "<|observation|>"),
)
