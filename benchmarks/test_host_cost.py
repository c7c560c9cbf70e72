"""The host's time for each batch on CUDA, which decides the speed of a small model.

On dry CUDA, run it with DRY_CUDA_VALUES=0. The driver's own time is then left out, for all rivals.
"""

import statistics
import time
from collections import deque

import pytest
import torch
from torch.utils.data import DataLoader

from benchmarks.test_transfer import repeated, targets
from prefetch import PrefetchLoader, to_device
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
    return len(log) / BATCHES


class Pairs(torch.utils.data.Dataset):
    def __init__(self):
        self.image = pair()[0][0]

    def __len__(self):
        return 128 * BATCHES // 2

    def __getitem__(self, index):
        return self.image, index


def test_from_workers(race):
    """CPU time of the loop's thread, which leaves out its waits for the workers."""
    spent = {"ours": [], "timm": []}

    def source(**options):
        return DataLoader(Pairs(), 128, num_workers=2, persistent_workers=True, **options)

    def timed(name, loader):
        def run():
            start = time.thread_time()
            deque(loader, maxlen=0)
            spent[name].append(1e6 * (time.thread_time() - start) / len(loader))
            torch.cuda.synchronize()

        return run

    race(
        timed("ours", PrefetchLoader(source(), "cuda", **STATISTICS)),
        timm=timed("timm", timms(source(pin_memory=True))),
    )
    ours, timm = (statistics.median(spent[name][1:]) for name in spent)
    race.report("Host, from workers: timm's µs a batch on the loop's thread", timm)
    race.report("Host, from workers: µs a batch on the loop's thread", ours, at_most=timm)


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
