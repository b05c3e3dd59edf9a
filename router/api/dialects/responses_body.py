"""A request to OpenAI's Responses API. Nothing is stored, so it holds the whole conversation."""

from collections.abc import Iterator
from functools import cached_property
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from router.api.dialects.base import Json
from router.api.dialects.parts import (
    BY_TYPE,
    FAIL_FAST,
    AgentBody,
    Callers,
    Ignored,
    OrString,
    Part,
    Turns,
    refused,
    text_as,
    types,
)
from router.protocol.conversation import MAX_MESSAGES, MAX_TOOLS, Effort, ToolName
from router.protocol.errors import InvalidRequest
from router.protocol.request import Constraint, GenerationRequest, TokenCount
from router.protocol.schema import JsonObject, Schema, Text

_STATELESS = "Baton stores nothing, so send the whole conversation in input, with store false"
_NOT_HOSTED = "Baton runs no hosted tools, and a model calls only functions"
_NO_LOGPROBS = "log-probabilities are in /v1/chat/completions"

_Stored = Annotated[Any, refused(_STATELESS)]


class _TextPart(Part):
    type: Literal["input_text", "output_text", "text", "reasoning_text", "summary_text"]
    text: Text


class _RefusalPart(Part):
    type: Literal["refusal"]
    text: Text = Field(alias="refusal")


_PART_TYPES = ("input_text", "output_text", "text", "reasoning_text", "summary_text", "refusal")
_Parts = Annotated[
    list[Annotated[_TextPart | _RefusalPart, BY_TYPE, types(*_PART_TYPES)]],
    FAIL_FAST,
    text_as("input_text"),
]


class _MessageItem(Part):
    type: Literal["message"] = "message"
    role: Literal["system", "developer", "user", "assistant"]
    content: _Parts
    tool_calls: Annotated[Any, refused("send each call as a function_call item")] = None


class _ReasoningItem(Part):
    type: Literal["reasoning"]
    content: _Parts = Field(default_factory=list)
    summary: _Parts = Field(default_factory=list)


class _CallItem(Part):
    type: Literal["function_call"]
    call_id: Text
    namespace: Text = ""
    name: Text
    arguments: Text = ""


class _OutputItem(Part):
    type: Literal["function_call_output"]
    call_id: Text | None = None
    output: _Parts


_Item = Annotated[
    _MessageItem | _ReasoningItem | _CallItem | _OutputItem,
    BY_TYPE,
    types(
        *("message", "reasoning", "function_call", "function_call_output"),
        default="message",
        others=f"{_STATELESS}; it runs no hosted tools",
    ),
]


class _FunctionTool(Part):
    type: Literal["function"]
    name: ToolName
    description: Text | None = None
    parameters: JsonObject = None
    input_schema: Annotated[Any, refused("here it is called parameters")] = Field(
        None, exclude=True
    )
    strict: bool = False
    defer_loading: Annotated[bool, refused("there is no tool search to load it")] = False
    allowed_callers: Callers = Field(["direct"], exclude=True)


class _Namespace(Part):
    type: Literal["namespace"]
    name: ToolName
    description: Text = ""
    tools: list[Annotated[_FunctionTool, types("function", others=_NOT_HOSTED)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


_Tool = Annotated[
    _FunctionTool | _Namespace, BY_TYPE, types("function", "namespace", others=_NOT_HOSTED)
]


class _Named(Part):
    type: Literal["function", "namespace"]
    name: Text
    namespace: Text = ""


class _Allowed(Part):
    type: Literal["allowed_tools"]
    mode: Literal["auto", "required", "none"] = "auto"
    tools: list[Annotated[_Named, types("function", "namespace", others=_NOT_HOSTED)]] = Field(
        max_length=MAX_TOOLS, fail_fast=True
    )


class _Mode(Part):
    type: Literal["auto", "required", "none"]


_Choice = Annotated[
    _Mode | _Named | _Allowed,
    BY_TYPE,
    types("auto", "required", "none", "function", "allowed_tools", others=_NOT_HOSTED),
    OrString(lambda mode: {"type": mode}),
]


class _Format(Schema):
    type: Literal["text", "json_object", "json_schema"] = "text"
    definition: JsonObject = Field(None, alias="schema")
    name: Text = ""
    description: Ignored = None
    strict: Ignored = None

    def constraint(self) -> Constraint | None:
        if (self.type == "json_schema") != (self.definition is not None):
            raise InvalidRequest("text.format", "schema goes with the type json_schema")
        schema = {"type": "object"} if self.definition is None else self.definition
        return None if self.type == "text" else Constraint("text.format", "json", schema)


class _TextOptions(Schema):
    format: _Format = _Format.parse({})
    verbosity: Literal["low", "medium", "high"] | None = None


class _ReasoningOptions(Schema):
    effort: Effort | None = None
    context: Literal["auto", "current_turn", "all_turns"] = "auto"
    mode: Literal["standard"] = "standard"
    summary: Ignored = None
    generate_summary: Ignored = None


class _CacheOptions(Part):
    prewarm: Annotated[bool, refused("ask for one output token instead")] = False


def _check_include(names: list[str]) -> list[str]:
    """The others ask for more of items that Baton never returns."""
    if "message.output_text.logprobs" in names:
        raise ValueError(f"message.output_text.logprobs isn't supported: {_NO_LOGPROBS}")
    return names


class ResponsesBody(AgentBody):
    input: Annotated[
        list[_Item],
        Field(max_length=MAX_MESSAGES, fail_fast=True),
        OrString(lambda text: [{"role": "user", "content": text}]),
    ] = Field(default_factory=list)
    instructions: Text | None = None
    max_tokens: TokenCount | None = Field(None, alias="max_output_tokens", ge=1)
    tools: list[_Tool] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _Choice = _Mode(type="auto")
    parallel_tool_calls: bool = True
    text: _TextOptions = _TextOptions()
    reasoning: _ReasoningOptions = _ReasoningOptions()
    include: Annotated[list[str], FAIL_FAST, AfterValidator(_check_include)] = Field([])
    truncation: Literal["auto", "disabled"] = "disabled"
    """With either, an input that doesn't fit is refused."""
    prompt_cache_options: _CacheOptions = _CacheOptions()

    previous_response_id: _Stored = None
    conversation: _Stored = None
    prompt: _Stored = None
    background: _Stored = None
    context_management: Annotated[Any, refused("Baton doesn't compact a conversation")] = None
    top_logprobs: Annotated[Any, refused(_NO_LOGPROBS)] = None

    access_programs: Ignored = None
    client_metadata: Ignored = None
    image: Ignored = None
    max_tool_calls: Ignored = None
    """It counts only hosted tools' calls."""
    storage_routing: Ignored = None
    stream_options: Ignored = None

    def to_request(self) -> GenerationRequest:
        if not (messages := self._messages()):
            raise InvalidRequest("input", "must not be empty")
        tools, choice = self._tools_and_choice()
        chat = self._chat(
            messages=messages,
            tools=[{"function": function} for function in tools],
            tool_choice=choice,
            parallel_tool_calls=self.parallel_tool_calls,
            reasoning_effort=self.reasoning.effort,
            verbosity=self.text.verbosity,
        )
        return self._request(chat, self.text.format.constraint(), "input", "max_output_tokens")

    def locate(self, called: str) -> tuple[str, str]:
        """A call's namespace and name. It may leave out the namespace if only one has the name."""
        if called in self._places:
            return self._places[called]
        matches = [place for place in self._places.values() if place[1] == called]
        return matches[0] if len(matches) == 1 else ("", called)

    @cached_property
    def _places(self) -> dict[str, tuple[str, str]]:
        return {_flat(space, tool.name): (space, tool.name) for space, tool, _ in self._functions()}

    def _functions(self) -> Iterator[tuple[str, _FunctionTool, str]]:
        """Each with its namespace's name and description."""
        for tool in self.tools:
            if isinstance(tool, _Namespace):
                yield from ((tool.name, each, tool.description) for each in tool.tools)
            else:
                yield "", tool, ""

    def _tools_and_choice(self) -> tuple[list[Json], object]:
        functions, choice = list(self._functions()), self.tool_choice
        if len(functions) > MAX_TOOLS:
            raise InvalidRequest("tools", f"has more than {MAX_TOOLS} functions in all")
        if isinstance(choice, _Mode):
            return _listed(functions), choice.type
        if isinstance(choice, _Named):
            named = {"type": "function", "function": {"name": self._chosen(choice)}}
            return _listed(functions), named
        spaces = {each.name for each in choice.tools if each.type == "namespace"}
        names = {self._chosen(each) for each in choice.tools if each.type == "function"}
        allowed = [f for f in functions if f[0] in spaces or _flat(f[0], f[1].name) in names]
        return _listed(allowed), choice.mode

    def _chosen(self, choice: _Named) -> str:
        name = _flat(*self.locate(_flat(choice.namespace, choice.name)))
        if name not in self._places:
            raise InvalidRequest("tool_choice", f"{name!r} isn't exactly one of the tools")
        return name

    def _messages(self) -> list[Json]:
        turns = Turns()
        if self.instructions:
            turns.say("system", self.instructions)
        reasons_from = 0
        if self.reasoning.context == "current_turn":
            roles = enumerate(getattr(item, "role", "") for item in self.input)
            reasons_from = max((number for number, role in roles if role == "user"), default=0)
        for number, item in enumerate(self.input):
            match item:
                case _MessageItem():
                    turns.say(item.role, _text(item.content))
                case _ReasoningItem() if number >= reasons_from:
                    turns.reason(_text(item.content or item.summary))
                case _CallItem():
                    turns.call(item.call_id, _flat(item.namespace, item.name), item.arguments)
                case _OutputItem():
                    turns.result(item.call_id, _text(item.output))
        return turns.messages()


def _flat(namespace: str, name: str) -> str:
    """Templates know no namespaces, and some formats give a dot or a colon a meaning."""
    return f"{namespace}__{name}" if namespace else name


def _listed(functions: list[tuple[str, _FunctionTool, str]]) -> list[Json]:
    """A namespace's description stands once, with its first function."""
    listed, described = [], set()
    for space, tool, about in functions:
        function = tool.model_dump(include={"description", "strict"})
        if about and space not in described:
            described.add(space)
            note = f"The tools named {_flat(space, '*')}: {about}"
            function["description"] = "\n\n".join(filter(None, [tool.description, note]))
        listed.append(function | {"name": _flat(space, tool.name), "parameters": tool.parameters})
    return listed


def _text(parts: list[_TextPart | _RefusalPart]) -> str:
    return "\n".join(part.text for part in parts)
