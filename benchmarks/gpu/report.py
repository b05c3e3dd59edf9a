"""Runs the parts, and prints each figure as soon as it is known."""

import multiprocessing
import subprocess
from pathlib import Path

import torch

from benchmarks.gpu import decode, mla, prefill, transfer
from benchmarks.gpu.workload import Figure, Workload

MEASURES = {
    "mla": mla.measure,
    "decode": decode.measure_steps,
    "prefill": prefill.measure,
    "busy": decode.measure_busy,
    "nixl": transfer.measure,
}


def print_heading(work: Workload, commit: str | None) -> None:
    card = torch.cuda.get_device_name(work.device)
    layers = work.model["num_hidden_layers"]
    print(f"{card}, torch {torch.__version__}, commit {commit or _commit()}")
    print(f"DeepSeek-V2-Lite's shape with {layers} of its 27 layers, in bfloat16")
    print("A first run compiles FlashInfer's kernels, which takes minutes.\n")
    _print_row("Measure", "Figure", "Target", "From")


def run(part: str, work: Workload) -> None:
    torch.manual_seed(0)
    for figure in MEASURES[part](work):
        _print_row(figure.name, format(figure.value, figure.form), _verdict(figure), figure.basis)


def run_apart(part: str, work: Workload) -> bool:
    """In a process of its own, since a CUDA fault spoils all that its process does afterwards."""
    process = multiprocessing.get_context("spawn").Process(target=run, args=(part, work))
    process.start()
    process.join()
    if process.exitcode:
        _print_row(part, "FAILED", "", f"exit code {process.exitcode}")
    return not process.exitcode


def _verdict(figure: Figure) -> str:
    if figure.target is None:
        return "none"
    return f"{figure.target:.0%}, {'met' if figure.value >= figure.target else 'missed'}"


def _print_row(name: str, value: str, target: str, basis: str) -> None:
    print(f"{name:<52}{value:>7}  {target:<13}{basis}", flush=True)


def _commit() -> str:
    command = ["git", "describe", "--always", "--dirty", "--exclude=*"]
    try:
        return subprocess.check_output(
            command, cwd=Path(__file__).parent, stderr=subprocess.DEVNULL, text=True
        ).strip()
    except (OSError, subprocess.CalledProcessError):
        return "unknown"
