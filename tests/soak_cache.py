"""The part of `python -m tests.soak` that wears the cache, the pool and reading ahead."""

import gc
import os
import random
import signal
import tempfile
import time
import warnings
from collections import Counter
from contextlib import contextmanager
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from prefetch import optimize
from prefetch.vision.cache import EncodedFile
from tests.support import resources, settles_at, worker_pids
from tests.vision.cache.pipelines import picture

IMAGES, BATCH, BUDGET = 160, 8, 2_000_000
FRAGILE = range(0, IMAGES, 21)  # the images that are unreadable at times
SUFFIXES = ("jpg", "jpg", "png", "webp")
TO_FLOATS = v2.ToImage(), v2.ToDtype(torch.float32, scale=True), v2.Normalize([0.4], [0.3])


class Images(Dataset):
    """Half take the whole decoded image from the cache, and half the result of a resize."""

    def __init__(self, folder):
        self.paths = [folder / f"{n}.{SUFFIXES[n // 2 % 4]}" for n in range(IMAGES)]
        self.steps = [
            v2.Compose([*steps, v2.CenterCrop(24), *TO_FLOATS]) for steps in ([], [v2.Resize(28)])
        ]
        self.expected = torch.empty(IMAGES, 3, 24, 24)
        self.unreadable = set()

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        return self.steps[index % 2](Image.open(self.paths[index]).convert("RGB")), index

    def replace(self, index, rng):
        size = rng.randrange(40, 140), rng.randrange(40, 140)
        picture(rng.getrandbits(32), size).save(self.paths[index])
        self.expected[index] = self[index][0]
        self.unreadable.discard(index)

    def spoil(self, index, rng):
        self.replace(index, rng)
        path = self.paths[index]
        if length := rng.choice([0, 10, path.stat().st_size // 2]):
            os.truncate(path, length)
        else:
            path.unlink()
        self.unreadable.add(index)


@contextmanager
def slow_storage():
    """A third of the files are quick, so that reading ahead goes on and off. Forks inherit it."""

    def preload(file, nbytes):
        time.sleep(0.001 if file.size % 3 else 0)
        original(file, nbytes)

    original = EncodedFile.preload
    with patch.object(EncodedFile, "preload", preload), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "prefetch cannot read")
        yield


def make_loaders(dataset, kept, device):
    variants = [
        ({"num_workers": 2, "persistent_workers": True}, {"cache": True}),
        ({}, {"cache": True, "threads": 3}),
        ({"num_workers": 2}, {"cache": kept, "threads": 2}),
        ({"num_workers": 1, "persistent_workers": True}, {"cache": kept, "threads": 3}),
        ({}, {"threads": 4, "background": True}),
    ]
    return [
        optimize(
            DataLoader(dataset, BATCH, shuffle=True, **source),
            device,
            cache_size=BUDGET if "cache" in options else None,
            skip_unreadable=len(FRAGILE),
            **options,
        )
        for source, options in variants
    ]


def damage(kept, rng, counts):
    if entries := list(kept.rglob("*.pixels")):
        with open(path := rng.choice(entries), "r+b") as file:
            file.seek(rng.randrange(100, 1000))
            rng.choice([file.truncate, path.unlink, lambda: file.write(b"damage")])()
        counts["damaged entries"] += 1


def run_epoch(loader, dataset, kills, rng, counts):
    if kills:
        loader.close()  # so that this epoch's workers are the new ones
    others, seen = worker_pids(), set()
    iterators = [loader] * (1 if loader.num_workers else rng.choice([1, 2]))
    try:
        for turn, batches in enumerate(zip(*iterators, strict=True)):
            for images, indices in batches:
                assert len(images) == BATCH
                assert torch.equal(images.cpu(), dataset.expected[indices.cpu()])
                seen.update(indices.tolist())
                counts["image batches"] += 1
            if kills and turn == 3:
                os.kill(rng.choice(sorted(worker_pids() - others)), signal.SIGKILL)
        assert seen == set(range(IMAGES)) - dataset.unreadable
    except RuntimeError as error:
        assert kills and "DataLoader worker" in str(error), error
        counts["killed workers"] += 1
        loader.close()


def check_figures(loader, dataset):
    stats = loader.stats
    assert stats.paths["read_ahead"].startswith("on"), stats.paths
    assert set() < set(stats.unreadable_files) <= {str(dataset.paths[index]) for index in FRAGILE}
    if (figures := stats.cache) is not None:
        assert figures.hits and figures.misses and figures.size <= BUDGET, figures


def soak_cache(epochs, device, seed, memory_slack, report=print):
    rng, counts, levels = random.Random(seed), Counter(), []
    # A user's jobs share the temporary cache, and the checks below need one of their own.
    with (
        tempfile.TemporaryDirectory() as folder,
        patch.object(tempfile, "tempdir", folder),
        slow_storage(),
    ):
        dataset, kept = Images(Path(folder)), Path(folder, "kept")
        for index in range(IMAGES):
            dataset.replace(index, rng)
        optimize([], "cpu", cache=True)  # The process holds the temporary cache from here on.
        at_rest = resources()
        # Each round is a run of its own, so it begins by tidying the kept cache.
        while counts["image epochs"] < epochs:
            loaders = make_loaders(dataset, kept, device)
            for loader in rng.sample(loaders * 5, len(loaders) * 5):
                for index in rng.sample(range(IMAGES), 5) + rng.sample(FRAGILE, 2):
                    dataset.replace(index, rng)
                dataset.spoil(rng.choice(FRAGILE), rng)
                damage(kept, rng, counts)
                kills = loader.num_workers and rng.random() < 0.1
                run_epoch(loader, dataset, kills, rng, counts)
                counts["image epochs"] += 1
            for loader in loaders:
                check_figures(loader, dataset)
                loader.close()
            assert sum(path.stat().st_size for path in kept.rglob("*.pixels")) <= BUDGET
            del loader, loaders
            gc.collect()
            assert settles_at(at_rest), f"{resources()} are left, of {at_rest} at the start"
            levels.append(psutil.Process().memory_info().rss)
            report(
                f"{counts['image epochs']:7} image epochs  {levels[-1] >> 20} MiB  {resources()}"
            )
    assert max(levels) <= levels[0] + memory_slack, f"memory grew: {levels}"
    return counts
