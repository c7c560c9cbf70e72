"""Lazy images as they cross to the parent and the device: uint8, with their normalization."""

import math
from collections.abc import Iterator
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefetch.subclass import like, plain
from prefetch.transport.collate import batch_memory
from prefetch.vision.tensors.normalization import Normalization
from prefetch.vision.tensors.pending import Box, Patch, Pending


class Recipe(NamedTuple):
    """How to make the floats of a `RawImages`.

    Attributes:
        kind: The class of the result.
        patches: The image, the box and the shape of the values, for each.
    """

    normalization: Normalization
    kind: type[Tensor]
    shape: tuple[int, ...]
    is_interleaved: bool
    patches: tuple[tuple[int, Box, tuple[int, ...]], ...]

    def pixels(self, data: Tensor) -> Tensor:
        if data.ndim > 1:
            return data
        data = data[: math.prod(self.shape)]
        if not self.is_interleaved:
            return data.view(self.shape)
        *outer, channels, height, width = self.shape
        return data.view(*outer, height, width, channels).movedim(-1, -3)

    def patches_in(self, data: Tensor) -> Iterator[Patch]:
        if not self.patches:
            return
        values = data[_patch_start(self.shape) :].view(torch.float32)
        parts = values.split([math.prod(shape) for _, _, shape in self.patches])
        for (image, box, shape), part in zip(self.patches, parts, strict=True):
            yield Patch(image, box, part.view(shape))


class RawImages(Tensor):
    """The pixels in the batch's shape or, with patches, flat bytes: the pixels, then those."""

    recipe: Recipe

    def pin_memory(self, *arguments: Any) -> Tensor:
        return like(plain(self).pin_memory(*arguments), self)


def pack(pending: Pending, kind: type[Tensor]) -> RawImages:
    """Copy each image once, as it lies in memory, and into the shared buffer if there is one."""
    shape = pending.shape
    # NumPy separates channels several times faster than it interleaves them.
    is_interleaved = shape[-3] > 1 and all(image.strides[0] == 1 for image in pending.images)
    patches = tuple((image, box, tuple(values.shape)) for image, box, values in pending.patches)
    recipe = Recipe(pending.normalization, kind, shape, is_interleaved, patches)
    size = math.prod(shape)
    if patches:
        size = _patch_start(shape) + sum(patch.values.nbytes for patch in pending.patches)
    data = batch_memory((size,), torch.uint8)
    pixels = recipe.pixels(data)
    targets = pixels.numpy().reshape(-1, *shape[-3:])
    for index, image in enumerate(pending.images):
        targets[index] = image
    for target, source in zip(recipe.patches_in(data), pending.patches, strict=True):
        np.copyto(target.values.numpy(), source.values.numpy())
    raw = (data if patches else pixels).as_subclass(RawImages)
    raw.recipe = recipe
    return raw


def unpack(raw: RawImages) -> Pending:
    recipe, data = raw.recipe, plain(raw)
    images = list(recipe.pixels(data).numpy().reshape(-1, *recipe.shape[-3:]))
    return Pending(images, recipe.shape, recipe.normalization, None, tuple(recipe.patches_in(data)))


def _patch_start(shape: tuple[int, ...]) -> int:
    return -(-math.prod(shape) // 4) * 4
