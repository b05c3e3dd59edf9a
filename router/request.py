"""What a front door asks of the pipeline, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Annotated, Any, Literal, Self

from pydantic import (
    AfterValidator,
    BaseModel,
    BeforeValidator,
    ConfigDict,
    Field,
    ValidationError,
    model_validator,
)

from baton.v1.worker_pb2 import Logprobs
from router.errors import InvalidRequest

MAX_REQUEST_BYTES = 32 * 2**20


def _encodable(text: str) -> str:
    try:
        text.encode()
    except UnicodeEncodeError:
        raise ValueError("holds a lone surrogate, which isn't a character") from None
    return text


def _listed(value: object) -> object:
    return [value] if isinstance(value, str) else value


Text = Annotated[str, AfterValidator(_encodable)]
TokenCount = Annotated[int, Field(ge=1, lt=2**31)]
CandidateCount = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
FinishReason = Literal["stop", "length"]


class Schema(BaseModel):
    """Input from a client. Nothing is coerced or passed over, and null means absent."""

    model_config = ConfigDict(strict=True, extra="forbid", frozen=True, allow_inf_nan=False)

    @model_validator(mode="before")
    @classmethod
    def _drop_nulls(cls, fields: object) -> object:
        if isinstance(fields, dict):
            return {name: value for name, value in fields.items() if value is not None}
        return fields

    @classmethod
    def parse(cls, fields: dict[str, Any]) -> Self:
        try:
            return cls.model_validate(fields)
        except ValidationError as error:
            first = error.errors(include_url=False, include_input=False)[0]
        field = ".".join(map(str, first["loc"])) or "body"
        if first["type"] == "extra_forbidden":
            raise InvalidRequest(field, "this field isn't supported")
        raise InvalidRequest(field, first["msg"].removeprefix("Value error, "))


class Sampling(Schema):
    """None stands for the model's default."""

    max_tokens: TokenCount | None = None
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    stop: Annotated[list[StopString], BeforeValidator(_listed)] = Field([], max_length=256)
    ignore_eos: bool = False


class Message(Schema):
    role: Literal["system", "developer", "user", "assistant"]
    content: Text
    name: Text | None = None


@dataclass(frozen=True, slots=True)
class Chat:
    messages: Sequence[Message]


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True)
class Request:
    model: str | None
    prompt: Prompt
    prompt_field: str
    """What the client called the prompt, for error messages."""
    sampling: Sampling
    logprobs: int | None
    """How many candidates to report beside each token's own log-probability."""
    max_tokens_field: str = "max_tokens"
    default_max_tokens: int | None = None
    """For when `sampling` sets no limit. With None, as many as fit."""


@dataclass(frozen=True, slots=True)
class Delta:
    """What one step added to a request's output, with the usage so far."""

    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Logprobs]
    finish_reason: FinishReason | None
    prompt_tokens: int
    completion_tokens: int
