"""Every GPU test and target of the project in one run: `python -m benchmarks.gpu_report`.

Each stage has processes of its own and a share of the time, so that a crash or a hang costs only
that stage. This module is also the pytest plugin through which those processes report.
"""

import argparse
import contextlib
import json
import os
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from datetime import UTC, datetime
from functools import partial
from pathlib import Path
from time import monotonic

ROOT = Path(__file__).resolve().parent.parent
VERSION = 1
SECONDS = 465  # leaves time to start and to draw within 8 minutes
GRACE_SECONDS = 5
TEST_SECONDS = 90
SHARE_OF_CEILING = 0.99
SHARE_OF_RIVAL = 0.98

# The model, further arguments of `prefetch bench`, and the weight in sharing out the time.
SCENARIOS = {
    "resnet50": ("resnet50", "--source decoded --seconds 1", 85),
    "decoded": ("none", "--source decoded --seconds 0.5 --rounds 2", 30),
    "jpeg": ("resnet18", "--source jpeg --batch-size 64 --seconds 0.7 --rounds 2", 35),
    "detection": ("resnet18", "--source detection --seconds 0.5 --rounds 2", 30),
}
# A wrong batch is the worst fault, so these tests get their time first.
ORDERING = ["tests/engine", "tests/transport", "tests/transfer"]
ON_A_GPU = "--device cuda --dtype bfloat16"
ON_THE_CPU = "--device cpu --size 32 --batch-size 2 --workers 0 --rounds 1 --seconds 0.005"
REHEARSAL = "REHEARSAL on the CPU: no figure here says anything about a GPU"


def main(argv=None):
    began = monotonic()
    options = parse(argv)
    report = {
        "format": "prefetch-gpu-report",
        "version": VERSION,
        "date": datetime.now(UTC).date().isoformat(),
        "rehearsal": options.rehearse,
        "stages": {},
        "targets": [],
    }
    every = stages(options.rehearse)
    waiting = {name: every[name] for name in options.only or every}
    end = began + options.seconds
    for name, (run, weight) in list(waiting.items()):
        # What a stage does not use goes to the later ones.
        start = monotonic()
        share = (end - start) * weight / sum(weight for _, weight in waiting.values())
        del waiting[name]
        try:
            stage = run(start + share - GRACE_SECONDS)
        except Exception as error:
            stage = {"status": "failed", "log": repr(error)}
        report["stages"][name] = stage | {"seconds": round(monotonic() - start, 1)}
        for target in targets(name, stage):
            report["targets"].append(target | ({"met": None} if options.rehearse else {}))
        # After each stage, in case the machine is taken away.
        (options.out / "report.json").write_text(json.dumps(report, indent=1) + "\n")
        print(summary(name, report["stages"][name]), flush=True)
    print(*map(target_line, report["targets"]), title(report), sep="\n", flush=True)
    draw(report, options.out / "report.png")
    is_good = all(stage["status"] == "passed" for stage in report["stages"].values())
    return int(not is_good or any(target["met"] is False for target in report["targets"]))


def parse(argv):
    import torch

    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--out", type=Path, required=True, help="gets report.json and report.png")
    parser.add_argument("--rehearse", action="store_true", help="a small run on the CPU")
    parser.add_argument("--only", nargs="+", choices=list(stages(False)), help="these stages")
    parser.add_argument("--seconds", type=int, default=SECONDS, help="for all stages together")
    options = parser.parse_args(argv)
    if not options.rehearse and not torch.cuda.is_available():
        parser.error("torch finds no CUDA device. Pass --rehearse to try the script on the CPU.")
    try:
        options.out.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        parser.error(f"--out {options.out} cannot be a folder: {error.strerror}.")
    return options


def stages(rehearse):
    """For each stage a function that takes a deadline, and its weight."""
    check = ["check", "--device", "cpu" if rehearse else "cuda"]
    suite = partial(run_pytest, hide_gpus=rehearse)
    others = [f"--ignore={folder}" for folder in ORDERING]
    return {
        "check": (partial(run_prefetch, check), 25),
        "ordering": (partial(suite, [*ORDERING, "-m", "gpu"]), 85),
        **{
            name: (partial(run_prefetch, bench_arguments(name, rehearse)), weight)
            for name, (_, _, weight) in SCENARIOS.items()
        },
        "benchmarks": (partial(suite, ["benchmarks", "-m", "gpu"]), 115),
        "tests": (partial(suite, ["tests", *others, "-m", "gpu"]), 60),
    }


def bench_arguments(scenario, rehearse):
    model, arguments, _ = SCENARIOS[scenario]
    if rehearse and model != "none":
        model = "squeezenet1_1"
    where = ON_THE_CPU if rehearse else ON_A_GPU  # last, as a flag replaces an earlier one
    return f"bench --rivals --model {model} {arguments} {where}".split()


def run_python(arguments, deadline, **environment):
    """Returns the exit status, or None if time ran out, then stdout and the end of stderr."""
    if monotonic() >= deadline:
        return None, "", "no time was left"
    path = os.pathsep.join(filter(None, [str(ROOT), os.environ.get("PYTHONPATH")]))
    # Files, as a pipe would stay open in any worker that outlives its parent.
    with tempfile.TemporaryFile() as output, tempfile.TemporaryFile() as errors:
        process = subprocess.Popen(
            [sys.executable, *map(str, arguments)],
            cwd=ROOT,
            env=os.environ | {"PYTHONPATH": path} | environment,
            stdin=subprocess.DEVNULL,
            stdout=output,
            stderr=errors,
            start_new_session=True,
        )
        try:
            status = process.wait(deadline - monotonic())
        except subprocess.TimeoutExpired:
            status = None
            process.send_signal(signal.SIGINT)  # `prefetch bench` then prints its finished rounds
            with contextlib.suppress(subprocess.TimeoutExpired):
                process.wait(GRACE_SECONDS)
        finally:
            with contextlib.suppress(ProcessLookupError):
                os.killpg(process.pid, signal.SIGKILL)
            process.wait()
        return status, content(output), tail(content(errors))


def content(file):
    file.seek(0)
    return file.read().decode(errors="replace")


def tail(text):
    """The end of a log, without the folders of this machine."""
    for folder in (ROOT, sys.prefix, sys.base_prefix):
        text = text.replace(f"{folder}/", "")
    return text[-3000:]


def status_name(status):
    return {0: "passed", None: "out of time"}.get(status, "failed")


def run_prefetch(arguments, deadline):
    status, output, log = run_python(["-m", "prefetch", *arguments, "--json"], deadline)
    try:
        document = json.loads(output)
    except ValueError:
        document, status = None, 1 if status == 0 else status
    command = " ".join(["prefetch", *arguments])
    return {"status": status_name(status), "command": command, "log": log, "result": document}


def run_pytest(arguments, deadline, *, hide_gpus=False):
    """After a test that ends its process, goes on with the next in a new one."""
    environment = {"CUDA_VISIBLE_DEVICES": ""} if hide_gpus else {}
    with tempfile.TemporaryDirectory() as folder:
        journal, begun = Path(folder, "journal"), 0
        command = [
            *("-m", "pytest", *arguments, "-q", "--tb=short", "--continue-on-collection-errors"),
            *("-p", "no:cacheprovider", "-p", "benchmarks.gpu_report", f"--journal={journal}"),
            # Only a thread can end a test that hangs in a call to the driver.
            *(f"--timeout={TEST_SECONDS}", "--timeout-method=thread"),
        ]
        while True:
            status, output, errors = run_python(command, deadline, **environment)
            tests = read_journal(journal)
            counts = Counter(test["outcome"] for test in tests.values())
            before, begun = begun, len(tests) - counts["not run"]
            if status is None or not counts["not run"] or begun == before:
                break
    if status == 0 and (counts["failed"] or counts["unfinished"]):  # in an earlier process
        status = 1
    return {
        "status": status_name(status),
        "command": " ".join(["pytest", *map(str, arguments)]),
        "log": tail(output + errors) if status != 0 else "",
        "counts": dict(counts),
        "not_passed": [test for test in tests.values() if test["outcome"] != "passed"],
        "figures": [figure for test in tests.values() for figure in test.pop("figures", [])],
    }


def read_journal(file):
    """The last word on each test."""
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return {entry["test"]: entry for entry in map(json.loads, lines)}


def pytest_addoption(parser):
    parser.addoption("--journal", type=Path, help="note outcomes here; leave out tests it has")


def pytest_configure(config):
    config.pluginmanager.register(Journal(config.getoption("--journal")))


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


def targets(name, stage):
    """A target that could not be measured has no value, and is not met."""
    if name not in SCENARIOS:
        return [figure for figure in stage.get("figures", []) if "met" in figure]
    rows = {row["name"]: row for row in (stage.get("result") or {}).get("rows", [])}
    rivals = [
        rival
        for rival, row in rows.items()
        if rival not in ("prefetch", "ceiling") and row["status"] != "unavailable"
    ]
    bounds = dict.fromkeys(rivals or ["baseline"], SHARE_OF_RIVAL)
    if name == "resnet50":
        bounds["ceiling"] = SHARE_OF_CEILING
    found = []
    for other, bound in bounds.items():
        value = rows.get(other, {}).get("prefetch_ratio")
        target = {"name": f"{name}: speed over {other}", "value": value, "at_least": bound}
        found.append(target | {"met": value is not None and value >= bound})
    return found


def summary(name, stage):
    counts = "".join(f", {count} {outcome}" for outcome, count in stage.get("counts", {}).items())
    lines = [f"{name}: {stage['status']} in {stage['seconds']:.0f} s{counts}"]
    for test in stage.get("not_passed", []):
        if test["outcome"] in ("failed", "unfinished"):
            lines.append(f"  {test['outcome']}: {test['test']}")
    return "\n".join(lines)


def target_line(target):
    value = "-" if target["value"] is None else f"{target['value']:.3f}"
    bound = f">= {target['at_least']:g}" if "at_least" in target else f"<= {target['at_most']:g}"
    verdict = {True: "met", False: "MISSED", None: "not judged"}[target["met"]]
    return f"{verdict:10} {value:>8} {bound:8} {target['name']}"


def title(report):
    if report["rehearsal"]:
        return REHEARSAL
    results = [stage["result"] for stage in report["stages"].values() if stage.get("result")]
    device = results[0]["hardware"]["device_name"] if results else "an unnamed GPU"
    return f"GPU report: {device}, {report['date']}"


def draw(report, file):
    """The scenarios on the left; the stages and the targets on the right."""
    from prefetch.cli.bench import plot

    lines = [
        (summary(name, stage).splitlines()[0], stage["status"] != "passed")
        for name, stage in report["stages"].items()
    ]
    lines += [("", False), *((target_line(t), t["met"] is False) for t in report["targets"])]
    results = [report["stages"].get(name, {}).get("result") for name in SCENARIOS]
    results = [result for result in results if result]
    figure = plot.new_figure(15, 1 + max(2.6 * len(results), 0.17 * len(lines)))
    figure.suptitle(title(report), fontweight="bold")
    left, right = figure.subfigures(1, 2)
    for place, result in enumerate(results, 1):
        plot.draw_comparison(left.add_subplot(len(results), 1, place), result)
    for place, (line, is_bad) in enumerate(lines):
        height = 1 - 0.17 * (place + 1) / (figure.get_figheight() - 0.5)
        colour = "firebrick" if is_bad else "black"
        right.text(0.02, height, line, family="monospace", fontsize=8, color=colour)
    figure.savefig(file)


if __name__ == "__main__":
    sys.exit(main())
