"""A conversation's messages, as the turns that one chat template can take and will show."""

import contextlib
import hashlib
import itertools
import json
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

import pydantic_core

from router.protocol.conversation import Message, PastCall, Tool
from router.protocol.schema import check_object
from router.text.formats.base import Json, Mark, ToolFormat, content_before_calls

CallStyle = Literal["object", "string", "content"]
"""How a template takes earlier calls' arguments. One that takes none gets them in the content."""

_BLANK_FUNCTION = {"description": "", "parameters": {"type": "object", "properties": {}}}


@dataclass(frozen=True, slots=True, kw_only=True)
class Adaptations:
    """What a template needs. With none, it gets OpenAI's messages as they are."""

    call_style: CallStyle = "object"
    null_content: bool = False
    """It shows calls only in a turn whose content is null."""
    content_apart: bool = False
    """It drops the content of a turn that has calls."""
    one_call: bool = False
    """It shows one call in a turn."""
    short_ids: bool = False
    """A call's id must be nine letters or digits."""
    object_arguments: bool = False
    """It can't show arguments that aren't a JSON object."""
    tools_in_system: bool = False
    """It leaves out tools."""
    documents_in_system: bool = False
    """It leaves out documents."""
    whole_tools: bool = False
    """It fails on a tool that has no description or no parameters."""
    one_system: bool = False
    """It refuses, drops or moves a system message that isn't the first message."""
    no_system: bool = False
    alternating: bool = False
    """It refuses two turns in a row from the user, or from the assistant."""


class TemplateInputs(NamedTuple):
    turns: list[Json]
    tools: list[Json]
    documents: list[Json]


@dataclass(frozen=True, slots=True)
class History:
    needs: Adaptations
    tool_format: ToolFormat
    mark: Mark

    def arrange(
        self,
        messages: Sequence[Message],
        tools: Sequence[Tool],
        documents: Sequence[Mapping[str, Any]],
    ) -> TemplateInputs:
        needs = self.needs
        turns = list(map(self._turn, messages))
        shown = [tool.model_dump(exclude_none=True) for tool in tools]
        if shown and needs.tools_in_system:
            turns, shown = _with_note(turns, self._describe(shown)), []
        if documents and needs.documents_in_system:
            listing = "\n".join(json.dumps(each, ensure_ascii=False) for each in documents)
            turns, documents = _with_note(turns, f"You can use these documents:\n{listing}"), []
        if needs.whole_tools:
            shown = [tool | {"function": _BLANK_FUNCTION | tool["function"]} for tool in shown]
        if needs.one_system:
            turns = _with_one_system(turns)
        if needs.no_system:
            turns = list(map(_system_as_user, turns))
        if needs.alternating:
            turns = _alternating(turns)
        if needs.call_style != "content":
            turns = self._arrange_calls(turns)
        return TemplateInputs(turns, shown, list(map(dict, documents)))

    def _arrange_calls(self, turns: list[Json]) -> list[Json]:
        turns = self.tool_format.arrange(turns, self.mark)
        if self.needs.content_apart or self.needs.null_content:
            turns = content_before_calls(turns)
        if self.needs.one_call:
            turns = _with_one_call(turns)
        if self.needs.null_content:
            turns = [turn | {"content": None} if "tool_calls" in turn else turn for turn in turns]
        return turns

    def _turn(self, message: Message) -> Json:
        in_content = self.needs.call_style == "content"
        # "developer" is OpenAI's newer name, which few templates know.
        role = "system" if message.role == "developer" else message.role
        turn: Json = {"role": role, "content": message.content or ""}
        if message.name is not None:
            turn["name"] = message.name
        if reasoning := message.reasoning or message.reasoning_content:
            turn["reasoning"] = turn["reasoning_content"] = turn["thinking"] = reasoning
        if role == "tool" and in_content:
            opening, closing = map(self.mark, ["<tool_response>\n", "\n</tool_response>"])
            return {"role": "user", "content": opening + turn["content"] + closing}
        if message.tool_call_id is not None:
            turn["tool_call_id"] = self._id(message.tool_call_id)
        if message.tool_calls and in_content:
            functions = [call.function for call in message.tool_calls]
            calls = [(function.name, function.arguments or "{}") for function in functions]
            turn["content"] += self.tool_format.write(calls, self.mark)
        elif message.tool_calls:
            turn["tool_calls"] = list(map(self._call, message.tool_calls))
        return turn

    def _call(self, call: PastCall) -> Json:
        text = call.function.arguments or "{}"
        arguments: str | Json = text
        if self.needs.call_style == "object":
            try:
                arguments = check_object(text)
            except ValueError:
                arguments = _nearest_object(text) if self.needs.object_arguments else text
        function = {"name": call.function.name, "arguments": arguments}
        return {"id": self._id(call.id), "type": "function", "function": function}

    def _id(self, given: str) -> str:
        if not self.needs.short_ids or (len(given) == 9 and given.isalnum()):
            return given
        return hashlib.sha256(given.encode()).hexdigest()[:9]

    def _describe(self, tools: list[Json]) -> str:
        listing = "\n".join(json.dumps(tool["function"], ensure_ascii=False) for tool in tools)
        example = self.tool_format.write([("tool_name", '{"parameter": "value"}')], self.mark)
        return f"You can call these tools:\n{listing}\n\nTo call one, write:\n{example}"


def _with_note(turns: list[Json], text: str) -> list[Json]:
    """At the end of the system message."""
    if turns and turns[0]["role"] == "system":
        return [turns[0] | {"content": f"{turns[0]['content']}\n\n{text}"}, *turns[1:]]
    return [{"role": "system", "content": text}, *turns]


def _nearest_object(text: str) -> Json:
    """Arguments that were cut short, as far as they got. Any other text is kept as one value."""
    with contextlib.suppress(ValueError):
        value = pydantic_core.from_json(text, allow_partial="trailing-strings")
        return check_object({} if value in (None, []) else value)
    return {"arguments": text} if text.strip() else {}


def _with_one_system(turns: list[Json]) -> list[Json]:
    """Those at the start are joined. A later one stays in its place, as the user's."""
    leading = list(itertools.takewhile(lambda turn: turn["role"] == "system", turns))
    rest = list(map(_system_as_user, turns[len(leading) :]))
    return [_joined(leading), *rest] if leading else rest


def _system_as_user(turn: Json) -> Json:
    return turn | {"role": "user"} if turn["role"] == "system" else turn


def _alternating(turns: list[Json]) -> list[Json]:
    runs: list[list[Json]] = []
    for turn in turns:
        last = runs[-1][-1] if runs else {}
        if last.get("role") == turn["role"] != "tool" and "tool_calls" not in last:
            runs[-1].append(turn)
        else:
            runs.append([turn])
    return list(map(_joined, runs))


def _joined(turns: Sequence[Json]) -> Json:
    content = "\n\n".join(turn["content"] for turn in turns)
    return turns[0] | turns[-1] | {"content": content}


def _with_one_call(turns: list[Json]) -> list[Json]:
    """Each call gets a turn, and its result follows it."""
    groups: list[tuple[Json, list[Json]]] = []
    for turn in turns:
        if groups and turn["role"] == "tool":
            groups[-1][1].append(turn)
        else:
            groups.append((turn, []))
    return [each for turn, results in groups for each in _call_by_call(turn, results)]


def _call_by_call(turn: Json, results: list[Json]) -> Iterator[Json]:
    calls = dict(enumerate(turn.get("tool_calls", ())))
    if not calls:
        yield turn
    places = {call["id"]: place for place, call in reversed(calls.items())}
    for result in [*results, *[{}] * (len(calls) - len(results))]:
        if calls:
            place = places.get(result.get("tool_call_id"))
            yield turn | {"tool_calls": [calls.pop(place if place in calls else next(iter(calls)))]}
            turn = {"role": "assistant", "content": ""}
        if result:
            yield result
