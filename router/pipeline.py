"""What happens to a request, whichever API it came through."""

import asyncio
import contextlib
import uuid
from collections.abc import AsyncGenerator, Callable, Sequence
from concurrent.futures import Executor, ThreadPoolExecutor
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypeVar

from baton.settings import Settings
from baton.v1 import worker_pb2 as pb
from router.dispatch.dispatcher import Dispatcher
from router.dispatch.fleet import Fleet, Limits
from router.dispatch.jobs import build_jobs, check_token_ids
from router.metrics import Metrics, RequestTimer
from router.protocol.conversation import Chat
from router.protocol.defaults import Defaults, load_defaults
from router.protocol.errors import InvalidRequest, Overloaded, Unavailable, UnknownModel
from router.protocol.request import MAX_CHOICES, Delta, Echo, GenerationRequest, Prompt, Usage
from router.text.constraints import build_grammar
from router.text.detokenizer import Detokenizer
from router.text.output_parser import OutputFormat, OutputParser
from router.text.template import Template
from router.text.tokenizer import Tokenizer, load_tokenizer

T = TypeVar("T")

INLINE_SIZE = 1000
"""So many characters or tokens take the event loop about as long as waking a thread would."""
MAX_PROMPT_CHARS = 2**23
"""The tokenizer can take hundreds of bytes of memory for each."""


@dataclass(frozen=True, slots=True)
class ModelAssets:
    """The parts of a checkpoint that the router reads."""

    tokenizer: Tokenizer
    template: Template
    defaults: Defaults

    @classmethod
    def load(cls, folder: Path, settings: Settings) -> Self:
        """Blocks. Raises SetupError."""
        tokenizer = load_tokenizer(folder, settings.chat_template, settings.trust_remote_code)
        template = Template(tokenizer, settings.tool_call_parser, settings.reasoning_parser)
        defaults = load_defaults(folder, tokenizer.end_token, settings.ignore_generation_config)
        return cls(tokenizer, template, defaults)


class Pipeline:
    """Its methods raise RequestError."""

    def __init__(self, assets: ModelAssets, fleet: Fleet) -> None:
        self.model_name = fleet.settings.served_model_name or fleet.settings.model
        self.tokenizer = assets.tokenizer
        self.metrics = Metrics(self.model_name, fleet)
        self._template, self._defaults = assets.template, assets.defaults
        self.fleet = fleet
        self._max_waiting = fleet.settings.max_num_queued_reqs
        self._waiting = 0
        """Prompts that have no token yet."""
        self._tokenizer_pool = ThreadPoolExecutor(1)
        """For text that no context length limits, so that it can't take every thread."""
        self._tokenizer_jobs = 0

    @property
    def limits(self) -> Limits | None:
        """None while no request would be served: there is no decode worker, or we are stopping."""
        try:
            return self.fleet.limits()
        except Unavailable:
            return None

    def check_model(self, name: str | None) -> None:
        if name and name != self.model_name:
            problem = f"the model served here is {self.model_name!r}, not {name!r}"
            raise UnknownModel("model", problem)

    async def generate(self, request: GenerationRequest, request_id: str) -> AsyncGenerator[Delta]:
        """Close the generator to abort the request."""
        self.check_model(request.model)
        if self._waiting >= self._max_waiting:
            raise Overloaded(f"{self._waiting} prompts are already waiting; try again shortly")
        n = request.sampling.n
        count = len(request.prompts)
        if count * n > MAX_CHOICES:
            problem = f"{count} prompts with n = {n} make more than {MAX_CHOICES} choices"
            raise InvalidRequest(request.prompt_field, problem)
        timer = RequestTimer(self.metrics)
        waiting = set(range(count))
        self._waiting += count
        self.fleet.open_requests += 1
        dispatcher = None
        try:
            size = INLINE_SIZE if request.constraint else sum(map(_size, request.prompts)) * n
            limits = self.fleet.limits()
            jobs, output_format = await offload(size, self._preprocess, request, limits)
            processor = _OutputProcessor(request, request_id, jobs, output_format, self.tokenizer)
            dispatcher = Dispatcher(self.fleet, request_id, jobs)
            async with contextlib.aclosing(dispatcher.outputs()) as outputs:
                async for index, output in outputs:
                    if waiting and index // n in waiting:
                        waiting.remove(index // n)
                        self._waiting -= 1
                    delta = processor.extend(index, output)
                    timer.record(delta)
                    if delta.finish_reason and not output.finish_reason:
                        dispatcher.stop(index)
                    yield delta
        except InvalidRequest as error:
            if dispatcher is None:
                raise
            # A worker can fault only the grammar, and doesn't know which field that came from.
            field = request.constraint.field if request.constraint else "tools"
            raise InvalidRequest(field, error.problem) from None
        finally:
            self._waiting -= len(waiting)
            self.fleet.open_requests -= 1
            timer.close()

    async def tokenize(self, prompt: str | Chat, add_special_tokens: bool = True) -> list[int]:
        """As `generate` would, but also past the context length."""

        def encode() -> list[int]:
            if isinstance(prompt, Chat):
                rendered = self._template.render(prompt)
                _bounded(rendered.text, "messages")
                return self._template.encode(rendered)
            method = self.tokenizer.encode_prompt if add_special_tokens else self.tokenizer.encode
            return method(_bounded(prompt, "prompt"))

        return await self._run_queued(_size(prompt), encode)

    async def detokenize(self, tokens: Sequence[int], field: str) -> str:
        size = max(self.tokenizer.size, self.limits.vocab_size if self.limits else 0)

        def decode() -> str:
            check_token_ids(tokens, size, field)
            return self.tokenizer.decode(tokens)

        return await self._run_queued(len(tokens), decode)

    async def _run_queued(self, size: int, function: Callable[[], T]) -> T:
        if size >= INLINE_SIZE and self._tokenizer_jobs >= self._max_waiting:
            raise Overloaded("too many texts are waiting for the tokenizer; try again shortly")
        self._tokenizer_jobs += 1
        try:
            return await offload(size, function, pool=self._tokenizer_pool)
        finally:
            self._tokenizer_jobs -= 1

    def _preprocess(
        self, request: GenerationRequest, limits: Limits
    ) -> tuple[list[pb.Generate], OutputFormat | None]:
        def fitting(text: str) -> str:
            if len(text) > limits.max_model_len * self.tokenizer.max_token_chars:
                problem = f"can't fit the context of {limits.max_model_len} tokens"
                raise InvalidRequest(request.prompt_field, f"{len(text)} characters {problem}")
            return _bounded(text, request.prompt_field)

        prompts: list[Sequence[int]] = []
        output_format, required = None, []
        for prompt in request.prompts:
            if isinstance(prompt, Chat):
                rendered = self._template.render(prompt)
                text = fitting(rendered.text)
                output_format = self._template.output_format(prompt, text, bool(request.constraint))
                required = [tool.function for tool in prompt.required]
                prompts.append(self._template.encode(rendered))
            elif isinstance(prompt, str):
                prompts.append(self.tokenizer.encode_prompt(fitting(prompt)) if prompt else [])
            else:
                prompts.append(prompt)
        grammar = build_grammar(request.constraint, output_format, required, self.tokenizer.added)
        return build_jobs(request, prompts, grammar, self._defaults, limits), output_format


class _OutputProcessor:
    """The workers' outputs for one request, turned into deltas."""

    def __init__(
        self,
        request: GenerationRequest,
        request_id: str,
        jobs: Sequence[pb.Generate],
        output_format: OutputFormat | None,
        tokenizer: Tokenizer,
    ) -> None:
        self._request, self._jobs = request, jobs
        self._unfinished = len(jobs)
        sampling = request.sampling
        self._usage = Usage(sum(len(job.prompt) for job in jobs[:: sampling.n]))
        self._detokenizers: list[Detokenizer] = []
        for index in range(len(jobs)):
            id_stem = f"{request_id[:16]}_{index}"
            parser = OutputParser(output_format, id_stem) if output_format else None
            detokenizer = Detokenizer(tokenizer, sampling.stop, sampling.min_tokens, parser)
            self._detokenizers.append(detokenizer)

    def extend(self, index: int, output: pb.Output) -> Delta:
        request, usage = self._request, self._usage
        detokenizer = self._detokenizers[index]
        first = detokenizer.length == 0
        if request.sampling.max_tokens == 0:
            delta = Delta("", [], [], "length")
        else:
            delta = detokenizer.extend(output)
        if first and index % request.sampling.n == 0:
            usage.cached_tokens += output.cached_tokens
        if first and request.echo:
            delta.echo = Echo(self._jobs[index].prompt, output.prompt_logprobs)
        usage.completion_tokens += len(delta.token_ids)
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
    if prompt.tools or prompt.variables or any(turn.tool_calls for turn in prompt.messages):
        return INLINE_SIZE
    return sum(
        len(turn.content or "") + len(turn.reasoning or turn.reasoning_content or "") + 20
        for turn in prompt.messages
    )
