"""The markers for CUDA, in tests and benchmarks alike. See tests/dry_cuda/__init__.py."""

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


def pytest_runtest_setup(item):
    if not item.get_closest_marker("gpu"):
        return
    if not torch.cuda.is_available():
        pytest.skip("needs a CUDA device")
    if dry_cuda.active() and (mark := item.get_closest_marker("real_gpu")):
        pytest.skip(f"needs a real GPU: {mark.args[0]}")
