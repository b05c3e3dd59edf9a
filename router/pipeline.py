"""What happens to a request, whichever front door it came through."""

import asyncio
import contextlib
import functools
import secrets
import time
import uuid
from collections.abc import AsyncGenerator, Sequence

from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from router.defaults import Defaults
from router.errors import InvalidRequest, UnknownModel
from router.fleet import Fleet
from router.metrics import Metrics
from router.relay import Relay
from router.request import Chat, Delta, Request
from router.tokenizer import Tokenizer
from router.transcript import Transcript

INLINE_CHARS = 1000
"""Shorter prompts are tokenized on the event loop, in about the time a thread takes to wake."""
NEGLIGIBLE = 1e-6
"""Workers hold temperature and top-p in fp32, where smaller values overflow or round to zero."""


class Pipeline:
    def __init__(
        self, settings: Settings, tokenizer: Tokenizer, defaults: Defaults, fleet: Fleet
    ) -> None:
        self.model_name = settings.served_model_name or settings.model
        self.tokenizer = tokenizer
        self.metrics = Metrics(self.model_name)
        self._defaults = defaults
        self._fleet = fleet

    async def generate(self, request: Request, request_id: str) -> AsyncGenerator[Delta]:
        """Raises RequestError. Close the generator to abort the request."""
        arrived_at, previous_at = time.monotonic(), None
        if request.model and request.model != self.model_name:
            problem = f"the model served here is {self.model_name!r}, not {request.model!r}"
            raise UnknownModel("model", problem)
        prompt = await self._tokenize(request)
        relay = Relay(self._fleet, request_id, [self._job(request, prompt)])
        transcript = Transcript(self.tokenizer, request.sampling.stop, len(prompt))
        async with contextlib.aclosing(relay.outputs()) as outputs:
            async for _, output in outputs:
                delta = transcript.extend(output)
                previous_at = self.metrics.record(delta, arrived_at, previous_at)
                if delta.finish_reason:
                    break
                yield delta
        # Outside the block, so that after a stop string no worker waits for a slow reader.
        yield delta

    async def _tokenize(self, request: Request) -> Sequence[int]:
        match request.prompt:
            case Chat(messages):
                chars = sum(len(message.role) + len(message.content) for message in messages)
                encode = functools.partial(self.tokenizer.encode_chat, messages)
            case str(text) if text:
                chars = len(text)
                encode = functools.partial(self.tokenizer.encode_prompt, text)
            case str():
                return []
            case tokens:
                return tokens
        max_model_len, _ = self._fleet.limits()
        if chars > max_model_len * self.tokenizer.max_token_chars:
            problem = f"{chars} characters can't fit the context of {max_model_len} tokens"
            raise InvalidRequest(request.prompt_field, problem)
        return encode() if chars <= INLINE_CHARS else await asyncio.to_thread(encode)

    def _job(self, request: Request, prompt: Sequence[int]) -> pb.Generate:
        """Everything that a worker is told has been checked and filled in here."""
        max_model_len, vocab_size = self._fleet.limits()
        max_tokens = _max_tokens(request, len(prompt), max_model_len)
        if min(prompt) < 0 or max(prompt) >= vocab_size:
            problem = f"token ids must be from 0 to {vocab_size - 1}"
            raise InvalidRequest(request.prompt_field, problem)
        asked, defaults = request.sampling, self._defaults
        temperature = defaults.temperature if asked.temperature is None else asked.temperature
        top_k = defaults.top_k if asked.top_k is None else asked.top_k
        return pb.Generate(
            prompt=prompt,
            max_tokens=max_tokens,
            stop_token_ids=() if asked.ignore_eos else defaults.end_tokens,
            temperature=temperature if temperature >= NEGLIGIBLE else 0.0,
            top_k=top_k if 0 < top_k < vocab_size else None,
            top_p=max(asked.top_p or defaults.top_p, NEGLIGIBLE),
            seed=secrets.randbits(64) if asked.seed is None else asked.seed % 2**64,
            logprobs=None if request.logprobs is None else min(request.logprobs, vocab_size),
        )


def new_request_id() -> str:
    return uuid.uuid4().hex


def _max_tokens(request: Request, prompt_tokens: int, max_model_len: int) -> int:
    if prompt_tokens == 0:
        raise InvalidRequest(request.prompt_field, "must not be empty")
    room = max_model_len - prompt_tokens
    context = f"the maximum context length is {max_model_len} tokens"
    if room < 1:
        problem = f"{prompt_tokens} tokens leave no room for output: {context}"
        raise InvalidRequest(request.prompt_field, problem)
    asked = request.sampling.max_tokens
    if asked is None:
        return min(request.default_max_tokens or room, room)
    if asked > room:
        problem = f"{asked} is too many after a prompt of {prompt_tokens} tokens: {context}"
        raise InvalidRequest(request.max_tokens_field, problem)
    return asked
