"""`optimize` on timm's full training recipe, against timm's own loader, on PREFETCH_PHOTOS."""

import os
import random

import pytest
import torch
from timm.data import FastCollateMixup, create_loader
from torchvision.datasets import ImageFolder

from prefetch import optimize

BATCH, IMAGES = 32, 992


def recipe(device):
    """RandAugment, mixup with CutMix, and erasing, as DeiT and ConvNeXt are trained."""
    if "PREFETCH_PHOTOS" not in os.environ:
        pytest.skip("set PREFETCH_PHOTOS to a folder of photos in ImageFolder's layout")
    dataset = ImageFolder(os.environ["PREFETCH_PHOTOS"])
    dataset.samples = random.Random(0).sample(dataset.samples, min(IMAGES, len(dataset)))
    return create_loader(
        dataset,
        (3, 224, 224),
        BATCH,
        is_training=True,
        interpolation="bicubic",
        auto_augment="rand-m9-mstd0.5-inc1",
        re_prob=0.25,
        re_mode="pixel",
        collate_fn=FastCollateMixup(mixup_alpha=0.8, cutmix_alpha=1.0),
        num_workers=2,
        persistent_workers=True,
        pin_memory=device == "cuda",
        device=torch.device(device),
    )


@pytest.mark.parametrize("device", ["cpu", pytest.param("cuda", marks=pytest.mark.gpu)])
def test_full_recipe(race, device):
    def epoch(loader):
        for _ in loader:
            pass
        if device == "cuda":
            torch.cuda.synchronize()

    timms = recipe(device)
    with optimize(recipe(device)) as ours:
        seconds = race(lambda: epoch(ours), timm=lambda: epoch(timms), rounds=5)
    name = f"timm's full recipe, {device}"
    race.report(f"{name}: images/s", len(timms) * BATCH / seconds["ours"])
    race.report(
        f"{name}: speed over timm's own loader", seconds["timm"] / seconds["ours"], at_least=1.2
    )
