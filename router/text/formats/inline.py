"""An answer as one text: perhaps reasoning, then content with sections of calls in it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property

from router.protocol.conversation import Function
from router.text.formats.base import (
    AnswerParts,
    Mark,
    OutputFormat,
    ReasoningMode,
    TextBuffer,
    ToolFormat,
    fill,
)
from router.text.formats.loose_json import QUOTES, JsonReader
from router.text.formats.notations import Notation, read_object
from router.text.rules import ANYTHING, TAG, Rules
from router.text.scanner import END, SPACE, Scanner, Step, unsettled_from

_NUMBERED_NAME = re.compile(r"(?:functions\.)?(?P<name>.*?)(?::\d+)?", re.DOTALL)
_ARGUMENTS = ("arguments", "parameters")
_FRAME = re.compile(r"[\s\[\]},;`]*(?:(?:(?<=`)json|function)[\s\[]*)?")
"""What stands between calls beside tags, in one format or another."""


@dataclass(frozen=True, kw_only=True)
class InlineFormat(ToolFormat):
    """Calls stand between `opening` and `closing`."""

    opening: str
    call: str
    """With NAME, ARGUMENTS and perhaps NUMBER to fill in."""
    separator: str
    closing: str
    brackets: tuple[str, str] = ("", "")
    before_name: str = ""
    """Empty where each call is a JSON object."""
    after_name: str = ""
    notation: Notation = field(default_factory=Notation)
    bare: bool = False
    """Calls have no marker that must come first, so they count only as the whole answer."""

    def tags(self, output_format: OutputFormat) -> list[str]:
        thought = [] if output_format.reasoning == "never" else TAG.findall("".join(self.thought))
        return thought + (self.call_tags() if output_format.functions else [])

    def call_tags(self) -> list[str]:
        pieces = self.opening + self.call + self.separator + self.closing
        return TAG.findall(pieces) + self.notation.tags()

    def model_tags(self) -> set[str]:
        ends_turn = {self.closing} if self.bare else set()
        return set(self.call_tags()) - ends_turn

    def write(self, calls: Iterable[tuple[str, str]], mark: Mark = str) -> str:
        form = mark(self.call)
        texts = [fill(form, name, number, given) for number, (name, given) in enumerate(calls)]
        start, end = self.brackets
        body = start + mark(self.separator).join(texts) + end
        return body if self.bare else mark(self.opening) + body + mark(self.closing)

    def read(self, scanner: Scanner, answer: AnswerParts) -> Step[None]:
        mode, (opening, closing) = answer.format.reasoning, self.thought
        if (mode != "never" and (yield from scanner.accept([opening]))) or mode == "begun":
            yield from scanner.skip("\n")
            yield from self.read_reasoning(scanner, answer, [closing])
            yield from scanner.accept([closing])
            yield from scanner.skip("\n")
        yield from self.read_content(scanner, answer)

    def read_reasoning(self, scanner: Scanner, answer: AnswerParts, ends: list[str]) -> Step[None]:
        """A call in it is only a draft, unless the model stops without closing its reasoning."""
        openings = [self.opening] if answer.format.functions else []
        if (yield from scanner.up_to([*ends, *openings], answer.reasoning.write)) in openings:
            if (yield from scanner.ahead(ends))[1] == END:
                yield from self.read_misplaced(scanner, answer, answer.reasoning)
            else:
                yield from scanner.up_to(ends, answer.reasoning.write)

    def read_content(self, scanner: Scanner, answer: AnswerParts) -> Step[None]:
        starts = self._starts(answer) if answer.format.functions else []
        if starts and (self.bare or answer.format.calls_first):
            first = yield from scanner.peek([self.opening, "{"] if self.bare else [self.opening])
            if first == "{":
                yield from self._section(scanner, answer)
            if first != self.opening:
                starts = []
        while not answer.over and (
            start := (yield from scanner.up_to(starts, answer.content.write))
        ):
            if start == self.opening or (
                yield from self._are_calls(scanner, answer, answer.content)
            ):
                yield from self._section(scanner, answer)

    def read_misplaced(self, scanner: Scanner, answer: AnswerParts, part: TextBuffer) -> Step[None]:
        """Text that should have no calls in it."""
        free = answer.format.functions and not answer.format.calls_first
        starts = self._starts(answer) if free else []
        while not answer.over and (yield from scanner.up_to(starts, part.write)):
            if (yield from self._are_calls(scanner, answer, part)):
                yield from self._section(scanner, answer)
                part.resume()

    def _starts(self, answer: AnswerParts) -> list[str]:
        """What calls can start with."""
        return [self.opening, *self._leads]

    @cached_property
    def _leads(self) -> list[str]:
        """What calls start with if their opening is missing."""
        if self.before_name:
            tag = TAG.match(self.call.partition("NAME")[0])
            return [tag[0] if tag else self.before_name]
        return [] if self.bare else ['{"name"', self.brackets[0] + '{"name"']

    @cached_property
    def _ends(self) -> list[str]:
        """What can follow a call's arguments."""
        tail = re.findall(f"{TAG.pattern[1:-1]}|```", self.call.rpartition("ARGUMENTS")[2])
        leads = [lead for lead in self._leads if lead.startswith("<")]
        return [self.closing, self.opening, *tail, *leads, END]

    def _are_calls(self, scanner: Scanner, answer: AnswerParts, part: TextBuffer) -> Step[bool]:
        """Whether only whole calls of known tools follow. If not, what was tried goes to `part`."""
        trial = AnswerParts(replace(answer.format, parallel_calls=True), "", scanner.codes, True)
        opened = yield from scanner.peek([self.opening])
        text, end = yield from self._section(scanner, trial)
        # With no tag on either side, a JSON object could be an example.
        tagged = end == self.closing or (end and (opened or self.before_name))
        if tagged and trial.completed == trial.opened > 0 and not trial.content.length:
            scanner.push_back(text)
            return True
        part.write(text)
        return False

    def _section(self, scanner: Scanner, answer: AnswerParts) -> Step[tuple[str, str | None]]:
        """If no call comes of it, it was content after all. Returns its text, and `_calls`'s."""
        earlier = answer.opened
        scanner.record = record = list[str]()
        yield from scanner.skip_all(self.opening)
        end = yield from self._calls(scanner, answer, record)
        if answer.opened == earlier:
            answer.content.write("".join(record))
        elif end:
            yield from scanner.skip_all(self.closing)
            yield from scanner.skip(SPACE)
            answer.content.resume()
        scanner.record = None
        return "".join(record), end

    def _calls(self, scanner: Scanner, answer: AnswerParts, record: list[str]) -> Step[str | None]:
        """Up to the marker that it returns. None if one of them is broken, or may be the only."""
        start, earlier = self.before_name or "{", answer.opened
        starts = [start] if self.after_name in ("", ">") else [start, self.after_name]
        while True:
            skipped, marker = yield from scanner.text_up_to([*starts, self.closing, self.opening])
            if marker not in starts:
                if answer.opened > earlier:
                    self._add_stray(scanner, answer, skipped)
                return marker or (None if scanner.cut else END)
            skipped, name = (skipped, None) if marker == start else ("", skipped)
            since, completed = len(record), answer.completed
            if self.before_name:
                whole = yield from self._named_call(scanner, answer, name)
            else:
                whole = yield from self._json_call(scanner, answer, record)
            sent = answer.end_call(whole, scanner.cut)
            if answer.opened == earlier:
                return None
            self._add_stray(scanner, answer, skipped)
            answer.content.resume()
            if not sent:
                answer.content.write((name or "") + "".join(record[since:]))
            elif scanner.cut:
                scanner.take(len(scanner.unread))  # It can only be the start of a tag.
            if answer.completed == completed or answer.over:
                return None
            if self.bare:  # No marker has to close the calls.
                yield from scanner.skip(SPACE + ",;")
                if not (yield from scanner.peek([start, self.closing])):
                    return END

    def _untagged(self, scanner: Scanner, text: str) -> str:
        text = scanner.spelled(text)
        for tag in self.call_tags():
            text = text.replace(tag, "")
        return text

    def _add_stray(self, scanner: Scanner, answer: AnswerParts, text: str) -> None:
        """Unless it is only what the format puts around a call."""
        text = self._untagged(scanner, text)
        settled = unsettled_from(text, self.call_tags()) if scanner.cut else len(text)
        if not _FRAME.fullmatch(text[:settled]):
            answer.add_stray(text)

    def _json_call(self, scanner: Scanner, answer: AnswerParts, record: list[str]) -> Step[bool]:
        """{"name": ..., "arguments": ...}, in either order."""
        reader, early = JsonReader(scanner, self._ends), list[str]()
        named = filled = False
        scanner.take(1)
        while not (yield from scanner.accept(["}"])):
            since = len(record)
            key = yield from reader.text(is_key=True)
            fits = bool((yield from scanner.accept([":"])))
            if fits and key == "name" and not named:
                fits = named = answer.open_call((yield from reader.text()), known=self.bare)
                answer.add_arguments("".join(early))
            elif fits and key in _ARGUMENTS and not filled:
                sink = answer.add_arguments if named else early.append
                fits = filled = yield from read_object(reader, sink)
            elif not (fits and key in ("type", "id") and (yield from reader.text()) is not None):
                text = "".join(record[since:])
                if not (
                    scanner.cut and any(each.startswith(text.strip(' "')) for each in _ARGUMENTS)
                ):
                    del record[since:]  # It is content, even if the call has been sent.
                    scanner.push_back(text)
                return False
            mark = fits and (yield from scanner.peek([",", "}", "]", *reader.ends]))
            if not mark:
                return False
            if mark not in ",}":  # Only the last brace is missing.
                named &= filled
                break
            yield from scanner.skip(SPACE + ",")
        answer.add_arguments("" if filled else "{}")
        return named

    def _named_call(self, scanner: Scanner, answer: AnswerParts, text: str | None) -> Step[bool]:
        """`text` is the name, if that came without the marker before it."""
        before, after, marked = self.before_name, self.after_name, text is None
        if text is None:
            yield from scanner.skip_all(before)
            yield from scanner.skip(SPACE)
            text, marker = yield from scanner.text_up_to([after, "{", *SPACE, *self._ends])
            if marker is None or (yield from scanner.peek([END])):
                return False
        marked &= bool((yield from scanner.peek([after])))
        name, call_id = self._untagged(scanner, text).strip(SPACE + QUOTES), ""
        if "NUMBER" in self.call and (numbered := _NUMBERED_NAME.fullmatch(name)):
            name = numbered["name"]  # The template shows the id to the model again.
            call_id = f"functions.{name}:{answer.format.earlier_calls + answer.opened}"
        if not answer.open_call(name, call_id, known=not marked):
            return False
        if after != "{":
            yield from scanner.skip_all(after)
            yield from scanner.skip_all(before + text + after)
        return (yield from self.notation.read(scanner, answer, self._ends))

    def reasoning_rule(self, rules: Rules, mode: ReasoningMode) -> str:
        if mode == "never":
            return ""
        opening, closing = self.thought
        thought = f'{rules.through(closing)} ("\\n" | "\\n\\n")?'
        return thought if mode == "begun" else f"({rules.literal(opening)} {thought})?"

    def calls_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        opening = "" if self.bare else rules.literal(self.opening)
        return f"{opening} {self._after_opening(rules, functions, parallel)}"

    def free_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        calls = self._after_opening(rules, functions, parallel)
        if not self.bare:
            return rules.text_then(self.opening, calls)
        text = rules.lexeme(rf"/\s*[^\s{{]{ANYTHING}/")
        return f"({text} | {rules.literal(self.opening)}? {calls})"

    def _after_opening(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        call = rules.any_of(
            rules.call(self.call, each.name, self.notation.rule(rules, each)) for each in functions
        )
        more = f"({rules.literal(self.separator)} {call})*" if parallel else ""
        start, end = self.brackets
        closing = "" if self.bare else self.closing
        return f"{rules.literal(start)} {call} {more} {rules.literal(end + closing)}"
