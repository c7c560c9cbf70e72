"""The script for a borrowed GPU, where a typo would be expensive."""

import contextlib
import io
import json
import time

import psutil
import pytest
import torch
from PIL import Image

from benchmarks import gpu_report
from prefetch import cli
from prefetch.cli import arguments, images, model
from tests.cli.conftest import one_thread, tiny_model  # noqa: F401
from tests.support import eventually

SUITE = """
import os
import pytest

def test_failure():
    assert 1 == 2

def test_crash():
    os._exit(9)

def test_device_fault():
    os.environ["POISONED"] = "1"
    raise RuntimeError("CUDA error: an illegal memory access was encountered")

def test_skip():
    pytest.skip("no reason")

def test_figures(record_property):
    assert "POISONED" not in os.environ
    record_property("figure", {"name": "free", "value": 1.0})
    record_property("figure", {"name": "bound", "value": 3.0, "at_most": 2, "met": False})
"""


def soon(seconds=120):
    return time.monotonic() + seconds


def read(folder):
    return json.loads((folder / "report.json").read_text())


@pytest.mark.usefixtures("tiny_model")
def test_rehearsal(tmp_path, monkeypatch, capsys):
    run_python = gpu_report.run_python

    def with_fewer_imports(command, deadline, **environment):
        """Our commands run in this process, and each suite collects one file."""
        if command[:2] != ["-m", "prefetch"]:
            files = {"tests": "tests/test_loader.py", "benchmarks": "benchmarks/test_normalize.py"}
            return run_python([files.get(word, word) for word in command], deadline, **environment)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(command[2:])
        return status, output.getvalue(), ""

    monkeypatch.setattr(gpu_report, "run_python", with_fewer_imports)
    assert all((gpu_report.ROOT / folder).is_dir() for folder in gpu_report.ORDERING)
    monkeypatch.setattr(gpu_report, "ORDERING", ["tests/transfer"])
    monkeypatch.setattr(images, "JPEG_COUNT", 8)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p timeout -p benchmark")
    out = tmp_path / "new" / "folder"
    status = gpu_report.main(["--rehearse", "--out", str(out)])

    report = read(out)
    assert status == 0, {name: stage["log"] for name, stage in report["stages"].items()}
    assert sorted(file.name for file in out.iterdir()) == ["report.json", "report.png"]
    assert Image.open(out / "report.png").height > 1000
    assert list(report["stages"]) == [
        "check",
        "ordering",
        *gpu_report.SCENARIOS,
        "benchmarks",
        "tests",
    ]
    for suite in ("ordering", "benchmarks", "tests"):
        assert list(report["stages"][suite]["counts"]) == ["skipped"]
    assert report["rehearsal"] and "REHEARSAL" in capsys.readouterr().out.splitlines()[-1]
    assert "resnet50: speed over ceiling" in [target["name"] for target in report["targets"]]
    assert all(target["value"] and target["met"] is None for target in report["targets"])


@pytest.mark.parametrize("scenario", gpu_report.SCENARIOS)
def test_the_arguments_for_a_gpu_are_valid(scenario):
    options = arguments.parse(gpu_report.bench_arguments(scenario, rehearse=False))
    assert (options.device, options.dtype, options.rivals) == ("cuda", "bfloat16", True)
    if options.model != "none":
        model.check_model(options.model)


def test_without_a_gpu_nothing_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_report.main(["--out", str(tmp_path)])
    assert "--rehearse" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_no_failure_stops_the_later_tests(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # a faster start
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "test_suite.py").write_text(SUITE)
    stage = gpu_report.run_pytest([tmp_path, "--rootdir", tmp_path, "-p", "timeout"], soon())
    assert stage["status"] == "failed"
    assert stage["counts"] == {"failed": 3, "unfinished": 1, "skipped": 1, "passed": 1}
    assert [target["name"] for target in gpu_report.targets("benchmarks", stage)] == ["bound"]
    assert any("assert 1 == 2" in test.get("detail", "") for test in stage["not_passed"])


def test_a_hang_ends_at_the_deadline_with_its_workers(monkeypatch):
    monkeypatch.setattr(gpu_report, "GRACE_SECONDS", 0.1)
    code = (
        "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); os.fork();"
        "os.write(1, b'%d ' % os.getpid()); time.sleep(600)"
    )
    status, output, _ = gpu_report.run_python(["-S", "-c", code], soon(1))

    def has_ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert status is None and len(output.split()) == 2
    assert eventually(lambda: all(map(has_ended, output.split())))


@pytest.mark.parametrize(
    ("ratios", "missed"),
    [
        ({"timm": 0.985, "ceiling": 0.995}, []),
        ({"timm": 0.975, "ceiling": 0.985}, ["timm", "ceiling"]),
        ({"timm": None, "ceiling": 1.0}, ["timm"]),
        ({}, ["baseline", "ceiling"]),
    ],
)
def test_a_missed_or_unmeasured_target_fails_the_run(tmp_path, monkeypatch, ratios, missed):
    rows = [{"name": k, "status": "measured", "prefetch_ratio": v} for k, v in ratios.items()]
    rows.append({"name": "spdl", "status": "unavailable"})
    result = {"rows": rows, "hardware": {"device_name": "a stand-in"}}
    stage = {"status": "passed", "result": result}
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(gpu_report, "run_prefetch", lambda *_: stage)
    monkeypatch.setattr(gpu_report, "draw", lambda *_: None)
    assert gpu_report.main(["--out", str(tmp_path), "--only", "resnet50"]) == bool(missed)
    targets = read(tmp_path)["targets"]
    assert [target["name"].split()[-1] for target in targets if not target["met"]] == missed


def test_stages_share_the_time_and_fail_alone(tmp_path, monkeypatch):
    now, names = [0.0], list(gpu_report.stages(rehearse=True))

    def use_all_the_time(_, deadline, **options):
        assert deadline > now[0] + 15
        now[0] = deadline + gpu_report.GRACE_SECONDS
        raise OSError("broken")

    monkeypatch.setattr(gpu_report, "monotonic", lambda: now[0])
    monkeypatch.setattr(gpu_report, "run_prefetch", use_all_the_time)
    monkeypatch.setattr(gpu_report, "run_pytest", use_all_the_time)
    assert gpu_report.main(["--rehearse", "--out", str(tmp_path)]) == 1
    logs = {name: stage["log"] for name, stage in read(tmp_path)["stages"].items()}
    assert logs == dict.fromkeys(names, "OSError('broken')")
    assert now[0] < 8 * 60 and (tmp_path / "report.png").exists()
