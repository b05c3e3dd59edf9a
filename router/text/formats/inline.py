"""An answer as one text: perhaps reasoning, then content with sections of calls in it."""

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field

from router.protocol.conversation import Function
from router.text.formats.base import (
    AnswerParts,
    Mark,
    OutputFormat,
    ReasoningMode,
    ToolFormat,
    fill,
)
from router.text.formats.notations import QUOTES, Notation, read_json
from router.text.rules import ANYTHING, TAG, Rules
from router.text.scanner import SPACE, Scanner, Step, discard

_NUMBERED_NAME = re.compile(r"(?:functions\.)?(?P<name>.*?)(?::\d+)?", re.DOTALL)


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
        thinking = mode == "begun"
        if mode != "never" and (yield from scanner.peek([opening])):
            thinking = bool((yield from scanner.until([opening], discard)))
        if thinking:
            yield from scanner.skip("\n")
            yield from scanner.until([closing], answer.reasoning.write)
            yield from scanner.skip("\n")
        yield from self.read_content(scanner, answer)

    def read_content(self, scanner: Scanner, answer: AnswerParts) -> Step[None]:
        openings = [self.opening] if answer.format.functions else []
        if openings and (self.bare or answer.format.calls_first):
            first = yield from scanner.peek([self.opening, "{"] if self.bare else openings)
            if first == "{":
                yield from self._section(scanner, answer)
            if first != self.opening:
                openings = []
        while not answer.over and (yield from scanner.up_to(openings, answer.content.write)):
            yield from self._section(scanner, answer)

    def _section(self, scanner: Scanner, answer: AnswerParts) -> Step[None]:
        """If no call comes of it, it was content after all."""
        start = self.before_name or "{"
        read_call = self._named_call if self.before_name else self._json_call
        earlier = answer.opened
        scanner.record = record = list[str]()  # Since the last call.
        if (yield from scanner.peek([self.opening])):
            yield from scanner.until([self.opening], discard)
        while True:
            skipped, marker = yield from scanner.text_until([start, self.closing])
            opened = answer.opened
            if marker == start and (yield from read_call(scanner, answer)):
                answer.completed += 1
            if answer.opened == earlier:
                scanner.record = None
                answer.content.write("".join(record))
                return
            nameless = marker == start and answer.opened == opened
            self._add_stray(scanner, answer, "".join(record) if nameless else skipped)
            if marker != start or answer.over:
                break
            if self.bare:  # No marker has to close the calls.
                yield from scanner.skip(SPACE + ",;")
                if not (yield from scanner.peek([start, self.closing])):
                    break
            scanner.record = record = []
        scanner.record = None
        answer.content.resume()
        yield from scanner.skip(SPACE)

    def _add_stray(self, scanner: Scanner, answer: AnswerParts, text: str) -> None:
        """Unless it is only what the format puts around a call."""
        head, tail = self.call.partition("NAME")[0], self.call.rpartition("ARGUMENTS")[2]
        start, end = self.brackets
        around = [start + head, tail + self.separator + head, tail + end + self.closing]
        squeezed = "".join(scanner.spelled(text).split())
        if not any(squeezed in "".join(each.split()) for each in around):
            answer.add_stray(text)

    def _json_call(self, scanner: Scanner, answer: AnswerParts) -> Step[bool]:
        """The rest of {"name": ..., "arguments": ...}, in either order."""
        early: list[str] = []
        named = filled = False
        while True:
            yield from scanner.skip(SPACE + ",")
            if (yield from scanner.accept("}")):
                if named and not filled:
                    answer.add_arguments("{}")
                return named
            key = yield from scanner.json_string()
            yield from scanner.skip(SPACE + ":")
            if key == "name" and not named:
                name = yield from scanner.json_string()
                named = (name in answer.format.functions or not self.bare) and answer.open_call(
                    name
                )
                if not named:
                    return False
                answer.add_arguments("".join(early))
            elif key in ("arguments", "parameters") and not filled:
                sink = answer.add_arguments if named else early.append
                filled = yield from read_json(scanner, sink)
                if not filled:
                    return False
            elif key != "type" or (yield from scanner.json_string()) is None:
                return False

    def _named_call(self, scanner: Scanner, answer: AnswerParts) -> Step[bool]:
        text, marker = yield from scanner.text_up_to([self.after_name, self.closing])
        name, call_id = text.strip().strip(QUOTES), ""
        if "NUMBER" in self.call and (numbered := _NUMBERED_NAME.fullmatch(name)):
            name = numbered["name"]  # The template shows the id to the model again.
            call_id = f"functions.{name}:{answer.format.earlier_calls + answer.opened}"
        if marker != self.after_name or not answer.open_call(name, call_id):
            return False
        yield from scanner.until([self.after_name], discard)
        function = answer.format.functions.get(name)
        schema = (function and function.parameters) or {}
        return (yield from self.notation.read(scanner, answer, schema))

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
