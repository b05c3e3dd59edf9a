"""Messages and tools, in OpenAI's shapes, which are also those that chat templates expect."""

import json
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal, Self, get_args

from pydantic import AliasChoices, ConfigDict, Field, field_validator, model_validator

from router.protocol.errors import InvalidRequest
from router.protocol.schema import JsonObject, Schema, Text, check_object

MAX_MESSAGES = 16_384
MAX_TOOLS = 1024

ToolName = Annotated[str, Field(pattern=r"^[A-Za-z0-9_.:/-]{1,128}$")]
Effort = Literal["none", "minimal", "low", "medium", "high", "xhigh", "max"]
EFFORTS: tuple[Effort, ...] = get_args(Effort)
_MEDIA = ("image", "audio", "video", "file")
_SCHEMA_KEYS = ("parameters", "input_schema", "inputSchema")
_ONLY_TEXT = "Baton serves only the model's text"


class _Item(Schema):
    """Clients keep their own notes on messages and tools. No template sees those."""

    model_config = ConfigDict(extra="ignore")


class Function(_Item):
    name: ToolName
    description: Text | None = None
    parameters: JsonObject = Field(None, validation_alias=AliasChoices(*_SCHEMA_KEYS))
    strict: bool = Field(False, exclude=True)


class Tool(_Item):
    type: Literal["function"] = "function"
    function: Function

    @model_validator(mode="before")
    @classmethod
    def _gather(cls, fields: object) -> object:
        """What belongs in the function also counts beside it."""
        match fields:
            case {"function": dict(function), **rest}:
                beside = {key: rest[key] for key in Function.model_fields if key in rest}
                return rest | {"function": beside | function}
        return fields


class _Invocation(_Item):
    name: Text
    arguments: Text = ""
    """Not always JSON: a call that was cut short is sent back too."""

    @field_validator("arguments", mode="before")
    @classmethod
    def _as_text(cls, given: object) -> object:
        if isinstance(given, dict):
            return json.dumps(check_object(given), ensure_ascii=False)
        return given


class PastCall(_Item):
    id: Text = ""
    type: Literal["function"] = "function"
    function: _Invocation


class Message(_Item):
    role: Literal["system", "developer", "user", "assistant", "tool"]
    content: Text | None = None
    name: Text | None = None
    tool_calls: list[PastCall] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    tool_call_id: Text | None = None
    reasoning: Text | None = None
    reasoning_content: Text | None = None
    prefix: bool = False
    """On the last message, `continue_final_message`."""

    @model_validator(mode="before")
    @classmethod
    def _from_other_spellings(cls, fields: object) -> object:
        if not isinstance(fields, dict):
            return fields
        for name in ("audio", "images"):
            if fields.get(name):
                raise ValueError(f"has {name}, but {_ONLY_TEXT}")
        fields = dict(fields)
        # In OpenAI's older form calls have no ids, so the function's name stands for one.
        if fields.get("role") == "function":
            fields |= {"role": "tool", "tool_call_id": fields.get("name")}
        if isinstance(call := fields.get("function_call"), dict) and not fields.get("tool_calls"):
            fields["tool_calls"] = [{"id": call.get("name"), "function": call}]
        if fields.get("content") is None:
            fields["content"] = "" if fields.get("role") == "tool" else fields.get("refusal")
        if fields.get("partial") is True:
            fields["prefix"] = True
        return fields

    @field_validator("content", mode="before")
    @classmethod
    def _join_parts(cls, content: object) -> object:
        return "\n".join(map(_text_of, content)) if isinstance(content, list) else content

    @model_validator(mode="after")
    def _check_role(self) -> Self:
        if self.role != "assistant" and self.content is None:
            raise ValueError(f"a {self.role} message needs content")
        if self.role != "assistant" and self.tool_calls:
            raise ValueError("only an assistant message can have tool_calls")
        if self.reasoning and self.reasoning_content and self.reasoning != self.reasoning_content:
            raise ValueError("reasoning and reasoning_content differ, but name one field")
        return self


def _text_of(part: object) -> str:
    match part:
        case str(text) | {"type": "text" | "input_text" | "output_text", "text": str(text)}:
            return text
        case {"type": "refusal", "refusal": str(text)}:
            return text
        case {"type": str(kind)} if any(medium in kind for medium in _MEDIA):
            raise ValueError(f"has a part of type {kind[:40]!r}, but {_ONLY_TEXT}")
    raise ValueError('only parts like {"type": "text", "text": "..."} are supported')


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
    add_generation_prompt: bool = True
    """The prompt ends with the start of the assistant's turn."""
    add_special_tokens: bool = False
    """Those that the tokenizer adds to any text, if the template hasn't written them."""
    documents: Sequence[Mapping[str, Any]] = ()


class ChatFields(Schema):
    """What both APIs take to make a Chat."""

    messages: Messages
    tools: Tools = Field(default_factory=list)
    tool_choice: Any = "auto"
    parallel_tool_calls: bool = True
    chat_template_kwargs: JsonObject = None
    reasoning_effort: Effort | None = None
    verbosity: Literal["low", "medium", "high"] | None = None
    documents: list[JsonObject] = Field([], max_length=MAX_MESSAGES, fail_fast=True)
    continue_final_message: bool = False
    add_generation_prompt: bool | None = None
    add_special_tokens: bool | None = None
    # OpenAI's older names for `tools` and `tool_choice`. An answer has at most one call.
    functions: list[Function] = Field([], max_length=MAX_TOOLS, fail_fast=True)
    function_call: Any = None

    def to_chat(self) -> Chat:
        if not self.messages:
            raise InvalidRequest("messages", "must not be empty")
        if self.continue_final_message and self.add_generation_prompt:
            raise InvalidRequest("add_generation_prompt", "can't go with continue_final_message")
        if self.functions and self.tools:
            raise InvalidRequest("functions", "can't be given with tools")
        tools = self.tools or [Tool(function=function) for function in self.functions]
        if len({tool.function.name for tool in tools}) < len(tools):
            name = "tools" if self.tools else "functions"
            raise InvalidRequest(name, "two of them have the same name")
        shown, required, parallel = _choose(tools, *self._choice())
        variables = {"verbosity": self.verbosity} if self.verbosity else {}
        return Chat(
            self.messages,
            shown,
            required,
            parallel_calls=parallel and self.parallel_tool_calls and not self.functions,
            variables=variables | (self.chat_template_kwargs or {}),
            effort=self.reasoning_effort,
            continue_final_message=self.continue_final_message or self.messages[-1].prefix,
            add_generation_prompt=self.add_generation_prompt is not False,
            add_special_tokens=bool(self.add_special_tokens),
            documents=self.documents,
        )

    def _choice(self) -> tuple[object, str]:
        """With the name of its field."""
        if (call := self.function_call) is None:
            return self.tool_choice, "tool_choice"
        if self.tool_choice not in ("auto", call):
            raise InvalidRequest("function_call", "can't be given with tool_choice")
        choice = {"type": "function", "function": call} if isinstance(call, dict) else call
        return choice, "function_call"


def _choose(tools: list[Tool], choice: object, field: str) -> tuple[list[Tool], list[Tool], bool]:
    """Those to show, those of which one must be called, and whether calls may be several."""
    by_name = {tool.function.name: tool for tool in tools}

    def named(reference: object) -> str:
        match reference:
            case {"type": "function", "function": {"name": str(name)}}:
                if name not in by_name:
                    raise InvalidRequest(field, f"{name!r} isn't among the tools")
                return name
        raise InvalidRequest(field, "must be auto, none, required, allowed_tools or one function")

    match choice:
        case "auto":
            return tools, [], True
        case "none":
            return [], [], True
        case "required" if tools:
            return tools, tools, True
        case "required":
            raise InvalidRequest(field, "requires a call, but there are no tools")
        case {"type": "allowed_tools", "allowed_tools": {"mode": str(mode), "tools": list(some)}}:
            return _choose([by_name[name] for name in dict.fromkeys(map(named, some))], mode, field)
    return tools, [by_name[named(choice)]], False
