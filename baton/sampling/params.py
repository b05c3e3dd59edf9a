"""How a request's tokens are chosen, and what comes back with each."""

from dataclasses import dataclass
from typing import Literal

from baton.sampling.logits_processor import LogitsProcessor


@dataclass(frozen=True, slots=True)
class SamplingParams:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    min_p: float = 0.0
    seed: int = 0
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log-probability."""
    prompt_logprobs: int | None = None
    """Likewise, for each of the first `prompt_length` tokens that follows another."""
    prompt_length: int = 0
    processor: LogitsProcessor | None = None
    """The engine keeps it up with the tokens that it samples."""


@dataclass(frozen=True, slots=True)
class Fault:
    source: Literal["model", "grammar"]
    message: str


@dataclass(frozen=True, slots=True)
class Sample:
    token: int
    logprob: float | None = None
    """Under the model's own distribution, before temperature and truncation."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest (token, log-probability) pairs, best first."""
    fault: Fault | None = None
    """If there is one, the token means nothing."""
