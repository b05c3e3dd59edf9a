"""How much may wait at a router for a first token: in choices, prompt tokens and body bytes."""

from collections.abc import Callable, Hashable, Sequence

from baton.settings import Settings
from router.protocol.errors import Overloaded

TOKENS_PER_CHOICE = 2**14
BYTES_PER_CHOICE = 2**17
"""What the limit on choices allows for each, on average."""
_LEAST_CHOICES = 1024
"""A lower limit on choices doesn't lower the other two."""
_SMALL_TOKENS, _SMALL_BYTES = 2**12, 2**16


class Budget:
    """Its largest holder isn't counted: one valid request can't shut the others out."""

    def __init__(self, limit: int, unit: str, small: int = 0) -> None:
        """A `small` holding is never refused."""
        self._limit, self._unit, self._small = limit, unit, small
        self._held: dict[Hashable, int] = {}
        self._total = 0

    def check(self, amount: int, holder: Hashable = None) -> None:
        """Raises Overloaded if that holder can't have so much."""
        own = self._held.get(holder, 0)
        total = self._total - own + amount
        if amount <= max(own, self._small) or total < self._limit:
            return
        if total - max(amount, max(self._held.values(), default=0)) >= self._limit:
            raise Overloaded(f"{self._total} {self._unit} are already waiting; try again shortly")

    def hold(self, amount: int, holder: Hashable) -> None:
        """Instead of what it held. Raises Overloaded, and then nothing has changed."""
        self.check(amount, holder)
        self._total += amount - self._held.pop(holder, 0)
        if amount:
            self._held[holder] = amount


class RouterQueue:
    def __init__(self, settings: Settings) -> None:
        scale = max(settings.max_num_queued_reqs, _LEAST_CHOICES)
        self.choices = Budget(settings.max_num_queued_reqs, "choices")
        self.tokens = Budget(scale * TOKENS_PER_CHOICE, "prompt tokens", _SMALL_TOKENS)
        self.bytes = Budget(scale * BYTES_PER_CHOICE, "bytes of requests", _SMALL_BYTES)

    def enter(self, request_id: str, lengths: Sequence[int]) -> Callable[[int], None]:
        """Takes each choice's prompt length. Returns what to call when a choice has a token."""
        waiting = dict(enumerate(lengths))
        self.tokens.hold(sum(lengths), request_id)

        def count_out(choice: int) -> None:
            del waiting[choice]
            self.choices.hold(len(waiting), request_id)
            self.tokens.hold(sum(waiting.values()), request_id)
            if not waiting:
                self.release(request_id)

        return count_out

    def release(self, request_id: str) -> None:
        for budget in (self.choices, self.tokens, self.bytes):
            budget.hold(0, request_id)
