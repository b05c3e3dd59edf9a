"""While a prompt is computed on the same CPUs, streams step no faster than their target needs.

Between steps the decode worker is idle, so the prefill worker borrows its cores.
"""

from collections.abc import Callable

_TARGET_SHARE = 0.75
"""Of the target time between tokens. The rest is for delays on the way to the client."""
_DECAY = 0.97
"""A slow step is remembered for some dozens, since the worst gaps are the ones that count."""
_LEAST_SECONDS, _POLL_SECONDS = 0.002, 0.02


class Slack:
    def __init__(self, target_seconds: float, can_lend: Callable[[], bool]) -> None:
        self._gap_seconds, self._can_lend = _TARGET_SHARE * target_seconds, can_lend
        self._step_seconds = self._resume = 0.0
        self._paused = False

    def step_completed(self, now: float, step_seconds: float) -> None:
        if self._paused:  # Waking up on busy cores takes time too.
            step_seconds = max(step_seconds, now - self._resume)
        slowest = max(step_seconds, _DECAY * self._step_seconds)
        self._step_seconds = min(slowest, self._gap_seconds)
        self._resume = now + self._gap_seconds - self._step_seconds
        self._paused = False

    def pause(self, now: float, in_flight: bool) -> float:
        """The seconds before the next step is considered again. With 0, plan it now."""
        spare = self._gap_seconds - self._step_seconds
        if spare < _LEAST_SECONDS or not self._can_lend():
            self._paused = False  # Or an idle spell would count as a slow waking.
            return 0
        if in_flight:
            return _POLL_SECONDS
        self._paused |= now < self._resume
        return min(max(0, self._resume - now), _POLL_SECONDS)  # The prompt may end sooner.
