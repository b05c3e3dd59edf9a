"""What a format is, and what it reads an answer into."""

import re
from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from router.protocol.conversation import EFFORTS, Effort, Function
from router.protocol.request import CallDelta
from router.protocol.schema import check_object
from router.text.formats.loose_json import escaped
from router.text.rules import PLACEHOLDER, Rules
from router.text.scanner import SPACE, Scanner, Step

Json = dict[str, Any]
Mark = Callable[[str], str]
"""Makes control tokens of those that Baton's own text spells. Never give it a client's."""
ReasoningMode = Literal["never", "maybe", "begun"]
"""It has begun where the chat template opened it."""

THINK, END_THINK = "<think>", "</think>"
HELD_CHARS = 1000
"""A call is held back while its arguments are no longer, so that it can still become text."""
_NAME = re.compile(r"[\w.:/-]{1,128}")


@dataclass(frozen=True, kw_only=True)
class ToolFormat(ABC):
    """How a family of models lays out an answer. This serves to read, force and write one."""

    template_markers: tuple[str, ...]
    """A chat template that has all of these uses this format."""
    thought: tuple[str, str] = (THINK, END_THINK)
    """What stands before and after the reasoning."""
    end_tokens: tuple[str, ...] = ()
    """These end an answer, even if the checkpoint doesn't say so."""
    efforts: tuple[Effort, ...] = EFFORTS
    """The reasoning efforts that the model knows."""

    @abstractmethod
    def tags(self, output_format: "OutputFormat") -> list[str]:
        """Those that `read` needs to see. With none, the answer is all content."""

    def model_tags(self) -> set[str]:
        """Those that stay tokens in the content of an answer that is sent back."""
        return set()

    @abstractmethod
    def read(self, scanner: Scanner, answer: "AnswerParts") -> Step[None]: ...

    @abstractmethod
    def reasoning_rule(self, rules: Rules, mode: ReasoningMode) -> str:
        """What may come before the content or the calls."""

    def content_rule(self, rules: Rules, content: str) -> str:
        return content

    @abstractmethod
    def calls_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        """Calls that fit their schemas."""

    @abstractmethod
    def free_rule(self, rules: Rules, functions: Sequence[Function], parallel: bool) -> str:
        """Anything, except that a call must fit its schema."""

    @abstractmethod
    def write(self, calls: Iterable[tuple[str, str]], mark: Mark = str) -> str:
        """Names and JSON arguments as the model's text, for a template that takes no calls."""

    def arrange(self, turns: list[Json], mark: Mark) -> list[Json]:
        """OpenAI's turns, as this family's template needs them."""
        return turns


@dataclass(frozen=True, slots=True)
class OutputFormat:
    """What the answer to one prompt can hold."""

    reasoning: ReasoningMode
    tool_format: ToolFormat
    functions: Mapping[str, Function]
    parallel_calls: bool = True
    calls_first: bool = False
    """A grammar shapes the answer, so a marker later in the content is part of that content."""
    earlier_calls: int = 0


class TextBuffer:
    """Holds back white space, which is dropped if a marker follows."""

    def __init__(self, plain: Callable[[str], str]) -> None:
        self.held: list[str] = []
        self.length = 0
        self._plain = plain
        self._ready: list[str] = []

    def write(self, text: str) -> None:
        text = self._plain(text)
        if words := text.rstrip(SPACE):
            self._ready += [*self.held, words]
            self.held = []
            self.length += len(words)
        self.held.append(text[len(words) :])

    def resume(self) -> None:
        """If more text follows, one line break stands for what came between."""
        self.held = ["\n"] if self.length else []

    @property
    def unread_chars(self) -> int:
        return sum(map(len, self._ready))

    def read(self) -> str:
        text, self._ready = "".join(self._ready), []
        return text


class AnswerParts:
    """What has been read of an answer and not yet sent. Its text has no special tokens."""

    def __init__(
        self,
        output_format: OutputFormat,
        id_stem: str,
        codes: Mapping[str, str],
        trial: bool = False,
    ) -> None:
        """A `trial` takes calls from where no grammar holds, so it takes no strict tool's."""
        self.format = output_format
        self.reasoning, self.content = TextBuffer(self._plain), TextBuffer(self._plain)
        self.opened = self.completed = 0
        """The calls that the client gets, and how many of those are whole."""
        self.schema: Json = {}
        """The open call's."""
        self.forced = False
        """A grammar shapes the open call."""
        self._id_stem, self._trial = id_stem, trial
        self._no_codes = dict.fromkeys(map(ord, codes.values()))
        self._spellings = {ord(code): escaped(tag) for tag, code in codes.items()}
        self._calls: list[CallDelta] = []
        self._open: CallDelta | None = None
        self._arguments: list[str] = []
        self._chars = self._sent_pieces = 0

    @property
    def over(self) -> bool:
        """It has the one call that it may have."""
        return self.completed > 0 and not self.format.parallel_calls

    def open_call(self, name: str | None, call_id: str = "", known: bool = False) -> bool:
        """False if there can be no such call. With `known`, it must be one of the tools'."""
        function = self.format.functions.get(name or "")
        if not (name and _NAME.fullmatch(name)) or (self.opened and not self.format.parallel_calls):
            return False
        if (known and not function) or (self._trial and (not function or function.strict)):
            return False
        self.schema = (function and function.parameters) or {}
        self.forced = self.format.calls_first or bool(function and function.strict)
        self._open = CallDelta(self.opened, call_id or f"call_{self._id_stem}_{self.opened}", name)
        self._arguments, self._chars, self._sent_pieces = [], 0, 0
        return True

    def add_arguments(self, text: str) -> None:
        self._arguments.append(text.translate(self._spellings))
        self._chars += len(text)

    def end_call(self, whole: bool, cut: bool) -> bool:
        """Whether the client gets it as a call, whole or not. If not, its text is content."""
        if self._open is None:
            return False
        if whole and not self.forced:
            try:
                check_object("".join(self._arguments))
            except ValueError:
                whole = False
        self.completed += whole
        sent = self._send(whole or cut)
        self._open = None
        return sent

    def read_calls(self) -> list[CallDelta]:
        self._send(False)
        calls, self._calls = self._calls, []
        return calls

    def add_stray(self, text: str) -> None:
        """Text among the calls that is no part of one is content."""
        if text := self._plain(text).strip(SPACE):
            self.content.resume()
            self.content.write(text)

    def _send(self, now: bool) -> bool:
        """What is new of the open call, unless that is still held back."""
        if (call := self._open) is None or not (now or self.forced or self._chars > HELD_CHARS):
            return False
        call.arguments = "".join(self._arguments[self._sent_pieces :])
        call.text_before = self.content.unread_chars
        if call.name or call.arguments:
            self._calls.append(call)
        self._open, self._sent_pieces = CallDelta(call.index), len(self._arguments)
        self.opened = call.index + 1
        return True

    def _plain(self, text: str) -> str:
        return text.translate(self._no_codes) if self._no_codes else text


def fill(form: str, name: str, number: int, arguments: str) -> str:
    values = {"NAME": name, "NUMBER": str(number), "ARGUMENTS": arguments}
    return "".join(values.get(part, part) for part in PLACEHOLDER.split(form))


def content_before_calls(turns: list[Json], **fields: object) -> list[Json]:
    """A turn that has both becomes two. The first has the reasoning, and these fields."""
    arranged = []
    for turn in turns:
        if turn.get("tool_calls") and turn["content"].strip():
            said = {key: value for key, value in turn.items() if key != "tool_calls"}
            called = {"role": "assistant", "content": "", "tool_calls": turn["tool_calls"]}
            arranged += [said | fields, called]
        else:
            arranged.append(turn)
    return arranged
