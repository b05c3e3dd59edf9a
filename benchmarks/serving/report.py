"""The results as a Markdown table."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.serving.results import Goodput, Measurement, Results, best
from benchmarks.serving.rows import RATE_REQUESTS

LINES = [
    ("interference", "p99_gap_ms", "4 streams under 1,500-token prompts: p99 gap, ms"),
    ("interference", "first_token_seconds", "The same: those prompts' first token, s"),
    ("throughput", "tokens_per_second", "32 requests, 16 at a time, 256 in, 192 out: tokens/s"),
    ("goodput", "share", f"Goodput, {RATE_REQUESTS} requests a rate: requests/s"),
    ("stream", "tokens_per_second", "One stream, 32 in, 256 out: tokens/s"),
    ("prefill", "tokens_per_second", "One 2,048-token prompt: prefill tokens/s"),
]
Cells = tuple[str, str, str, str]  # The contender, its setting, its figure and its ratio.


def report(results: Results) -> str:
    about = results.about
    baseline = about["contenders"][-1]
    lines = [
        "{model} on {cores} cores of {cpu} with {memory_gib} GiB; commit {commit}.".format(**about),
        *([f"llama-server: {about['peer_version']}."] if about["peer_version"] else []),
        "Figures and ratios are medians of the rounds, with the lowest and the highest.",
        "",
        f"| Work | Server | Setting | Result | Over {baseline}'s |",
        "| --- | --- | --- | --- | --- |",
    ]
    for row, figure, title in LINES:
        if row == "goodput":
            found = _goodput_cells(results, baseline)
        else:
            found = _round_cells(results, baseline, row, figure)
        for index, cells in enumerate(found):
            lines.append("| " + " | ".join(["" if index else title, *cells]) + " |")
    return "\n".join([*lines, *_merged_chunks(results)])


def _round_cells(results: Results, baseline: str, row: str, figure: str) -> Iterator[Cells]:
    def chosen(name: str) -> dict[int, Measurement]:
        return {n: best(tried) for n, tried in results.grouped(row, name, "round").items()}

    theirs = {n: one.figures[figure] for n, one in chosen(baseline).items()}
    for name in results.about["contenders"]:
        if rounds := chosen(name):
            ours = {n: one.figures[figure] for n, one in rounds.items()}
            ratios = [ours[n] / theirs[n] for n in ours if n in theirs and name != baseline]
            settings = ", ".join(dict.fromkeys(_code(one.setting) for one in rounds.values()))
            yield name, settings, _spread(list(ours.values())), _spread(ratios)


def _goodput_cells(results: Results, baseline: str) -> Iterator[Cells]:
    chosen = {}
    for name in results.about["contenders"]:
        if sweeps := results.grouped("goodput", name, "setting"):
            setting = max(sweeps, key=lambda setting: Goodput.of(sweeps[setting]))
            chosen[name] = setting, Goodput.of(sweeps[setting])
    for name, (setting, goodput) in chosen.items():
        ratio = goodput.over(chosen[baseline][1]) if baseline in chosen.keys() - {name} else ""
        yield name, _code(setting), str(goodput), ratio


def _merged_chunks(results: Results) -> Iterator[str]:
    """Gaps are between chunks, so they overstate a server that puts several tokens in one."""
    for name in results.about["contenders"]:
        streams = [s for one in results.measurements if one.contender == name for s in one.streams]
        tokens = sum(stream["output_tokens"] or 0 for stream in streams)
        chunks = sum(len(stream["chunks"]) for stream in streams if stream["output_tokens"])
        if chunks < 0.99 * tokens:
            yield f"\n{name} sent {tokens:,} tokens in {chunks:,} chunks. Gaps are between chunks."


def _spread(values: Sequence[float]) -> str:
    if len(values) < 2:
        return "".join(map(_number, values))
    middle, low, high = map(_number, (statistics.median(values), min(values), max(values)))
    return f"{middle} ({low} to {high})"


def _number(value: float) -> str:
    return f"{value:,.0f}" if value >= 99.95 else f"{value:#.3g}"


def _code(setting: str) -> str:
    return f"`{setting}`" if setting else "default"
