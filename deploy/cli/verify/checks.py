"""What `baton verify` checks, all on one start of the service."""

import itertools
import statistics
import sys
import threading
import time
from collections.abc import Callable, Iterable, Iterator, Sequence
from concurrent.futures import ThreadPoolExecutor
from functools import partial
from typing import Any, Literal, NamedTuple

import grpc

from baton.errors import SetupError
from baton.settings import RoleName, Settings
from deploy.cli.verify.subject import Answer, Subject
from deploy.remote import NETWORK_ERRORS

EXACT = 2e-3
"""The most that a log-probability may differ by, with everything in fp32."""
HALF_MEAN, HALF_MOST = 0.1, 1.0
"""Otherwise: on average, and at most. A lost state or a doubled token moves one by more."""
COUNT = 8
"""Tokens in a short answer."""
SCAN_CHUNKS = (64, 128, 256)
BATCHES = (1, 3, 17)
LINK_ROUNDS = 5


class CheckResult(NamedTuple):
    check: str
    result: Literal["pass", "FAIL", "skip"]
    detail: str


def run_checks(subject: Subject, allow_tcp: bool) -> list[CheckResult]:
    """A killed worker takes its counters with it, and the last check removes a role."""
    split: list[Answer] = []
    plan: dict[str, Callable[[Subject], Iterable[CheckResult]]] = {
        "hand-off": partial(hand_off, answers=split),
        "decode steps": decode_steps,
        "links": partial(links, allow_tcp=allow_tcp),
        "checksums": checksums,
        "prefill worker's death": partial(death, role="prefill"),
        "decode worker's death": partial(death, role="decode"),
        "split against colocated": partial(colocated, split=split),
    }
    if not subject.settings.prefill:
        plan = {name: plan[name] for name in ("decode steps", "decode worker's death")}
    rows: list[CheckResult] = []
    for name, check in plan.items():
        print(f"Checking: {name} ...", file=sys.stderr)
        try:
            rows.extend(check(subject))
        except grpc.RpcError as error:
            rows.append(CheckResult(name, "FAIL", f"a request failed: {error.details()}"))
        except (SetupError, *NETWORK_ERRORS) as error:
            rows.append(CheckResult(name, "FAIL", str(error)))
    return rows


def hand_off(subject: Subject, answers: list[Answer]) -> Iterator[CheckResult]:
    """The last token isn't handed off, so each boundary is at two lengths more than its size."""
    sizes = (0, subject.settings.block_size, *SCAN_CHUNKS, subject.chunk)
    lengths = {min(size + extra, _longest(subject)) for size in sizes for extra in (0, 1, 2)} - {0}
    before = _computed_on_decode(subject)
    answers += [subject.ask(subject.prompt(length), COUNT) for length in sorted(lengths)]
    computed = _computed_on_decode(subject) - before
    detail = f"{len(lengths)} prompts of 1 to {max(lengths)} tokens; decode computed {computed}"
    yield _result("hand-off", computed == len(lengths), detail)


def decode_steps(subject: Subject) -> Iterator[CheckResult]:
    """Batches that fill a bucket and that are padded, against the same tokens run as a prompt."""
    before = subject.counters()
    answers = []
    for size in BATCHES:
        prompts = [subject.prompt(min(5 + 3 * row, _longest(subject))) for row in range(size)]
        answers += subject.ask_together(prompts, COUNT)
    after = subject.counters()
    passed, detail = _rescore(subject, answers)
    for mode in ("graph", "static"):
        if after("decode_steps", mode=mode) > before("decode_steps", mode=mode):
            yield _result(f"{mode} against eager", passed, detail)
            return
    passed = passed and subject.settings.enforce_eager
    yield _result("eager decode", passed, f"no graph ran; {detail}")


def links(subject: Subject, allow_tcp: bool) -> Iterator[CheckResult]:
    pairs = list(itertools.product(subject.workers("prefill"), subject.workers("decode")))
    for _ in range(LINK_ROUNDS):  # Placement is the router's, so send until each pair has met.
        lengths = [min(1024 - 37 * (row % 7), _longest(subject)) for row in range(2 * len(pairs))]
        subject.ask_together([subject.prompt(length) for length in lengths[:256]], 1)
        used = subject.links()
        if all(used.get(pair, {}).get("transport") for pair in pairs):
            break
    for pair in pairs:
        yield link_row(" to ".join(pair), used.get(pair), subject.on_gpu and not allow_tcp)


def link_row(name: str, link: dict[str, Any] | None, must_be_fast: bool) -> CheckResult:
    if not link or not link["bytes"]:
        return CheckResult(name, "skip", "no transfer took this link")
    transport = link["transport"] or "an unknown transport"
    rate = f"{link['bytes'] / 1e6:,.1f} MB at {link['bytes_per_second'] / 1e6:,.0f} MB/s"
    if must_be_fast and transport not in ("local", "rdma"):
        detail = f"GPU memory moved over {transport}, without --allow-tcp: {rate}"
        return CheckResult(name, "FAIL", detail)
    return CheckResult(name, "pass", f"{transport}, {rate}")


def checksums(subject: Subject) -> Iterator[CheckResult]:
    """A transfer that fails its checksum is redone, so the answers alone wouldn't show it."""
    total = subject.counters()
    moved, agreed = total("kv_transfer_bytes"), total("kv_transfer_checked_bytes")
    failures = total("kv_transfer_failures")
    detail = f"{agreed:,} of {moved:,} bytes agreed; {failures} transfers failed"
    yield _result("checksums", 0 < moved == agreed and not failures, detail)


def death(subject: Subject, role: RoleName) -> Iterator[CheckResult]:
    """Kill a worker at the first token of enough requests to keep each of its role busy."""
    workers = subject.settings.worker_counts()[role]
    if role == "prefill":
        series, each = "handoff_retries", 8
        length = min(1024, _longest(subject))
        count = COUNT
    else:
        series, each = "migrations", 2
        length = min(40, subject.context // 2)
        count = min(256, subject.context - length - 1)
    before = subject.counters()
    begun = threading.Event()
    worker, kill = subject.pick_victim(role)
    with ThreadPoolExecutor(each * workers) as pool:
        prompts = [subject.prompt(length) for _ in range(each * workers)]
        requests = [pool.submit(subject.ask, prompt, count, begun.set) for prompt in prompts]
        requests[0].add_done_callback(lambda _: begun.set())
        begun.wait()
        kill()
        killed_at = time.monotonic()
        subject.await_workers(role, workers, without=worker)
        seconds = time.monotonic() - killed_at
    passed, detail = _rescore(subject, [request.result() for request in requests])
    after = subject.counters()
    moved = after(series) - before(series)
    detail = f"{moved} requests moved; replaced in {seconds:.0f} s; {detail}"
    row = _result(f"{role} worker's death", passed, detail)
    yield row._replace(result="skip") if passed and not moved else row


def colocated(subject: Subject, split: Sequence[Answer]) -> Iterator[CheckResult]:
    if not split:
        yield CheckResult("split against colocated", "skip", "no split request was answered")
        return
    subject.remote.call("/admin/scale", {"prefill": 0})
    subject.await_workers("prefill", 0)
    before = _computed_on_decode(subject)
    gaps = [gap for one in split for gap in differences(one, subject.ask(one.prompt, COUNT))]
    if _computed_on_decode(subject) - before < sum(len(one.prompt) for one in split):
        raise SetupError("the decode workers didn't compute the prompts themselves")
    passed, detail = judge(gaps, subject.settings)
    yield _result("split against colocated", passed, detail)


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
    if settings.dtype == "float32" and settings.kv_cache_dtype in ("auto", "float32"):
        return all(gap <= EXACT for gap in gaps), f"{detail} (limit {EXACT:g})"
    detail += f", mean {mean:.2g} (limits {HALF_MOST:g}, {HALF_MEAN:g})"
    return most <= HALF_MOST and mean <= HALF_MEAN, detail


def _rescore(subject: Subject, answers: Sequence[Answer]) -> tuple[bool, str]:
    pairs = (zip(one.logprobs, subject.score(one), strict=True) for one in answers)
    return judge([abs(a - b) for a, b in itertools.chain.from_iterable(pairs)], subject.settings)


def _longest(subject: Subject) -> int:
    """The longest prompt whose short answer can be scored."""
    return max(1, subject.context - COUNT - 1)


def _computed_on_decode(subject: Subject) -> int:
    return subject.counters()("prompt_tokens_computed", role="decode")


def _result(check: str, passed: bool, detail: str) -> CheckResult:
    return CheckResult(check, "pass" if passed else "FAIL", detail)
