"""`optimize` without workers, where its threads are all that uses the other cores."""

import time

import pytest
from torch.utils.data import DataLoader

from benchmarks.photos import BATCH, epoch, photo_folder
from benchmarks.pipelines import PIPELINES
from prefetch import limits, optimize
from prefetch.compiled.loops import Loop

NAMES = "training", "beginner", "MoCo"


def without_workers(name):
    kind, dataset = photo_folder()[1], PIPELINES[name].make(None, PIPELINES[name].samples // 2)
    return DataLoader(dataset, BATCH, shuffle=True), f"No workers, {kind}, {name}"


@pytest.mark.gpu
@pytest.mark.parametrize("name", NAMES)
def test_against_unchanged(race, name):
    (plain, title), cores, device = without_workers(name), limits.cores(), "cuda"
    with (
        optimize(plain, device) as ours,
        optimize(plain, device, threads=1) as alone,
        optimize(plain, device, threads=cores) as on_all_cores,
    ):
        rivals = {"unchanged": plain, "one thread": alone, "a thread a core": on_all_cores}
        if cores <= 8:
            del rivals["a thread a core"]  # which is the default
        work = {rival: lambda each=loader: epoch(each, device) for rival, loader in rivals.items()}
        seconds = race(lambda: epoch(ours, device), rounds=5, **work)
    title, unchanged = f"{title}, {device}, {cores} cores", seconds.pop("unchanged")
    race.report(f"{title}: x unchanged", unchanged / seconds.pop("ours"))
    for rival, taken in seconds.items():
        race.report(f"{title}, {rival}: x unchanged", unchanged / taken)


@pytest.mark.parametrize("name", [*NAMES, "DINO"])
def test_share_that_holds_the_gil(race, monkeypatch, name):
    """On one thread: all but the decoder and the kernels. File I/O counts as holding it."""
    simplejpeg, (plain, title), free = pytest.importorskip("simplejpeg"), without_workers(name), []

    def timed(function):
        def call(*args, **kwargs):
            start = time.perf_counter()
            result = function(*args, **kwargs)
            free[-1] += time.perf_counter() - start
            return result

        return call

    def run():
        free.append(0)
        start = time.perf_counter()
        epoch(loader)
        free[-1] /= time.perf_counter() - start

    monkeypatch.setattr(simplejpeg, "decode_jpeg", timed(simplejpeg.decode_jpeg))
    monkeypatch.setattr(Loop, "__call__", timed(Loop.__call__))
    with optimize(plain, "cpu", threads=1) as loader:
        race(run, rounds=3)
    race.report(f"{title}: % of the time that holds the GIL", 100 - 100 * sorted(free[1:])[1])
