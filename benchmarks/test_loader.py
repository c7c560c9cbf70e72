"""What the loader costs for each batch, and how much of a copy or a read it hides."""

import statistics
import time
from collections import deque

import pytest
import torch
from torch.utils.data import DataLoader, Dataset

from prefetch import PrefetchLoader, Timer
from prefetch.stats.meter import Meter


def drain(batches):
    deque(batches, maxlen=0)


def test_overhead(race):
    nodes = pytest.importorskip("torchdata.nodes")
    source = [(torch.zeros(4, 8), torch.zeros(4))] * 5000
    inline = PrefetchLoader(source, "cpu")
    threaded = PrefetchLoader(source, "cpu", background=True)
    rival = nodes.Loader(nodes.Prefetcher(nodes.IterableWrapper(source), prefetch_factor=2))

    seconds = race(
        lambda: drain(inline), threaded=lambda: drain(threaded), torchdata=lambda: drain(rival)
    )
    cost = {name: 1e6 * time / len(source) for name, time in seconds.items()}
    race.report("Overhead of torchdata's Prefetcher: µs a batch", cost["torchdata"])
    race.report("Overhead: µs a batch", cost["ours"], at_most=cost["torchdata"])
    race.report("Overhead with the thread: µs a batch", cost["threaded"], at_most=cost["torchdata"])


def test_statistics(race):
    """The calls that the loader makes to its meter for one batch on the CPU."""
    meter, batches = Meter(), 50_000

    def count():
        for _ in range(batches):
            meter.step_ended()
            for span in (meter.read, meter.stage, meter.copy, meter.transform):
                with span:
                    pass
            meter.step_began(delivered=True)

    race.report("Statistics: µs a batch", 1e6 * race(count)["ours"] / batches, at_most=5)


def test_a_slow_source_hides_behind_the_step(race):
    batch, count = torch.zeros(4, 8), 100

    def source():
        for _ in range(count):
            time.sleep(0.008)
            yield batch

    def train(batches):
        for _ in batches:
            time.sleep(0.010)

    seconds = race(
        lambda: train(PrefetchLoader(source(), "cpu", background=True)),
        step_only=lambda: train([batch] * count),
        plain=lambda: train(source()),
        rounds=3,
    )
    name = "8 ms source, 10 ms step: share of the step-only rate"
    race.report(name, seconds["step_only"] / seconds["ours"], at_least=0.97)
    race.report(f"{name}, unwrapped", seconds["step_only"] / seconds["plain"])


def device_seconds(work):
    times = []
    for _ in range(5):
        with Timer("cuda") as timer:
            work()
        times.append(timer.seconds)
    return statistics.median(times)


def step_of(seconds):
    """Matrix products that keep the GPU busy for about that long, after a look at the batch."""
    matrix = torch.randn(4096, 4096, dtype=torch.float16, device="cuda")
    each = device_seconds(lambda: [matrix @ matrix for _ in range(20)]) / 20

    def step(batch):
        batch[-1].sum()
        for _ in range(max(round(seconds / each), 1)):
            matrix @ matrix

    return step


def train_on_cuda(batches, step):
    for batch in batches:
        step(batch.cuda(non_blocking=True))
    torch.cuda.synchronize()


@pytest.mark.gpu
@pytest.mark.parametrize("pinned", [True, False], ids=["pinned", "unpinned"])
def test_a_copy_hides_behind_the_step(race, pinned):
    probe = torch.zeros(64, 2**20, dtype=torch.uint8, pin_memory=True)
    rows = round(len(probe) * 0.010 / device_seconds(lambda: probe.cuda(non_blocking=True)))
    batch = torch.zeros(rows, 2**20, dtype=torch.uint8, pin_memory=pinned)
    # Long enough that the first copy, which nothing can hide, is within the target.
    source, step = [batch] * (200 if pinned else 30), step_of(0.010)
    resident = [batch.cuda()] * len(source)
    loader = PrefetchLoader(source, "cuda", background=not pinned)

    seconds = race(
        lambda: train_on_cuda(loader, step),
        non_blocking=lambda: train_on_cuda(source, step),
        copy_only=lambda: train_on_cuda(source, lambda batch: None),
        step_only=lambda: train_on_cuda(resident, step),
        rounds=2,
    )
    name = f"10 ms copy, 10 ms step, {'pinned' if pinned else 'unpinned'}"
    longer = max(seconds["copy_only"], seconds["step_only"])
    target = 1.02 if pinned else None
    race.report(f"{name}: time over the longer one", seconds["ours"] / longer, at_most=target)
    race.report(f"{name}: x non-blocking copies", seconds["non_blocking"] / seconds["ours"])


class Batches(Dataset):
    def __init__(self, count, shape, delay):
        self.count, self.batch, self.delay = count, torch.zeros(shape, dtype=torch.uint8), delay

    def __len__(self):
        return self.count

    def __getitem__(self, index):
        time.sleep(self.delay)
        return self.batch.clone()


@pytest.mark.gpu
@pytest.mark.parametrize(
    ("name", "count", "shape", "delay", "step_seconds"),
    [
        ("Compute-bound", 60, (256, 3, 224, 224), 0, 0.010),
        ("Tiny batches", 1000, (32, 16), 0, 0),
        ("Loader-bound", 40, (32, 3, 224, 224), 0.080, 0.010),
    ],
    ids=["compute-bound", "tiny", "loader-bound"],
)
def test_against_pinned_workers(race, name, count, shape, delay, step_seconds):
    def build():
        options = {"num_workers": 4, "persistent_workers": True, "pin_memory": True}
        return DataLoader(Batches(count, shape, delay), batch_size=None, **options)

    baseline, step = build(), step_of(step_seconds)
    with PrefetchLoader(build(), "cuda") as loader:
        seconds = race(
            lambda: train_on_cuda(loader, step),
            baseline=lambda: train_on_cuda(baseline, step),
            rounds=3,
        )
    race.report(
        f"{name}: x pinned workers with non-blocking copies", seconds["baseline"] / seconds["ours"]
    )
