"""A trial request on named workers. Unlike a client's, it isn't tried again elsewhere."""

import asyncio
import uuid
from collections.abc import Collection, Sequence
from itertools import cycle, islice

from baton.v1 import worker_pb2 as pb
from baton.worker.wire import worker_of
from router.dispatch import placement
from router.dispatch.attempt import Assignment, Attempt, Retryable
from router.dispatch.fleet import Fleet
from router.dispatch.link import WorkerLink
from router.dispatch.timeline import Timeline
from router.protocol.errors import RequestError, Unavailable

OUTPUT_TOKENS = 2


async def try_workers(
    fleet: Fleet, version: int, workers: Collection[str], tokens: Sequence[int], length: int
) -> None:
    """Each of their attention groups serves a prompt of `tokens`, repeated to about `length`.

    It is handed off, if the version has both roles. Raises RequestError.
    """
    decoders = fleet.in_service_of(version)
    prefills = [link for link in fleet.in_service("prefill") if link.worker.version == version]
    if not decoders or set(workers) - {worker_of(link.worker.id) for link in decoders + prefills}:
        raise Unavailable("a worker was lost")
    context = min(link.worker.max_model_len for link in decoders + prefills)
    prompt = list(islice(cycle(tokens), max(1, min(length, context - OUTPUT_TOKENS))))
    for link in decoders + prefills:
        if worker_of(link.worker.id) in workers:
            decode = link if link in decoders else decoders[0]
            prefill = link if link in prefills else next(iter(prefills), None)
            await _Trial().run(fleet, decode, prefill, prompt)


class _Trial:
    """An attempt's owner."""

    lacks_scores = False

    def __init__(self) -> None:
        self.tokens: list[int] = []
        self.timeline = Timeline()
        self._ended = asyncio.Event()
        self._error: RequestError | None = None

    async def run(
        self, fleet: Fleet, decode: WorkerLink, prefill: WorkerLink | None, prompt: list[int]
    ) -> None:
        name = f"trial-{uuid.uuid4().hex}.0"
        job = pb.Generate(
            prompt=prompt,
            max_tokens=min(OUTPUT_TOKENS, decode.worker.max_model_len - len(prompt)),
            cache_salt=name.encode(),
            receive=prefill is not None,
        )
        placed = placement.Prompt(prompt, job.cache_salt, decode.worker.page_size, hits=False)
        avoid = [link.worker.id for link in fleet.links.values() if link is not prefill]
        attempt = Attempt(fleet, name, Assignment(job, placed, decode, avoid), self, len(prompt))
        decode.send(pb.Command(request_id=name, generate=job))
        try:
            await self._ended.wait()
        finally:
            attempt.close()
        if self._error:
            raise self._error

    def add_output(self, output: pb.Output) -> None:
        self.tokens += output.token_ids
        if output.finish_reason:
            self._ended.set()

    def add_scores(self, scores: pb.Scores) -> None:
        raise AssertionError("a trial asks for no scores")

    def fail(self, cause: Retryable | RequestError) -> None:
        if isinstance(cause, Retryable):
            cause = RequestError(f"{cause.worker_id} {cause.reason}")
        self._error = self._error or cause
        self._ended.set()

    def consider_moving(self) -> None:
        """It ends where it began."""
