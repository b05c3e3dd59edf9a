"""The trial requests that a version's workers must answer before they get a client's."""

import asyncio
import contextlib

from baton.v1 import inference_pb2 as pb
from router.api.grpc_messages import read_generate
from router.assets import ModelAssets
from router.pipeline import Pipeline, new_request_id

OUTPUT_TOKENS = 4
_TEXT = "A prompt of this length is computed by a prefill worker, and then handed off. " * 4


async def prove(pipeline: Pipeline, assets: ModelAssets, count: int) -> None:
    """`count` at once, which placement spreads over the workers. Raises RequestError."""
    room = pipeline.fleet.limits(assets.source).max_model_len - 1
    max_tokens = min(OUTPUT_TOKENS, room)
    prompt = assets.tokenizer.encode_prompt(_TEXT)[: room + 1 - max_tokens]

    async def send() -> None:
        request_id = new_request_id()
        sampling = pb.Sampling(max_tokens=max_tokens, ignore_eos=True, logprobs=0)
        message = pb.GenerateRequest(token_ids=prompt, sampling=sampling, cache_salt=request_id)
        generation = pipeline.generate(
            read_generate(message.SerializeToString()), request_id, assets
        )
        async with contextlib.aclosing(generation) as deltas:
            async for _ in deltas:
                pass

    for outcome in await asyncio.gather(*(send() for _ in range(count)), return_exceptions=True):
        if outcome:
            raise outcome
