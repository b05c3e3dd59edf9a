"""An answer as a row of blocks, one open at a time: Responses' items and Messages' content."""

from abc import abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from typing import Any, Literal

from router.api.dialects.base import BYTES_PER_SIZE, Dialect, Json, encode, named_event
from router.protocol.request import Delta

BlockKind = Literal["reasoning", "text", "call"]


@dataclass(slots=True)
class AnswerBlock:
    kind: BlockKind
    call_id: str = ""
    name: str = ""
    pieces: list[str] = field(default_factory=list)
    cut: bool = False
    """The answer ended in this block, before the model was done with it."""

    @property
    def text(self) -> str:
        """Of a call, its arguments."""
        return "".join(self.pieces)


class BlockDialect(Dialect):
    """A whole answer is made from the events of a streamed one, so the two can't differ."""

    def __init__(self, body: Any, request_id: str, model: str) -> None:
        super().__init__(body, request_id, model)
        self.started = False
        self._block: AnswerBlock | None = None
        self._held: list[tuple[BlockKind, str]] = []
        self._chars = 0

    @abstractmethod
    def start(self, delta: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def open(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def extend(self, block: AnswerBlock, piece: str) -> Iterator[Json]: ...

    @abstractmethod
    def close(self, block: AnswerBlock) -> Iterator[Json]: ...

    @abstractmethod
    def finish(self, delta: Delta) -> Iterator[Json]: ...

    @abstractmethod
    def gather(self, events: Iterable[Json]) -> Json:
        """The reply that a client would make of them."""

    def size(self, delta: Delta) -> int:
        """The first and last events can repeat the request, and the last the whole answer."""
        if self.started and not delta.last:
            return 0
        return (self.body_bytes + self._chars) // BYTES_PER_SIZE

    def events(self, delta: Delta) -> bytes:
        return b"".join(map(named_event, self._events(delta)))

    def whole(self, deltas: Sequence[Delta]) -> list[bytes]:
        events = (event for delta in deltas for event in self._events(delta))
        return [encode(self.gather(events)).encode()]

    def _events(self, delta: Delta) -> Iterator[Json]:
        if not self.started:
            self.started = True
            yield from self.start(delta)
        self._held.append(("reasoning", delta.reasoning))
        taken = 0
        for call in delta.calls:
            if call.id:
                self._held.append(("text", delta.text[taken : call.text_before]))
                taken = call.text_before
                yield from self._release()
                yield from self._turn_to(AnswerBlock("call", call.id, call.name))
            yield from self._write(call.arguments)
        self._held.append(("text", delta.text[taken:]))
        # Only the next call or the end shows that a call is over, so text waits for one of them.
        if delta.last or not (self._block and self._block.kind == "call"):
            yield from self._release()
        if delta.last:
            if block := self._block:
                stopped_call = block.kind == "call" and delta.stop_string is not None
                block.cut = delta.finish_reason == "length" or stopped_call
            yield from self._turn_to(None)
            yield from self.finish(delta)

    def _release(self) -> Iterator[Json]:
        held, self._held = self._held, []
        for kind, text in held:
            if text and not (self._block and self._block.kind == kind):
                yield from self._turn_to(AnswerBlock(kind))
            yield from self._write(text)

    def _turn_to(self, block: AnswerBlock | None) -> Iterator[Json]:
        if self._block:
            yield from self.close(self._block)
        self._block = block
        if block:
            yield from self.open(block)

    def _write(self, piece: str) -> Iterator[Json]:
        if piece and self._block:
            self._block.pieces.append(piece)
            self._chars += len(piece)
            yield from self.extend(self._block, piece)
