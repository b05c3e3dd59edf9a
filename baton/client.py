"""Python clients for the gRPC API. A failed call raises `grpc.RpcError`."""

import json
import os
from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self, TypedDict, Unpack

import grpc

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "Client", "Generation"]

_ADDRESS = "127.0.0.1:9000"
# A long prompt's log-probabilities are one large message.
_CHANNEL = [("grpc.enable_http_proxy", 0), ("grpc.max_receive_message_length", -1)]

_Json = Mapping[str, Any]
_Prompt = str | Sequence[int] | Sequence[_Json]


class _Options(TypedDict, total=False):
    """`timeout`, and the fields of GenerateRequest and its Sampling."""

    timeout: float | None
    max_tokens: int | None
    min_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    min_p: float | None
    seed: int | None
    presence_penalty: float | None
    frequency_penalty: float | None
    repetition_penalty: float | None
    logit_bias: Mapping[int, float] | None
    stop: str | Sequence[str] | None
    stop_token_ids: Sequence[int] | None
    ignore_eos: bool
    bad_words: Sequence[str] | None
    allowed_token_ids: Sequence[int] | None
    logprobs: int | None
    prompt_logprobs: int | None
    json_schema: _Json | None
    regex: str | None
    grammar: str | None
    choices: Sequence[str] | None
    tools: Sequence[_Json] | None
    tool_choice: str | None
    parallel_tool_calls: bool | None
    chat_template_kwargs: _Json | None
    reasoning_effort: str | None
    continue_final_message: bool
    cache_salt: str | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """A whole answer, or one piece of a streamed one."""

    index: int
    """Which of `n` answers."""
    text: str
    reasoning: str
    tool_calls: list[pb.ToolCall]
    token_ids: list[int]
    logprobs: list[pb.TokenLogprobs]
    """One for each token, if they were asked for."""
    prompt_logprobs: list[pb.TokenLogprobs]
    """One for each prompt token after the first, if they were asked for."""
    finish_reason: str | None
    """One of "stop", "length" and "tool_calls". None in each of an answer's pieces but the last."""
    usage: pb.Usage | None
    """The whole request's. None in each of a stream's pieces but the last."""


class _Connection:
    _grpc: Any

    def __init__(
        self, address: str = _ADDRESS, *, api_key: str | None = None, tls: bool | str | Path = False
    ) -> None:
        """`api_key` defaults to BATON_API_KEY. `tls` is True, or the file of a CA to trust."""
        if tls:
            roots = None if tls is True else Path(tls).read_bytes()
            credentials = grpc.ssl_channel_credentials(roots)
            self._channel = self._grpc.secure_channel(address, credentials, _CHANNEL)
        else:
            self._channel = self._grpc.insecure_channel(address, _CHANNEL)
        self._stub = InferenceStub(self._channel)
        key = api_key or os.environ.get("BATON_API_KEY")
        self._metadata = [("authorization", f"Bearer {key}")] if key else []

    def _generate(self, prompt: _Prompt, n: int, options: Mapping[str, Any]) -> Any:
        fields = dict(options)
        timeout = fields.pop("timeout", None)
        sampling = {name: fields.pop(name) for name in options if hasattr(pb.Sampling(), name)}
        for name in ("stop", "bad_words"):
            if isinstance(sampling.get(name), str):
                sampling[name] = [sampling[name]]
        if sampling.get("allowed_token_ids") in ([], ()):  # Protobuf would send it as no limit.
            raise ValueError("allowed_token_ids must not be empty")
        if isinstance(choices := fields.get("choices"), str) or choices in ([], ()):
            # Protobuf would send a string's letters, and an empty list as no constraint.
            raise ValueError("choices must be a list of one or more strings")
        request = pb.GenerateRequest(sampling=pb.Sampling(n=n, **sampling), **_wire(prompt, fields))
        return self._stub.Generate(request, timeout=timeout, metadata=self._metadata)

    def _tokenize(self, prompt: str | Sequence[_Json], fields: Mapping[str, Any]) -> Any:
        request = pb.TokenizeRequest(**_wire(prompt, fields))
        return self._stub.Tokenize(request, metadata=self._metadata)

    def _detokenize(self, tokens: Sequence[int]) -> Any:
        request = pb.DetokenizeRequest(token_ids=tokens)
        return self._stub.Detokenize(request, metadata=self._metadata)

    def _get_model(self) -> Any:
        return self._stub.GetModel(pb.GetModelRequest(), metadata=self._metadata)


class Client(_Connection):
    """A prompt is text, a list of token ids, or a list of {"role": ..., "content": ...}."""

    _grpc = grpc

    def generate(self, prompt: _Prompt, **options: Unpack[_Options]) -> Generation:
        return self.sample(prompt, 1, **options)[0]

    def sample(self, prompt: _Prompt, n: int, **options: Unpack[_Options]) -> list[Generation]:
        """`n` answers, for which the prompt is computed once."""
        return _join(list(self.stream(prompt, n=n, **options)))

    def stream(
        self, prompt: _Prompt, *, n: int = 1, **options: Unpack[_Options]
    ) -> Generator[Generation]:
        """Yield the answer piece by piece. Closing the generator cancels the request."""
        call = self._generate(prompt, n, options)
        try:
            yield from map(_piece, call)
        finally:
            call.cancel()

    def tokenize(self, prompt: str | Sequence[_Json], **fields: Any) -> list[int]:
        """The keywords are TokenizeRequest's."""
        return list(self._tokenize(prompt, fields).token_ids)

    def detokenize(self, tokens: Sequence[int]) -> str:
        return self._detokenize(tokens).text

    def get_model(self) -> pb.Model:
        return self._get_model()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient(_Connection):
    """`Client` for asyncio. Make it on the event loop that will use it."""

    _grpc = grpc.aio

    async def generate(self, prompt: _Prompt, **options: Unpack[_Options]) -> Generation:
        return (await self.sample(prompt, 1, **options))[0]

    async def sample(
        self, prompt: _Prompt, n: int, **options: Unpack[_Options]
    ) -> list[Generation]:
        return _join([piece async for piece in self.stream(prompt, n=n, **options)])

    async def stream(
        self, prompt: _Prompt, *, n: int = 1, **options: Unpack[_Options]
    ) -> AsyncGenerator[Generation]:
        call = self._generate(prompt, n, options)
        try:
            async for response in call:
                yield _piece(response)
        finally:
            call.cancel()

    async def tokenize(self, prompt: str | Sequence[_Json], **fields: Any) -> list[int]:
        return list((await self._tokenize(prompt, fields)).token_ids)

    async def detokenize(self, tokens: Sequence[int]) -> str:
        return (await self._detokenize(tokens)).text

    async def get_model(self) -> pb.Model:
        return await self._get_model()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _wire(prompt: Iterable[Any], fields: Mapping[str, Any]) -> dict[str, Any]:
    """A request's fields, with JSON as text."""
    wire = _as_text(fields, "json_schema", "chat_template_kwargs")
    if tools := wire.get("tools"):
        # OpenAI's shape will do too.
        wire["tools"] = [_as_text(tool.get("function", tool), "parameters") for tool in tools]
    if isinstance(prompt, str):
        return wire | {"prompt": prompt}
    items = list(prompt)
    is_chat = bool(items) and isinstance(items[0], Mapping)
    return wire | {"messages" if is_chat else "token_ids": items}


def _as_text(fields: Mapping[str, Any], *names: str) -> dict[str, Any]:
    texts = {n: json.dumps(fields[n]) for n in names if isinstance(fields.get(n), Mapping)}
    return {**fields, **texts}


def _piece(response: pb.GenerateResponse) -> Generation:
    reason = None
    if response.finish_reason:
        reason = pb.FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_").lower()
    return Generation(
        index=response.index,
        text=response.text,
        reasoning=response.reasoning,
        tool_calls=list(response.tool_calls),
        token_ids=list(response.token_ids),
        logprobs=list(response.logprobs),
        prompt_logprobs=list(response.prompt_logprobs),
        finish_reason=reason,
        usage=response.usage if response.HasField("usage") else None,
    )


def _join(stream: Sequence[Generation]) -> list[Generation]:
    answers: dict[int, list[Generation]] = {}
    for piece in stream:
        answers.setdefault(piece.index, []).append(piece)
    return [
        Generation(
            index=index,
            text="".join(piece.text for piece in pieces),
            reasoning="".join(piece.reasoning for piece in pieces),
            tool_calls=_join_calls(call for piece in pieces for call in piece.tool_calls),
            token_ids=[token for piece in pieces for token in piece.token_ids],
            logprobs=[entry for piece in pieces for entry in piece.logprobs],
            prompt_logprobs=pieces[0].prompt_logprobs,
            finish_reason=pieces[-1].finish_reason,
            usage=stream[-1].usage,
        )
        for index, pieces in sorted(answers.items())
    ]


def _join_calls(pieces: Iterable[pb.ToolCall]) -> list[pb.ToolCall]:
    calls: dict[int, pb.ToolCall] = {}
    for piece in pieces:
        first = pb.ToolCall(index=piece.index, id=piece.id, name=piece.name)
        calls.setdefault(piece.index, first).arguments += piece.arguments
    return list(calls.values())
