"""A request as its workers are told it. They trust this, so every range is checked here."""

import hashlib
import secrets
from collections.abc import Collection, Iterable, Sequence
from dataclasses import dataclass, field

from baton.sampling.logits_processor import token_mask
from baton.v1 import worker_pb2 as pb
from router.dispatch.fleet import Limits
from router.protocol.defaults import Defaults
from router.protocol.errors import ContextLengthExceeded, InvalidRequest
from router.protocol.request import MAX_ANSWER_VALUES, MAX_REQUEST_TOKENS, GenerationRequest
from router.protocol.schema import MAX_REQUEST_BYTES

NEGLIGIBLE = 1e-6
"""Workers hold temperature and top-p in fp32, where smaller values overflow or round to zero."""


@dataclass(frozen=True, slots=True)
class Job:
    """One prompt, with all its choices."""

    message: pb.Generate
    """Without a seed."""
    seeds: Sequence[int]
    open_ended: bool = False
    """Its `max_tokens` is the room in the largest context, and not a length that was asked for."""
    scores: list[pb.Logprobs] = field(default_factory=list)
    """If they were asked for, one for each prompt token after the first, as they come."""


def build_jobs(
    request: GenerationRequest,
    prompts: Iterable[Sequence[int]],
    grammar: str,
    bad_words: Iterable[tuple[int, ...]],
    defaults: Defaults,
    limits: Limits,
) -> list[Job]:
    """`prompts` is read only as far as the request is within its limits."""
    shared = _shared(request, grammar, defaults, limits.vocab_size)
    for word in sorted(defaults.bad_words.union(bad_words)):
        if max(word) < limits.vocab_size:
            shared.bad_words.add(token_ids=word)
    if len(request.prompts) * shared.ByteSize() > MAX_REQUEST_BYTES:
        problem = f"the schema and biases, once for each prompt, exceed {MAX_REQUEST_BYTES} bytes"
        raise InvalidRequest(request.prompt_field, problem)
    sampling = request.sampling
    jobs, tokens = [], 0
    for whole in prompts:
        prompt = _truncated(request, whole, limits.max_model_len)
        max_tokens = _max_tokens(request, len(prompt), limits.max_model_len)
        tokens += len(prompt) * sampling.n
        _check_size(request, tokens)
        check_token_ids(prompt, limits.vocab_size, request.prompt_field)
        message = pb.Generate(prompt=prompt, max_tokens=max_tokens)
        message.MergeFrom(shared)
        open_ended = sampling.max_tokens is None and max_tokens != request.default_max_tokens
        jobs.append(Job(message, _seeds(sampling.seed, sampling.n), open_ended))
    return jobs


def _truncated(request: GenerationRequest, prompt: Sequence[int], context: int) -> Sequence[int]:
    kept = request.sampling.truncate_prompt_tokens
    if kept == -1:
        kept = context - (request.sampling.max_tokens or request.default_max_tokens or 1)
        if kept < 1:
            problem = f"leaves no room for a prompt: {context_note(context)}"
            raise ContextLengthExceeded(request.sampling_prefix + request.max_tokens_field, problem)
    return prompt if kept is None else prompt[-kept:]


def _seeds(given: int | None, count: int) -> list[int]:
    first = secrets.randbits(64) if given is None else given % 2**64
    # Hashed, so that no choice repeats one of a request with a neighbouring seed.
    digests = (hashlib.blake2b(f"{first}/{n}".encode(), digest_size=8) for n in range(1, count))
    return [first, *(int.from_bytes(digest.digest()) for digest in digests)]


def _check_size(request: GenerationRequest, tokens: int) -> None:
    """`tokens` counts each prompt once for each of its choices."""
    if tokens > MAX_REQUEST_TOKENS:
        problem = f"the prompts' tokens, times n, exceed {MAX_REQUEST_TOKENS}"
        raise InvalidRequest(request.prompt_field, problem)
    if request.echo and tokens * (1 + (request.prompt_logprobs or 0)) > MAX_ANSWER_VALUES:
        problem = f"echoing it for each choice takes over {MAX_ANSWER_VALUES} tokens and candidates"
        raise InvalidRequest(request.prompt_field, problem)


def check_token_ids(tokens: Collection[int], vocab_size: int, name: str) -> None:
    if tokens and (min(tokens) < 0 or max(tokens) >= vocab_size):
        raise InvalidRequest(name, f"token ids must be from 0 to {vocab_size - 1}")


def _shared(
    request: GenerationRequest, grammar: str, defaults: Defaults, vocab_size: int
) -> pb.Generate:
    asked = request.sampling
    for name in ("logit_bias", "stop_token_ids", "allowed_token_ids"):
        check_token_ids(getattr(asked, name) or (), vocab_size, request.sampling_prefix + name)
    end_tokens = [token for token in defaults.end_tokens if token < vocab_size]
    if grammar and not end_tokens:
        raise InvalidRequest(request.grammar_field, "needs an end token, and this model names none")
    stop_tokens = set(asked.stop_token_ids)
    if grammar or not asked.ignore_eos:
        stop_tokens.update(end_tokens)
    temperature = defaults.temperature if asked.temperature is None else asked.temperature
    top_k = defaults.top_k if asked.top_k is None else asked.top_k
    repetition_penalty = asked.repetition_penalty or defaults.repetition_penalty
    allowed = asked.allowed_token_ids
    if allowed and grammar:  # Or the output could satisfy it and still not end.
        allowed = [*allowed, *end_tokens]
    return pb.Generate(
        min_tokens=asked.min_tokens,
        stop_token_ids=sorted(stop_tokens),
        temperature=temperature if temperature >= NEGLIGIBLE else 0.0,
        top_k=top_k if 0 < top_k < vocab_size else None,
        top_p=max(asked.top_p or defaults.top_p, NEGLIGIBLE),
        min_p=defaults.min_p if asked.min_p is None else asked.min_p,
        presence_penalty=asked.presence_penalty,
        frequency_penalty=asked.frequency_penalty,
        repetition_penalty=None if repetition_penalty == 1 else repetition_penalty,
        logit_bias=asked.logit_bias,
        allowed_tokens=token_mask(allowed, vocab_size) if allowed else b"",
        grammar=grammar,
        end_token_ids=end_tokens if grammar else (),
        logprobs=request.logprobs and min(request.logprobs, vocab_size),
        prompt_logprobs=request.prompt_logprobs and min(request.prompt_logprobs, vocab_size),
        cache_salt=request.cache_salt.encode(),
    )


def context_note(max_model_len: int) -> str:
    """In OpenAI's words, which some clients look for."""
    return f"this model's maximum context length is {max_model_len} tokens"


def _max_tokens(request: GenerationRequest, prompt_tokens: int, max_model_len: int) -> int:
    if prompt_tokens == 0:
        raise InvalidRequest(request.prompt_field, "must not be empty")
    remaining = max_model_len - prompt_tokens
    context = context_note(max_model_len)
    if remaining < 1:
        problem = f"{prompt_tokens} tokens leave no room for output: {context}"
        raise ContextLengthExceeded(request.prompt_field, problem)
    asked, prefix = request.sampling.max_tokens, request.sampling_prefix
    if asked is None:
        asked = min(request.default_max_tokens or remaining, remaining)
    if asked == 0 and not request.echo:
        raise InvalidRequest(prefix + request.max_tokens_field, "must be at least 1")
    if asked > remaining:
        problem = f"{asked} is too many after a prompt of {prompt_tokens} tokens: {context}"
        raise ContextLengthExceeded(prefix + request.max_tokens_field, problem)
    if request.sampling.min_tokens > asked:
        raise InvalidRequest(prefix + "min_tokens", f"must be at most max_tokens, which is {asked}")
    return max(asked, 1)  # The prompt's last score comes with the first token, which is dropped.
