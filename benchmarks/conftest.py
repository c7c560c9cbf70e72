"""Races between rivals in one run, and the table of targets that ends the run."""

import platform
import statistics
import tempfile
import time
from collections import defaultdict
from pathlib import Path

import PIL
import pytest
import torch
from cpuinfo import get_cpu_info

from prefetch import limits
from prefetch.vision import kernels
from prefetch.vision.cache import cache

WITHOUT_GPU_TARGETS = ("test_against_pinned_workers", "test_jpeg_folder")


class Race:
    """Times rivals in alternating rounds, so that a drifting machine favours none of them.

    Attributes:
        seconds: Those of each round of the latest race, by name.
    """

    def __init__(self, benchmark, record_property):
        self._benchmark = benchmark
        self._record_property = record_property

    def __call__(self, ours, *, rounds=7, **rivals):
        """Return the median seconds of each callable, by name, after one round of warm-up.

        A callable that queues work on a GPU must synchronize before it returns.
        """
        seconds = {name: [] for name in ("ours", *rivals)}

        def timed(name, work):
            start = time.perf_counter()
            work()
            seconds[name].append(time.perf_counter() - start)

        def run_rivals():
            for name, work in rivals.items():
                timed(name, work)

        self._benchmark.pedantic(
            lambda: timed("ours", ours), setup=run_rivals, rounds=rounds, warmup_rounds=1
        )
        self.seconds = {name: times[1:] or times for name, times in seconds.items()}
        medians = {name: statistics.median(times) for name, times in self.seconds.items()}
        self._benchmark.extra_info["median_seconds"] = medians
        return medians

    def report(self, name, value, *, at_least=None, at_most=None, aim=None):
        """Record a figure, and whether it meets its target. An `aim` is only shown."""
        figure = {"name": name, "value": value}
        if aim is not None:
            figure["aim"] = aim
        if at_least is not None:
            figure |= {"at_least": at_least, "met": bool(value >= at_least)}
        if at_most is not None:
            figure |= {"at_most": at_most, "met": bool(value <= at_most)}
        self._benchmark.extra_info.setdefault("figures", []).append(figure)
        self._record_property("figure", figure)

    def add_row(self, title, cells):
        """Record a row of a table. `cells` has a text for each column's heading."""
        self._record_property("row", {"Pipeline": title} | cells)


@pytest.fixture
def race(benchmark, record_property):
    kernels.wait()  # A compiler that is still running would take a core.
    return Race(benchmark, record_property)


@pytest.fixture
def scratch():
    """A folder that goes at once, as a cache in it may take gigabytes."""
    with tempfile.TemporaryDirectory() as folder:
        yield Path(folder)


@pytest.fixture(autouse=True)
def own_temporary_cache(monkeypatch):
    """`cache=True` lasts as long as the process, and would serve one benchmark another's images."""
    with tempfile.TemporaryDirectory(dir=cache.temporary_folder()) as folder:
        monkeypatch.setattr(cache, "temporary_folder", lambda: folder)
        yield


def pytest_collection_modifyitems(items):
    """A borrowed GPU's time may run out, and these have no target there."""
    items.sort(key=lambda item: item.originalname in WITHOUT_GPU_TARGETS)


@pytest.hookimpl(optionalhook=True)
def pytest_benchmark_update_machine_info(machine_info):
    machine_info.pop("node", None)
    machine_info["torch"] = str(torch.__version__)
    machine_info["gpu"] = torch.cuda.get_device_name() if torch.cuda.is_available() else None


def pytest_terminal_summary(terminalreporter):
    terminalreporter.section("figures")
    tables = defaultdict(list)
    for report in terminalreporter.getreports("passed"):
        for kind, value in report.user_properties:
            if kind == "row":
                tables[tuple(value)].append(value.values())
            else:
                terminalreporter.line(line_of(value))
    for headings, rows in tables.items():
        terminalreporter.section("speed over the unchanged script: median (least-most)")
        for cells in (headings, ["---"] * len(headings), *rows):
            terminalreporter.line(f"| {' | '.join(cells)} |")
    if tables:
        terminalreporter.line(
            f"{limits.cores()} cores of {get_cpu_info()['brand_raw']}, {platform.system()}, Python "
            f"{platform.python_version()}, torch {torch.__version__}, Pillow {PIL.__version__}"
        )


def line_of(figure):
    line = f"{figure['value']:10.3f}  {figure['name']}"
    for bound in ("at_least", "at_most"):
        if bound in figure:
            verdict = "met" if figure["met"] else "MISSED"
            line += f"  [{bound.replace('_', ' ')} {figure[bound]:.3g}: {verdict}]"
    return f"{line}  [aim {figure['aim']:.3g}]" if "aim" in figure else line
