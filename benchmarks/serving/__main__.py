"""Compare split Baton, colocated Baton and other servers, and print a table of ratios.

python -m benchmarks.serving --llama-server PROGRAM --gguf FILE --gguf-q8 FILE --vllm PROGRAM
"""

import argparse
import platform
import re
import signal
import subprocess
import sys
import time
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import aiohttp
import psutil

from baton.hub import fetch_model
from baton.settings import Settings
from benchmarks.serving.client import BenchmarkError
from benchmarks.serving.prompts import word_tokens
from benchmarks.serving.report import report
from benchmarks.serving.results import Results
from benchmarks.serving.rows import RATES
from benchmarks.serving.servers import Baton, Contender, Llama, Running, Vllm
from benchmarks.serving.turns import ROWS, Turns
from deploy.resources import usable_cores


def parse(arguments: Sequence[str] | None) -> tuple[argparse.Namespace, dict[str, Contender]]:
    parser = argparse.ArgumentParser("python -m benchmarks.serving", description=__doc__)
    add = parser.add_argument
    now = time.strftime("%Y%m%d-%H%M%S")
    add("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct", help="a hub name or a folder")
    add("--llama-server", type=Path, metavar="PROGRAM", help="add this build of llama.cpp")
    add("--gguf", type=Path, metavar="FILE", help="the same model in f16, for --llama-server")
    add("--gguf-q8", type=Path, metavar="FILE", help="the same in Q8_0, against Baton's int8")
    add("--vllm", type=Path, metavar="PROGRAM", help="add this CPU build of vLLM")
    add("--server", action="append", default=[], metavar="NAME=URL", help="add a running server")
    add("--contenders", nargs="+", metavar="NAME", help="only these")
    add("--rows", nargs="+", choices=ROWS, default=ROWS)
    add("--rounds", type=int, default=3, help="for every row but goodput")
    add("--rates", nargs="+", type=float, default=RATES, help="goodput's, in requests/s")
    add("--seed", type=int, default=0)
    add("--output", type=Path, default=Path(f"build/serving-{now}.json"), metavar="FILE")
    add("--plot", type=Path, metavar="FILE", help="by default an SVG beside the results")
    add("--report", type=Path, metavar="FILE", help="only print and draw these saved results")
    options = parser.parse_args(arguments)
    if options.rounds < 1 or min(options.rates) <= 0:
        parser.error("--rounds and --rates must be positive")

    known: dict[str, Contender] = {
        "split": Baton(options.model),
        "colocated": Baton(options.model, ["--prefill", "0"]),
    }
    for server in options.server:
        if not (match := re.fullmatch("([^=]+)=(https?://.+)", server)):
            parser.error(f"--server {server} isn't NAME=URL")
        known[match[1]] = Running(match[2])
    for file in filter(None, [options.llama_server, options.gguf, options.gguf_q8, options.vllm]):
        if not file.is_file():
            parser.error(f"there is no file {file}")
    if bool(options.llama_server) != bool(options.gguf or options.gguf_q8):
        parser.error("--llama-server goes together with --gguf or --gguf-q8")
    if options.gguf_q8:
        for name in ("split", "colocated"):
            mode = ["--prefill", "0"] if name == "colocated" else []
            known[f"{name}-int8"] = Baton(options.model, [*mode, "--quantization", "int8"])
        known["llama-server-q8"] = Llama(options.llama_server.absolute(), options.gguf_q8)
    if options.vllm:
        known["vllm"] = Vllm(options.vllm.absolute(), fetch_model(Settings(model=options.model)))
    if options.gguf:
        known["llama-server"] = Llama(options.llama_server.absolute(), options.gguf)
    names = options.contenders or list(known)
    if not known.keys() >= set(names):
        parser.error(f"--contenders takes {', '.join(known)}")
    return options, {name: known[name] for name in names}


def describe(options: argparse.Namespace, contenders: Mapping[str, Contender]) -> dict[str, Any]:
    cpu = re.search(r"model name\s*: (.+)", Path("/proc/cpuinfo").read_text())
    status, commit = subprocess.getstatusoutput("git describe --always --dirty")
    peers = {name: each for name, each in contenders.items() if isinstance(each, Llama | Vllm)}
    return {
        "model": options.model,
        "cpu": cpu[1] if cpu else platform.machine(),
        "cores": usable_cores(),
        "memory_gib": round(psutil.virtual_memory().total / 2**30),
        "commit": "unknown" if status else commit,
        "versions": {name: peer.version() for name, peer in peers.items()},
        "contenders": list(contenders),
        "seed": options.seed,
        "rates": sorted(set(options.rates)),
    }


def main(arguments: Sequence[str] | None = None) -> None:
    options, contenders = parse(arguments)
    path = options.report or options.output
    if not options.report:
        print(f"Saving to {path}", file=sys.stderr)
        results = Results(describe(options, contenders))
        turns = Turns(contenders, word_tokens(options.model), results, path)
        try:
            turns.run(options.rows, options.rounds)
        except (BenchmarkError, aiohttp.ClientError) as error:
            if results.measurements:
                print(report(results))
            sys.exit(f"The benchmark failed. {error}")
    results = Results.load(path)
    print(report(results))
    if any(one.row == "goodput" for one in results.measurements):
        from benchmarks.serving.plot import plot  # Only this needs matplotlib.

        plot(results, drawing := options.plot or path.with_suffix(".svg"))
        print(f"Drew {drawing}", file=sys.stderr)


if __name__ == "__main__":
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that it stops its server.
    main()
