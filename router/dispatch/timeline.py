"""Where one choice's time went, on the router's clock: a worker that dies takes none of it along.

A worker says how long its queue took only with its first result. Until then the choice counts as
queued.
"""

import time
from dataclasses import dataclass
from typing import Literal

from baton.v1 import worker_pb2 as pb

StageName = Literal["queue", "prefill", "transfer", "decode"]


@dataclass(slots=True)
class Stage:
    name: StageName
    worker_id: str
    attempt_id: str
    move: "ChoiceMove | None"
    """The one that it is a part of."""
    started_at: float
    ended_at: float | None = None


@dataclass(slots=True, eq=False)
class ChoiceMove:
    """From an attempt's early end until the choice decodes again, or that try ends too."""

    kind: Literal["handoff", "migration"]
    reason: str
    started_at: float
    ended_at: float | None = None


class Timeline:
    def __init__(self) -> None:
        self.stages: list[Stage] = []
        self.moves: list[ChoiceMove] = []
        self.first_token_at: float | None = None

    def sent(self, attempt_id: str, decode_id: str) -> None:
        self.stages.append(Stage("queue", decode_id, attempt_id, self._move, time.monotonic()))

    def sent_to_prefill(self, prefill_id: str) -> None:
        self._enter("queue", prefill_id, time.monotonic())

    def handed_off(self, handoff: pb.Handoff, decode_id: str) -> None:
        if self.stages[-1].name == "queue":
            self._admit(handoff.queue_seconds)
        if not handoff.partial:
            self._enter("transfer", decode_id, time.monotonic())

    def decoding(self, first: pb.Output, decode_id: str) -> None:
        now = time.monotonic()
        self.first_token_at = self.first_token_at or now
        if self.stages[-1].name == "queue" and first.HasField("queue_seconds"):
            self._admit(first.queue_seconds)
        started_at = max(now - first.first_step_seconds, self.stages[-1].started_at)
        self._end_move(started_at)
        self._enter("decode", decode_id, started_at)

    def closed(self) -> None:
        self.stages[-1].ended_at = time.monotonic()

    def moving(self, kind: Literal["handoff", "migration"], reason: str) -> None:
        now = time.monotonic()
        self._end_move(now)
        self.moves.append(ChoiceMove(kind, reason, now))

    @property
    def _move(self) -> ChoiceMove | None:
        """The one under way."""
        return self.moves[-1] if self.moves and self.moves[-1].ended_at is None else None

    def _end_move(self, at: float) -> None:
        if move := self._move:
            move.ended_at = at

    def _admit(self, queue_seconds: float) -> None:
        queue = self.stages[-1]
        admitted_at = min(queue.started_at + queue_seconds, time.monotonic())
        self._enter("prefill", queue.worker_id, admitted_at)

    def _enter(self, name: StageName, worker_id: str, at: float) -> None:
        last = self.stages[-1]
        last.ended_at = at
        self.stages.append(Stage(name, worker_id, last.attempt_id, self._move, at))
