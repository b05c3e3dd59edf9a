"""What an API server asks of the pipeline, and what it gets back."""

from collections.abc import Sequence
from dataclasses import dataclass, field
from typing import Annotated, Any, Literal

from pydantic import AfterValidator, BeforeValidator, Field

from baton.v1.worker_pb2 import Logprobs
from router.protocol.conversation import Chat
from router.protocol.schema import Schema, Text

MAX_CHOICES = 1024
"""Prompts times `n`."""
MAX_REQUEST_TOKENS = 2**23
"""Of all the prompts, times `n`."""
MAX_ANSWER_VALUES = 2**22
"""Tokens and their candidates, in an echo or in an answer that isn't streamed."""
MAX_BIASES = 4096
MAX_ALLOWED_TOKENS = 2**18


def _as_list(value: object) -> object:
    return [value] if isinstance(value, str) else value


def _int_key(key: object) -> object:
    """JSON's keys are strings."""
    return int(key) if isinstance(key, str) and key.isdecimal() and len(key) < 20 else key


def _check_bias_count(bias: object) -> object:
    """pydantic would count the entries only after reading them all."""
    if isinstance(bias, dict) and len(bias) > MAX_BIASES:
        raise ValueError(f"can have at most {MAX_BIASES} entries")
    return bias


def _not_zero(count: int) -> int:
    if count == 0:
        raise ValueError("must be at least 1, or -1")
    return count


TokenCount = Annotated[int, Field(ge=0, lt=2**31)]
TokenId = Annotated[int, Field(ge=0)]
CandidateCount = Annotated[int, Field(ge=0, le=20)]
StopString = Annotated[str, Field(min_length=1, max_length=1024)]
Bias = dict[Annotated[TokenId, BeforeValidator(_int_key)], Annotated[float, Field(ge=-100, le=100)]]
Salt = Annotated[Text, Field(max_length=1024)]
Regex = Annotated[str, Field(min_length=1)]
BadWord = Annotated[str, Field(pattern=r"\S", max_length=64)]
FinishReason = Literal["stop", "length", "tool_calls"]


class Sampling(Schema):
    """None stands for the model's default."""

    n: int = Field(1, ge=1, le=128)
    max_tokens: TokenCount | None = None
    min_tokens: TokenCount = 0
    temperature: float | None = Field(None, ge=0, le=100)
    top_p: float | None = Field(None, gt=0, le=1)
    top_k: int | None = Field(None, ge=-1)
    min_p: float | None = Field(None, ge=0, le=1)
    seed: int | None = Field(None, ge=-(2**63), lt=2**64)
    presence_penalty: float = Field(0, ge=-2, le=2)
    frequency_penalty: float = Field(0, ge=-2, le=2)
    repetition_penalty: float | None = Field(None, ge=0.01, le=100)
    logit_bias: Annotated[Bias, BeforeValidator(_check_bias_count)] = Field({})
    stop: Annotated[list[StopString], BeforeValidator(_as_list)] = Field([], max_length=256)
    stop_token_ids: list[TokenId] = Field([], max_length=1024)
    ignore_eos: bool = False
    bad_words: list[BadWord] = Field([], max_length=1024, fail_fast=True)
    allowed_token_ids: list[TokenId] | None = Field(
        None, min_length=1, max_length=MAX_ALLOWED_TOKENS, fail_fast=True
    )
    truncate_prompt_tokens: Annotated[int, Field(ge=-1), AfterValidator(_not_zero)] | None = None
    """How many of the prompt's last tokens to keep. With -1, as many as fit."""
    include_stop_str_in_output: bool = False
    skip_special_tokens: bool = True


@dataclass(frozen=True, slots=True)
class Constraint:
    """The form that the output must have."""

    field: str
    kind: Literal["json", "regex", "choice", "grammar", "structural_tag"]
    value: Any
    """A JSON schema, a pattern, a list of strings, a grammar's text or a structural tag."""


Prompt = str | Sequence[int] | Chat


@dataclass(frozen=True, slots=True, kw_only=True)
class GenerationRequest:
    model: str | None
    prompts: Sequence[Prompt]
    sampling: Sampling
    add_special_tokens: bool = True
    """To prompts that are text."""
    suffix: str = ""
    """The text after the output, which then fills the gap between it and each prompt."""
    logprobs: int | None = None
    """How many candidates to report beside each token's own log-probability."""
    prompt_logprobs: int | None = None
    echo: bool = False
    """The client wants the prompt back, so it may ask for no output."""
    constraint: Constraint | None = None
    cache_salt: str = ""
    default_max_tokens: int | None = None
    """For when `sampling` sets no limit. With None, as many as fit."""
    # What the client calls things, for error messages.
    prompt_field: str = "prompt"
    sampling_prefix: str = ""
    max_tokens_field: str = "max_tokens"

    @property
    def grammar_field(self) -> str:
        return self.constraint.field if self.constraint else "tools"


@dataclass(slots=True)
class Usage:
    prompt_tokens: int
    completion_tokens: int = 0
    cached_tokens: int = 0
    reasoning_tokens: int = 0
    """Of `completion_tokens`, each choice's up to its last one of reasoning."""


@dataclass(slots=True)
class CallDelta:
    """A piece of a tool call. Only its first has the id and the name."""

    index: int
    id: str = ""
    name: str = ""
    arguments: str = ""


@dataclass(frozen=True, slots=True)
class Echo:
    tokens: Sequence[int]
    logprobs: Sequence[Logprobs]
    """If they were asked for, one for each token after the first."""


@dataclass(slots=True)
class Delta:
    """What one step added to one choice. Choices are numbered prompt by prompt."""

    text: str
    token_ids: Sequence[int]
    logprobs: Sequence[Logprobs]
    finish_reason: FinishReason | None
    index: int = 0
    reasoning: str = ""
    calls: Sequence[CallDelta] = ()
    stop_string: str | None = None
    """The one that ended the choice."""
    echo: Echo | None = None
    """In a choice's first delta, if the request asked."""
    usage: Usage = field(default_factory=lambda: Usage(0))
    """The whole request's. Later deltas update it."""
    last: bool = False
    """Every choice has ended."""
