"""`optimize(cache=...)` against the unchanged script, on the photos in PREFETCH_PHOTOS."""

import itertools
import multiprocessing
import os
import random
import shutil
import statistics
import time
from pathlib import Path

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch import nn
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision import transforms as v1
from torchvision.datasets import ImageFolder

from prefetch import optimize
from prefetch.vision.cache import Encoded, open_cache

WORKERS, BATCH = 2, 32
TO_FLOATS = v1.ToTensor(), v1.Normalize((0.485, 0.456, 0.406), (0.229, 0.224, 0.225))
TRAINING = v1.Compose([v1.RandomResizedCrop(224), v1.RandomHorizontalFlip(), *TO_FLOATS])
VALIDATION = v1.Compose([v1.Resize(256), v1.CenterCrop(224), *TO_FLOATS])
# From FFCV's docs/benchmarks.rst: images a second from RAM, on a machine with 96 virtual cores.
FFCV_PUBLISHED = {"512 px JPEG": 31_278 / 96, "raw 256 px": 172_801 / 96}


class OwnFiles(Dataset):
    def __init__(self, folder):
        self.samples = ImageFolder(folder).samples

    def __len__(self):
        return len(self.samples)

    def __getitem__(self, index):
        path, label = self.samples[index]
        return TRAINING(Image.open(path).convert("RGB")), label


@pytest.fixture(scope="module")
def photos():
    if "PREFETCH_PHOTOS" not in os.environ:
        pytest.skip("set PREFETCH_PHOTOS to a folder of photos in ImageFolder's layout")
    return Path(os.environ["PREFETCH_PHOTOS"])


@pytest.fixture(scope="module")
def camera_photos(photos, tmp_path_factory):
    """Mosaics of 3 to 9 megapixels, as detailed as the photos, with 16 names each."""
    root = tmp_path_factory.mktemp("camera")
    (root / "class").mkdir()
    tiles = itertools.cycle(path for path, _ in ImageFolder(photos).samples)
    for number, (width, height) in enumerate([(2048, 1536), (3000, 2000), (3464, 2600)] * 4):
        mosaic = Image.new("RGB", (width, height))
        for corner in itertools.product(range(0, width, 500), range(0, height, 375)):
            mosaic.paste(Image.open(next(tiles)).convert("RGB").resize((500, 375)), corner)
        mosaic.save(first := root / "class" / f"{number}.jpg", quality=90)
        for copy in range(15):
            (root / "class" / f"{number}-{copy}.jpg").hardlink_to(first)
    return root


@pytest.fixture
def kept(tmp_path):
    yield tmp_path / "cache"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def source(dataset, device="cpu", **options):
    options = {"shuffle": True, "persistent_workers": True} | options
    return DataLoader(dataset, BATCH, num_workers=WORKERS, pin_memory=device == "cuda", **options)


def epoch(loader, device="cpu"):
    for images, labels in loader:
        images.to(device, non_blocking=True), labels.to(device, non_blocking=True)
    torch.get_device_module(device).synchronize()


def against_unchanged(race, name, dataset, device, target, **options):
    unchanged = source(dataset, device)
    with optimize(source(dataset, device), device, cache=True, **options) as ours:
        seconds = race(
            lambda: epoch(ours, device), unchanged=lambda: epoch(unchanged, device), rounds=3
        )
        size = ours.stats.cache.size
    name = f"Cache, {name}, {device}"
    speed = seconds["unchanged"] / seconds["ours"]
    race.report(f"{name}: x unchanged", speed, at_least=target if device == "cpu" else None)
    race.report(f"{name}: images/s a worker", len(dataset) / seconds["ours"] / WORKERS)
    race.report(f"{name}: kB an image", size / len(dataset) / 1e3)


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
@pytest.mark.parametrize(("name", "target"), [("training", 5.5), ("validation", 18), ("own", 3.5)])
def test_later_epochs(race, photos, name, target, device):
    if name == "own":
        against_unchanged(race, "a dataset that opens its files", OwnFiles(photos), device, target)
        return
    dataset = ImageFolder(photos, TRAINING if name == "training" else VALIDATION)
    against_unchanged(race, f"ImageFolder, {name}", dataset, device, target)
    if name == "training":
        for kind, speed in FFCV_PUBLISHED.items():
            race.report(f"FFCV as published, not run here, {kind}: images/s a core", speed)


@pytest.mark.parametrize("name", ["training", "validation"])
def test_camera_photos(race, camera_photos, name):
    dataset = ImageFolder(camera_photos, TRAINING if name == "training" else VALIDATION)
    against_unchanged(race, f"camera photos, draft, {name}", dataset, "cpu", 30, fidelity="draft")


@pytest.mark.parametrize("name", ["training", "validation"])
def test_first_epoch(race, photos, kept, name):
    def empty():
        store = open_cache(kept, None).store
        with store.ledger() as ledger:
            store.clear(ledger)

    dataset = ImageFolder(photos, TRAINING if name == "training" else VALIDATION)
    with (
        optimize(source(dataset), "cpu", cache=kept) as ours,
        optimize(source(dataset), "cpu") as plain,
    ):
        seconds = race(lambda: epoch(ours), uncached=lambda: epoch(plain), emptying=empty)
        assert ours.stats.cache.hits == 0
    speed = seconds["uncached"] / seconds["ours"]
    race.report(f"Cache, first epoch, {name}: x optimize without it", speed, at_least=0.85)


def test_half_the_budget(race, photos, kept):
    dataset = ImageFolder(photos, TRAINING)
    with optimize(source(dataset), "cpu", cache=True) as whole:
        epoch(whole)
        half = {"cache": kept, "cache_size": whole.stats.cache.size // 2}
        with (
            optimize(source(dataset), "cpu", **half) as ours,
            optimize(source(dataset), "cpu") as none,
        ):
            seconds = race(
                lambda: epoch(ours), whole=lambda: epoch(whole), none=lambda: epoch(none), rounds=5
            )
    share = (seconds["none"] - seconds["ours"]) / (seconds["none"] - seconds["whole"])
    race.report("Cache, half the budget: share of the whole cache's saving", share, at_least=0.45)


def test_a_training_run(race, photos):
    """By the wall clock, from building the loader to closing it: the first epoch counts."""

    def train(wrap):
        torch.manual_seed(0)
        model = nn.Sequential(
            *(nn.Conv2d(3, 32, 8, 8), nn.BatchNorm2d(32), nn.ReLU()),
            *(nn.Conv2d(32, 64, 3, 2), nn.BatchNorm2d(64), nn.ReLU()),
            *(nn.AdaptiveAvgPool2d(1), nn.Flatten(), nn.Linear(64, len(dataset.classes))),
        )
        optimizer, loader = torch.optim.AdamW(model.parameters()), wrap(source(dataset))
        for _ in range(5):
            for images, labels in loader:
                optimizer.zero_grad()
                nn.functional.cross_entropy(model(images), labels).backward()
                optimizer.step()

    dataset, threads = ImageFolder(photos, TRAINING), torch.get_num_threads()
    torch.set_num_threads(max(1, threads - WORKERS))
    seconds = race(
        lambda: train(lambda loader: optimize(loader, "cpu", cache=True)),
        uncached=lambda: train(lambda loader: optimize(loader, "cpu")),
        unchanged=lambda: train(lambda loader: loader),
        rounds=1,
    )
    torch.set_num_threads(threads)
    for name, label in [("ours", "cache"), ("uncached", "optimize"), ("unchanged", "unchanged")]:
        race.report(f"Cache, 5 epochs of a small model: seconds, {label}", seconds[name])


def _rank(rank, photos, together, results):
    torch.set_num_threads(1)
    dataset = ImageFolder(photos, TRAINING)
    sampler = DistributedSampler(dataset, num_replicas=2, rank=rank)
    shard = source(dataset, shuffle=False, sampler=sampler, multiprocessing_context="fork")
    with optimize(shard, "cpu", cache=True) as loader:
        for number in range(3):
            sampler.set_epoch(number)
            epoch(loader)
            together.wait()
        results.put(loader.stats.cache)


def test_two_ranks_cost_one_copy(race, photos):
    dataset = ImageFolder(photos, TRAINING)
    context = multiprocessing.get_context("spawn")
    together, results = context.Barrier(2, timeout=120), context.SimpleQueue()
    torch.multiprocessing.spawn(_rank, (photos, together, results), nprocs=2)
    ranks = results.get(), results.get()
    decoded = 0
    for path, _ in dataset.samples:
        with Image.open(path) as image:
            decoded += image.width * image.height * len(image.getbands())
    name = "Cache, 2 ranks with 2 workers each, 3 epochs"
    race.report(f"{name}: size over the decoded images'", ranks[0].size / decoded, at_most=1.05)
    decodings = sum(rank.misses for rank in ranks) / len(dataset)
    race.report(f"{name}: decodings an image", decodings, at_most=1.01)


class Lookups(Dataset):
    """One sample: what a new worker's random lookups cost."""

    def __init__(self, cache, entries):
        self.cache, self.entries = cache, entries

    def __len__(self):
        return 1

    def __getitem__(self, index):
        started, process = time.perf_counter(), psutil.Process()
        origins = [Encoded(b"%d" % random.randrange(self.entries)) for _ in range(10_000)]
        before = time.thread_time()
        assert all(self.cache.load(origin, "small") is not None for origin in origins)
        return started, {
            "us a lookup": 1e6 * (time.thread_time() - before) / len(origins),
            "descriptors": process.num_fds(),
            "MB of a worker's own": process.memory_full_info().uss / 1e6,
        }


def test_a_million_entries(race, kept):
    """Takes 4.5 GB of disk and a minute or two."""
    counts, pixels = (100_000, 1_000_000), np.zeros((32, 32, 3), np.uint8)
    for entries in counts:
        cache = open_cache(kept / str(entries), "5GB")
        for number in range(entries):
            cache.save(Encoded(b"%d" % number), "small", pixels)
    del cache
    runs = {entries: [] for entries in counts}
    for entries in counts * 5:
        before = time.perf_counter()
        lookups = Lookups(open_cache(kept / str(entries), "5GB"), entries)
        ((started, figures),) = DataLoader(lookups, batch_size=None, num_workers=1)
        runs[entries].append(
            figures | {"ms to open it and start a worker": 1e3 * (started - before)}
        )
        del lookups
    for name in runs[counts[0]][0]:
        few, many = (statistics.median(run[name] for run in runs[entries]) for entries in counts)
        race.report(f"Cache, 100,000 entries: {name}", few)
        race.report(f"Cache, 1,000,000 entries: {name}", many, at_most=1.25 * few)
