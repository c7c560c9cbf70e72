"""A stand-in for the GPU that cannot run is skipped with a reason, but never in CI."""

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
