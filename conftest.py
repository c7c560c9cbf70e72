"""When a test or a benchmark is skipped: without CUDA (see tests/dry_cuda), or without a library.

Import an optional library inside the test or the fixture that needs it, with a plain `import` or
with `pytest.importorskip`. Where it is not installed, that test alone is skipped. In CI it fails.
"""

import os
import re
import traceback
from importlib.util import find_spec

import pytest
import torch

from tests import dry_cuda


def pytest_configure(config):
    config.addinivalue_line("markers", "real_gpu(reason): its `gpu` cases are skipped on dry CUDA")
    config.addinivalue_line("markers", "dry_cuda: runs only on dry CUDA, among the `gpu` tests")
    if dry_cuda.active() and not torch.cuda.is_available():
        raise pytest.UsageError("torch does not see dry CUDA's device")


def pytest_itemcollected(item):
    if item.get_closest_marker("dry_cuda"):
        item.add_marker(pytest.mark.gpu)


def pytest_collection_modifyitems(config, items):
    if not dry_cuda.active():
        config.hook.pytest_deselected(items=[i for i in items if i.get_closest_marker("dry_cuda")])
        items[:] = [item for item in items if not item.get_closest_marker("dry_cuda")]


@pytest.hookimpl(wrapper=True)
def pytest_runtest_makereport(item, call):
    if call.excinfo and (library := _missing_library(call.excinfo.value)):
        outcome = pytest.fail if os.environ.get("CI") else pytest.skip
        with pytest.raises(outcome.Exception) as call.excinfo:
            outcome(f"needs {library}, which is not installed")
    return (yield)


@pytest.hookimpl(wrapper=True)
def pytest_make_collect_report():
    report = yield
    if report.skipped and os.environ.get("CI") and "No module named" in str(report.longrepr):
        report.outcome, report.longrepr = "failed", f"CI may not skip this: {report.longrepr}"
    return report


def _missing_library(error):
    """By the message, as an error that comes from a worker has lost its `name`."""
    if not isinstance(error, ModuleNotFoundError | pytest.skip.Exception):
        return None
    *_, (frame, _) = traceback.walk_tb(error.__traceback__)
    if frame.f_globals.get("__name__", "").startswith("prefetch."):
        return None  # the package itself must do without
    found = re.search(r"No module named '(\w+)'", str(error))
    return found[1] if found and find_spec(found[1]) is None else None


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if dry_cuda.active() and (mark := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {mark.args[0]}")
