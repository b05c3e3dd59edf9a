"""The bodies of HTTP requests: OpenAI's, with vLLM's extensions."""

import json
from abc import abstractmethod
from typing import Annotated, Any, Literal, Self

from pydantic import Field, model_validator

from router.protocol.conversation import Chat, ChatFields, Messages
from router.protocol.errors import InvalidRequest
from router.protocol.request import (
    MAX_ANSWER_VALUES,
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
    "documents": ([],),
    "truncation_side": ("left",),
    "return_token_strs": (False,),
    "include_stop_str_in_output": (False,),
    "use_beam_search": (False,),
}
"""Features that some or all routes lack, with the values that ask for nothing."""

IGNORED = {
    "cache_prompt",
    "guided_decoding_backend",
    "metadata",
    "parallel_tool_calls",
    "prediction",
    "priority",
    "prompt_cache_key",
    "prompt_cache_options",
    "prompt_cache_retention",
    "request_id",
    "safety_identifier",
    "service_tier",
    "spaces_between_special_tokens",
    "store",
    "user",
}
"""Fields that can't change the result. Any other unknown field might, and is refused."""

_ONLY_WITH_MESSAGES = (
    "chat_template_kwargs", "continue_final_message", "documents", "functions", "reasoning_effort",
    "tools", "verbosity",
)  # fmt: skip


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
    type: Literal["text", "json_object", "json_schema", "structural_tag"]
    json_schema: _NamedSchema | None = None
    tag: JsonObject = None

    @model_validator(mode="before")
    @classmethod
    def _nest_tag(cls, fields: object) -> object:
        """A structural tag's own fields stand beside the type."""
        if isinstance(fields, dict) and fields.get("type") == "structural_tag":
            return {"type": "structural_tag", "tag": fields}
        return fields

    def constraints(self) -> list[Constraint]:
        if self.tag is not None:
            return [Constraint("response_format", "structural_tag", self.tag)]
        if (self.type == "json_schema") != (self.json_schema is not None):
            raise InvalidRequest("response_format", "json_schema goes with the type json_schema")
        schema = self.json_schema and self.json_schema.definition
        schema = {"type": "object"} if schema is None else schema
        return [] if self.type == "text" else [Constraint("response_format", "json", schema)]


_Choices = Annotated[list[Text], Field(min_length=1, fail_fast=True)]


def _constraints(prefix: str, **given: object) -> list[Constraint]:
    """The keywords are kinds. A field's name is the prefix and its kind."""
    kinds: dict[Any, object] = given
    return [
        Constraint(prefix + kind, kind, each) for kind, each in kinds.items() if each is not None
    ]


class _StructuredOutputs(Schema):
    definition: JsonObject = Field(None, alias="json")
    json_object: bool = False
    regex: Regex | None = None
    choice: _Choices | None = None
    grammar: Regex | None = None
    structural_tag: JsonObject = None
    disable_additional_properties: Literal[False] = False
    # These two are without effect: there is one back end, and it writes no free white space.
    disable_any_whitespace: bool = True
    disable_fallback: bool = True

    def constraints(self) -> list[Constraint]:
        given = _constraints(
            "structured_outputs.",
            json=self.definition,
            regex=self.regex,
            choice=self.choice,
            grammar=self.grammar,
            structural_tag=self.structural_tag,
        )
        if self.json_object:
            given.append(Constraint("structured_outputs.json_object", "json", {"type": "object"}))
        return given


class GenerationBody(Body, Sampling):
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False
    return_tokens_as_token_ids: bool = False
    echo: bool = False
    prompt_logprobs: CandidateCount | None = None
    response_format: _ResponseFormat = _ResponseFormat(type="text")
    structured_outputs: _StructuredOutputs = _StructuredOutputs.parse({})
    cache_salt: Salt = ""
    # vLLM's older names for `structured_outputs`.
    guided_json: JsonObject = None
    guided_regex: Regex | None = None
    guided_choice: _Choices | None = None
    guided_grammar: Regex | None = None
    structural_tag: JsonObject = None

    @abstractmethod
    def to_request(self) -> GenerationRequest: ...

    def _request(self, **fields: Any) -> GenerationRequest:
        given = self.response_format.constraints() + self.structured_outputs.constraints()
        given += _constraints("", structural_tag=self.structural_tag)
        given += _constraints(
            "guided_",
            json=self.guided_json,
            regex=self.guided_regex,
            choice=self.guided_choice,
            grammar=self.guided_grammar,
        )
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
    add_special_tokens: bool = True
    suffix: Text = ""

    def to_request(self) -> GenerationRequest:
        prompts = self._prompts()
        if self.suffix and (self.echo or not isinstance(prompts[0], str)):
            raise InvalidRequest("suffix", "goes with a prompt that is text, and not with echo")
        counts = (self.prompt_logprobs, self.logprobs if self.echo else None)
        return self._request(
            prompts=prompts,
            sampling=self,
            add_special_tokens=self.add_special_tokens,
            suffix=self.suffix,
            logprobs=self.logprobs,
            prompt_logprobs=max((count for count in counts if count is not None), default=None),
            echo=self.echo or self.prompt_logprobs is not None,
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
    include_reasoning: bool = True

    @property
    def echoed(self) -> str:
        """What each choice's content starts with."""
        if self.echo and self.messages and self.messages[-1].role == "assistant":
            return self.messages[-1].content or ""
        return ""

    def to_request(self) -> GenerationRequest:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        if len(self.echoed) * self.n > MAX_ANSWER_VALUES:
            problem = f"the last message, times n, exceeds {MAX_ANSWER_VALUES} characters"
            raise InvalidRequest("echo", problem)
        limit = "max_tokens" if self.max_completion_tokens is None else "max_completion_tokens"
        return self._request(
            prompts=[self.to_chat()],
            sampling=self.model_copy(update={"max_tokens": getattr(self, limit)}),
            logprobs=self.top_logprobs if self.logprobs else None,
            prompt_logprobs=self.prompt_logprobs,
            echo=self.prompt_logprobs is not None,
            prompt_field="messages",
            max_tokens_field=limit,
        )


class TokenizeBody(Body, ChatFields):
    prompt: Text | None = None
    messages: Messages = Field(default_factory=list)

    def to_prompt(self) -> str | Chat:
        if (self.prompt is None) == (not self.messages):
            raise InvalidRequest("prompt", "give exactly one of prompt and messages")
        if self.prompt is None:
            return self.to_chat()
        for name in _ONLY_WITH_MESSAGES:
            if getattr(self, name):
                raise InvalidRequest(name, "goes with messages")
        return self.prompt


class DetokenizeBody(Body):
    tokens: list[int] = Field(fail_fast=True)
