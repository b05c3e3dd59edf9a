"""The work behind each row of the table. Each returns its figures and its streams."""

import asyncio
import math
import random
import statistics
import time
from collections.abc import Sequence

from benchmarks.serving.client import BenchmarkError, Client, Stream
from benchmarks.serving.prompts import Prompts

SHORT_TOKENS, LONG_TOKENS = 128, 1500
REPEATS = 3
BACKGROUND_TOKENS = 4000  # More than a stream can decode while three long prompts are computed.
RATES = [0.05, 0.07, 0.1, 0.15, 0.2, 0.3, 0.4, 0.55, 0.75, 1, 1.4, 1.9, 2.5, 3.3, 4.4]
FEWEST_REQUESTS, FEWEST_SECONDS = 20, 60  # A short burst would fit in the first token's limit.
FIRST_TOKEN_LIMIT_SECONDS, GAP_LIMIT_SECONDS, PASSING_SHARE = 10, 0.2, 0.9

Outcome = tuple[dict[str, float], list[Stream]]


def p99(values: Sequence[float]) -> float:
    """By nearest rank: of a request's 127 gaps, the second longest."""
    return sorted(values)[math.ceil(len(values) * 99 / 100) - 1] if values else 0.0


async def warm_up(client: Client, prompts: Prompts) -> Outcome:
    return await _output_rate(client, [Stream(prompts.draw(n), 16) for n in (32, 32, 128, 256)])


async def one_stream(client: Client, prompts: Prompts) -> Outcome:
    streams = await _in_turn(client, prompts, 32, 256)
    rates = [stream.output_tokens / (stream.chunks[-1] - stream.sent) for stream in streams]
    return {"tokens_per_second": statistics.median(rates)}, streams


async def _in_turn(
    client: Client, prompts: Prompts, prompt_tokens: int, output_tokens: int
) -> list[Stream]:
    streams = [Stream(prompts.draw(prompt_tokens), output_tokens) for _ in range(REPEATS)]
    for stream in streams:
        await client.send(stream)
    return streams


async def throughput(client: Client, prompts: Prompts) -> Outcome:
    return await _output_rate(client, [Stream(prompts.draw(256), 192) for _ in range(32)])


async def _output_rate(client: Client, streams: list[Stream], at_once: int = 16) -> Outcome:
    waiting = iter(streams)

    async def take_turns() -> None:
        for stream in waiting:
            await client.send(stream)

    await asyncio.gather(*(take_turns() for _ in range(at_once)))
    seconds = max(stream.chunks[-1] for stream in streams) - streams[0].sent
    return {"tokens_per_second": sum(s.output_tokens for s in streams) / seconds}, streams


async def prefill(client: Client, prompts: Prompts) -> Outcome:
    streams = await _in_turn(client, prompts, 2048, 1)
    rates = [len(stream.prompt) / stream.first_token_seconds for stream in streams]
    return {"tokens_per_second": statistics.median(rates)}, streams


async def interference(client: Client, prompts: Prompts) -> Outcome:
    """Four streams decode while three long prompts arrive, one after another."""
    background = [Stream(prompts.draw(SHORT_TOKENS), BACKGROUND_TOKENS) for _ in range(4)]
    long = [Stream(prompts.draw(LONG_TOKENS), 1) for _ in range(3)]
    tasks = [asyncio.create_task(client.send(stream)) for stream in background]

    async def hear_from_all(after: float) -> None:
        while not all(stream.reads and stream.reads[-1][0] > after for stream in background):
            for task in (await asyncio.wait(tasks, timeout=0.01))[0]:
                task.result()
                raise BenchmarkError("A stream ended before the long prompts did.")

    try:
        await hear_from_all(0)
        await hear_from_all(time.perf_counter())
        for stream in long:
            await client.send(stream)
        start = long[0].sent
        end = long[-1].chunks[0]
        await hear_from_all(end)  # A stall counts only once the chunk that ends it has come.
    finally:
        for task in tasks:
            task.cancel()
    for stream in background:
        stream.parse()
    gaps = [gap for stream in background for gap in stream.gaps(start, end)]
    first_token = statistics.median(stream.first_token_seconds for stream in long)
    return {"p99_gap_ms": 1000 * p99(gaps), "first_token_seconds": first_token}, background + long


def arrivals(rate: float, seed: int) -> list[tuple[float, int]]:
    """Each request's prompt tokens, after its wait since the one before."""
    generator = random.Random(seed)
    count = max(FEWEST_REQUESTS, rate * FEWEST_SECONDS)
    lengths = [SHORT_TOKENS, SHORT_TOKENS, SHORT_TOKENS, LONG_TOKENS] * round(count / 4)
    generator.shuffle(lengths)
    waits = [generator.expovariate(1) for _ in lengths[1:]]
    mean = statistics.mean(waits)
    return list(zip([0.0, *(wait / mean / rate for wait in waits)], lengths, strict=True))


async def goodput(client: Client, prompts: Prompts, rate: float, seed: int) -> Outcome:
    """The share of Poisson arrivals that are served within the limits."""
    streams = []
    tasks = []
    due = time.perf_counter()
    for wait, tokens in arrivals(rate, seed):
        streams.append(Stream(prompts.draw(tokens), 128))
        due += wait
        if tasks:
            # An idle server has no memory of the pause, so the schedule skips the rest of it.
            await asyncio.wait(tasks, timeout=max(0, due - time.perf_counter()))
            due = min(due, time.perf_counter())
        tasks.append(asyncio.create_task(client.send(streams[-1])))
    await asyncio.gather(*tasks)
    return {"share": sum(map(within_limits, streams)) / len(streams)}, streams


def within_limits(stream: Stream) -> bool:
    prompt_enough = stream.first_token_seconds <= FIRST_TOKEN_LIMIT_SECONDS
    return prompt_enough and p99(stream.gaps()) < GAP_LIMIT_SECONDS
