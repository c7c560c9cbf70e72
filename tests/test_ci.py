"""What lacks a library, or a stand-in for the GPU, is skipped with a reason, but never in CI."""

import shutil
import subprocess
from types import SimpleNamespace

import pytest

from tests import conftest, simulator
from tests.support import ROOT


def test_the_simulated_suite_fails_in_ci_without_its_hook(monkeypatch):
    config = SimpleNamespace(getoption=lambda name: True)
    monkeypatch.setattr(simulator, "missing_hook", lambda: "a hook")
    monkeypatch.delenv("CI", raising=False)
    conftest.pytest_configure(config)
    monkeypatch.setenv("CI", "1")
    with pytest.raises(pytest.UsageError, match="needs a hook"):
        conftest.pytest_configure(config)


@pytest.mark.skipif(not shutil.which("make"), reason="needs make")
@pytest.mark.parametrize("ci", ["", "1"])
def test_dry_cuda_fails_in_ci_without_torchs_cuda_build(tmp_path, monkeypatch, ci):
    python = tmp_path / "bin" / "python"  # names an empty folder as its site-packages
    python.parent.mkdir()
    python.write_text(f"#!/bin/sh\necho {tmp_path}\n")
    python.chmod(0o755)
    monkeypatch.setenv("CI", ci)
    command = ["make", "test-dry-cuda", f"VENV={tmp_path}", f"--old-file={tmp_path}/.dev"]
    done = subprocess.run(command, cwd=ROOT, capture_output=True, text=True)
    assert "Dry CUDA is unavailable: it needs" in done.stderr
    assert bool(done.returncode) == bool(ci)


LACKING = """
import pytest
from torch.utils.data import DataLoader

def load(samples=None):
    import absent_library.part

@pytest.fixture
def library():
    load()

def test_import(): load()
def test_fixture(library): pass
def test_importorskip(): pytest.importorskip("absent_library.part")
def test_worker(): list(DataLoader([0], num_workers=1, collate_fn=load))
def test_missing_part(): import json.absent_part
def test_the_packages_own(): exec("import absent_library", {"__name__": "prefetch.vision"})
def test_other(): pass
"""


@pytest.mark.parametrize("ci", ["", "1"])
def test_a_test_that_lacks_a_library_skips_alone_and_fails_in_ci(pytester, monkeypatch, ci):
    monkeypatch.setenv("CI", ci)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    pytester.makeconftest((ROOT / "conftest.py").read_text())
    pytester.makepyfile(
        test_some=LACKING, test_all="import pytest; pytest.importorskip('absent_library')"
    )
    result = pytester.runpytest_inprocess("--continue-on-collection-errors")
    expected = {"failed": 5, "errors": 2} if ci else {"failed": 2, "skipped": 5}
    result.assert_outcomes(passed=1, **expected)
