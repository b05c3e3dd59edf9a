import asyncio
import contextlib
import json
import statistics
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

import pytest
from tokenizers import Tokenizer, models

from benchmarks.serving import rows
from benchmarks.serving.__main__ import main
from benchmarks.serving.client import BenchmarkError, Stream, connect
from benchmarks.serving.prompts import Prompts
from benchmarks.serving.report import report
from benchmarks.serving.results import Measurement, Results, best, worth_repeating
from benchmarks.serving.servers import Running
from benchmarks.serving.turns import Turns

WORDS = range(1, 2001)
ABOUT = {
    **dict.fromkeys(["model", "cpu", "cores", "memory_gib", "commit"], ""),
    "versions": {},
    "contenders": ["ours", "theirs"],
    "seed": 0,
    "rates": [0.05, 0.1, 0.15, 0.2, 0.3, 0.4],
}


class Handler(BaseHTTPRequestHandler):
    def log_message(self, *_):
        pass

    def do_GET(self):
        self.wfile.write(b"HTTP/1.0 200 OK\r\nContent-Type: application/json\r\n\r\n")
        self.wfile.write(b'{"data": [{"id": "fake"}]}')

    def do_POST(self):
        body = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
        self.server.prompts.append(body["prompt"])
        self.wfile.write(b"HTTP/1.0 200 OK\r\n\r\n")
        token = b'data: {"choices": [{"text": " a"}]}\n\n'
        with contextlib.suppress(ConnectionError):
            while body["max_tokens"] == rows.BACKGROUND_TOKENS and self.server.endless:
                self.wfile.write(token)
                threading.Event().wait(0.005)
            usage = {"prompt_tokens": len(body["prompt"]), "completion_tokens": body["max_tokens"]}
            last = json.dumps({"choices": [], "usage": usage | self.server.usage}).encode()
            self.wfile.write(token * body["max_tokens"] + b"data: %s\n\ndata: [DONE]\n\n" % last)


class Server(ThreadingHTTPServer):
    request_queue_size = 32

    def __init__(self):
        super().__init__(("127.0.0.1", 0), Handler)
        self.url = f"http://127.0.0.1:{self.server_port}"
        self.prompts, self.usage, self.endless = [], {}, True

    def run(self, work):
        async def drive():
            async with connect(self.url) as client:
                return await work(client, Prompts(WORDS, 0, 0))

        return asyncio.run(drive())


@pytest.fixture
def servers():
    with Server() as one, Server() as two:
        for server in (one, two):
            threading.Thread(target=server.serve_forever, args=[0.01], daemon=True).start()
        yield one, two
        one.shutdown()
        two.shutdown()


def test_servers_take_turns_at_the_same_unique_prompts(servers, tmp_path, capsys):
    spell = str.maketrans("0123456789", "abcdefghij")
    vocabulary = {"?": 0} | {f"Ġ{word:04}".translate(spell): word for word in WORDS}
    Tokenizer(models.WordLevel(vocabulary, "?")).save(str(tmp_path / "tokenizer.json"))
    one, two = servers
    path = tmp_path / "results.json"
    main(
        f"--model {tmp_path} --server one={one.url} --server two={two.url}/v1 --contenders one two "
        f"--rounds 2 --rows stream prefill throughput interference --output {path}".split()
    )

    assert sorted(one.prompts) == sorted(two.prompts)
    assert len({prompt[0] for prompt in one.prompts}) == len(one.prompts)
    assert not any(0 in prompt for prompt in one.prompts)
    turns = [m.contender for m in Results.load(path).measurements if m.row == "stream"]
    assert turns == ["one", "two", "two", "one"]
    table = capsys.readouterr().out
    assert "32 requests, 16 at a time" in table
    main(["--report", str(path)])
    assert capsys.readouterr().out == table


@pytest.mark.parametrize(
    "usage",
    [
        {"prompt_tokens": 33},
        {"completion_tokens": 255},
        {"prompt_tokens_details": {"cached_tokens": 1}},
    ],
)
def test_other_work_than_was_asked_for_fails(servers, usage):
    servers[0].usage = usage
    with pytest.raises(BenchmarkError, match=r"not \(32, 256, 0\)"):
        servers[0].run(rows.one_stream)


def test_streams_must_outlast_the_long_prompts(servers):
    servers[0].endless = False
    with pytest.raises(BenchmarkError, match="ended before"):
        servers[0].run(rows.interference)


def test_a_chunk_arrives_with_its_last_byte():
    token = b'data: {"choices": [{"text": ""}]}\n\n'
    reads = [(1, b": ping\n\n" + token[:9]), (2, token[9:]), (4, token), (7, token), (11, token)]
    stream = Stream([1], 4, sent=0.5, reads=[*reads, (16, token + b"data: [DONE]\n\n")])
    stream.parse()
    assert stream.first_token_seconds == 1.5
    assert stream.gaps() == [2, 3, 4]
    assert stream.gaps(5, 8) == [3, 4]


@pytest.mark.parametrize(
    ("first", "stalls", "within"), [(9, 0, True), (11, 0, False), (9, 1, True), (9, 2, False)]
)
def test_the_limits_forgive_one_gap_in_127(first, stalls, within):
    chunks = [first + index / 10 + min(index, stalls) for index in range(128)]
    assert rows.within_limits(Stream([1], 128, chunks=chunks)) == within


@pytest.mark.parametrize(("rate", "count"), [(0.1, 20), (2, 120)])
def test_arrivals_have_the_exact_mix_and_rate_and_last_a_minute(rate, count):
    waits, lengths = zip(*rows.arrivals(rate, seed=3), strict=True)
    assert sorted(lengths) == [128] * (3 * count // 4) + [1500] * (count // 4)
    assert statistics.mean(waits[1:]) == pytest.approx(1 / rate)


def test_a_sweep_skips_idle_time_and_bisects_then_climbs(servers, tmp_path, monkeypatch):
    class ThreeSettings(Running):
        def settings(self, row):
            return ["a", "b", "c"]

    verdicts = iter(
        [passed for passed in [False, True, False, False, True, False] for _ in range(20)]
    )
    monkeypatch.setattr(rows, "within_limits", lambda _: next(verdicts))
    results = Results(ABOUT | {"rates": [0.01, 0.02, 0.03, 0.04, 0.05, 0.06, 0.07]})
    turns = Turns({"ours": ThreeSettings(servers[0].url)}, WORDS, results, tmp_path / "r.json")
    turns.run(["goodput"], 1)
    tried = [(one.setting, one.rate) for one in results.measurements]
    assert tried == [("a", 0.04), ("a", 0.02), ("a", 0.03), ("b", 0.03), ("c", 0.03), ("c", 0.04)]
    assert "| ours | `c` | 0.03 to 0.04 |" in report(results)
    one_setting = servers[0].prompts[:64]
    assert len({prompt[0] for prompt in one_setting}) == 64


def test_the_best_setting_may_not_buy_its_gaps_with_the_first_token():
    figures = {"a": (4000, 4.0), "b": (600, 4.4), "c": (300, 7.5), "d": (250, 8.5), "e": (90, 12)}
    tried = [
        Measurement("interference", "", setting, 0, {"p99_gap_ms": ms, "first_token_seconds": s})
        for setting, (ms, s) in figures.items()
    ]
    assert best(tried).setting == "c"
    assert worth_repeating(tried) == {"a", "b", "c", "d"}


def sweep(contender, setting, shares):
    return [
        Measurement("goodput", contender, setting, 0, {"share": share}, rate)
        for rate, share in zip(ABOUT["rates"], shares, strict=False)
    ]


@pytest.mark.parametrize(
    ("ours", "theirs", "cells"),
    [
        ([1, 1, 0.9, 0.85], [1, 0.5], "| 0.15 to 0.2 | 1.5 to 4 |"),
        ([1] * 6, [1, 1, 0.5], "| 0.4 or more | 2.7 or more |"),
        ([1, 1, 0.5], [0.5], "| 0.1 to 0.15 | 2 or more |"),
        ([0.5], [1, 1, 0.5], "| under 0.05 | under 0.5 |"),
        ([1] * 6, [0.85, 0.9, 0.9, 0.6], "| 0.4 or more | 2 or more |"),
        ([1] * 6, [1] * 6, "| 0.4 or more | unknown |"),
    ],
)
def test_goodput_claims_no_more_than_the_sweep_brackets(ours, theirs, cells):
    sweeps = sweep("ours", "", ours) + sweep("theirs", "-x", [0]) + sweep("theirs", "", theirs)
    assert f"| ours | default {cells}" in report(Results(ABOUT, sweeps))


def test_ratios_are_within_a_round_and_over_the_best_setting():
    speeds = {("ours", ""): [20, 60, 30], ("theirs", ""): [5], ("theirs", "-x"): [10, 20, 20]}
    merged = [{"output_tokens": 4, "chunks": [0, 1]}]
    measurements = [
        Measurement("stream", name, setting, round_, {"tokens_per_second": speed}, None, merged)
        for (name, setting), rounds in speeds.items()
        for round_, speed in enumerate(rounds)
    ]
    table = report(Results(ABOUT, measurements))
    assert "| ours | default | 30.0 (20.0 to 60.0) | 2.00 (1.50 to 3.00) |" in table
    assert "| theirs | `-x` | 20.0 (10.0 to 20.0) |  |" in table
    assert "ours sent 12 tokens in 6 chunks" in table


def test_each_precision_is_set_against_the_best_of_its_own_peers():
    speeds = {"split": 60, "split-int8": 90, "llama-server-q8": 45, "vllm": 40, "llama-server": 20}
    measurements = [
        Measurement("stream", name, "", 0, {"tokens_per_second": speed})
        for name, speed in speeds.items()
    ]
    table = report(Results(ABOUT | {"contenders": list(speeds)}, measurements))
    assert "| split | default | 60.0 | 1.50 |" in table
    assert "| split-int8 | default | 90.0 | 2.00 |" in table
    assert "| vllm | default | 40.0 |  |" in table


def test_the_plot_is_repeatable_and_keeps_its_text(tmp_path):
    pytest.importorskip("matplotlib", reason="`make bench` installs it")
    Results(ABOUT, sweep("theirs", "-b 16", [1, 0.5])).save(path := tmp_path / "results.json")
    main(["--report", str(path)])
    main(["--report", str(path), "--plot", str(tmp_path / "again.svg")])
    drawing = (tmp_path / "results.svg").read_text()
    assert drawing == (tmp_path / "again.svg").read_text()
    assert ">theirs -b 16</text>" in drawing
