"""The results file: a line of JSON for each test, appended as it ends."""

import json
from pathlib import Path

FINE = ("passed", "needs CUDA")
"""The other outcomes are failed, crashed, timed out and skipped."""


def append(file, **record):
    with open(file, "a") as lines:
        lines.write(json.dumps(record) + "\n")


def read(file):
    lines = Path(file).read_text().splitlines() if Path(file).exists() else []
    return [json.loads(line) for line in lines]
