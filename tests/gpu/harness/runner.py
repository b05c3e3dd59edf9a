"""Runs groups of tests, each in a process of its own, before one deadline."""

import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
import time
from collections import Counter
from dataclasses import dataclass
from pathlib import Path

from tests.gpu.harness import results
from tests.gpu.harness.kit import ROOT

LOG, RESULTS = "log.txt", "results.jsonl"
LEAST_SECONDS = 2
"""With less time than this left, a group isn't started."""
ENDING_SECONDS = 3
"""Kept at the deadline, for a group's processes to die."""
NO_TESTS_SELECTED = 5  # One of pytest's exit codes.


@dataclass(frozen=True)
class Group:
    name: str
    paths: tuple[str, ...]
    share: float
    """Of the time, against the groups after it. What a group doesn't use goes to those."""
    required: bool = False
    """If it fails, no later group runs."""


class Runner:
    def __init__(self, out, deadline, environment, pytest_arguments=()):
        """`deadline` is a reading of `time.monotonic`."""
        out.mkdir(parents=True, exist_ok=True)
        self._log, self._results = out / LOG, out / RESULTS
        self._deadline = deadline - ENDING_SECONDS
        self._environment = environment | {"PYTHONUNBUFFERED": "1", "PYTHONFAULTHANDLER": "1"}
        self._pytest_arguments = pytest_arguments
        self._earlier = len(results.read(self._results))

    def run(self, groups, heading):
        """Returns whether all that this device can run passed, and more than the required."""
        results.append(self._results, run=heading)
        self._say("; ".join(f"{name}: {value}" for name, value in heading.items()))
        obstacle = None
        for index, group in enumerate(groups):
            left = self._deadline - time.monotonic()
            if obstacle or left < LEAST_SECONDS:
                self._record(group, None, "skipped", obstacle or "the deadline had come")
            else:
                self._run(group, left * group.share / sum(each.share for each in groups[index:]))
            if not self._report(group) and group.required:
                obstacle = f"{group.name} failed"

        outcomes = Counter(record["outcome"] for record in self._records())
        chosen = [
            record for group in groups if not group.required for record in self._records(group)
        ]
        tested = any(record["outcome"] == "passed" for record in chosen)
        passed = tested and outcomes.keys() <= set(results.FINE)
        results.append(self._results, summary=outcomes, passed=passed)
        self._say(f"{'PASSED' if passed else 'FAILED'}: {heading['scope']}")
        self._say(f"See {self._results} and {self._log}.")
        return passed

    def _run(self, group, seconds):
        self._say(f"{group.name}: starting, with {seconds:.0f} s")
        with tempfile.TemporaryDirectory() as scratch:
            plan = Path(scratch, "plan.json")
            status = self._pytest(group, plan, seconds)
            planned = json.loads(plan.read_text()) if plan.exists() else []

        records = self._records(group)
        ended = {record["test"] for record in records}
        unfinished = [test for test in planned if test not in ended]
        has_failure = any(record["outcome"] == "failed" for record in records)
        if status is None:
            outcome = "timed out"
            why = f"its group's {seconds:.0f} s were over"
        elif unfinished or status not in (0, NO_TESTS_SELECTED, 1 if has_failure else 0):
            outcome = "crashed"
            why = f"its group's process ended with status {status}"
        else:
            return
        running, *waiting = unfinished or [None]
        self._record(group, running, outcome, why)
        for test in waiting:
            self._record(group, test, "skipped", why)

    def _pytest(self, group, plan, seconds):
        """The exit status, or None after a timeout. No process that it started outlives it."""
        command = [sys.executable, "-m", "pytest", "-p", "tests.gpu.harness.plugin", "-v", "-s"]
        command += ["-p", "no:cacheprovider", "--tb=short", "--continue-on-collection-errors"]
        command += [f"--group={group.name}", f"--results={self._results}", f"--plan={plan}"]
        command += [*group.paths, *self._pytest_arguments]
        with self._log.open("a") as log:
            process = subprocess.Popen(
                command,
                cwd=ROOT,
                env=self._environment | {"PYTEST_DISABLE_PLUGIN_AUTOLOAD": "1"},
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                process_group=0,
            )
        try:
            return process.wait(seconds)
        except subprocess.TimeoutExpired:
            _log_stacks(process.pid)
            time.sleep(1)
            process.poll()
            return None
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)

    def _report(self, group):
        """Prints its counts, figures and problems. Returns whether it had no problem."""
        records = self._records(group)
        counts = Counter(record["outcome"] for record in records)
        stats = ", ".join(f"{count} {outcome}" for outcome, count in counts.items())
        self._say(f"{group.name}: {stats or 'no tests'}")
        for record in records:
            test = (record["test"] or "the group").rpartition("::")[2]
            for name, value in record.get("figures", {}).items():
                self._say(f"  {name}: {value}")
            if record["outcome"] not in (*results.FINE, "skipped") or not record["test"]:
                self._say(f"  {record['outcome'].upper()} {test}: {record['why']}")
        return counts.keys() <= set(results.FINE)

    def _records(self, group=None):
        tests = [each for each in results.read(self._results)[self._earlier :] if "test" in each]
        return [each for each in tests if group is None or each["group"] == group.name]

    def _record(self, group, test, outcome, why):
        results.append(self._results, group=group.name, test=test, outcome=outcome, why=why)

    def _say(self, line):
        print(line, flush=True)
        with self._log.open("a") as log:
            print(line, file=log)


def _log_stacks(process_group):
    """Each process logs where its threads are. They take turns, or their lines would be mixed."""
    for pid in [int(name) for name in os.listdir("/proc") if name.isdigit()]:
        with contextlib.suppress(ProcessLookupError):
            if os.getpgid(pid) == process_group:
                os.kill(pid, signal.SIGABRT)
                time.sleep(0.25)
