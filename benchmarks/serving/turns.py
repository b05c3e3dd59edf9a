"""Gives the contenders their turns, and saves each measurement as it is made."""

import asyncio
import functools
import itertools
import sys
import time
from collections.abc import Awaitable, Callable, Mapping, Sequence
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any

from benchmarks.serving import rows
from benchmarks.serving.client import Client, Stream, connect
from benchmarks.serving.prompts import Prompts
from benchmarks.serving.results import Goodput, Measurement, Results, passes, worth_repeating
from benchmarks.serving.servers import Contender

ROWS = ["stream", "prefill", "throughput", "interference", "goodput"]
Work = Callable[[Client, Prompts], Awaitable[rows.Outcome]]


@dataclass
class Turns:
    contenders: Mapping[str, Contender]
    words: Sequence[int]
    results: Results
    path: Path
    _earlier: dict[object, int] = field(default_factory=dict)
    _drawn: int = 0
    _began: float = field(default_factory=time.monotonic)

    def run(self, chosen_rows: Sequence[str], rounds: int) -> None:
        short_rows = [row for row in ROWS if row in chosen_rows and row != "goodput"]
        names = list(self.contenders)
        for round_ in range(rounds):
            # The machine's speed drifts, so nobody always goes first.
            for name in names[:: -1 if round_ % 2 else 1]:
                self._take_turn(name, short_rows, round_)
        if "goodput" in chosen_rows:
            for name in names:
                for setting in self.contenders[name].settings("goodput"):
                    self._sweep(name, setting)

    def _take_turn(self, name: str, short_rows: Sequence[str], round_: int) -> None:
        contender = self.contenders[name]
        works: dict[str, Work] = {
            "stream": rows.one_stream,
            "prefill": rows.prefill,
            "throughput": rows.throughput,
            "interference": rows.interference,
        }
        jobs = [(row, setting) for row in short_rows for setting in self._settings(name, row)]
        jobs.sort(key=lambda job: contender.flags(*job))
        for flags, group in itertools.groupby(jobs, lambda job: contender.flags(*job)):
            with contender.serve(flags) as url:
                self._drive(url, rows.warm_up, ("warm-up", round_))
                for row, setting in group:
                    figures, streams = self._drive(url, works[row], (row, round_))
                    self._record(Measurement(row, name, setting, round_, figures, None, streams))

    def _settings(self, name: str, row: str) -> Sequence[str]:
        settings = self.contenders[name].settings(row)
        first = self.results.grouped(row, name, "round").get(0)
        return [setting for setting in settings if not first or setting in worth_repeating(first)]

    def _sweep(self, name: str, setting: str) -> None:
        """Bisect the rates. A later setting climbs from the best so far, until it fails."""
        contender = self.contenders[name]
        about = self.results.about
        sweeps = self.results.grouped("goodput", name, "setting").values()
        to_beat = max((Goodput.of(sweep).passed for sweep in sweeps), default=0)
        if not (rates := [rate for rate in about["rates"] if rate > to_beat]):
            return
        with contender.serve(contender.flags("goodput", setting)) as url:
            self._drive(url, rows.warm_up, "warm-up")
            index = 0 if to_beat else len(rates) // 2
            while rates:
                rate = rates[index]
                work = functools.partial(rows.goodput, rate=rate, seed=about["seed"])
                figures, streams = self._drive(url, work, rate)
                one = Measurement("goodput", name, setting, 0, figures, rate, streams)
                self._record(one)
                rates = rates[index + 1 :] if passes(one) else rates[:index]
                index = 0 if to_beat else len(rates) // 2

    def _drive(
        self, url: str, work: Work, key: object
    ) -> tuple[dict[str, float], list[dict[str, Any]]]:
        """Work with the same key gets the same prompts on every server."""
        earlier = self._earlier.setdefault(key, self._drawn)

        async def drive() -> rows.Outcome:
            async with connect(url) as client:
                return await work(client, Prompts(self.words, self.results.about["seed"], earlier))

        figures, streams = asyncio.run(drive())
        self._drawn = max(self._drawn, earlier + len(streams))
        return figures, [_raw(stream, streams[0].sent) for stream in streams]

    def _record(self, one: Measurement) -> None:
        self.results.measurements.append(one)
        self.results.save(self.path)
        minutes = (time.monotonic() - self._began) / 60
        when = f"at {one.rate}/s" if one.rate else f"round {one.round + 1}"
        who = f"{one.contender} {one.setting}".strip()
        figures = ", ".join(f"{name} {value:.4g}" for name, value in one.figures.items())
        print(f"{minutes:4.1f} min  {one.row} {when}, {who}: {figures}", file=sys.stderr)


def _raw(stream: Stream, origin: float) -> dict[str, Any]:
    return {
        "prompt_tokens": len(stream.prompt),
        "output_tokens": stream.output_tokens if stream.usage else None,  # None: it was cut off.
        "sent": round(stream.sent - origin, 4),
        "chunks": [round(chunk - origin, 4) for chunk in stream.chunks],
    }
