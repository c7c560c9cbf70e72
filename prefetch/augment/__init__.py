"""Augmentations of a whole batch (N, C, H, W), with an independent draw for each image.

They run on the batch's device and current stream, draw from that device's torch generator, and
never wait for it. The input's dtype, class and memory format are kept.
"""

from prefetch.augment.erasing import RandomErasing
from prefetch.augment.geometry import RandomCrop, RandomHorizontalFlip

__all__ = ["RandomCrop", "RandomErasing", "RandomHorizontalFlip"]
