"""Messages and tools, in OpenAI's shapes, which are also those that chat templates expect."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import Field, field_validator, model_validator

from router.protocol.errors import InvalidRequest
from router.protocol.schema import JsonObject, Schema, Text

MAX_MESSAGES = 16_384
MAX_TOOLS = 1024

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
_MEDIA = ("image", "audio", "video", "file")


class Function(Schema):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject = None
    strict: bool = Field(False, exclude=True)


class Tool(Schema):
    type: Literal["function"] = "function"
    function: Function


class _Invocation(Schema):
    name: Text
    arguments: Text = ""
    """Not always JSON: a call that was cut short is sent back too."""
    parsed_arguments: Any = Field(None, exclude=True)


class PastCall(Schema):
    id: Text = ""
    type: Literal["function"] = "function"
    function: _Invocation
    index: int = Field(0, exclude=True)


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: Text | None = None
    tool_calls: list[PastCall] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    tool_call_id: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = None
    # Clients send an answer back as they got it, with these.
    annotations: list[Any] = Field([], exclude=True)
    parsed: Any = Field(None, exclude=True)

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        if not isinstance(content, list):
            return content
        texts = []
        for part in content:
            match part:
                case {"type": "text", "text": str(text)}:
                    texts.append(text)
                case {"type": str(kind)} if any(medium in kind for medium in _MEDIA):
                    raise ValueError(
                        f"has a part of type {kind[:40]!r}, but Baton serves only the model's text"
                    )
                case _:
                    raise ValueError(
                        'only parts like {"type": "text", "text": "..."} are supported'
                    )
        return "\n".join(texts)

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("reasoning and reasoning_content differ, but name one field")
        return self


Messages = Annotated[list[Message], Field(max_length=MAX_MESSAGES, fail_fast=True)]
Tools = Annotated[list[Tool], Field(max_length=MAX_TOOLS, fail_fast=True)]


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]
    tools: Sequence[Tool] = ()
    """Those that the model is shown."""
    required: Sequence[Tool] = ()
    """If there are any, the answer must call one of them."""
    parallel_calls: bool = True
    variables: Mapping[str, Any] = field(default_factory=dict)
    """For the chat template."""
    effort: Effort | None = None
    continue_final_message: bool = False
    """The last message is the start of the answer. The deltas hold only what follows it."""


class ChatFields(Schema):
    """What both APIs take to make a Chat."""

    messages: Messages
    tools: Tools = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = None
    reasoning_effort: Effort | None = None

    def to_chat(self) -> Chat:
        if not self.messages:
            raise InvalidRequest("messages", "must not be empty")
        by_name = {tool.function.name: tool for tool in self.tools}
        if len(by_name) < len(self.tools):
            raise InvalidRequest("tools", "two of them have the same name")
        tools, parallel = self.tools, self.parallel_tool_calls
        required = []
        match self.tool_choice:
            case "auto":
                pass
            case "none":
                tools = []
            case "required" if tools:
                required = tools
            case "required":
                raise InvalidRequest("tool_choice", "requires a call, but there are no tools")
            case {"type": "function", "function": {"name": str(name)}} if name in by_name:
                required = [by_name[name]]
                parallel = False
            case {"type": "function", "function": {"name": str(name)}}:
                raise InvalidRequest("tool_choice", f"{name!r} isn't among the tools")
            case _:
                raise InvalidRequest("tool_choice", "must be auto, none, required or one function")
        variables = self.chat_template_kwargs or {}
        return Chat(self.messages, tools, required, parallel, variables, self.reasoning_effort)
