"""The checks that an undisturbed service gives the right tokens."""

import itertools
from collections.abc import Iterator, Sequence
from typing import Any

from baton.errors import SetupError
from deploy.cli.verify.judging import CheckResult, differences, judge, rescore, verdict
from deploy.cli.verify.subject import COUNT, Answer, Subject

SCAN_CHUNKS = (64, 128, 256)
BATCHES = (1, 3, 17)
LINK_ROUNDS = 5


def hand_off(subject: Subject, answers: list[Answer]) -> Iterator[CheckResult]:
    """The last token isn't handed off, so each boundary is at two lengths more than its size."""
    sizes = (0, subject.settings.block_size, *SCAN_CHUNKS, subject.chunk)
    lengths = {
        min(size + extra, subject.longest_prompt) for size in sizes for extra in (0, 1, 2)
    } - {0}
    before = _computed_on_decode(subject)
    answers += [subject.ask(subject.prompt(length), COUNT) for length in sorted(lengths)]
    computed = _computed_on_decode(subject) - before
    detail = f"{len(lengths)} prompts of 1 to {max(lengths)} tokens; decode computed {computed}"
    yield verdict("hand-off", computed == len(lengths), detail)


def decode_steps(subject: Subject) -> Iterator[CheckResult]:
    """Batches that fill a bucket and that are padded, against the same tokens run as a prompt."""
    before = subject.counters()
    answers = []
    for size in BATCHES:
        prompts = [subject.prompt(min(5 + 3 * row, subject.longest_prompt)) for row in range(size)]
        answers += subject.ask_together(prompts, COUNT)
    after = subject.counters()
    passed, detail = rescore(subject, answers)
    for mode in ("graph", "static"):
        if after("decode_steps", mode=mode) > before("decode_steps", mode=mode):
            yield verdict(f"{mode} against eager", passed, detail)
            return
    passed = passed and subject.settings.enforce_eager
    yield verdict("eager decode", passed, f"no graph ran; {detail}")


def links(subject: Subject, allow_tcp: bool) -> Iterator[CheckResult]:
    pairs = list(itertools.product(subject.workers("prefill"), subject.workers("decode")))
    for _ in range(LINK_ROUNDS):  # Placement is the router's, so send until each pair has met.
        lengths = [
            min(1024 - 37 * (row % 7), subject.longest_prompt) for row in range(2 * len(pairs))
        ]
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
    yield verdict("checksums", 0 < moved == agreed and not failures, detail)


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
    yield verdict("split against colocated", passed, detail)


def _computed_on_decode(subject: Subject) -> int:
    return subject.counters()("prompt_tokens_computed", role="decode")
