"""Datasets of random pictures, and the comparison with the unchanged loader."""

import random
from collections.abc import Mapping

import numpy as np
import PIL.Image
import torch
from torch.utils.data import DataLoader, Dataset
from torchvision import transforms as v1

from prefetch import normalize_on_device, to_cpu

MEAN, STD = (0.485, 0.456, 0.406), (0.229, 0.224, 0.225)


def pixels(index, side=12):
    generator = np.random.default_rng(int(index))
    return generator.integers(256, size=(side, side + 2, 3), dtype=np.uint8)


def picture(index, mode="RGB", side=12):
    return PIL.Image.fromarray(pixels(index, side)).convert(mode)


def usual(*steps, mean=MEAN, std=STD):
    return v1.Compose([*steps, v1.ToTensor(), v1.Normalize(mean, std)])


def labelled(dataset, index):
    return dataset.transform(dataset.read(index)), index


class Pictures(Dataset):
    """`read(index)` is the transform's input, and `sample(dataset, index)` is `__getitem__`."""

    def __init__(self, transform=None, sample=labelled, read=picture, length=8):
        self.transform = usual() if transform is None else transform
        self.sample, self.read, self.length = sample, read, length

    def __len__(self):
        return self.length

    def __getitem__(self, index):
        return self.sample(self, index)


def loader_of(dataset, **options):
    return DataLoader(dataset, **{"batch_size": 4} | options)


def stateful_loader(*arguments, **options):
    from torchdata.stateful_dataloader import StatefulDataLoader

    return StatefulDataLoader(*arguments, **options)


def seeded_epoch(loader, seed=0):
    for generator in (torch.manual_seed, random.seed, np.random.seed):
        generator(seed)
    return [to_cpu(batch) for batch in loader]


def assert_equal(got, expected):
    assert type(got) is type(expected)
    if isinstance(expected, Mapping):
        assert list(got) == list(expected)
        got, expected = list(got.values()), list(expected.values())
    if isinstance(expected, list | tuple):
        for ours, theirs in zip(got, expected, strict=True):
            assert_equal(ours, theirs)
    elif isinstance(expected, torch.Tensor):
        torch.testing.assert_close(got, expected, atol=0, rtol=0)
        assert got.ndim < 4 or got.is_contiguous() == expected.is_contiguous()
    else:
        assert got == expected


def assert_offloaded(loader, device="cpu"):
    """The same batches as the loader's own, and normalized by the wrapper."""
    wrapped = normalize_on_device(loader, device)
    expected = seeded_epoch(loader)
    assert expected
    assert_equal(seeded_epoch(wrapped), expected)
    assert wrapped.stats.paths["normalization"].startswith("on")
    return wrapped
