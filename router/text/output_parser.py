"""An answer's text, split as it streams into reasoning, content and tool calls."""

import json
import re
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any, Literal

from router.protocol.conversation import Function
from router.protocol.request import CallDelta, Delta
from router.text.scanner import SPACE, Scanner, Sink, Step, discard
from router.text.tool_formats import END_THINK, THINK, ToolFormat

ReasoningMode = Literal["never", "maybe", "begun"]
"""It has begun where the chat template opened it."""

_NUMBERED_NAME = re.compile(r"(?:functions\.)?(?P<name>.*?)(?::\d+)?", re.DOTALL)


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


class _TextBuffer:
    """Holds back white space, which is dropped if a marker follows."""

    def __init__(self) -> None:
        self.ready = self.held = ""
        self.begun = False

    def write(self, text: str) -> None:
        if words := text.rstrip(SPACE):
            self.ready += self.held + words
            self.held = text[len(words) :]
            self.begun = True
        else:
            self.held += text

    def read(self) -> str:
        text, self.ready = self.ready, ""
        return text


class OutputParser:
    def __init__(self, output_format: OutputFormat, id_stem: str) -> None:
        self.tags = [] if output_format.reasoning == "never" else [THINK, END_THINK]
        if output_format.functions:
            self.tags += output_format.tool_format.tags()
        self._format, self._tool_format = output_format, output_format.tool_format
        self._id_stem = id_stem
        self._scanner = Scanner()
        self._reasoning, self._content = _TextBuffer(), _TextBuffer()
        self._calls: list[CallDelta] = []
        self._opened = self._completed = 0
        self._steps = self._answer()
        self.ends_at_call = bool(output_format.functions) and not output_format.parallel_calls

    def feed(self, text: str) -> bool:
        """Read ahead of `parse`. Returns whether a call is whole."""
        self._scanner.unread += text
        next(self._steps, None)
        return self._completed > 0

    def parse(self, delta: Delta, by_end_token: bool) -> None:
        """Move the delta's text to where it belongs."""
        self._scanner.ended = delta.finish_reason is not None
        self.feed(delta.text)
        delta.reasoning, delta.text = self._reasoning.read(), self._content.read()
        delta.calls, self._calls = self._calls, []
        for call in delta.calls:  # A JSON escape can spell half a character.
            call.id = call.id.encode(errors="replace").decode()
            call.name = call.name.encode(errors="replace").decode()
            call.arguments = call.arguments.encode(errors="replace").decode()
        if delta.finish_reason and not self._opened:
            delta.text += self._content.held
        if by_end_token and self._completed == self._opened > 0:
            delta.finish_reason = "tool_calls"

    def _answer(self) -> Step[None]:
        scanner, output_format, tool_format = self._scanner, self._format, self._tool_format
        thinking = output_format.reasoning == "begun"
        if output_format.reasoning != "never" and (yield from scanner.peek([THINK])):
            thinking = bool((yield from scanner.until([THINK], discard)))
        if thinking:
            yield from scanner.skip("\n")
            yield from scanner.until([END_THINK], self._reasoning.write)
            yield from scanner.skip("\n")
        openings = [tool_format.opening] if output_format.functions else []
        if openings and (tool_format.bare or output_format.calls_first):
            starts = [tool_format.opening, "{"] if tool_format.bare else openings
            first = yield from scanner.peek(starts)
            if first == "{":
                yield from self._section("")
            if first != tool_format.opening:
                openings = []
        while opening := (yield from scanner.until(openings, self._content.write)):
            yield from self._section(opening)

    def _section(self, opening: str) -> Step[None]:
        """If no call comes of it, it was content after all."""
        scanner, tool_format = self._scanner, self._tool_format
        start = tool_format.before_name or "{"
        read_call = self._delimited_call if tool_format.before_name else self._json_call
        scanner.record = [opening]
        while (yield from scanner.until([start, tool_format.closing], discard)) == start:
            if self._opened and not self._format.parallel_calls:
                scanner.record = None
                yield from scanner.until([], discard)
            elif (yield from read_call()):
                self._completed += 1
                if self.ends_at_call:  # The token that ends it may have more text.
                    yield from scanner.until([], discard)
                if tool_format.bare:  # No marker has to close the calls.
                    yield from scanner.skip(SPACE + ",;")
                    if not (yield from scanner.peek([start, tool_format.closing])):
                        break
            elif scanner.record is not None:
                break
        if scanner.record is not None:
            self._content.write("".join(scanner.record))
        else:  # If text follows, one line break stands for the calls.
            self._content.held = "\n" if self._content.begun else ""
            yield from scanner.skip(SPACE)
        scanner.record = None

    def _json_call(self) -> Step[bool]:
        """The rest of {"name": ..., "arguments": ...}, in either order."""
        scanner = self._scanner
        early: list[str] = []
        named = filled = False
        while True:
            yield from scanner.skip(SPACE + ",")
            if (yield from scanner.accept("}")):
                if named and not filled:
                    self._add("{}")
                return named
            key = yield from scanner.json_string()
            yield from scanner.skip(SPACE + ":")
            if key == "name" and not named:
                named = self._open((yield from scanner.json_string()))
                if not named:
                    return False
                self._add("".join(early))
            elif key in ("arguments", "parameters") and not filled:
                filled = yield from self._json(self._add if named else early.append)
                if not filled:
                    return False
            elif key != "type" or (yield from scanner.json_string()) is None:
                return False

    def _json(self, sink: Sink) -> Step[bool]:
        if (yield from self._scanner.peek(["{"])):
            yield from self._scanner.skip(SPACE)
            return (yield from self._scanner.json_value(sink))
        text = yield from self._scanner.json_string()  # Some models quote the object.
        sink(text or "")
        return bool(text)

    def _delimited_call(self) -> Step[bool]:
        text = yield from self._scanner.text_before([self._tool_format.after_name])
        name = (text or "").strip()
        if "NUMBER" in self._tool_format.call and (numbered := _NUMBERED_NAME.fullmatch(name)):
            name = numbered["name"]
        if not self._open(name):
            return False
        if (yield from self._scanner.peek(["<parameter=", "</function>"])):
            return (yield from self._tagged_arguments(self._format.functions.get(name)))
        return (yield from self._json(self._add))

    def _tagged_arguments(self, function: Function | None) -> Step[bool]:
        """<parameter=KEY>VALUE</parameter>, where only the schema tells 5 from "5"."""
        scanner = self._scanner
        comma = ""
        ends = ["\n</parameter>", "</parameter>"]
        self._add("{")
        while tag := (yield from scanner.until(["<parameter=", "</function>"], discard)):
            if tag == "</function>":
                self._add("}")
                return True
            key = yield from scanner.text_before([">"])
            if key is None:
                break
            self._add(f"{comma}{_dump(key)}: ")
            comma = ", "
            types = _types(function, key)
            yield from scanner.accept("\n")
            if types == {"string"}:
                self._add('"')
                if (yield from scanner.until(ends, lambda text: self._add(_dump(text)[1:-1]))):
                    self._add('"')
            else:
                value = yield from scanner.text_before(ends)
                if value is not None:
                    self._add(_typed(value, types))
        return False

    def _open(self, name: str | None) -> bool:
        if not name or (self._tool_format.bare and name not in self._format.functions):
            return False
        call_id = f"call_{self._id_stem}_{self._opened}"
        if "NUMBER" in self._tool_format.call:  # The template shows the id to the model again.
            call_id = f"functions.{name}:{self._format.earlier_calls + self._opened}"
        self._calls.append(CallDelta(self._opened, call_id, name))
        self._opened += 1
        self._scanner.record = None
        return True

    def _add(self, arguments: str) -> None:
        if self._calls:
            self._calls[-1].arguments += arguments
        elif arguments:
            self._calls.append(CallDelta(self._opened - 1, arguments=arguments))


def _dump(value: object) -> str:
    return json.dumps(value, ensure_ascii=False, allow_nan=False)


def _types(function: Function | None, key: str) -> set[str]:
    """The JSON types that the schema names for a parameter."""

    def named(schema: Any) -> set[str]:
        match schema:
            case {"type": str(name)}:
                return {name}
            case {"type": list(names)}:
                return set(map(str, names))
            case {"anyOf": list(options)} | {"oneOf": list(options)}:
                return set().union(*map(named, options))
            case {"enum": list(values)} if all(isinstance(value, str) for value in values):
                return {"string"}
        return set()

    match function and function.parameters:
        case {"properties": dict(properties)}:
            return named(properties.get(key))
    return set()


def _typed(text: str, types: set[str]) -> str:
    # Templates print earlier calls' values as Python does, and models follow them.
    literal = {"True": "true", "False": "false", "None": "null"}.get(text.strip(), text)
    if types == {"string", "null"} and literal != "null":
        return _dump(text)
    try:
        return _dump(json.loads(literal))
    except (ValueError, RecursionError):
        return _dump(text)
