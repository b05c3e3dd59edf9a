"""The checks that no amount or size of valid work breaks the service."""

import asyncio
import json
from collections import Counter
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor

import grpc

from baton.client import AsyncClient
from deploy.cli.verify.judging import CheckResult, rescore, verdict
from deploy.cli.verify.subject import COUNT, Subject
from router.protocol.request import MAX_CHOICES

_LONGEST_PROMPT = 16_384
"""A CPU would take too long over more."""


def bursts(subject: Subject) -> Iterator[CheckResult]:
    """Three times what the queue takes, at once."""
    size = 3 * subject.settings.max_num_queued_reqs
    prompts = [subject.prompt(min(8, subject.longest_prompt)) for _ in range(size)]
    for name, send in {"gRPC": _call_all, "HTTP": _post_all}.items():
        outcomes = Counter(asyncio.run(send(subject, prompts)))
        detail = ", ".join(f"{count} {outcome}" for outcome, count in sorted(outcomes.items()))
        passed = "answered" in outcomes and outcomes.keys() <= {"answered", "refused"}
        yield verdict(f"burst over {name}", passed, detail)


def most_choices(subject: Subject) -> Iterator[CheckResult]:
    """A small request that comes after it must end before it."""
    prompts = [subject.prompt(min(128, subject.longest_prompt)) for _ in range(MAX_CHOICES // 128)]
    body = dict(prompt=prompts, n=128, max_tokens=2, repetition_penalty=1.1, stream=True)
    finished = 0
    with (
        ThreadPoolExecutor(1) as pool,
        subject.api.open("/v1/completions", body, subject.timeout) as response,
    ):
        small = pool.submit(subject.ask, subject.prompt(1), 1)
        for line in map(bytes.decode, response):
            if line.startswith("data: {"):
                choices = json.loads(line.removeprefix("data: ")).get("choices", [])
                finished += sum(bool(choice["finish_reason"]) for choice in choices)
        overtook = small.done()
    passed, _ = rescore(subject, [small.result()])
    place = "before" if overtook else "after"
    detail = f"{finished} of {MAX_CHOICES} choices finished; a small request ended {place} them"
    yield verdict("largest request", passed and overtook and finished == MAX_CHOICES, detail)


def unequal_workers(subject: Subject) -> Iterator[CheckResult]:
    """A prompt that the smallest worker can't hold must go around it."""
    smallest = min(worker["max_model_len"] for worker in subject.status()["workers"])
    if smallest > min(subject.longest_prompt, _LONGEST_PROMPT):
        yield CheckResult("unequal workers", "skip", f"every worker holds {smallest} tokens")
        return
    before = subject.counters()
    passed, detail = rescore(subject, [subject.ask(subject.prompt(smallest), COUNT)])
    after = subject.counters()
    retries = sum(after(name) - before(name) for name in ("handoff_retries", "migrations"))
    detail = f"a prompt of {smallest} tokens took {retries} retries; {detail}"
    yield verdict("unequal workers", passed and not retries, detail)


async def _call_all(subject: Subject, prompts: list[list[int]]) -> list[str]:
    async def call(prompt: list[int]) -> str:
        try:
            await client.generate(prompt, max_tokens=1, timeout=subject.timeout)
            return "answered"
        except grpc.RpcError as error:
            code = error.code()
            return "refused" if code == grpc.StatusCode.RESOURCE_EXHAUSTED else code.name

    settings = subject.settings
    async with AsyncClient(f"127.0.0.1:{settings.grpc_port}", api_key=settings.api_key) as client:
        return await asyncio.gather(*map(call, prompts))


async def _post_all(subject: Subject, prompts: list[list[int]]) -> list[str]:
    """With plain sockets: a client's pool takes too long over so many to make a burst."""

    async def post(prompt: list[int]) -> str:
        body = json.dumps(dict(prompt=prompt, max_tokens=1))
        head = f"POST /v1/completions HTTP/1.0\r\nContent-Length: {len(body)}\r\n"
        head += f"Authorization: Bearer {subject.settings.api_key}\r\n\r\n"
        reader, writer = await asyncio.open_connection("127.0.0.1", subject.settings.port)
        writer.write((head + body).encode())
        status = (await asyncio.wait_for(reader.read(), subject.timeout))[9:12].decode()
        writer.close()
        return {"200": "answered", "429": "refused"}.get(status, f"with status {status or 'none'}")

    return await asyncio.gather(*map(post, prompts))
