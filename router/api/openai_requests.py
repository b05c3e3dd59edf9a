"""The bodies of HTTP requests: OpenAI's, with vLLM's extensions."""

import json
from abc import abstractmethod
from typing import Any, Literal, Self

from pydantic import Field

from router.protocol.conversation import Chat, ChatFields, Messages
from router.protocol.errors import InvalidRequest
from router.protocol.request import (
    MAX_CHOICES,
    CandidateCount,
    Constraint,
    GenerationRequest,
    Regex,
    Salt,
    Sampling,
    TokenCount,
)
from router.protocol.schema import JsonObject, Schema, Text, read_json

NEUTRAL: dict[str, tuple[object, ...]] = {
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "length_penalty": (1,),
    "modalities": (["text"],),
    "tools": ([],),
    "tool_choice": ("none", "auto"),
    "functions": ([],),
    "function_call": ("none", "auto"),
    "chat_template_kwargs": ({},),
    "add_generation_prompt": (True,),
    "continue_final_message": (False,),
    "skip_special_tokens": (True,),
    "spaces_between_special_tokens": (True,),
    "include_stop_str_in_output": (False,),
    "use_beam_search": (False,),
}
"""Features that some or all routes lack, with the values that ask for nothing."""

IGNORED = {
    "cache_prompt",
    "metadata",
    "parallel_tool_calls",
    "priority",
    "prompt_cache_key",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "store",
    "user",
}
"""Fields that can't change the result. Any other unknown field might, and is refused."""


class Body(Schema):
    model: str | None = None

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        try:
            fields = read_json(content)
        except ValueError as error:
            raise InvalidRequest("body", str(error)) from None
        if not isinstance(fields, dict):
            raise InvalidRequest("body", "must be a JSON object")
        unsupported = (NEUTRAL.keys() | IGNORED) - cls.model_fields.keys()
        for name in sorted(fields.keys() & unsupported):
            value = fields.pop(name)
            if name in NEUTRAL and value is not None and value not in NEUTRAL[name]:
                allowed = " or ".join(map(json.dumps, NEUTRAL[name]))
                raise InvalidRequest(name, f"isn't supported here, except as {allowed}")
        return cls.parse(fields)


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False
    """Accepted, without effect."""


class _NamedSchema(Schema):
    name: str = ""
    description: str = ""
    definition: JsonObject = Field(None, alias="schema")
    strict: bool = True
    """A schema is always enforced."""


class _ResponseFormat(Schema):
    type: Literal["text", "json_object", "json_schema"]
    json_schema: _NamedSchema | None = None

    def constraints(self) -> list[Constraint]:
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest("response_format", "json_schema goes with the type json_schema")
        schema = self.json_schema and self.json_schema.definition
        schema = {"type": "object"} if schema is None else schema
        return [] if self.type == "text" else [Constraint("response_format", "json", schema)]


class _StructuredOutputs(Schema):
    definition: JsonObject = Field(None, alias="json")
    regex: Regex | None = None
    choice: list[Text] | None = Field(None, min_length=1, fail_fast=True)

    def constraints(self) -> list[Constraint]:
        given: dict[Any, Any] = {
            "json": self.definition,
            "regex": self.regex,
            "choice": self.choice,
        }
        return [
            Constraint(f"structured_outputs.{kind}", kind, value)
            for kind, value in given.items()
            if value is not None
        ]


class GenerationBody(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs.parse({})
    cache_salt: Salt = ""

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    def _request(self, **fields: Any) -> GenerationRequest:
        given = self.response_format.constraints() + self.structured_outputs.constraints()
        if len(given) > 1:
            raise InvalidRequest(given[1].field, f"can't be given with {given[0].field}")
        constraint = given[0] if given else None
        return GenerationRequest(
            model=self.model, constraint=constraint, cache_salt=self.cache_salt, **fields
        )


class _Texts(Schema):
    prompt: list[Text]


class CompletionBody(GenerationBody):
    prompt: Any
    logprobs: CandidateCount | None = None
    echo: bool = False

    def to_request(self) -> GenerationRequest:
        return self._request(
            prompts=self._prompts(),
            sampling=self,
            logprobs=self.logprobs,
            prompt_logprobs=self.logprobs if self.echo else None,
            echo=self.echo,
            default_max_tokens=16,
        )

    def _prompts(self) -> list[str] | list[list[int]]:
        prompts = self.prompt
        if not (isinstance(prompts, list) and prompts and isinstance(prompts[0], str | list)):
            prompts = [prompts]
        if len(prompts) > MAX_CHOICES:
            raise InvalidRequest("prompt", f"a request can have at most {MAX_CHOICES} prompts")
        if all(isinstance(prompt, str) for prompt in prompts):
            return _Texts.parse({"prompt": prompts}).prompt
        if all(isinstance(each, list) and set(map(type, each)) <= {int} for each in prompts):
            return prompts
        raise InvalidRequest("prompt", "must be a string, a list of token ids, or a list of either")


class ChatBody(GenerationBody, ChatFields):
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: CandidateCount = 0

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return self._request(
            prompts=[self.to_chat()],
            sampling=self.model_copy(update={"max_tokens": getattr(self, limit)}),
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_field="messages",
            max_tokens_field=limit,
        )


class TokenizeBody(Body, ChatFields):
    prompt: Text | None = None
    messages: Messages = Field(default_factory=list)
    add_special_tokens: bool | None = None

    def to_prompt(self) -> str | Chat:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequest("prompt", "give exactly one of prompt and messages")
        if self.messages and self.add_special_tokens:
            raise InvalidRequest("add_special_tokens", "the chat template adds those for messages")
        if self.prompt is None:
            return self.to_chat()
        for name in ("tools", "chat_template_kwargs", "reasoning_effort"):
            if getattr(self, name):
                raise InvalidRequest(name, "goes with messages")
        return self.prompt


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)
