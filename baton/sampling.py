"""How a request's tokens are chosen, and what comes back with each."""

from dataclasses import dataclass


@dataclass(frozen=True, slots=True)
class Sampling:
    temperature: float = 0.0
    top_k: int | None = None
    top_p: float = 1.0
    seed: int = 0
    logprobs: int | None = None
    """How many alternatives to report beside each token's own log-probability."""


@dataclass(frozen=True, slots=True)
class Sample:
    token: int
    logprob: float | None = None
    """Under the model's own distribution, before temperature and truncation."""
    top: tuple[tuple[int, float], ...] = ()
    """The likeliest (token, log-probability) pairs, best first."""
