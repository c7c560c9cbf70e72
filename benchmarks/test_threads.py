"""`optimize` without workers, where its threads are all that uses the other cores."""

import pytest
from torch.utils.data import DataLoader

from benchmarks.photos import BATCH, epoch, photo_folder
from benchmarks.pipelines import PIPELINES
from prefetch import limits, optimize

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
