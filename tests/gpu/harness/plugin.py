"""A pytest plugin that writes each test's result as it ends, so that a crash loses none."""

import json
from pathlib import Path

from tests.gpu.harness import results

NEEDS_CUDA = "needs CUDA"


def pytest_addoption(parser):
    parser.addoption("--group", help="the name to file the results under")
    parser.addoption("--results", help="the file to append them to")
    parser.addoption("--plan", help="where to list the tests before they run")


def pytest_configure(config):
    config.pluginmanager.register(Recorder(config.option))


class Recorder:
    def __init__(self, options):
        self._options = options
        self._reports = []
        """Of the running test's set-up, call and teardown."""

    def pytest_collectreport(self, report):
        if report.failed:
            self._write(report.nodeid, "failed", why=report.longreprtext.splitlines()[-1])

    def pytest_collection_finish(self, session):
        Path(self._options.plan).write_text(json.dumps([item.nodeid for item in session.items]))

    def pytest_runtest_logreport(self, report):
        self._reports.append(report)
        if report.failed:  # Now, since pytest prints tracebacks only if it lives to the end.
            print(f"\n{report.longreprtext}", flush=True)

    def pytest_runtest_logfinish(self, nodeid):
        reports, self._reports = self._reports, []
        details = dict(seconds=round(sum(report.duration for report in reports), 2))
        if figures := dict(reports[-1].user_properties):
            details["figures"] = figures
        if failed := next((report for report in reports if report.failed), None):
            crash = getattr(failed.longrepr, "reprcrash", None)
            why = crash.message if crash else failed.longreprtext
            self._write(nodeid, "failed", why=why[:2000], **details)
        elif skipped := next((report for report in reports if report.skipped), None):
            _, _, reason = skipped.longrepr
            if reason.endswith(NEEDS_CUDA):
                self._write(nodeid, NEEDS_CUDA)
            else:
                self._write(nodeid, "skipped", why=reason)
        else:
            self._write(nodeid, "passed", **details)

    def _write(self, test, outcome, **details):
        group = self._options.group
        results.append(self._options.results, group=group, test=test, outcome=outcome, **details)
