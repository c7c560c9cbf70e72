"""Running one stage, in processes that end by a deadline."""

import contextlib
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from collections import Counter
from pathlib import Path
from time import monotonic

from benchmarks.gpu_report.journal import read_journal, tail
from benchmarks.gpu_report.plan import ROOT, Suite

GRACE_SECONDS = 5
TEST_SECONDS = 120
NO_TESTS_RAN = 5  # pytest's exit status
PHOTOS = "PREFETCH_PHOTOS"
GENERATED_PHOTOS = {"gpu": 1024, "dry CUDA": 128}


def run_stage(stage, machine, deadline):
    """The stage's entry in the report."""
    if not isinstance(stage, Suite):
        arguments = stage.arguments(machine)
        if not stage.needs_photos:
            return run_prefetch(arguments, deadline)
        if not (photos := os.environ.get(PHOTOS)):  # `prefetch bench` then generates its own
            return run_prefetch(arguments, deadline) | {"photos": "generated"}
        entry = run_prefetch([*arguments, "--data", photos], deadline) | {"photos": "given"}
        return entry | {"command": entry["command"].replace(photos, f"${PHOTOS}")}
    if not (files := stage.files()):
        return {"status": "failed", "log": f"there is no test file in {stage.paths}"}
    environment, entry = {}, {}
    if machine == "cpu":
        environment["CUDA_VISIBLE_DEVICES"] = ""
    elif machine == "dry CUDA" and stage.is_benchmark:
        environment["DRY_CUDA_VALUES"] = "0"  # the CPU would take hours over their kernels
    with tempfile.TemporaryDirectory() as folder:
        if stage.needs_photos and machine != "cpu":
            entry["photos"] = "given" if os.environ.get(PHOTOS) else "generated"
            count = GENERATED_PHOTOS[machine]
            environment[PHOTOS] = os.environ.get(PHOTOS) or generate_photos(Path(folder), count)
        return run_pytest([*files, "-m", "gpu"], deadline, **environment) | entry


def generate_photos(folder, count):
    """Copies of `prefetch bench`'s, as an epoch of those alone would mostly time its start."""
    from prefetch.cli.datasets import generated_jpegs

    originals = sorted(generated_jpegs().glob("*/*.jpg"))
    for index in range(count):
        original = originals[index % len(originals)]
        (folder / original.parent.name).mkdir(exist_ok=True)
        shutil.copy(original, folder / original.parent.name / f"{index}.jpg")
    return str(folder)


def run_prefetch(arguments, deadline):
    status, output, log = run_python(["-m", "prefetch", *arguments, "--json"], deadline)
    try:
        document = json.loads(output)
    except ValueError:
        document, status = None, 1 if status == 0 else status
    name, command = status_name(status), " ".join(["prefetch", *arguments])
    if status == 0 and any(c["status"] == "inconclusive" for c in document.get("checks", [])):
        name = "inconclusive"
    return {"status": name, "command": command, "log": log, "result": document}


def run_pytest(arguments, deadline, **environment):
    """After a test that ends its process, goes on with the next in a new one."""
    with tempfile.TemporaryDirectory() as folder:
        journal, begun = Path(folder, "journal"), 0
        command = [
            *("-m", "pytest", *arguments, "-q", "--tb=short", "--continue-on-collection-errors"),
            *("-p", "no:cacheprovider", "-p", "benchmarks.gpu_report.journal"),
            f"--journal={journal}",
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
    is_all_skipped = status in (0, NO_TESTS_RAN) and set(counts) == {"skipped"}
    return {
        "status": "skipped" if is_all_skipped else status_name(status),
        "command": " ".join(["pytest", *map(str, arguments)]),
        "log": tail(output + errors) if status != 0 else "",
        "counts": dict(counts),
        "not_passed": [test for test in tests.values() if test["outcome"] != "passed"],
        "figures": [figure for test in tests.values() for figure in test.pop("figures", [])],
    }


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


def status_name(status):
    return {0: "passed", None: "out of time"}.get(status, "failed")
