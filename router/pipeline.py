"""What happens to a request, whichever API it came through."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Iterable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from baton.v1 import worker_pb2 as pb
from router.admission import RouterQueue
from router.assets import AssetLoader, ModelAssets
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.fleet import Fleet, Limits
from router.dispatch.jobs import Job, build_jobs, check_token_ids
from router.metrics import Metrics, RequestTimer
from router.protocol.conversation import Chat
from router.protocol.errors import (
    ContextLengthExceeded,
    InvalidRequest,
    Overloaded,
    Unavailable,
    UnknownModel,
)
from router.protocol.request import MAX_CHOICES, Delta, Echo, GenerationRequest, Prompt, Usage
from router.text.constraints import build_grammar
from router.text.detokenizer import Detokenizer
from router.text.formats.base import OutputFormat
from router.text.output_parser import OutputParser
from router.text.tokenizer import Tokenizer

T = TypeVar("T")

INLINE_SIZE = 1000
"""So many characters or tokens take the event loop about as long as waking a thread would."""
LONG_SIZE = 2**19
"""Past this, texts are tokenized one at a time."""
MAX_PROMPT_CHARS = 2**23
"""The tokenizer can take hundreds of bytes of memory for each."""


class Pipeline:
    """Its methods raise RequestError."""

    def __init__(self, assets: AssetLoader, fleet: Fleet) -> None:
        self.model_name = fleet.settings.served_model_name or fleet.settings.model
        self.metrics = Metrics(self.model_name, fleet)
        self.assets, self.fleet = assets, fleet
        self.queue = RouterQueue(fleet.settings)
        self._tokenizer_pool = ThreadPoolExecutor(1)
        """For long text, so that it can't take every thread, or all the memory."""
        self._tokenizer_jobs = 0

    @property
    def tokenizer(self) -> Tokenizer:
        return self.assets.latest.tokenizer

    @property
    def limits(self) -> Limits | None:
        """None while no request would be served: there is no decode worker, or we are stopping."""
        try:
            return self.fleet.limits(self.assets.latest.tokenizer_hash)
        except Unavailable:
            return None

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            problem = f"the model served here is {self.model_name!r}, not {name!r}"
            raise UnknownModel("model", problem)

    async def generate(
        self, request: GenerationRequest, request_id: str, assets: ModelAssets
    ) -> AsyncGenerator[Delta]:
        """Close the generator to abort the request."""
        self.check_model(request.model)
        n, count = request.sampling.n, len(request.prompts)
        if count * n > MAX_CHOICES:
            problem = f"{count} prompts with n = {n} make more than {MAX_CHOICES} choices"
            raise InvalidRequest(request.prompt_field, problem)
        self.queue.choices.hold(count * n, request_id)
        timer = RequestTimer(self.metrics)
        self.fleet.open_requests += 1
        dispatcher = None
        try:
            jobs, output_format = await self._prepare(request, assets)
            lengths = [len(job.message.prompt) for job in jobs for _ in job.seeds]
            count_out = self.queue.enter(request_id, lengths)
            processor = _OutputProcessor(request, request_id, jobs, output_format, assets.tokenizer)
            dispatcher = Dispatcher(self.fleet, request_id, jobs, assets.tokenizer_hash)
            dispatcher.on_first_token = count_out
            async with contextlib.aclosing(dispatcher.outputs()) as outputs:
                async for index, output in outputs:
                    delta = processor.extend(index, output)
                    timer.record(delta)
                    if delta.finish_reason and not output.finish_reason:
                        dispatcher.stop(index)
                    yield delta
        except InvalidRequest as error:
            if dispatcher is None:
                raise
            # A worker can fault only the grammar, and doesn't know which field that came from.
            raise InvalidRequest(request.grammar_field, error.problem) from None
        finally:
            self.queue.release(request_id)
            self.fleet.open_requests -= 1
            timer.close()

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """As `generate` would, but also past the context length."""
        template, tokenizer = self.assets.latest.template, self.tokenizer

        def encode() -> list[int]:
            if isinstance(prompt, Chat):
                rendered = template.render(prompt)
                _bounded(rendered.text, "messages")
                return template.encode(rendered)
            method = tokenizer.encode_prompt if add_special_tokens else tokenizer.encode
            return method(_bounded(prompt, "prompt"))

        return await self._run_queued(_size(prompt), encode)

    async def detokenize(self, tokens: Sequence[int], field: str) -> str:
        size = max(self.tokenizer.size, self.limits.vocab_size if self.limits else 0)

        def decode() -> str:
            check_token_ids(tokens, size, field)
            return self.tokenizer.decode(tokens)

        return await self._run_queued(len(tokens), decode)

    async def _run_queued(self, size: int, function: Callable[[], T]) -> T:
        if size >= INLINE_SIZE and self._tokenizer_jobs >= self.fleet.settings.max_num_queued_reqs:
            raise Overloaded("too many texts are waiting for the tokenizer; try again shortly")
        self._tokenizer_jobs += 1
        try:
            return await offload(size, function, pool=self._tokenizer_pool)
        finally:
            self._tokenizer_jobs -= 1

    async def _prepare(
        self, request: GenerationRequest, assets: ModelAssets
    ) -> tuple[list[Job], OutputFormat | None]:
        limits = self.fleet.limits(assets.tokenizer_hash)
        size = sum(map(_size, request.prompts)) + (INLINE_SIZE if request.constraint else 0)
        pool = self._tokenizer_pool if size > LONG_SIZE else None
        return await offload(size, _preprocess, request, assets, limits, pool=pool)


def _preprocess(
    request: GenerationRequest, assets: ModelAssets, limits: Limits
) -> tuple[list[Job], OutputFormat | None]:
    tokenizer, template = assets.tokenizer, assets.template

    def fitting(text: str) -> str:
        if len(text) > limits.max_model_len * tokenizer.max_token_chars:
            problem = f"can't fit the context of {limits.max_model_len} tokens"
            raise ContextLengthExceeded(request.prompt_field, f"{len(text)} characters {problem}")
        return _bounded(text, request.prompt_field)

    def encode(prompt: Prompt) -> Sequence[int]:
        assert not isinstance(prompt, Chat), "a conversation is its request's only prompt"
        if isinstance(prompt, str):
            return tokenizer.encode_prompt(fitting(prompt)) if prompt else []
        return prompt

    prompts: Iterable[Sequence[int]] = map(encode, request.prompts)
    output_format, required = None, []
    if isinstance(chat := request.prompts[0], Chat):
        rendered = template.render(chat)
        text = fitting(rendered.text)
        output_format = template.output_format(chat, text, bool(request.constraint))
        required = [tool.function for tool in chat.required]
        prompts = [template.encode(rendered)]
    grammar = build_grammar(request.constraint, output_format, required, tokenizer.added)
    return build_jobs(request, prompts, grammar, assets.defaults, limits), output_format


class _OutputProcessor:
    """The workers' outputs for one request, turned into deltas."""

    def __init__(
        self,
        request: GenerationRequest,
        request_id: str,
        jobs: Sequence[Job],
        output_format: OutputFormat | None,
        tokenizer: Tokenizer,
    ) -> None:
        self._request, self._jobs = request, jobs
        sampling = request.sampling
        self._unfinished = len(jobs) * sampling.n
        self._usage = Usage(sum(len(job.message.prompt) for job in jobs))
        self._detokenizers: list[Detokenizer] = []
        for index in range(self._unfinished):
            id_stem = f"{request_id[:16]}_{index}"
            parser = OutputParser(output_format, id_stem, tokenizer) if output_format else None
            detokenizer = Detokenizer(tokenizer, sampling.stop, sampling.min_tokens, parser)
            self._detokenizers.append(detokenizer)

    def extend(self, index: int, output: pb.Output) -> Delta:
        request, usage = self._request, self._usage
        detokenizer = self._detokenizers[index]
        first, reasoned = detokenizer.length == 0, detokenizer.reasoning_tokens
        if request.sampling.max_tokens == 0:
            delta = Delta("", [], [], "length")
        else:
            delta = detokenizer.extend(output)
        if first and index % request.sampling.n == 0:
            usage.cached_tokens += output.cached_tokens
        if first and request.echo:
            job = self._jobs[index // request.sampling.n]
            delta.echo = Echo(job.message.prompt, job.scores)
        usage.completion_tokens += len(delta.token_ids)
        usage.reasoning_tokens += detokenizer.reasoning_tokens - reasoned
        delta.index, delta.usage = index, usage
        if delta.finish_reason:
            self._unfinished -= 1
            delta.last = self._unfinished == 0
        return delta


def new_request_id() -> str:
    return uuid.uuid4().hex


async def offload(
    size: int, function: Callable[..., T], *arguments: Any, pool: Executor | None = None
) -> T:
    """Call it, in a thread if its input is large enough to stall other streams."""
    if size < INLINE_SIZE:
        return function(*arguments)
    return await asyncio.get_running_loop().run_in_executor(pool, function, *arguments)


def _bounded(text: str, field: str) -> str:
    if len(text) > MAX_PROMPT_CHARS:
        raise InvalidRequest(field, f"is longer than {MAX_PROMPT_CHARS} characters")
    return text


def _size(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return len(prompt) + 10
    size = sum(
        len(turn.content or "") + len(turn.reasoning or turn.reasoning_content or "") + 20
        for turn in prompt.messages
    )
    has_json = prompt.tools or prompt.variables or any(turn.tool_calls for turn in prompt.messages)
    return size + (INLINE_SIZE if has_json else 0)
