"""What was measured, and the rules that pick a server's best setting from it."""

import json
import math
from collections.abc import Sequence
from dataclasses import asdict, dataclass, field
from pathlib import Path
from typing import Any, NamedTuple, Self

from benchmarks.serving.rows import PASSING_SHARE

FIRST_TOKEN_ALLOWANCE = 2  # Smaller batches shorten the stalls, but only by slowing the prompts.
CLOSE = 1.3


@dataclass(frozen=True)
class Measurement:
    row: str
    contender: str
    setting: str
    round: int
    figures: dict[str, float]
    rate: float | None = None
    streams: list[dict[str, Any]] = field(default_factory=list)


@dataclass
class Results:
    about: dict[str, Any]
    measurements: list[Measurement] = field(default_factory=list)

    @classmethod
    def load(cls, path: Path) -> Self:
        saved = json.loads(path.read_text())
        return cls(saved["about"], [Measurement(**one) for one in saved["measurements"]])

    def save(self, path: Path) -> None:
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_suffix(".part")
        draft.write_text(json.dumps(asdict(self)))
        draft.replace(path)

    def grouped(self, row: str, contender: str, by: str) -> dict[Any, list[Measurement]]:
        groups: dict[Any, list[Measurement]] = {}
        for one in self.measurements:
            if (one.row, one.contender) == (row, contender):
                groups.setdefault(getattr(one, by), []).append(one)
        return groups


def best(tried: Sequence[Measurement]) -> Measurement:
    """The best of one server's settings, in one round of one row."""
    return min(_eligible(tried, FIRST_TOKEN_ALLOWANCE), key=_cost)


def worth_repeating(tried: Sequence[Measurement]) -> set[str]:
    """The settings that could be best in another round, or that decide which are eligible."""
    if tried[0].row in ("stream", "prefill"):  # One request is too little to judge by, and cheap.
        return {one.setting for one in tried}
    limit = CLOSE * _cost(best(tried))
    eligible = _eligible(tried, CLOSE * FIRST_TOKEN_ALLOWANCE)
    close = [one for one in eligible if _cost(one) <= limit]
    if tried[0].row == "interference":
        # The best may miss the allowance next time, and this one then takes its place.
        fallback = min(_eligible(tried, FIRST_TOKEN_ALLOWANCE / CLOSE), key=_cost)
        close += [fallback, *_eligible(tried, 1)]
    return {one.setting for one in close}


def _eligible(tried: Sequence[Measurement], allowance: float) -> list[Measurement]:
    if tried[0].row != "interference":
        return list(tried)
    limit = allowance * min(one.figures["first_token_seconds"] for one in tried)
    return [one for one in tried if one.figures["first_token_seconds"] <= limit]


def _cost(one: Measurement) -> float:
    if one.row == "interference":
        return one.figures["p99_gap_ms"]
    return 1 / one.figures["tokens_per_second"]


def passes(one: Measurement) -> bool:
    return one.figures["share"] >= PASSING_SHARE


class Goodput(NamedTuple):
    """A sweep only brackets it. Orders from worst to best."""

    passed: float
    """The highest rate that did, or 0."""
    failed: float
    """The next rate, or infinity."""

    @classmethod
    def of(cls, sweep: Sequence[Measurement]) -> Self:
        passed = max((one.rate or 0.0 for one in sweep if passes(one)), default=0.0)
        higher = (one.rate for one in sweep if one.rate and one.rate > passed)
        return cls(passed, min(higher, default=math.inf))

    def __str__(self) -> str:
        return _bracket(*self, "{:g}")

    def over(self, other: "Goodput") -> str:
        """All that the two brackets allow."""
        highest = self.failed / other.passed if other.passed else math.inf
        return _bracket(self.passed / other.failed, highest, "{:.2g}")


def _bracket(low: float, high: float, form: str) -> str:
    if high == math.inf:
        return f"{form.format(low)} or more" if low else "unknown"
    return f"{form.format(low)} to {form.format(high)}" if low else f"under {form.format(high)}"
