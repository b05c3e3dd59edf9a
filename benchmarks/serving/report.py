"""The results as a Markdown table."""

import statistics
from collections.abc import Iterator, Sequence

from benchmarks.serving.results import Goodput, Measurement, Results, best

LINES = [
    ("interference", "p99_gap_ms", "4 streams under 1,500-token prompts: p99 gap, ms"),
    ("interference", "first_token_seconds", "The same: those prompts' first token, s"),
    ("throughput", "tokens_per_second", "32 requests, 16 at a time, 256 in, 192 out: tokens/s"),
    ("goodput", "share", "Goodput: requests/s"),
    ("stream", "tokens_per_second", "One stream, 32 in, 256 out: tokens/s"),
    ("prefill", "tokens_per_second", "One 2,048-token prompt: prefill tokens/s"),
]
Cells = tuple[str, str, str, str]  # The contender, its setting, its figure and its ratio.


PEERS = {
    **dict.fromkeys(["split", "colocated"], ("vllm", "llama-server")),
    **dict.fromkeys(["split-int8", "colocated-int8"], ("llama-server-q8",)),
    **dict.fromkeys(["vllm", "llama-server", "llama-server-q8"], ()),
}


def peers_of(name: str, contenders: Sequence[str]) -> list[str]:
    """Those of its precision that ran, or else the last contender."""
    alike = [peer for peer in PEERS.get(name, ()) if peer in contenders]
    has_none = name == contenders[-1] or PEERS.get(name) == ()
    return alike or ([] if has_none else [contenders[-1]])


def report(results: Results) -> str:
    about = results.about
    lines = [
        "{model} on {cores} cores of {cpu} with {memory_gib} GiB; commit {commit}.".format(**about),
        *(f"{name}: {version}." for name, version in about["versions"].items()),
        "Figures and ratios are medians of the rounds, with the lowest and the highest.",
        "Servers that the benchmark starts keep no prefix cache, except llama.cpp with `-kvu`.",
        "",
        "| Work | Server | Setting | Result | Over its best peer's |",
        "| --- | --- | --- | --- | --- |",
    ]
    for row, figure, title in LINES:
        found = _goodput_cells(results) if row == "goodput" else _round_cells(results, row, figure)
        for index, cells in enumerate(found):
            lines.append("| " + " | ".join(["" if index else title, *cells]) + " |")
    return "\n".join([*lines, *_merged_chunks(results)])


def _round_cells(results: Results, row: str, figure: str) -> Iterator[Cells]:
    def chosen(name: str) -> dict[int, Measurement]:
        return {n: best(tried) for n, tried in results.grouped(row, name, "round").items()}

    better = max if figure == "tokens_per_second" else min
    for name in results.about["contenders"]:
        if rounds := chosen(name):
            ours = {n: one.figures[figure] for n, one in rounds.items()}
            peers = [chosen(peer) for peer in peers_of(name, results.about["contenders"])]
            ratios = [
                ours[n] / better(peer[n].figures[figure] for peer in peers)
                for n in ours
                if peers and all(n in peer for peer in peers)
            ]
            settings = ", ".join(dict.fromkeys(_code(one.setting) for one in rounds.values()))
            yield name, settings, _spread(list(ours.values())), _spread(ratios)


def _goodput_cells(results: Results) -> Iterator[Cells]:
    chosen = {}
    for name in results.about["contenders"]:
        if sweeps := results.grouped("goodput", name, "setting"):
            setting = max(sweeps, key=lambda setting: Goodput.of(sweeps[setting]))
            chosen[name] = setting, Goodput.of(sweeps[setting])
    for name, (setting, goodput) in chosen.items():
        peers = [chosen[peer][1] for peer in peers_of(name, list(chosen))]
        ratio = goodput.over(max(peers)) if peers else ""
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
