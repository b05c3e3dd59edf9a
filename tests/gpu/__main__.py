"""Show whether Baton works on this host's first GPU. It needs no Ray and no network."""

import argparse
import signal
import sys
import time
from datetime import UTC, datetime
from pathlib import Path

from tests.gpu.harness import kit
from tests.gpu.harness.runner import Group, Runner

PREFLIGHT = Group("preflight", ("tests/gpu/test_preflight.py",), share=2, required=True)
GROUPS = [
    Group("serving", ("tests/gpu/test_serving.py",), share=5),
    Group(
        "graphs",
        tuple(f"tests/gpu/test_{name}.py" for name in ("handoff", "engine", "models")),
        share=2,
    ),
    Group("kernels", ("tests/gpu/test_kernels.py", "tests/gpu/test_fused.py"), share=2),
    Group("families", ("tests/gpu/test_families.py",), share=2),
    Group("formats", ("tests/gpu/test_formats.py",), share=2),
    Group("sparse", ("tests/gpu/test_sparse.py", "tests/gpu/test_sparse_cases.py"), share=2),
    Group("bench", ("tests/gpu/test_bench.py",), share=1),
    Group("variants", ("tests/gpu/test_variants.py", "tests/gpu/test_fp8_cache.py"), share=1),
]
SCOPES = {
    "cuda": "a run on a GPU",
    "cpu": "a rehearsal on the CPU's reference kernels, in which no CUDA code ran",
}


def parse_arguments():
    parser = argparse.ArgumentParser("make test-gpu", description=__doc__)
    names = [group.name for group in GROUPS]
    add = parser.add_argument
    add("--device", choices=SCOPES, default="cuda", help="cpu rehearses all that isn't CUDA")
    add("--group", action="append", choices=names, help="run only this one; may be repeated")
    add("-k", default="", metavar="EXPRESSION", help="run only the tests that match, as in pytest")
    add("--out", type=Path, default=kit.BUILD / "gpu-results", help="for the log and the results")
    add("--seconds", type=float, default=540, help="the deadline (default: 540)")
    add("--no-kit", action="store_true", help="use only the packages that are installed")
    add("--tune", action="store_true", help="tune fla's kernels, as a server does")
    add("--commit", help="the commit to record, in a copy without .git")
    return parser.parse_args()


def main():
    arguments = parse_arguments()
    started = time.monotonic()
    signal.signal(signal.SIGTERM, signal.default_int_handler)  # So that the group is ended too.
    contents = None if arguments.no_kit else kit.manifest()
    python = "{}.{}".format(*sys.version_info)
    if contents and contents["python"] != python:
        sys.exit(
            f"{kit.KIT.name} is for Python {contents['python']}, and this is {python}: "
            "set PYTHON, build the kit with --python-version, or pass --no-kit."
        )
    heading = dict(
        scope=SCOPES[arguments.device],
        device=arguments.device,
        started=datetime.now(UTC).isoformat(timespec="seconds"),
        commit=arguments.commit or kit.commit(),
        kit=f"built at {contents['commit']}" if contents else "none",
        groups=" ".join(arguments.group or ["all"]),
        tests=arguments.k or "all",
        tuned=arguments.tune,
    )
    options = [f"--device={arguments.device}"]
    if arguments.k:
        options += ["-k", f"test_preflight.py or ({arguments.k})"]
    if arguments.tune:
        options.append("--tune")
    environment = kit.environment(kit.KIT if contents else None)
    runner = Runner(arguments.out.resolve(), started + arguments.seconds, environment, options)
    groups = [group for group in GROUPS if not arguments.group or group.name in arguments.group]
    sys.exit(0 if runner.run([PREFLIGHT, *groups], heading) else 1)


if __name__ == "__main__":
    main()
