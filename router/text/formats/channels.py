"""An answer as a series of messages, each with a header that says whom it is for.

    <|start|>assistant HEADER <|message|> BODY END

The prompt ends with the first `<|start|>assistant`.
"""

import functools
import re
from abc import abstractmethod
from collections.abc import Iterable, Sequence
from dataclasses import dataclass

from router.protocol.conversation import Function
from router.text.formats.base import (
    AnswerParts,
    Json,
    Mark,
    OutputFormat,
    ReasoningMode,
    TextBuffer,
    ToolFormat,
    content_before_calls,
    fill,
)
from router.text.formats.inline import InlineFormat
from router.text.formats.notations import Notation
from router.text.rules import TAG, Rules
from router.text.scanner import END, SPACE, Scanner, Step

START, CHANNEL, CONSTRAIN, MESSAGE = "<|start|>", "<|channel|>", "<|constrain|>", "<|message|>"
_NEXT = f"{START}assistant"
_HEADER = re.compile(
    r"(?:\s*(?:<\|start\|>(?:assistant|\w*)"
    r"|<\|channel\|>\s*(?P<channel>analysis|commentary|final|\w*)"
    r"|<\|constrain\|>\s*[^\s<]*|(?:json|code|commentary)\b"
    r"|to(?:=(?P<recipient>[^\s<]*)|$)))*\s*"
)
_READERS = ("self", "user")
"""Any other recipient is a tool."""


@dataclass(frozen=True, kw_only=True)
class ChannelFormat(ToolFormat):
    """The first of `thought` is the reasoning's header, and the second ends any message."""

    reply: str
    """The header of the content."""
    preamble: str
    """The header of content that comes before calls."""
    calls: tuple[str, ...]
    """The forms of a call's message, with NAME and ARGUMENTS to fill in."""
    notation: Notation
    parallel: bool
    """Whether a call can be followed by another."""
    call_start: str = "{"
    """The start of a call's body, which ends a header that the model has left open."""

    @abstractmethod
    def _is_call(self, recipient: str, output_format: OutputFormat) -> bool: ...

    @abstractmethod
    def _read_call(self, answer: AnswerParts, recipient: str, body: Scanner) -> Step[None]: ...

    def _read_text(
        self, scanner: Scanner, answer: AnswerParts, part: TextBuffer, ends: list[str]
    ) -> Step[None]:
        yield from scanner.up_to(ends, part.write)

    def tags(self, output_format: OutputFormat) -> list[str]:
        forms = "".join([START, *self.thought, *self.calls, *self.end_tokens])
        return TAG.findall(forms) + self.notation.tags()

    def write(self, calls: Iterable[tuple[str, str]], mark: Mark = str) -> str:
        form, separator = mark(self.calls[0]), mark(self.thought[1] + _NEXT)
        return separator.join(fill(form, name, 0, arguments) for name, arguments in calls)

    def read(self, scanner: Scanner, answer: AnswerParts) -> Step[None]:
        ends = [self.thought[1], *self.end_tokens]
        starts = [tag for tag in (START, CHANNEL) if tag in self.tags(answer.format)]
        while not answer.over and (yield from scanner.next_character()):
            if (yield from scanner.peek([*starts, MESSAGE, "to=", "commentary to="])):
                yield from self._message(scanner, answer, ends, starts)
            else:  # The model has left out the header.
                if scanner.unread.strip(SPACE):
                    answer.content.resume()
                yield from self._read_text(scanner, answer, answer.content, [*ends, *starts])
            yield from scanner.accept(ends)

    def _message(
        self, scanner: Scanner, answer: AnswerParts, ends: list[str], starts: list[str]
    ) -> Step[None]:
        text, marker = yield from scanner.text_up_to([MESSAGE, self.call_start, *ends])
        has_body = marker in (MESSAGE, self.call_start)
        yield from scanner.skip_all(MESSAGE)
        text = scanner.spelled(text)
        header = _HEADER.match(text)
        assert header is not None, "all of a header is optional"
        recipient, stray = header["recipient"] or "", text[header.end() :]
        for tag in scanner.codes:
            stray = stray.replace(tag, "")
        if has_body and self._is_call(recipient, answer.format):
            answer.add_stray(stray)
            read = functools.partial(self._read_call, answer, recipient)
            yield from scanner.within([*ends, *starts], read)
            return
        thinks = header["channel"] == "analysis" or recipient == "self"
        part = answer.reasoning if thinks and answer.format.reasoning != "never" else answer.content
        if not any(reader.startswith(recipient) for reader in _READERS):
            stray = f"to={recipient} {stray}"  # A call that is cut short, or of no known tool.
        if stray or has_body:
            part.resume()
            part.write(stray)
        if has_body:
            yield from self._read_text(scanner, answer, part, [*ends, *starts])

    def reasoning_rule(self, rules: Rules, mode: ReasoningMode) -> str:
        return "" if mode == "never" else self._optional(rules, self.thought[0])

    def content_rule(self, rules: Rules, content: str) -> str:
        return f"{rules.literal(self.reply)} {content}"

    def calls_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        arguments = {each.name: self.notation.rule(rules, each) for each in functions}
        call = rules.any_of(
            rules.call(form, name, rule) for name, rule in arguments.items() for form in self.calls
        )
        more = f"({rules.literal(self.thought[1] + _NEXT)} {call})*"
        return f"{call} {more}" if parallel and self.parallel else call

    def free_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        reply = self.content_rule(rules, rules.without(self.thought[1]))
        calls = self.calls_rule(rules, functions, parallel)
        return f"({reply} | {self._optional(rules, self.preamble)} {calls})"

    def _optional(self, rules: Rules, header: str) -> str:
        """A message of free text, which another follows."""
        return f"({rules.literal(header)} {rules.through(self.thought[1])} {rules.literal(_NEXT)})?"


@dataclass(frozen=True, kw_only=True)
class HarmonyFormat(ChannelFormat):
    """gpt-oss's. A call's header has the name, and its body is JSON."""

    def _is_call(self, recipient: str, output_format: OutputFormat) -> bool:
        functions = output_format.functions
        return bool(functions) and (recipient.startswith("functions.") or recipient in functions)

    def _read_call(self, answer: AnswerParts, recipient: str, body: Scanner) -> Step[None]:
        body.record = record = list[str]()
        completed, name = answer.completed, recipient.removeprefix("functions.")
        whole = answer.open_call(name) and (yield from self.notation.read(body, answer, [END]))
        sent = answer.end_call(whole, body.cut)
        if answer.completed > completed:
            if answer.over:
                return
            yield from body.skip_all("}")
        rest, _ = yield from body.text_up_to([])
        answer.add_stray(rest if sent else f"to={recipient} {''.join(record)}")

    def arrange(self, turns: list[Json], mark: Mark) -> list[Json]:
        return [self._with_preamble(turn, mark) for turn in turns]

    def _with_preamble(self, turn: Json, mark: Mark) -> Json:
        """The template has one place for the text before a call, so two messages share it."""
        if not (turn.get("tool_calls") and turn.get("thinking") and turn["content"]):
            return turn
        between = mark(self.thought[1] + _NEXT + self.preamble)
        return turn | {"thinking": turn["thinking"] + between + turn["content"], "content": ""}


@dataclass(frozen=True, kw_only=True)
class AtemFormat(ChannelFormat):
    """Muse Glimmer's. A call's body is a section of calls, which has the name again."""

    body: InlineFormat

    def _is_call(self, recipient: str, output_format: OutputFormat) -> bool:
        return bool(output_format.functions) and recipient not in ("", *_READERS)

    def _read_call(self, answer: AnswerParts, recipient: str, body: Scanner) -> Step[None]:
        answer.content.resume()
        yield from self.body.read_content(body, answer)

    def _read_text(
        self, scanner: Scanner, answer: AnswerParts, part: TextBuffer, ends: list[str]
    ) -> Step[None]:
        """A call has its name with it, so it is recovered from under another header."""
        if part is answer.reasoning:
            yield from self.body.read_reasoning(scanner, answer, ends)
        else:
            yield from scanner.within(
                ends, lambda body: self.body.read_misplaced(body, answer, part)
            )

    def arrange(self, turns: list[Json], mark: Mark) -> list[Json]:
        """The template would drop the content of a turn that has calls."""
        return content_before_calls(turns, end_turn=False)
