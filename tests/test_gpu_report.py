"""The script for a borrowed GPU, where a typo would be expensive."""

import contextlib
import io
import json
import multiprocessing
import runpy
import sys
import time
from collections import Counter
from pathlib import Path

import psutil
import pytest
import torch
from PIL import Image
from torchvision import models

from benchmarks.gpu_report import __main__ as gpu_report
from benchmarks.gpu_report import display, document, plan, running
from prefetch import cli
from prefetch.cli import datasets
from tests.cli.conftest import little_data, one_thread, only_checks, tiny_model  # noqa: F401
from tests.support import eventually

SAVED = Path(__file__).with_name("gpu_report_1.json")
SCENARIOS = [name for name, stage in plan.STAGES.items() if isinstance(stage, plan.Scenario)]
SUITES = [stage for stage in plan.STAGES.values() if isinstance(stage, plan.Suite)]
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


@pytest.fixture
def on_a_gpu(monkeypatch):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: True)
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda: "a stand-in")
    monkeypatch.setattr(display, "draw", lambda *_: None)


@pytest.mark.usefixtures("little_data", "tiny_model")
def test_rehearsal(tmp_path, monkeypatch, capsys, request):
    request.getfixturevalue("only_checks")("normalization", "copy bandwidth")
    run_python = running.run_python

    def with_fewer_imports(command, deadline, **environment):
        """Our commands run in this process."""
        if command[:2] != ["-m", "prefetch"]:
            return run_python(command, deadline, **environment)
        with contextlib.redirect_stdout(io.StringIO()) as output:
            status = cli.main(command[2:])
        return status, output.getvalue(), ""

    monkeypatch.setattr(running, "run_python", with_fewer_imports)
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")
    monkeypatch.setenv("PYTEST_ADDOPTS", "-p timeout -p benchmark")
    out, stages = tmp_path / "new" / "folder", ["check", "resnet50", "jpeg", "kernel-speed"]
    status = gpu_report.main(["--rehearse", "--out", str(out), "--only", *stages])

    report = read(out)
    assert status == 0, {name: stage["log"] for name, stage in report["stages"].items()}
    assert sorted(file.name for file in out.iterdir()) == ["report.json", "report.png"]
    assert Image.open(out / "report.png").height > 800
    assert list(report["stages"]) == stages
    assert report["stages"]["kernel-speed"]["status"] == "skipped"
    assert report["rehearsal"] and "REHEARSAL" in capsys.readouterr().out.splitlines()[-1]
    assert "resnet50: speed over ceiling" in [target["name"] for target in report["targets"]]
    assert all(target["value"] and target["met"] is None for target in report["targets"])


@pytest.mark.dry_cuda
def test_a_run_on_dry_cuda_is_always_a_rehearsal(tmp_path, monkeypatch):
    monkeypatch.setattr(running, "run_stage", lambda *_: {"status": "passed"})
    monkeypatch.setattr(display, "draw", lambda *_: None)
    gpu_report.main(["--out", str(tmp_path), "--only", "small"])
    report = read(tmp_path)
    assert report["rehearsal"] and [target["met"] for target in report["targets"]] == [None]


def test_each_test_file_is_in_one_stage():
    found = [*plan.ROOT.glob("tests/**/test_*.py"), *plan.ROOT.glob("benchmarks/**/test_*.py")]
    staged = Counter(plan.ROOT / file for suite in SUITES for file in suite.files())
    assert staged == Counter(found) and len(found) > 30
    assert plan.suite_of(Path("tests/new/test_new.py")).name == "tests"
    assert plan.suite_of(Path("benchmarks/test_new.py")).name == "benchmarks"
    assert plan.suite_of(Path("tests/engine/new/test_new.py")).name == "ordering"


def test_each_path_of_a_stage_exists():
    paths = [path for suite in SUITES for path in suite.paths.split()]
    assert [path for path in paths if not (plan.ROOT / path).exists()] == []


@pytest.mark.parametrize("scenario", SCENARIOS)
def test_the_arguments_for_a_gpu_are_valid(scenario):
    options = cli.parse(plan.STAGES[scenario].arguments("gpu"))
    assert options.model in ("none", *models.list_models(module=models))


@pytest.mark.parametrize("given", [False, True])
def test_photos_are_generated_only_where_none_are_given(tmp_path, monkeypatch, given):
    def run_pytest(arguments, deadline, PREFETCH_PHOTOS):
        return {"status": "passed", "found": len(list(Path(PREFETCH_PHOTOS).glob("*/*.jpg")))}

    monkeypatch.setattr(running, "run_pytest", run_pytest)
    monkeypatch.setattr(datasets, "JPEG_COUNT", 2)
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path))
    monkeypatch.setenv("PREFETCH_PHOTOS", str(tmp_path) if given else "")
    entry = running.run_stage(plan.STAGES["benchmarks"], "gpu", soon())
    assert (entry["photos"], entry["found"]) == (("given", 0) if given else ("generated", 1024))


def test_a_scenario_trains_on_the_given_photos_without_naming_their_folder(tmp_path, monkeypatch):
    commands = []
    monkeypatch.setattr(running, "run_python", lambda c, _: commands.append(c) or (0, "{}", ""))
    monkeypatch.setenv("PREFETCH_PHOTOS", str(tmp_path))
    entry = running.run_stage(plan.STAGES["training"], "gpu", soon())
    assert cli.parse(commands[0][2:]).data == tmp_path
    assert entry["photos"] == "given" and str(tmp_path) not in json.dumps(entry)


def test_without_a_gpu_nothing_is_reported(tmp_path, monkeypatch, capsys):
    monkeypatch.setattr(torch.cuda, "is_available", lambda: False)
    with pytest.raises(SystemExit):
        gpu_report.main(["--out", str(tmp_path)])
    assert "--rehearse" in capsys.readouterr().err and not list(tmp_path.iterdir())


def test_no_failure_stops_the_later_tests(tmp_path, monkeypatch):
    monkeypatch.setenv("PYTEST_DISABLE_PLUGIN_AUTOLOAD", "1")  # a faster start
    (tmp_path / "test_broken.py").write_text("import no_such_module")
    (tmp_path / "test_suite.py").write_text(SUITE)
    stage = running.run_pytest([tmp_path, "--rootdir", tmp_path, "-p", "timeout"], soon())
    assert stage["status"] == "failed"
    assert stage["counts"] == {"failed": 3, "unfinished": 1, "skipped": 1, "passed": 1}
    assert [target["name"] for target in document.targets("benchmarks", stage)] == ["bound"]
    assert any("assert 1 == 2" in test.get("detail", "") for test in stage["not_passed"])


def test_a_hang_ends_at_the_deadline_with_its_workers(monkeypatch):
    monkeypatch.setattr(running, "GRACE_SECONDS", 0.1)
    code = (
        "import os, signal, time; signal.signal(signal.SIGINT, signal.SIG_IGN); os.fork();"
        "os.write(1, b'%d ' % os.getpid()); time.sleep(600)"
    )
    status, output, _ = running.run_python(["-S", "-c", code], soon(1))

    def has_ended(pid):
        try:
            return psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
        except psutil.NoSuchProcess:
            return True

    assert status is None and len(output.split()) == 2
    assert eventually(lambda: all(map(has_ended, output.split())))


@pytest.mark.filterwarnings("ignore:.*found in sys.modules")
def test_a_terminated_report_ends_its_stage(tmp_path, monkeypatch):
    monkeypatch.setattr(sys, "argv", ["", "--rehearse", "--only", "check", "--out", str(tmp_path)])
    report = multiprocessing.get_context("fork").Process(
        target=lambda: runpy.run_module("benchmarks.gpu_report", run_name="__main__")
    )
    report.start()

    def stages():
        return [p for p in psutil.Process(report.pid).children() if "--json" in p.cmdline()]

    assert eventually(stages, seconds=120)
    (stage,) = stages()
    time.sleep(0.2)  # until the report waits for it
    report.terminate()
    report.join()
    assert not stage.is_running()


@pytest.mark.parametrize(
    ("ratios", "missed"),
    [
        ({"timm": 0.985, "ceiling": 0.995}, []),
        ({"timm": 0.975, "ceiling": 0.985}, ["timm", "ceiling"]),
        ({"timm": None, "ceiling": 1.0}, ["timm"]),
        ({}, ["baseline", "ceiling"]),
    ],
)
@pytest.mark.usefixtures("on_a_gpu")
def test_a_missed_or_unmeasured_target_fails_the_run(tmp_path, monkeypatch, ratios, missed):
    rows = [{"name": k, "status": "measured", "prefetch_ratio": v} for k, v in ratios.items()]
    rows.append({"name": "spdl", "status": "unavailable"})
    rows.append({"name": "cached", "status": "measured", "prefetch_ratio": 0.2})  # is ours too
    stage = {"status": "passed", "result": {"rows": rows}}
    monkeypatch.setattr(running, "run_prefetch", lambda *_: stage)
    assert gpu_report.main(["--out", str(tmp_path), "--only", "resnet50"]) == bool(missed)
    targets = read(tmp_path)["targets"]
    assert [target["name"].split()[-1] for target in targets if not target["met"]] == missed


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize(("check", "status"), [("passed", 0), ("inconclusive", 1)])
def test_an_inconclusive_check_fails_the_run_on_a_gpu(tmp_path, monkeypatch, check, status):
    output = json.dumps({"checks": [{"status": "passed"}, {"status": check}]})
    monkeypatch.setattr(running, "run_python", lambda *_: (0, output, ""))
    assert gpu_report.main(["--out", str(tmp_path), "--only", "check"]) == status
    assert read(tmp_path)["stages"]["check"]["status"] == check


@pytest.mark.usefixtures("on_a_gpu")
@pytest.mark.parametrize(
    ("flags", "parts", "limit"),
    [
        (["--part", "2"], [2], 480),
        ([], list(plan.PARTS), 480 * len(plan.PARTS)),
        (["--part", "1", "3", "--seconds", "800"], [1, 3], 800),
    ],
)
def test_stages_share_the_time_and_fail_alone(tmp_path, monkeypatch, flags, parts, limit):
    now = [0.0]

    def use_all_the_time(stage, machine, deadline):
        assert deadline - now[0] > 0.9 * stage.seconds
        now[0] = deadline + running.GRACE_SECONDS
        raise OSError("broken")

    monkeypatch.setattr(gpu_report, "monotonic", lambda: now[0])
    monkeypatch.setattr(running, "run_stage", use_all_the_time)
    assert gpu_report.main(["--out", str(tmp_path), *flags]) == 1
    logs = [(name, stage["log"]) for name, stage in read(tmp_path)["stages"].items()]
    assert logs == [(s.name, "OSError('broken')") for part in parts for s in plan.PARTS[part]]
    assert now[0] == pytest.approx(limit)


@pytest.mark.parametrize("version", range(1, document.VERSION + 1))
def test_a_saved_report_of_each_version_opens(tmp_path, capsys, version):
    file = SAVED.with_name(f"gpu_report_{version}.json")
    assert gpu_report.main(["--open", str(file), "--out", str(tmp_path)]) == 0
    saved, opened = json.loads(file.read_text()), read(tmp_path)
    assert (saved["version"], opened["stages"]) == (version, saved["stages"])
    assert [t["value"] for t in opened["targets"]] == [t["value"] for t in saved["targets"]]
    assert (tmp_path / "report.png").exists()
    assert "REHEARSAL" in capsys.readouterr().out.splitlines()[-1]


@pytest.mark.usefixtures("on_a_gpu")
def test_parts_merge_and_a_rerun_replaces_its_stage(tmp_path, monkeypatch, capsys):
    def run(folder, stage, value):
        figure = {"name": stage, "value": value, "at_least": 1, "met": value >= 1}
        entry = {"status": "passed", "figures": [figure]}
        monkeypatch.setattr(running, "run_stage", lambda *_: entry)
        gpu_report.main(["--out", str(tmp_path / folder), "--only", stage])
        return str(tmp_path / folder / "report.json")

    files = [run("a", "host-cost", 0.5), run("b", "threads", 2), run("c", "host-cost", 3)]
    assert gpu_report.main(["--out", str(tmp_path), "--open", *files[:2]]) == 1
    assert gpu_report.main(["--out", str(tmp_path), "--open", *files]) == 0
    assert {t["name"]: t["value"] for t in read(tmp_path)["targets"]} == {
        "host-cost": 3,
        "threads": 2,
    }
    assert "Not in this report: check, kernel, " in capsys.readouterr().out

    for other, problem in [(SAVED, "different devices"), (__file__, "cannot read")]:
        with pytest.raises(SystemExit):
            gpu_report.main(["--out", str(tmp_path), "--open", files[0], str(other)])
        assert problem in capsys.readouterr().err
