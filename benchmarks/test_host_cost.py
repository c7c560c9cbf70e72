"""The host's time for each batch on CUDA, which decides the speed of a small model.

On dry CUDA, run it with DRY_CUDA_VALUES=0. The driver's own time is then left out, for all rivals.
"""

import time
from collections import deque

import numpy as np
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import transforms

from benchmarks.test_transfer import repeated, targets
from prefetch import PrefetchLoader, optimize, to_device
from tests import dry_cuda

pytestmark = pytest.mark.gpu

BATCHES = 400
STATISTICS = {"mean": (0.485, 0.456, 0.406), "std": (0.229, 0.224, 0.225)}


def pair():
    return torch.zeros(128, 3, 32, 32, dtype=torch.uint8), torch.zeros(128, dtype=torch.long)


def pinned_pairs():
    return [tuple(tensor.pin_memory() for tensor in pair())] * BATCHES


def timms(source):
    loader = pytest.importorskip("timm.data.loader")
    return loader.PrefetchLoader(source, device=torch.device("cuda"), **STATISTICS)


def epoch_of(loader):
    return repeated(lambda: deque(loader, maxlen=0), 1, "cuda")


def test_a_pinned_pair(race):
    source = pinned_pairs()
    transformed = PrefetchLoader(source, "cuda", transform=lambda batch: batch, **STATISTICS)
    seconds = race(
        epoch_of(PrefetchLoader(source, "cuda", **STATISTICS)),
        timm=epoch_of(timms(source)),
        transformed=epoch_of(transformed),
        rounds=21,
    )
    cost = {name: 1e6 * each / BATCHES for name, each in seconds.items()}
    race.report("Host, pinned pair: µs a batch", cost["ours"])
    race.report("Host, pinned pair: timm's µs a batch", cost["timm"])
    race.report("Host, pinned pair: over timm's", cost["ours"] / cost["timm"], at_most=1.25)
    extra = cost["transformed"] - cost["ours"]
    race.report("Host, identity transform: µs more", extra, at_most=50)
    if dry_cuda.active():
        ours = PrefetchLoader(source, "cuda", **STATISTICS)
        race.report("CUDA calls a batch", calls_a_batch(ours), at_most=16)
        race.report("CUDA calls a batch: timm's", calls_a_batch(timms(source)))


def calls_a_batch(loader):
    deque(loader, maxlen=0)
    with dry_cuda.calls() as log:
        deque(loader, maxlen=0)
    return len(log) / len(loader)


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.image = pair()[0][0]

    def __len__(self):
        return 128 * BATCHES // 2

    def __getitem__(self, index):
        return self.image, index


def from_workers(dataset, batch_size, **options):
    return DataLoader(dataset, batch_size, num_workers=2, persistent_workers=True, **options)


def report_cpu_time(race, title, ours, timm):
    """CPU time leaves out the waits for the workers."""
    spent = {"ours": [], "timm": []}

    def timed(name, loader):
        def run():
            start = np.array([time.thread_time(), time.process_time()])
            deque(loader, maxlen=0)
            seconds = np.array([time.thread_time(), time.process_time()]) - start
            spent[name].append(1e6 * seconds / len(loader))
            torch.cuda.synchronize()

        return run

    race(timed("ours", ours), timm=timed("timm", timm))
    (loop, process), (timms_loop, timms_process) = (
        np.median(times[1:] or times, axis=0).tolist() for times in spent.values()
    )
    race.report(f"Host, {title}: timm's µs a batch on the loop's thread", timms_loop)
    race.report(f"Host, {title}: µs a batch on the loop's thread", loop, at_most=timms_loop)
    race.report(f"Host, {title}: timm's µs a batch on all threads", timms_process)
    race.report(f"Host, {title}: µs a batch on all threads", process)


def test_from_workers(race):
    ours = PrefetchLoader(from_workers(Pairs(), 128), "cuda", **STATISTICS)
    report_cpu_time(race, "from workers", ours, timms(from_workers(Pairs(), 128, pin_memory=True)))


class Pictures(torch.utils.data.Dataset):
    def __init__(self, *steps):
        self.pixels, self.transform = np.zeros((64, 64, 3), np.uint8), transforms.Compose(steps)

    def __len__(self):
        return 16 * BATCHES // 2

    def __getitem__(self, index):
        return self.transform(Image.fromarray(self.pixels)), index


def test_under_optimize(race):
    floats = Pictures(transforms.ToTensor(), transforms.Normalize(**STATISTICS))
    timm = timms(from_workers(Pictures(transforms.PILToTensor()), 16, pin_memory=True))
    with optimize(from_workers(floats, 16), "cuda") as ours:
        report_cpu_time(race, "optimize", ours, timm)
        assert ours.stats.paths["normalization"].startswith("on")
        if dry_cuda.active():
            race.report("CUDA calls a batch under optimize", calls_a_batch(ours))


def test_detection_dicts(race):
    batch, device = targets(32), torch.device("cuda", 0)

    def one_by_one():
        return [
            {k: v.to(device, non_blocking=True) if torch.is_tensor(v) else v for k, v in t.items()}
            for t in batch
        ]

    seconds = race(
        repeated(lambda: to_device(batch, device), 50, "cuda"),
        each=repeated(one_by_one, 50, "cuda"),
        rounds=21,
    )
    name = "Host, to_device of 32 dicts"
    race.report(f"{name}: µs", 1e6 * seconds["ours"] / 50)
    race.report(f"{name}: over a .to for each", seconds["ours"] / seconds["each"], at_most=1)
