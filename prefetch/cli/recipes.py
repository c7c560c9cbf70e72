"""Augmentations as public training code has them, written with torchvision and Pillow.

A recipe takes the side of its result, and the last steps, which turn a PIL image into a tensor.
"""

import random
from collections.abc import Callable, Sequence
from typing import Any

from PIL import Image, ImageFilter, ImageOps
from torchvision import transforms

Transform = Callable[[Any], Any]
Recipe = Callable[[int, Sequence[Transform]], Transform]

BICUBIC = transforms.InterpolationMode.BICUBIC
LOCAL_VIEWS = 8


def compose(*steps: Transform) -> Transform:
    composed: Transform = transforms.Compose(list(steps))
    return composed


def basic(size: int, ending: Sequence[Transform]) -> Transform:
    return compose(transforms.RandomResizedCrop(size), transforms.RandomHorizontalFlip(), *ending)


def validation(size: int, ending: Sequence[Transform]) -> Transform:
    return compose(transforms.Resize(size * 256 // 224), transforms.CenterCrop(size), *ending)


def rand_augment(size: int, ending: Sequence[Transform]) -> Transform:
    """The basic recipe, and then two of torchvision's RandAugment operations at magnitude 9."""
    augment = transforms.RandAugment(interpolation=transforms.InterpolationMode.BILINEAR)
    return basic(size, [augment, *ending])


def beginner(size: int, ending: Sequence[Transform]) -> Transform:
    return compose(
        transforms.Resize((size, size)),
        transforms.RandomHorizontalFlip(),
        transforms.RandomRotation(15),
        transforms.ColorJitter(0.2, 0.2, 0.2, 0.1),
        *ending,
    )


class Blur:
    """Pillow's Gaussian blur with a random radius, for a share of the images."""

    def __init__(self, probability: float) -> None:
        self.probability = probability

    def __call__(self, image: Image.Image) -> Image.Image:
        if random.random() >= self.probability:
            return image
        return image.filter(ImageFilter.GaussianBlur(random.uniform(0.1, 2.0)))


class Solarize:
    def __init__(self, probability: float) -> None:
        self.probability = probability

    def __call__(self, image: Image.Image) -> Image.Image:
        return ImageOps.solarize(image) if random.random() < self.probability else image


class Views:
    """Gives a list with each transform's view of one image."""

    def __init__(self, *views: Transform) -> None:
        self.views = views

    def __call__(self, image: Image.Image) -> list[object]:
        return [view(image) for view in self.views]


def distort_colours() -> Transform:
    """DINO's colour jitter and grayscale."""
    jitter = transforms.RandomApply([transforms.ColorJitter(0.4, 0.4, 0.2, 0.1)], p=0.8)
    return compose(jitter, transforms.RandomGrayscale(0.2))


def multi_crop(size: int, ending: Sequence[Transform]) -> Transform:
    """DINO's 2 global and 8 local views. At a `size` of 224, the local ones have 96 pixels."""

    def view(side: int, area: tuple[float, float], *effects: Transform) -> Transform:
        crop = transforms.RandomResizedCrop(side, area, interpolation=BICUBIC)
        flip = transforms.RandomHorizontalFlip()
        return compose(crop, flip, distort_colours(), *effects, compose(*ending))

    return Views(
        view(size, (0.4, 1), Blur(1)),
        view(size, (0.4, 1), Blur(0.1), Solarize(0.2)),
        *[view(max(size * 96 // 224, 1), (0.05, 0.4), Blur(0.5))] * LOCAL_VIEWS,
    )


RECIPES: dict[str, Recipe] = {
    "basic": basic,
    "randaugment": rand_augment,
    "multi-crop": multi_crop,
    "validation": validation,
    "beginner": beginner,
}
