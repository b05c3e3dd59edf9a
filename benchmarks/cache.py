"""What the caches save, through real prefill and decode workers and the router's dispatcher.

python -m benchmarks.cache

The workers share this process, with a thread each, and talk over gRPC and NIXL.
"""

import asyncio
import contextlib
import statistics
import time

from baton.settings import Settings
from tests.support.fleet import Cluster, cluster, job
from tests.support.models import smollm, tiny
from tests.support.oracle import random_prompt

DEFAULT_LOCAL = Settings.model_fields["local_prefill_tokens"].default
FAST = dict(dtype="auto", num_blocks=2000, max_num_seqs=8, local_prefill_tokens=DEFAULT_LOCAL)
ROUNDS = 5


async def first_token_seconds(service: Cluster, prompt: list[int]) -> float:
    started = time.perf_counter()
    await service.run(job(prompt, 1, logprobs=None))
    return time.perf_counter() - started


async def repeated_prompt(service: Cluster) -> None:
    prompts = [random_prompt(1500, seed) for seed in range(ROUNDS)]
    rounds = [[await first_token_seconds(service, p) for _ in range(2)] for p in prompts]
    cold, warm = map(statistics.median, zip(*rounds, strict=True))
    print(
        f"  1,500 tokens: cold {cold:.3f} s, repeated {warm:.3f} s: {cold / warm:.0f} times sooner"
    )


async def chat(service: Cluster) -> None:
    history = []
    before = service.computed()
    for turn in range(5):
        history += random_prompt(200, seed=turn)
        history += (await service.run(job(history, 200)))[0].tokens
    ratio = (service.computed() - before) / 1000
    print(f"  five turns: {ratio:.3f} times the new turns' tokens computed")


async def late_bytes(service: Cluster) -> None:
    engine = service.servers[0].role.loop.engine
    page, slot = (engine.model.layout.entry_bytes(kind) for kind in ("kv", "state"))
    size, budget, worst = engine.config.block_size, engine.config.token_budget, 0.0
    names = "kv_transfer_late_bytes_total", "kv_transfer_bytes_total"
    for seed in range(ROUNDS):
        before = [service.metric(name) for name in names]
        await service.run(job(random_prompt(1500, seed=-1 - seed), 1))
        late, moved = (service.metric(n) - start for n, start in zip(names, before, strict=True))
        worst = max(worst, late)
    last_chunk = -(-(1499 % budget) // size) * page + slot
    print(
        f"  left to pull when prefill ends, at worst: {worst / moved:.2f} of the hand-off, "
        f"{worst / last_chunk:.2f} of the last chunk and the state"
    )


async def stream_gaps(service: Cluster, prompts: list[list[int]]) -> tuple[float, float]:
    """Medians: the prompts' time to a token, and the longest gap that each leaves in a stream."""
    gaps, stalls, firsts = [], [], []

    async def stream() -> None:
        jobs = [job(random_prompt(200, seed), 4000, logprobs=None) for seed in range(4)]
        async with contextlib.aclosing(service.dispatcher(*jobs).outputs()) as outputs:
            last = time.perf_counter()
            async for index, _ in outputs:
                if index == 3:
                    gaps.append(-last + (last := time.perf_counter()))

    async def pass_gaps(count: int) -> None:
        count += len(gaps)
        while len(gaps) < count:
            await asyncio.sleep(0.01)

    streaming = asyncio.create_task(stream())
    for prompt in prompts:
        await pass_gaps(4)
        start = len(gaps)
        firsts.append(await first_token_seconds(service, prompt))
        await pass_gaps(2)
        stalls.append(max(gaps[start:]))
    streaming.cancel()
    return statistics.median(firsts), statistics.median(stalls)


async def local_or_split() -> None:
    print("SmolLM2 beside four streams: a prompt computed on decode, against one handed off")
    print("  tokens  first token  longest gap")
    async with (
        cluster(smollm(), **FAST | dict(local_prefill_tokens=10**6)) as local,
        cluster(smollm(), **FAST | dict(local_prefill_tokens=0)) as split,
    ):
        for tokens in (4, 8, 16, 32, 64, 128):
            prompts = [random_prompt(tokens + 1, seed) for seed in range(ROUNDS)]
            here, there = [await stream_gaps(service, prompts) for service in (local, split)]
            print(f"{tokens:8}{here[0] / there[0]:13.2f}{here[1] / there[1]:13.2f}")


async def main() -> None:
    async with cluster(smollm(), **FAST) as service:
        print("SmolLM2-135M")
        for measure in (repeated_prompt, chat, late_bytes):
            await measure(service)
    async with cluster(tiny("nemotron_h"), **FAST) as service:
        print("A tiny Nemotron-H, which is recurrent")
        for measure in (chat, late_bytes):
            await measure(service)
    await local_or_split()


if __name__ == "__main__":
    asyncio.run(main())
