"""What a format is, and what it reads an answer into."""

from abc import ABC, abstractmethod
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal

from router.protocol.conversation import EFFORTS, Effort, Function
from router.protocol.request import CallDelta
from router.text.rules import PLACEHOLDER, Rules
from router.text.scanner import SPACE, Scanner, Step

Json = dict[str, Any]
Mark = Callable[[str], str]
"""Makes control tokens of those that Baton's own text spells. Never give it a client's."""
ReasoningMode = Literal["never", "maybe", "begun"]
"""It has begun where the chat template opened it."""

THINK, END_THINK = "<think>", "</think>"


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
    """A marker later in the content is part of that content, which a grammar constrains."""
    earlier_calls: int = 0


class TextBuffer:
    """Holds back white space, which is dropped if a marker follows."""

    def __init__(self, plain: Callable[[str], str]) -> None:
        self.held = ""
        self.length = 0
        self._plain = plain
        self._ready = ""
        self._begun = False

    def write(self, text: str) -> None:
        text = self._plain(text)
        if words := text.rstrip(SPACE):
            self._ready += self.held + words
            self.held = text[len(words) :]
            self.length += len(words)
            self._begun = True
        else:
            self.held += text

    def resume(self) -> None:
        """If more text follows, one line break stands for what came between."""
        self.held = "\n" if self._begun else ""

    def read(self) -> str:
        text, self._ready = self._ready, ""
        return text


class AnswerParts:
    """What has been read of an answer and not yet sent. Special tokens are left out of it."""

    def __init__(self, output_format: OutputFormat, id_stem: str, codes: Iterable[str]) -> None:
        self.format = output_format
        self.reasoning, self.content = TextBuffer(self._plain), TextBuffer(self._plain)
        self.calls: list[CallDelta] = []
        self.opened = self.completed = 0
        self._id_stem = id_stem
        self._no_codes = dict.fromkeys(map(ord, codes))

    @property
    def over(self) -> bool:
        """It has the one call that it may have."""
        return self.completed > 0 and not self.format.parallel_calls

    def open_call(self, name: str | None, call_id: str = "") -> bool:
        """False if there can be no such call."""
        name = self._plain(name or "")
        if not name or (self.opened and not self.format.parallel_calls):
            return False
        call_id = self._plain(call_id) or f"call_{self._id_stem}_{self.opened}"
        self.calls.append(CallDelta(self.opened, call_id, name))
        self.opened += 1
        return True

    def add_arguments(self, text: str) -> None:
        text = self._plain(text)
        if self.calls:
            self.calls[-1].arguments += text
        elif text:
            self.calls.append(CallDelta(self.opened - 1, arguments=text))

    def add_stray(self, text: str) -> None:
        """Text among the calls that is no part of one is content."""
        if text := self._plain(text).strip(SPACE):
            self.content.resume()
            self.content.write(text)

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
