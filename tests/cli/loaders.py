"""Functions for `--loader`, as users write them."""

import itertools
import time
from dataclasses import dataclass

import numpy as np
import torch
from torch.utils.data import DataLoader, Dataset, default_collate
from torchvision import transforms
from torchvision.datasets import ImageFolder

from prefetch import PrefetchLoader
from prefetch.cli.datasets import generated_jpegs
from tests.support import Numbered

_calls = itertools.count()


def option(function):
    return f"--loader {__name__}:{function.__name__}"


def images():
    print("a line that must not end up in the JSON")
    return DataLoader(Numbered(10, (3, 8, 8)), batch_size=4, shuffle=True)


def with_its_own_generator():
    generator = torch.Generator().manual_seed(1)
    return DataLoader(Numbered(12, (3, 8, 8)), 4, True, generator=generator)


def shuffled_and_collated():
    """Its batches depend on arguments other than the dataset and the batch size."""
    options = {"num_workers": 1, "persistent_workers": True, "timeout": 60, "drop_last": True}
    order = [5, 3, 1, 4, 0]
    return DataLoader(Numbered(6, (3, 8, 8)), 2, sampler=order, collate_fn=_flipped, **options)


def _flipped(samples):
    return default_collate(samples[::-1])


def _photos(*last_steps, copies=1):
    steps = [transforms.RandomResizedCrop(16), transforms.ToTensor(), *last_steps]
    dataset = ImageFolder(generated_jpegs(), transforms.Compose(steps))
    dataset.samples *= copies
    return DataLoader(dataset, batch_size=2, shuffle=True)


def photos():
    return _photos(transforms.Normalize(0.5, 0.25))


def photos_with_a_late_step():
    return _photos(transforms.Normalize(0.5, 0.25), torch.tanh)


def photos_with_an_rng_of_their_own():
    random = np.random.default_rng()
    return _photos(lambda image: image * random.random())


def a_long_epoch_of_photos():
    return _photos(copies=1000)


@dataclass
class Text:
    tokens: torch.Tensor
    extras: dict


def text():
    for number in range(6):
        extras = {"weights": np.full(3, np.nan), "names": [f"line {number}"]}
        yield Text(torch.randint(100, (2, 5)), extras)


def refilled():
    batch = torch.empty(4, 5)
    return (batch.fill_(number) for number in range(6))


def unrepeatable():
    return [torch.full((4,), next(_calls)) for _ in range(3)]


def alternating():
    return [torch.full((4,), next(_calls) % 2)]


class _Slow(Dataset):
    def __len__(self):
        return 10_000

    def __getitem__(self, index):
        time.sleep(0.5)
        return index


def slow_after_the_start():
    return itertools.chain([torch.zeros(1)] * 4, DataLoader(_Slow()))


class _Wrapper:
    """Holds a DataLoader, as timm's loader does."""

    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def with_workers_inside():
    return _Wrapper(DataLoader(Numbered(64), batch_size=2, num_workers=1))


def broken_sample():
    return DataLoader(Numbered(8, fail_at=[5]), batch_size=2, num_workers=1)


def raising():
    raise OSError("the disk is gone\nand a second line")


def empty():
    return []


def number():
    return 3


def wrapped():
    return PrefetchLoader([], "cpu")
