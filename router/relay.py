"""One request's way through the workers: reserve on decode, prefill, hand off, stream."""

import asyncio
from collections.abc import AsyncGenerator

from baton.v1 import worker_pb2 as pb
from router.errors import RequestError, Unavailable
from router.fleet import Fleet
from router.link import Inbox, Link


class Relay:
    def __init__(self, fleet: Fleet, request_id: str, job: pb.Generate) -> None:
        self._fleet = fleet
        self._id = request_id
        self._job = job
        self._inbox: Inbox = asyncio.Queue()
        self._prefill: Link | None = None
        self._awaiting_handoff = False

    async def outputs(self, local_prefill_tokens: int) -> AsyncGenerator[pb.Output]:
        """Closing the generator, at any stage, frees the request on both workers."""
        decode = self._fleet.pick_decode()
        length = len(self._job.prompt)
        command = pb.Command(request_id=self._id, generate=self._job)
        command.generate.receive = self._fleet.has("prefill") and length - 1 > local_prefill_tokens
        decode.open(self._id, self._inbox, length)
        decode.send(command)
        finished = False
        try:
            while not finished:
                sender, update = await self._inbox.get()
                if sender is not decode:
                    self._end_prefill(sender, update, decode)
                elif update is None:
                    raise Unavailable(f"lost decode worker {decode.worker.id} during the request")
                elif update.HasField("output"):
                    finished = update.output.finish_reason != pb.UNFINISHED
                    yield update.output
                elif update.HasField("reserved"):
                    self._start_prefill(decode)
                else:
                    raise RequestError(f"the decode worker failed: {update.failure.message}")
        finally:
            if finished:
                decode.forget(self._id)
            else:
                decode.abort(self._id)
            # Also after a hand-off: the lease is still held if the pull failed or never began.
            if self._prefill is not None:
                self._prefill.abort(self._id)

    def _start_prefill(self, decode: Link) -> None:
        """Chosen only now, so that the choice is fresh and no lease waits for room on decode."""
        self._prefill = self._fleet.pick_prefill()
        if self._prefill is None:
            decode.send(pb.Command(request_id=self._id, compute_locally=pb.Empty()))
            return
        self._awaiting_handoff = True
        prompt = self._job.prompt
        self._prefill.open(self._id, self._inbox, len(prompt))
        self._prefill.send(pb.Command(request_id=self._id, prefill=pb.Prefill(prompt=prompt)))

    def _end_prefill(self, prefill: Link, update: pb.Update | None, decode: Link) -> None:
        if not self._awaiting_handoff:  # Its link broke just after it answered.
            return
        self._awaiting_handoff = False
        prefill.forget(self._id)
        if update is not None and update.HasField("handoff"):
            decode.send(pb.Command(request_id=self._id, pull=update.handoff))
        else:
            decode.send(pb.Command(request_id=self._id, compute_locally=pb.Empty()))
