"""Time a DeepSeek-V2-Lite-shaped model, with random weights, on the first GPU."""

import argparse
import os
import sys

PARTS = ("mla", "decode", "prefill", "busy", "nixl")


def main() -> None:
    parser = argparse.ArgumentParser("python3 -m benchmarks.gpu", description=__doc__)
    parser.add_argument("--only", action="append", choices=PARTS, help="may be repeated")
    parser.add_argument("--layers", type=int, default=27, metavar="N", help="default: all 27")
    parser.add_argument("--commit", help="the commit to print, in a copy without .git")
    args = parser.parse_args()
    if args.layers < 1:
        parser.error("--layers must be at least 1")
    os.environ["FLASHINFER_NO_DOWNLOAD"] = "1"
    os.environ.setdefault("UCX_NET_DEVICES", "lo")
    try:
        import torch
    except ModuleNotFoundError:
        sys.exit(f"benchmarks.gpu needs a CUDA GPU and torch, and {sys.executable} has no torch.")
    if not torch.cuda.is_available():
        sys.exit(f"benchmarks.gpu needs a CUDA GPU, and torch {torch.__version__} finds none.")

    from benchmarks.gpu import report
    from benchmarks.gpu.workload import V2_LITE, Workload

    work = Workload(V2_LITE | {"num_hidden_layers": args.layers}, torch.device("cuda", 0))
    report.print_heading(work, args.commit)
    if failed := [part for part in args.only or PARTS if not report.run_apart(part, work)]:
        sys.exit(f"These parts failed: {', '.join(failed)}.")


if __name__ == "__main__":
    main()
