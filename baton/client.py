"""Python clients for the gRPC API. A failed call raises `grpc.RpcError`."""

from collections.abc import AsyncGenerator, Generator, Iterable, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, Self, TypedDict, Unpack

import grpc

from baton.v1 import inference_pb2 as pb
from baton.v1.inference_pb2_grpc import InferenceStub

__all__ = ["AsyncClient", "Client", "Generation"]

_ADDRESS = "127.0.0.1:9000"
_OPTIONS = [("grpc.enable_http_proxy", 0)]

_Prompt = str | Sequence[int] | Sequence[Mapping[str, str]]


class _Sampling(TypedDict, total=False):
    max_tokens: int | None
    temperature: float | None
    top_p: float | None
    top_k: int | None
    seed: int | None
    stop: str | Sequence[str] | None
    ignore_eos: bool
    logprobs: int | None


@dataclass(frozen=True, slots=True, kw_only=True)
class Generation:
    """A whole answer, or one piece of a streamed one."""

    text: str
    token_ids: list[int]
    logprobs: list[pb.TokenLogprobs]
    """One for each token, if they were asked for."""
    finish_reason: str | None
    """Either "stop" or "length". None in each piece but the last, as is `usage`."""
    usage: pb.Usage | None


class Client:
    """A prompt is text, a list of token ids, or a list of {"role": ..., "content": ...}."""

    def __init__(self, address: str = _ADDRESS) -> None:
        self._channel = grpc.insecure_channel(address, _OPTIONS)
        self._stub = InferenceStub(self._channel)

    def generate(
        self, prompt: _Prompt, *, timeout: float | None = None, **sampling: Unpack[_Sampling]
    ) -> Generation:
        return _join(list(self.stream(prompt, timeout=timeout, **sampling)))

    def stream(
        self, prompt: _Prompt, *, timeout: float | None = None, **sampling: Unpack[_Sampling]
    ) -> Generator[Generation]:
        """Yield the answer piece by piece. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, sampling), timeout=timeout)
        try:
            yield from map(_piece, call)
        finally:
            call.cancel()

    def close(self) -> None:
        self._channel.close()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()


class AsyncClient:
    """`Client` for asyncio. Make it on the event loop that will use it."""

    def __init__(self, address: str = _ADDRESS) -> None:
        self._channel = grpc.aio.insecure_channel(address, _OPTIONS)
        self._stub = InferenceStub(self._channel)

    async def generate(
        self, prompt: _Prompt, *, timeout: float | None = None, **sampling: Unpack[_Sampling]
    ) -> Generation:
        return _join([piece async for piece in self.stream(prompt, timeout=timeout, **sampling)])

    async def stream(
        self, prompt: _Prompt, *, timeout: float | None = None, **sampling: Unpack[_Sampling]
    ) -> AsyncGenerator[Generation]:
        """Yield the answer piece by piece. Closing the generator cancels the request."""
        call = self._stub.Generate(_request(prompt, sampling), timeout=timeout)
        try:
            async for response in call:
                yield _piece(response)
        finally:
            call.cancel()

    async def close(self) -> None:
        await self._channel.close()

    async def __aenter__(self) -> Self:
        return self

    async def __aexit__(self, *_: object) -> None:
        await self.close()


def _request(prompt: Iterable[Any], sampling: Mapping[str, Any]) -> pb.GenerateRequest:
    if isinstance(stop := sampling.get("stop"), str):
        sampling = {**sampling, "stop": [stop]}
    request = pb.GenerateRequest(sampling=pb.Sampling(**sampling))
    if isinstance(prompt, str):
        request.prompt = prompt
        return request
    for item in prompt:
        if isinstance(item, Mapping):
            request.messages.add(**item)
        else:
            request.token_ids.append(item)
    return request


def _piece(response: pb.GenerateResponse) -> Generation:
    reason = None
    if response.finish_reason:
        reason = pb.FinishReason.Name(response.finish_reason).removeprefix("FINISH_REASON_").lower()
    return Generation(
        text=response.text,
        token_ids=list(response.token_ids),
        logprobs=list(response.logprobs),
        finish_reason=reason,
        usage=response.usage if response.HasField("usage") else None,
    )


def _join(pieces: Sequence[Generation]) -> Generation:
    return Generation(
        text="".join(piece.text for piece in pieces),
        token_ids=[token for piece in pieces for token in piece.token_ids],
        logprobs=[entry for piece in pieces for entry in piece.logprobs],
        finish_reason=pieces[-1].finish_reason,
        usage=pieces[-1].usage,
    )
