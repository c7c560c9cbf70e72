"""The pytest plugin through which a suite's processes report."""

import json
import sys
from pathlib import Path

from benchmarks.gpu_report.plan import ROOT
from tests import dry_cuda


def tail(text):
    """The end of a log, without the folders of this machine."""
    for folder in (ROOT, sys.prefix, sys.base_prefix):
        text = text.replace(f"{folder}/", "")
    return text[-3000:]


def read_journal(file):
    """The last word on each test."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {entry["test"]: entry for entry in map(json.loads, lines)}


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, help="note outcomes here; leave out tests it has")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("--journal")))
    if dry_cuda.active() and not dry_cuda.has_values():
        import torch.testing

        # A benchmark compares its rivals' values first, and this rehearsal computes none.
        torch.testing.assert_close = lambda *args, **options: None


class Journal:
    """Writes each outcome at once, as pytest's own reports are lost with its process."""

    def __init__(self, file):
        self._file = file
        self._session = None

    def _note(self, test, outcome, **more):
        with self._file.open("a") as file:
            print(json.dumps({"test": test, "outcome": outcome} | more, default=float), file=file)

    def pytest_collectreport(self, report):
        if report.failed:
            self._note(report.nodeid, "failed", detail=tail(report.longreprtext))
        elif report.skipped:
            self._note(report.nodeid, "skipped", detail=report.longrepr[2])

    def pytest_collection_finish(self, session):
        self._session = session
        known = read_journal(self._file)
        begun = {test for test, entry in known.items() if entry["outcome"] != "not run"}
        session.items[:] = [item for item in session.items if item.nodeid not in begun]
        for item in session.items:
            self._note(item.nodeid, "not run")

    def pytest_runtest_logstart(self, nodeid):
        self._note(nodeid, "unfinished")

    def pytest_runtest_logreport(self, report):
        if report.failed:
            self._note(report.nodeid, "failed", detail=tail(report.longreprtext))
            if "CUDA error" in report.longreprtext:  # every later call of this process would fail
                self._session.shouldstop = "a CUDA error"
        elif report.skipped:
            is_skip = isinstance(report.longrepr, tuple)
            self._note(report.nodeid, "skipped", detail=report.longrepr[2] if is_skip else "xfail")
        elif report.when == "call":
            figures = [value for name, value in report.user_properties if name == "figure"]
            self._note(report.nodeid, "passed", figures=figures)
