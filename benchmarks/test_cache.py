"""The cache while it fills, when it is short of room, and at scale."""

import multiprocessing
import os
import random
import shutil
import statistics
import time
from functools import partial

import numpy as np
import psutil
import pytest
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset, DistributedSampler
from torchvision.datasets import ImageFolder

from benchmarks.photos import (
    TRAINING,
    TRANSFORMS,
    check_a_seeded_batch,
    epoch,
    photo_folder,
    source,
)
from benchmarks.test_decoding import random_crop
from prefetch import optimize
from prefetch.vision import formats
from prefetch.vision.cache import Encoded, EncodedFile, open_cache
from prefetch.vision.cache.file import CachedFile, Decoding
from prefetch.vision.cache.notes import MAIN_KEYS, notes_of
from prefetch.vision.cache.policy import CachePolicy


@pytest.fixture
def photos():
    return photo_folder()[0]


@pytest.fixture
def kept(tmp_path):
    yield tmp_path / "cache"
    shutil.rmtree(tmp_path / "cache", ignore_errors=True)


def empty(folder):
    store = open_cache(folder, None).store
    with store.ledger() as ledger:
        store.clear(ledger)


@pytest.mark.parametrize("work", TRANSFORMS)
def test_first_epoch_of_a_recipe(race, photos, kept, work):
    dataset, emptying = ImageFolder(photos, TRANSFORMS[work]), partial(empty, kept)
    with (
        optimize(source(dataset), "cpu", cache=kept) as ours,
        optimize(source(dataset), "cpu") as plain,
    ):
        seconds = race(
            lambda: epoch(ours), uncached=lambda: epoch(plain), emptying=emptying, rounds=5
        )
        assert ours.stats.cache.hits == 0
        empty(kept)
        assert check_a_seeded_batch(dataset, "cpu", cache=kept).cache.hits == 0
    speed = seconds["uncached"] / seconds["ours"]
    race.report(f"Cache, first epoch, {work}: x optimize without it", speed, at_least=0.8)


def bytes_of(dataset):
    return sum(os.path.getsize(path) for path, _ in dataset.samples)


def test_packed_first_epoch(race, photos, kept):
    dataset = ImageFolder(photos, TRAINING)
    unchanged = source(dataset)
    with optimize(source(dataset), "cpu", cache=kept, cache_size=2 * bytes_of(dataset)) as ours:
        rivals = {"unchanged": lambda: epoch(unchanged), "emptying": partial(empty, kept)}
        seconds = race(lambda: epoch(ours), **rivals, rounds=5)
        assert ours.stats.cache.hits == 0 and ours.stats.cache.packed
    speed = seconds["unchanged"] / seconds["ours"]
    race.report("Packed cache, first epoch: x unchanged", speed, at_least=1.5, aim=2)


def test_a_packed_hit(race, photos, kept):
    """From a file's name to the pixels of a random resized crop's box, before the resize."""

    def hits():
        for path, box in crops:
            file = EncodedFile(path)
            entry = cache.find(file, key)
            CachedFile(file, decoding, policy, key, notes_of(entry), entry).decode(box, 1)

    dataset = ImageFolder(photos, TRAINING)
    with optimize(source(dataset), "cpu", cache=kept, cache_size=2 * bytes_of(dataset)) as ours:
        epoch(ours)
    cache, key = open_cache(kept, None), MAIN_KEYS[False]
    policy, decoding, crops = CachePolicy(cache), Decoding(formats.check, key), []
    torch.manual_seed(0)
    for path, _ in dataset.samples:
        if (entry := cache.find(EncodedFile(path), key)) and notes_of(entry).packed:
            with Image.open(path) as image:
                crops.append((path, random_crop(image)))
    micros = 1e6 * race(hits)["ours"] / len(crops)
    race.report("Packed cache: µs a hit, with its read and checksums", micros, at_most=250)


def test_ten_times_the_files(race, photos, kept, tmp_path):
    """Packed. It takes about 15 times the photos' bytes on disk."""

    def loader(copies):
        (folder := tmp_path / f"{copies}/class").mkdir(parents=True)
        for number, path in enumerate(paths * copies):  # Each name gets an entry of its own.
            (folder / f"{number}.jpg").symlink_to(path)
        dataset = ImageFolder(folder.parent, TRAINING)
        size = 2 * bytes_of(dataset)
        return optimize(source(dataset), "cpu", cache=kept / str(copies), cache_size=size)

    def megabytes_of_a_worker(loader):
        others = set(psutil.Process().children())
        epoch(loader), epoch(loader)
        started = set(psutil.Process().children()) - others
        return max(worker.memory_full_info().uss for worker in started) / 1e6

    paths = [os.path.abspath(path) for path, _ in ImageFolder(photos).samples]
    with loader(1) as few, loader(10) as many:
        small, large = megabytes_of_a_worker(few), megabytes_of_a_worker(many)
        plain = [megabytes_of_a_worker(source(each.dataset)) for each in (few, many)]
        seconds = race(lambda: epoch(many), few=lambda: [epoch(few) for _ in range(10)], rounds=3)
    name = f"Packed cache, {10 * len(paths):,} files over {len(paths):,}"
    race.report(f"{name}: time for each sample", seconds["ours"] / seconds["few"], at_most=1.1)
    race.report(f"{name}: a worker's own memory", large / small, at_most=1.25)
    race.report(f"{name}: MB more of that", large - small)
    race.report(f"{name}: MB more in a plain worker, whose dataset grows too", plain[1] - plain[0])


def test_half_the_budget(race, photos, kept):
    """Half of what the packed entries take."""
    dataset = ImageFolder(photos, TRAINING)
    with optimize(source(dataset), "cpu", cache=True, cache_size=2 * bytes_of(dataset)) as whole:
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
        for origin in origins:
            assert self.cache.read(self.cache.find(origin, "small")) is not None
        return started, {
            "us a lookup": 1e6 * (time.thread_time() - before) / len(origins),
            "descriptors": process.num_fds(),
            "MB of a worker's own": process.memory_full_info().uss / 1e6,
        }


@pytest.mark.timeout(1200, func_only=True)  # deleting the files can take longer than writing them
def test_a_million_entries(race, kept):
    """Takes 4.5 GB of disk and several minutes."""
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
