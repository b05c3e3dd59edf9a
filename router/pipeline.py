"""What happens to a request, whichever API it came through."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from typing import Any, TypeVar

from baton.v1 import worker_pb2 as pb
from router.admission import RouterQueue
from router.assets import ModelAssets
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.fleet import Fleet, Limits
from router.dispatch.jobs import check_token_ids
from router.metrics import Metrics, RequestTimer
from router.preparation import Prepared, bounded, prepare
from router.protocol.conversation import Chat
from router.protocol.errors import (
    InvalidRequest,
    Overloaded,
    Unavailable,
)
from router.protocol.request import MAX_CHOICES, Delta, Echo, GenerationRequest, Prompt, Usage
from router.records.log import RequestLog
from router.records.record import GenerationRecord
from router.text.detokenizer import Detokenizer
from router.text.output_parser import OutputParser
from router.text.tokenizer import Tokenizer
from router.versions import Versions

T = TypeVar("T")

INLINE_SIZE = 1000
"""So many characters or tokens take the event loop about as long as waking a thread would."""
LONG_SIZE = 2**19
"""Past this, texts are tokenized one at a time."""


class Pipeline:
    """Its methods raise RequestError."""

    def __init__(self, assets: Versions, fleet: Fleet) -> None:
        self.metrics = Metrics(fleet)
        self.assets, self.fleet = assets, fleet
        self.queue = RouterQueue(fleet.settings)
        self.log = RequestLog(fleet.settings)
        self._tokenizer_pool = ThreadPoolExecutor(1)
        """For long text, so that it can't take every thread, or all the memory."""
        self._tokenizer_jobs = 0

    @property
    def model_name(self) -> str:
        return self.assets.latest.names[0]

    @property
    def tokenizer(self) -> Tokenizer:
        return self.assets.latest.tokenizer

    @property
    def limits(self) -> Limits | None:
        """None while no request would be served: there is no decode worker, or we are stopping."""
        try:
            return self.fleet.limits(self.assets.latest.source)
        except Unavailable:
            return None

    def check_model(self, name: str | None) -> None:
        self.assets.named(name)

    async def assets_for(self, request: GenerationRequest, request_id: str) -> ModelAssets:
        """During an update this may wait, with a place in the queue that the caller releases."""
        self.queue.choices.hold(1, request_id)
        return await self.assets.current(request.model)

    async def generate(
        self, request: GenerationRequest, request_id: str, assets: ModelAssets
    ) -> AsyncGenerator[Delta]:
        """Close the generator to abort the request."""
        n, count = request.sampling.n, len(request.prompts)
        if count * n > MAX_CHOICES:
            problem = f"{count} prompts with n = {n} make more than {MAX_CHOICES} choices"
            raise InvalidRequest(request.prompt_field, problem)
        self.queue.choices.hold(count * n, request_id)
        timer = RequestTimer(self.metrics)
        self.fleet.requests_of[assets.source.version] += 1
        dispatcher = None
        try:
            prepared = await self._prepare(request, assets)
            jobs = prepared.jobs
            lengths = [len(job.message.prompt) for job in jobs for _ in job.seeds]
            count_out = self.queue.enter(request_id, lengths)
            parts = request, request_id, prepared, assets.tokenizer
            processor = await offload(len(prepared.lead) * n, _OutputProcessor, *parts)
            dispatcher = Dispatcher(self.fleet, request_id, jobs, assets.source)
            dispatcher.on_first_token = count_out
            progress = processor.usage, processor.finish_reasons, dispatcher.timelines
            self.log.attach(request_id, GenerationRecord(request, assets.names[0], *progress))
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
            self.fleet.requests_of[assets.source.version] -= 1
            timer.close()

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """As `generate` would, but also past the context length."""
        template, tokenizer = self.assets.latest.template, self.tokenizer

        def encode() -> list[int]:
            if isinstance(prompt, Chat):
                rendered = template.render(prompt)
                bounded(rendered.text, "messages")
                return template.encode(rendered)
            method = tokenizer.encode_prompt if add_special_tokens else tokenizer.encode
            return method(bounded(prompt, "prompt"))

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

    async def _prepare(self, request: GenerationRequest, assets: ModelAssets) -> Prepared:
        limits = self.fleet.limits(assets.source)
        size = sum(_size(prompt) + len(request.suffix) for prompt in request.prompts)
        sampling = request.sampling
        if request.constraint or sampling.bad_words or sampling.allowed_token_ids:
            size += INLINE_SIZE
        pool = self._tokenizer_pool if size > LONG_SIZE else None
        return await offload(size, prepare, request, assets, limits, pool=pool)


class _OutputProcessor:
    """The workers' outputs for one request, turned into deltas."""

    def __init__(
        self, request: GenerationRequest, request_id: str, prepared: Prepared, tokenizer: Tokenizer
    ) -> None:
        self._request, self._jobs = request, prepared.jobs
        sampling, output_format = request.sampling, prepared.output_format
        self._unfinished = len(self._jobs) * sampling.n
        self.usage = Usage(sum(len(job.message.prompt) for job in self._jobs))
        self.finish_reasons: list[str] = []
        self._detokenizers: list[Detokenizer] = []
        for index in range(self._unfinished):
            id_stem = f"{request_id[:16]}_{index}"
            detokenizer = Detokenizer(
                tokenizer,
                sampling.stop,
                sampling.min_tokens,
                OutputParser(output_format, id_stem, tokenizer) if output_format else None,
                keep_stop=sampling.include_stop_str_in_output,
                keep_special=not sampling.skip_special_tokens,
                starts_text=prepared.starts_text,
                lead=prepared.lead,
            )
            self._detokenizers.append(detokenizer)

    def extend(self, index: int, output: pb.Output) -> Delta:
        request, usage = self._request, self.usage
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
            self.finish_reasons.append(delta.finish_reason)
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


def _size(prompt: Prompt) -> int:
    if not isinstance(prompt, Chat):
        return len(prompt) + 10
    size = sum(
        len(turn.content or "") + len(turn.reasoning or turn.reasoning_content or "") + 20
        for turn in prompt.messages
    )
    has_calls = any(turn.tool_calls for turn in prompt.messages)
    has_json = prompt.tools or prompt.variables or prompt.documents or has_calls
    return size + (INLINE_SIZE if has_json else 0)
