"""Compare two runs of lm_eval, each made with --log_samples.

python benchmarks/lm_eval_tasks/compare.py OUTPUT_PATH OTHER_OUTPUT_PATH
"""

import json
import sys
from pathlib import Path

LEAST_SAME_TEXTS = 0.97
TOLERANCE = 2e-3


def newest_samples(folder, task):
    files = sorted(Path(folder).rglob(f"samples_{task}_*.jsonl"), key=lambda file: file.name)
    if not files:
        sys.exit(f"{folder} has no samples of {task}")
    with files[-1].open(encoding="utf-8") as lines:
        return sorted(map(json.loads, lines), key=lambda sample: sample["doc_id"])


def scores(runs, metric):
    return [round(sum(sample[metric] for sample in run) / len(run), 4) for run in runs]


def compare_choices(runs):
    ours, theirs = ([pair for sample in run for (pair,) in sample["resps"]] for run in runs)
    pairs = list(zip(ours, theirs, strict=True))
    error = max(abs(float(a[0]) - float(b[0])) for a, b in pairs)
    greedy = sum(a[1] == b[1] for a, b in pairs)
    first, second = scores(runs, "acc")
    print(
        f"arithmetic_local: accuracy {first} and {second}; log-likelihoods differ by at most "
        f"{error:.1e}; {greedy} of {len(pairs)} agree on whether the choice is the greedy one"
    )
    return first == second and error <= TOLERANCE and greedy == len(pairs)


def compare_texts(runs):
    same = sum(a["resps"] == b["resps"] for a, b in zip(*runs, strict=True))
    first, second = scores(runs, "exact_match")
    length = sum(len(sample["resps"][0][0]) for sample in runs[0]) / len(runs[0])
    print(
        f"gsm8k_local: accuracy {first} and {second}; {same} of {len(runs[0])} texts are equal, "
        f"with {length:.0f} characters on average"
    )
    return same >= LEAST_SAME_TEXTS * len(runs[0])


if __name__ == "__main__":
    if len(sys.argv) != 3:
        sys.exit(__doc__)
    checks = {"arithmetic_local": compare_choices, "gsm8k_local": compare_texts}
    passed = [
        compare([newest_samples(folder, task) for folder in sys.argv[1:]])
        for task, compare in checks.items()
    ]
    sys.exit(not all(passed))
