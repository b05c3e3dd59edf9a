"""The tasks' data, none of it from a hub."""

import json
import random
from pathlib import Path

from datasets import Dataset


def gsm8k(gsm8k, **_):
    lines = Path(gsm8k).read_text(encoding="utf-8").splitlines()
    return {"test": Dataset.from_list([json.loads(line) for line in lines if line.strip()])}


def products(**_):
    rng = random.Random(0)
    rows = []
    for _ in range(64):
        left, right, label = rng.randrange(3, 30), rng.randrange(3, 30), rng.randrange(4)
        choices = [str(left * right + 2 * (place - label)) for place in range(4)]
        rows.append({"left": left, "right": right, "choices": choices, "label": label})
    return {"test": Dataset.from_list(rows)}
