"""The bodies of OpenAI's completion and chat requests."""

import json
from abc import abstractmethod
from typing import Any, Self

from pydantic import Field, field_validator

from router.errors import InvalidRequest
from router.request import (
    CandidateCount,
    Chat,
    Message,
    Request,
    Sampling,
    Schema,
    Text,
    TokenCount,
)

NEUTRAL: dict[str, tuple[object, ...]] = {
    "n": (1,),
    "best_of": (1,),
    "echo": (False,),
    "suffix": ("",),
    "frequency_penalty": (0,),
    "presence_penalty": (0,),
    "repetition_penalty": (1,),
    "length_penalty": (1,),
    "logit_bias": ({},),
    "min_p": (0,),
    "min_tokens": (0,),
    "stop_token_ids": ([],),
    "response_format": ({"type": "text"},),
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
"""Features that Baton lacks, with the values that ask for nothing."""

IGNORED = frozenset(
    {
        "cache_prompt",
        "cache_salt",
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
)
"""Fields that can't change the result. Any other unknown field might, and is refused."""


class StreamOptions(Schema):
    include_usage: bool = False
    continuous_usage_stats: bool = False
    include_obfuscation: bool = False
    """Accepted, without effect."""


class Body(Sampling):
    model: str | None = None
    stream: bool = False
    stream_options: StreamOptions = StreamOptions()
    return_token_ids: bool = False

    @classmethod
    def from_json(cls, content: bytes) -> Self:
        try:
            fields = json.loads(content)
        except (ValueError, RecursionError) as error:
            raise InvalidRequest("body", f"isn't valid JSON: {error}") from None
        if not isinstance(fields, dict):
            raise InvalidRequest("body", "must be a JSON object")
        for name, neutral in NEUTRAL.items():
            if fields.pop(name, None) not in (None, *neutral):
                allowed = " or ".join(map(json.dumps, neutral))
                raise InvalidRequest(name, f"isn't supported, except as {allowed}")
        return cls.parse({name: value for name, value in fields.items() if name not in IGNORED})

    @abstractmethod
    def to_request(self) -> Request: ...


class _TextPrompt(Schema):
    prompt: Text


class CompletionBody(Body):
    prompt: Any
    logprobs: CandidateCount | None = None

    def to_request(self) -> Request:
        prompt = self._one_prompt()
        return Request(self.model, prompt, "prompt", self, self.logprobs, default_max_tokens=16)

    def _one_prompt(self) -> str | list[int]:
        match self.prompt:
            case [str() | list(), _, *_]:
                raise InvalidRequest("prompt", "only one prompt in a request is supported")
            case str(text) | [str(text)]:
                return _TextPrompt.parse({"prompt": text}).prompt
            case [list(tokens)] | list(tokens) if all(type(token) is int for token in tokens):
                return tokens
        raise InvalidRequest("prompt", "must be a string or a list of token ids")


class _ChatMessage(Message):
    # Clients send an answer back as they got it, with these.
    tool_calls: list[Any] = Field([], max_length=0, exclude=True)
    annotations: list[Any] = Field([], exclude=True)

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
                case _:
                    raise ValueError(
                        'only parts like {"type": "text", "text": "..."} are supported'
                    )
        return "\n".join(texts)


class ChatBody(Body):
    messages: list[_ChatMessage] = Field(min_length=1)
    max_completion_tokens: TokenCount | None = None
    logprobs: bool = False
    top_logprobs: CandidateCount = 0

    def to_request(self) -> Request:
        if self.top_logprobs and not self.logprobs:
            raise InvalidRequest("top_logprobs", "needs logprobs to be true")
        limit = "max_completion_tokens" if self.max_completion_tokens else "max_tokens"
        sampling = self.model_copy(update={"max_tokens": getattr(self, limit)})
        logprobs = self.top_logprobs if self.logprobs else None
        return Request(self.model, Chat(self.messages), "messages", sampling, logprobs, limit)
