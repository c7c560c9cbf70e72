"""The part of `python -m tests.soak` that wears the image cache."""

import gc
import os
import random
import signal
import tempfile
from collections import Counter
from pathlib import Path
from unittest.mock import patch

import psutil
import torch
from PIL import Image
from torch.utils.data import DataLoader, Dataset
from torchvision.transforms import v2

from prefetch import optimize
from tests.support import resources, settles_at, worker_pids
from tests.vision.cache.pipelines import picture

IMAGES, BATCH, BUDGET = 160, 4, 2_000_000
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

    def __len__(self):
        return IMAGES

    def __getitem__(self, index):
        return self.steps[index % 2](Image.open(self.paths[index]).convert("RGB")), index

    def replace(self, index, rng):
        size = rng.randrange(40, 140), rng.randrange(40, 140)
        picture(rng.getrandbits(32), size).save(self.paths[index])
        self.expected[index] = self[index][0]


def make_loaders(dataset, kept, device):
    variants = [
        (True, {"num_workers": 2, "persistent_workers": True}),
        (True, {}),
        (kept, {"num_workers": 2}),
        (kept, {"num_workers": 1, "persistent_workers": True}),
    ]
    return [
        optimize(
            DataLoader(dataset, BATCH, shuffle=True, **options),
            device,
            fidelity="exact",
            cache=cache,
            cache_size=BUDGET,
        )
        for cache, options in variants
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
    others = worker_pids()
    try:
        for turn, (images, indices) in enumerate(loader):
            torch.testing.assert_close(images.cpu(), dataset.expected[indices.cpu()])
            counts["cached batches"] += 1
            if kills and turn == 3:
                os.kill(rng.choice(sorted(worker_pids() - others)), signal.SIGKILL)
    except RuntimeError as error:
        assert kills and "DataLoader worker" in str(error), error
        counts["killed workers"] += 1
        loader.close()


def soak_cache(epochs, device, seed, memory_slack, report=print):
    rng, counts, levels = random.Random(seed), Counter(), []
    # A user's jobs share the temporary cache, and the checks below need one of their own.
    with tempfile.TemporaryDirectory() as folder, patch.object(tempfile, "tempdir", folder):
        dataset, kept = Images(Path(folder)), Path(folder, "kept")
        for index in range(IMAGES):
            dataset.replace(index, rng)
        optimize([], "cpu", cache=True)  # The process holds the temporary cache from here on.
        at_rest = resources()
        # Each round is a run of its own, so it begins by tidying the kept cache.
        while counts["cached epochs"] < epochs:
            loaders = make_loaders(dataset, kept, device)
            for loader in rng.sample(loaders * 5, len(loaders) * 5):
                for index in rng.sample(range(IMAGES), 5):
                    dataset.replace(index, rng)
                damage(kept, rng, counts)
                kills = loader.num_workers and rng.random() < 0.1
                run_epoch(loader, dataset, kills, rng, counts)
                counts["cached epochs"] += 1
            for loader in loaders:
                figures = loader.stats.cache
                assert figures.hits and figures.misses and figures.size <= BUDGET, figures
                loader.close()
            assert sum(path.stat().st_size for path in kept.rglob("*.pixels")) <= BUDGET
            del loader, loaders
            gc.collect()
            assert settles_at(at_rest), f"{resources()} are left, of {at_rest} at the start"
            levels.append(psutil.Process().memory_info().rss)
            report(f"{counts['cached epochs']:7} cached epochs  {levels[-1] >> 20} MiB  {figures}")
    assert max(levels) <= levels[0] + memory_slack, f"memory grew: {levels}"
    return counts
