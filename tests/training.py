"""A tiny training task for the cases that `tests.ranks` runs."""

import os
from itertools import chain

import torch
from torch import nn
from torch.utils.data import DataLoader, Dataset, IterableDataset

from prefetch import Normalize
from prefetch.distributed import all_gather_object

DEVICE = os.environ.get("CASES_DEVICE", "cpu")
RANK = int(os.environ.get("RANK", 0))
WORLD = int(os.environ.get("WORLD_SIZE", 1))
STATISTICS = {"mean": (0.4, 0.5, 0.6), "std": (0.2, 0.3, 0.25)}
BATCH = 2


class Samples(Dataset):
    def __init__(self, length):
        generator = torch.Generator().manual_seed(1)
        self.images = torch.randint(256, (length, 3, 4, 4), dtype=torch.uint8, generator=generator)

    def __len__(self):
        return len(self.images)

    def __getitem__(self, index):
        return {"pixel_values": self.images[index], "labels": index % 3, "ids": index}


class Stream(IterableDataset):
    """The same samples, without a length."""

    def __init__(self, length, start=0, step=1):
        self.samples, self.indices = Samples(length), range(start, length, step)

    def __iter__(self):
        return (self.samples[index] for index in self.indices)


def loader_of(dataset, kind=DataLoader, **options):
    """With a worker, without which nothing would be read ahead on the CPU."""
    return kind(dataset, **{"batch_size": BATCH, "num_workers": 1} | options)


def network(dropout=0.25):
    """Dropout makes the losses depend on every draw that a loader makes from the generator."""
    return nn.Sequential(nn.Flatten(), nn.Dropout(dropout), nn.Linear(48, 3))


def images_of(batch, prefetched):
    images = batch["pixel_values"]
    if images.dtype != (torch.float32 if prefetched else torch.uint8):
        raise TypeError(f"with prefetched={prefetched}, the images are {images.dtype}")
    return images if prefetched else Normalize(**STATISTICS)(images)


def jitter(batch):
    return {**batch, "pixel_values": batch["pixel_values"] + torch.rand_like(batch["pixel_values"])}


def flat(lists):
    return list(chain.from_iterable(lists))


def of_all_ranks(ids):
    return sorted(flat(all_gather_object(ids)))
