"""The transforms of public training code."""

import pytest
from torchvision import transforms as v1

from benchmarks.photos import TO_FLOATS
from prefetch.cli.recipes import (
    BICUBIC,
    LOCAL_VIEWS,
    Blur,
    Views,
    distort_colours,
)


def moco_v2():
    view = v1.Compose(
        [
            v1.RandomResizedCrop(224, scale=(0.2, 1)),
            v1.RandomApply([v1.ColorJitter(0.4, 0.4, 0.4, 0.1)], p=0.8),
            v1.RandomGrayscale(0.2),
            v1.RandomApply([Blur(1)], p=0.5),
            v1.RandomHorizontalFlip(),
            *TO_FLOATS,
        ]
    )
    return Views(view, view)


def dinov2():
    """Its code passes 1 - p to `RandomApply`, so the global views get 0 and 0.9, not 1 and 0.1."""

    def view(side, area, blur, *effects):
        return v1.Compose(
            [
                v1.RandomResizedCrop(side, area, interpolation=BICUBIC),
                v1.RandomHorizontalFlip(),
                distort_colours(),
                v1.RandomApply([v1.GaussianBlur(9, (0.1, 2))], p=blur),
                *effects,
                v1.Compose(TO_FLOATS),
            ]
        )

    return Views(
        view(224, (0.32, 1), 0),
        view(224, (0.32, 1), 0.9, v1.RandomSolarize(128, p=0.2)),
        *[view(96, (0.05, 0.32), 0.5)] * LOCAL_VIEWS,
    )


def deit():
    return pytest.importorskip("timm.data").create_transform(
        224,
        is_training=True,
        color_jitter=0.3,
        auto_augment="rand-m9-mstd0.5-inc1",
        interpolation="bicubic",
        re_prob=0.25,
        re_mode="pixel",
    )


def diffusion():
    resize = v1.Resize(512, v1.InterpolationMode.LANCZOS)
    return v1.Compose([resize, v1.RandomCrop(512), v1.ToTensor(), v1.Lambda(around_zero)])


def around_zero(image):
    return image * 2 - 1
