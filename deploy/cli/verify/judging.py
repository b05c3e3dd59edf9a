"""Whether two runs agree, and how a check says so."""

import itertools
import math
import statistics
from collections.abc import Iterator, Sequence
from typing import Literal, NamedTuple

from baton.settings import Settings
from deploy.cli.verify.subject import Answer, Subject

EXACT = 2e-3
"""The most that a log-probability may differ by, with everything in fp32."""
HALF_MEAN, HALF_MOST = 0.1, 1.0
"""Otherwise: on average, and at most. A lost state or a doubled token moves one by more."""
FP8_MEAN, FP8_SPREAD, FP8_MOST = 0.12, 0.3, 1.5
"""With an FP8 cache, which two runs round differently. A mean of n may be SPREAD / sqrt(n) more."""


class CheckResult(NamedTuple):
    check: str
    result: Literal["pass", "FAIL", "skip"]
    detail: str


def differences(one: Answer, other: Answer) -> Iterator[float]:
    """Up to where the tokens part, which is harmless only at a near-tie."""
    for place, (ours, theirs) in enumerate(zip(one.tokens, other.tokens, strict=True)):
        tables = one.candidates[place], other.candidates[place]
        for token in {ours, theirs}:
            here, there = (table.get(token, min(table.values())) for table in tables)
            yield abs(here - there)
        if ours != theirs:
            return


def judge(gaps: Sequence[float], settings: Settings) -> tuple[bool, str]:
    most = max(gaps)
    mean = statistics.fmean(gaps)
    detail = f"{len(gaps)} log-probabilities within {most:.2g}"
    in_fp32 = settings.dtype == "float32" and settings.kv_cache_dtype in ("auto", "float32")
    if in_fp32 and not settings.quantization:  # int8's products round their activations.
        return all(gap <= EXACT for gap in gaps), f"{detail} (limit {EXACT:g})"
    most_limit, mean_limit = HALF_MOST, HALF_MEAN
    if settings.kv_cache_dtype.startswith("fp8"):
        most_limit, mean_limit = FP8_MOST, FP8_MEAN + FP8_SPREAD / math.sqrt(len(gaps))
    detail += f", mean {mean:.2g} (limits {most_limit:g}, {mean_limit:.2g})"
    return most <= most_limit and mean <= mean_limit, detail


def rescore(subject: Subject, answers: Sequence[Answer]) -> tuple[bool, str]:
    pairs = (zip(one.logprobs, subject.score(one), strict=True) for one in answers)
    return judge([abs(a - b) for a, b in itertools.chain.from_iterable(pairs)], subject.settings)


def verdict(check: str, passed: bool, detail: str) -> CheckResult:
    return CheckResult(check, "pass" if passed else "FAIL", detail)
