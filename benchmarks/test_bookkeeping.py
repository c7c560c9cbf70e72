"""What being able to resume, and keeping batches safe, cost a loop that needs neither."""

import multiprocessing
import random
import time
from collections import deque
from contextlib import ExitStack
from functools import partial
from itertools import cycle
from statistics import median

import numpy as np
import pytest
import torch
from torch.utils.data import DataLoader, Dataset, Sampler

from benchmarks.pipelines import PIPELINES
from prefetch import PrefetchLoader, optimize
from prefetch.source.worker_rngs import _Recorder


def epoch(loader):
    deque(loader, maxlen=0)


def cpu_time_over_plain(race, source):
    loaders = {"ours": PrefetchLoader(source, "cpu"), "plain": source}
    seconds = {name: [] for name in loaders}

    def run(name):
        start = time.process_time()
        epoch(loaders[name])
        seconds[name].append(time.process_time() - start)

    race(partial(run, "ours"), plain=partial(run, "plain"))
    return median(seconds["ours"]) / median(seconds["plain"])


class Listed(Sampler):
    def __init__(self, length):
        self.indices = list(np.random.default_rng(0).permutation(length))

    def __iter__(self):
        return iter(self.indices)


def test_a_sampler_with_a_list_of_numpy_integers(race):
    source = DataLoader(range(200_000), 256, sampler=Listed(200_000))
    ratio = cpu_time_over_plain(race, source)
    race.report("A sampler's list of 200,000 np.int64: x the CPU time", ratio, at_most=1.3)


def padded(images):
    height, width = np.max([image.shape[1:] for image in images], axis=0)
    batch = torch.zeros(len(images), 3, height, width)
    mask = torch.ones(len(images), height, width, dtype=torch.bool)
    for image, place, is_padding in zip(images, batch, mask, strict=True):
        place[:, : image.shape[1], : image.shape[2]] = image
        is_padding[: image.shape[1], : image.shape[2]] = False
    return {"images": batch, "mask": mask}


def test_batches_that_collation_has_padded(race):
    images = [torch.rand(3, 640 + 32 * number, 960 - 32 * number) for number in range(8)]
    ratio = cpu_time_over_plain(race, DataLoader(images * 8, 4, collate_fn=padded))
    race.report("Padded batches without workers: x the CPU time", ratio, at_most=1.3)


class Augmented(Dataset):
    """About as cheap as a sample gets: 32 px, from memory, with a draw from each global RNG."""

    image = torch.zeros(3, 40, 40, dtype=torch.uint8)

    def __len__(self):
        return 4096

    def __getitem__(self, index):
        top, left = random.randrange(8), np.random.randint(8)
        crop = self.image[:, top : top + 32, left : left + 32]
        return crop.flip(2) if torch.rand(1) < 0.5 else crop, index


def timing(fetch, spent):
    """Adds the seconds of each call to `spent[0]`, and those of its loading alone to `spent[1]`."""

    def timed(slot, call, *arguments):
        start = time.perf_counter()
        result = call(*arguments)
        spent[slot] += time.perf_counter() - start
        return result

    return lambda self, load, indices: timed(0, fetch, self, partial(timed, 1, load), indices)


@pytest.mark.parametrize(
    ("samples", "batch_size"),
    [("tiny", 32), ("tiny", 256), ("training", 32), ("albumentations", 32)],
)
def test_noting_the_workers_rngs(race, samples, batch_size, monkeypatch):
    is_tiny = samples == "tiny"
    dataset = Augmented() if is_tiny else PIPELINES[samples].make(None, 4 * batch_size)

    def started():
        source = DataLoader(dataset, batch_size, num_workers=1, persistent_workers=True)
        next(iter(loader := (PrefetchLoader if is_tiny else optimize)(source, "cpu")))
        return loader

    def in_turn(stack):  # Like processes differ by more than the target, so several take part.
        loaders = cycle([stack.enter_context(started()) for _ in range(10)])
        return lambda: epoch(next(loaders))

    with ExitStack() as stack:
        ours = in_turn(stack)
        monkeypatch.setattr("prefetch.dataloader_private.wrap_workers_fetch", lambda *hooks: int)
        seconds = race(ours, without=in_turn(stack), rounds=201)
    name = f"Noting the workers' RNGs, {samples}, batch {batch_size}"
    race.report(f"{name}: x the time", seconds["ours"] / seconds["without"], at_most=1.02)

    spent = multiprocessing.RawArray("d", 2)
    monkeypatch.undo()
    monkeypatch.setattr(_Recorder, "fetch", timing(_Recorder.fetch, spent))
    with started() as timed:
        epoch(timed)
        spent[:] = 0, 0
        for _ in range(20):
            epoch(timed)
    race.report(f"{name}: x the worker's time", spent[0] / spent[1], at_most=1.02)
