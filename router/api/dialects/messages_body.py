"""A request to Anthropic's Messages API."""

import base64
import contextlib
import json
import re
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, Field

from router.api.dialects.base import Json
from router.api.dialects.parts import (
    BY_TYPE,
    FAIL_FAST,
    AgentBody,
    Callers,
    Ignored,
    Part,
    Turns,
    refused,
    text_as,
    types,
)
from router.protocol.conversation import MAX_MESSAGES, MAX_TOOLS, Chat, Effort, ToolName
from router.protocol.errors import InvalidRequest
from router.protocol.request import Constraint, GenerationRequest, StopString
from router.protocol.schema import JsonObject, Schema, Text

_SIGNED = "baton:"
_NOT_HOSTED = "Baton runs no hosted tools, and knows no tool's schema by its type"
_BILLING_NOTE = re.compile(r"x-anthropic-billing-header:[^\n]*")
"""Claude Code's first system block. It changes between sessions, and would defeat the cache."""
_BUDGETS: dict[Effort, int] = {"low": 4096, "medium": 16_384, "high": 2**63}
"""Each effort stands for the thinking budgets below its number."""


def signature(omitted: str = "") -> str:
    """It proves nothing. It carries the thinking that a client isn't shown to the next turn."""
    return _SIGNED + base64.b64encode(omitted.encode()).decode()


class _TextBlock(Part):
    type: Literal["text"]
    text: Text


class _ThinkingBlock(Part):
    type: Literal["thinking", "redacted_thinking"]
    """Only its maker can read the redacted kind."""
    thinking: Text = ""
    signature: str = ""

    def text(self) -> str:
        if not self.thinking and self.signature.startswith(_SIGNED):
            with contextlib.suppress(ValueError):
                return base64.b64decode(self.signature.removeprefix(_SIGNED)).decode()
        return self.thinking


class _ToolUse(Part):
    type: Literal["tool_use"]
    id: Text
    name: Text
    input: JsonObject = Field(default_factory=dict)


class _ToolReference(Part):
    type: Literal["tool_reference"]
    text: Text = Field(alias="tool_name")


class _ToolResult(Part):
    type: Literal["tool_result"]
    tool_use_id: Text
    content: Annotated[
        list[Annotated[_TextBlock | _ToolReference, BY_TYPE, types("text", "tool_reference")]],
        FAIL_FAST,
        text_as("text"),
    ] = Field(default_factory=list)
    is_error: bool = False
    status: Literal["completed", "failed"] = "completed"

    def text(self) -> str:
        """Templates have no other way to tell of an error."""
        text = "\n".join(each.text for each in self.content)
        return f"Error: {text}" if self.is_error or self.status == "failed" else text


class _NamedTool(Part):
    type: Literal["tool_reference"]
    name: Text


class _ToolChange(Part):
    type: Literal["tool_addition", "tool_removal"]
    tool: _NamedTool


_BLOCKS = {
    "system": ("text", "tool_addition", "tool_removal"),
    "user": ("text", "tool_result"),
    "assistant": ("text", "thinking", "redacted_thinking", "tool_use"),
}
_Block = Annotated[
    _TextBlock | _ThinkingBlock | _ToolUse | _ToolResult | _ToolChange,
    BY_TYPE,
    types(*dict.fromkeys(kind for kinds in _BLOCKS.values() for kind in kinds)),
]


class _Turn(Part):
    role: Literal["system", "user", "assistant"]
    content: Annotated[list[_Block], FAIL_FAST, text_as("text")]
    clear_at: Literal["never", "next_user_message"] = "never"
    output_config: Annotated[Any, refused("give it for the whole request")] = None
    tool_calls: Annotated[Any, refused("send each call as a tool_use block")] = None


class _ToolDefinition(Part):
    name: ToolName
    description: Text | None = None
    input_schema: JsonObject = None
    parameters: Annotated[Any, refused("here it is called input_schema")] = None
    input_examples: list[JsonObject] = Field([], fail_fast=True)
    strict: bool = False
    defer_loading: bool = False
    allowed_callers: Callers = Field(["direct"])

    def to_tool(self) -> Json:
        examples = [f"Example input: {_dump(example)}" for example in self.input_examples]
        description = "\n".join(filter(None, [self.description, *examples])) or self.description
        function = {"name": self.name, "description": description, "strict": self.strict}
        return {"function": function | {"parameters": self.input_schema}}


class _ToolChoice(Part):
    type: Literal["auto", "any", "tool", "none"] = "auto"
    name: Text = ""
    disable_parallel_tool_use: bool = False

    def for_chat(self) -> object:
        if self.type == "tool":
            return {"type": "function", "function": {"name": self.name}}
        return "required" if self.type == "any" else self.type


class _Thinking(Schema):
    type: Literal["enabled", "adaptive", "disabled"]
    budget_tokens: int | None = Field(None, ge=0, lt=2**63)
    display: Literal["summarized", "omitted", "updates", "titles"] = "summarized"
    block_binding: Ignored = None


class _OutputSchema(Schema):
    type: Literal["json_schema"]
    definition: JsonObject = Field(alias="schema")


class _OutputConfig(Schema):
    effort: Effort | None = None
    format: _OutputSchema | None = None


class _KeepThinking(Schema):
    type: Literal["clear_thinking_20251015"]
    keep: Literal["all"] | dict[Literal["type"], Literal["all"]]


class _ContextManagement(Schema):
    """Only what asks for no edit."""

    edits: list[_KeepThinking] = Field([], fail_fast=True)


def _check_parallel(given: object) -> object:
    if given is not True:
        raise ValueError("here it is tool_choice.disable_parallel_tool_use")
    return given


class MessagesBody(AgentBody):
    messages: list[_Turn] = Field(min_length=1, max_length=MAX_MESSAGES, fail_fast=True)
    system: Annotated[list[Annotated[_TextBlock, types("text")]], FAIL_FAST, text_as("text")] = (
        Field([])
    )
    stop: list[StopString] = Field([], alias="stop_sequences", max_length=256)
    tools: list[
        Annotated[_ToolDefinition, types("custom", default="custom", others=_NOT_HOSTED)]
    ] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_choice: _ToolChoice = _ToolChoice()
    thinking: _Thinking | None = None
    output_config: _OutputConfig = _OutputConfig()
    output_format: _OutputSchema | None = None
    """The beta's name for `output_config.format`."""
    context_management: _ContextManagement = _ContextManagement(edits=[])

    container: Annotated[Any, refused(_NOT_HOSTED)] = None
    mcp_servers: Annotated[Any, refused(_NOT_HOSTED)] = None
    parallel_tool_calls: Annotated[Any, AfterValidator(_check_parallel)] = True

    cache_control: Ignored = None
    diagnostics: Ignored = None
    inference_geo: Ignored = None
    speed: Ignored = None

    @property
    def omits_thinking(self) -> bool:
        return self.thinking is not None and self.thinking.display == "omitted"

    def to_request(self) -> GenerationRequest:
        form = self.output_config.format or self.output_format
        constraint = Constraint("output_config.format", "json", form.definition) if form else None
        return self._request(self.to_chat(), constraint, "messages", "max_tokens")

    def to_chat(self) -> Chat:
        messages = self._messages()
        prefilled = bool(messages) and messages[-1]["role"] == "assistant"
        prefilled = prefilled and "tool_calls" not in messages[-1]
        if prefilled and not (messages[-1]["content"] or "reasoning" in messages[-1]):
            messages, prefilled = messages[:-1], False
        return self._chat(
            continue_final_message=prefilled,
            thinks=self.thinking is not None and self.thinking.type != "disabled",
            messages=messages,
            tools=self._tools(),
            tool_choice=self.tool_choice.for_chat(),
            parallel_tool_calls=not self.tool_choice.disable_parallel_tool_use,
            reasoning_effort=self._effort(),
        )

    def _effort(self) -> Effort | None:
        if self.thinking and self.thinking.type == "disabled":
            return "none"
        budget = self.thinking.budget_tokens if self.thinking else None
        if self.output_config.effort or budget is None:
            return self.output_config.effort
        return next(effort for effort, limit in _BUDGETS.items() if budget < limit)

    def _tools(self) -> list[Json]:
        """A deferred one is shown once the conversation has referred to it."""
        shown = {tool.name: not tool.defer_loading for tool in self.tools}
        for block in (block for message in self.messages for block in message.content):
            if isinstance(block, _ToolChange):
                shown[block.tool.name] = block.type == "tool_addition"
            elif isinstance(block, _ToolResult):
                shown |= {each.text: True for each in block.content if each.type != "text"}
        shown[self.tool_choice.name] = True
        return [tool.to_tool() for tool in self.tools if shown[tool.name]]

    def _messages(self) -> list[Json]:
        turns = Turns()
        for part in self.system:
            if part.text and not _BILLING_NOTE.fullmatch(part.text):
                turns.say("system", part.text, join=True)
        roles = enumerate(message.role for message in self.messages)
        last_user = max((number for number, role in roles if role == "user"), default=0)
        for number, message in enumerate(self.messages):
            if message.clear_at == "next_user_message" and number < last_user:
                continue
            if not message.content and message.role != "system":
                turns.say(message.role, "", join=True)
            for block in message.content:
                if block.type not in _BLOCKS[message.role]:
                    problem = f"a {message.role} message can't hold a {block.type} block"
                    raise InvalidRequest(f"messages.{number}.content", problem)
                match block:
                    case _TextBlock():
                        turns.say(message.role, block.text, join=True)
                    case _ThinkingBlock():
                        turns.reason(block.text())
                    case _ToolUse():
                        turns.call(block.id, block.name, _dump(block.input))
                    case _ToolResult():
                        turns.result(block.tool_use_id, block.text())
        return turns.messages()


def _dump(value: Json) -> str:
    return json.dumps(value, ensure_ascii=False)
