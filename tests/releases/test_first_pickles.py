"""e3398d8.pkl holds pickles of public objects, written by commit e3398d8."""

import pickle

import pytest
import torch

from tests.support import ROOT

PIXELS = torch.arange(48, dtype=torch.uint8).view(4, 3, 2, 2)


def load(name):
    return pickle.loads(pickle.loads((ROOT / "tests/releases/e3398d8.pkl").read_bytes())[name])


def test_normalize(device):
    result = load("normalize")(PIXELS.to(device)).cpu()
    expected = (PIXELS / 255 - torch.tensor([0.5, 0.4, 0.3]).view(3, 1, 1)) / 0.25
    torch.testing.assert_close(result, expected.half())
    assert result.is_contiguous(memory_format=torch.channels_last)


def test_a_loader():
    loader = load("loader")
    batches = torch.cat([images for (images,) in loader])
    torch.testing.assert_close(batches, (PIXELS / 255 - 0.5) / 0.25)
    assert (loader.depth, loader.seed) == (3, None)


def test_a_loader_from_normalize_on_device():
    loader = load("offloaded")
    for (images, _), (expected, _) in zip(loader, loader.loader, strict=True):
        torch.testing.assert_close(images, expected.half())
    assert loader.depth == 3 and loader.stats.paths["normalization"].startswith("on")


def test_statistics():
    stats = load("stats")
    assert load("figures").batches == load("ranks").ranks[0].batches == stats.batches == 2
    assert stats.paths["shared_buffers"] == "on" and "2 batches" in str(stats)
    assert load("timer").seconds > 0


@pytest.mark.parametrize("name", ["flip", "erase"])
def test_augmentation(name):
    images = torch.rand(2, 3, 16, 16)
    assert not torch.equal(load(name)(images), images)
