"""The contents of a lazy tensor: uint8 pixels, and what would make floats of them."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor

from prefetch.vision.tensors.normalization import Normalization

Pixels = np.ndarray[Any, np.dtype[np.uint8]]
Box = tuple[slice, ...]


class Patch(NamedTuple):
    """Floats that were written over a box of one normalized image, as random erasing does."""

    image: int
    box: Box
    values: Tensor


@dataclass(slots=True, eq=False)
class Pending:
    """One image or a stack of them. Tensors that would share memory share this object.

    Attributes:
        images: Of shape (C, H, W), with any strides. Nobody writes to them.
        strides: Those of the floats, or None if contiguous. `randn_like` draws in their order.
        values: The floats, once something has needed them. From then on they alone count.
        base: The stack and the index that this is a view of.
    """

    images: list[Pixels]
    shape: tuple[int, ...]
    normalization: Normalization
    strides: tuple[int, ...] | None = None
    patches: tuple[Patch, ...] = ()
    values: Tensor | None = None
    base: "tuple[Pending, int] | None" = None
    has_views: bool = False

    @property
    def is_lazy(self) -> bool:
        return self.values is None and (self.base is None or self.base[0].is_lazy)

    @property
    def is_editable(self) -> bool:
        """Whether an edit in place can stay lazy: no view has to see it."""
        return self.values is None and self.base is None and not self.has_views

    def copy(self) -> "Pending":
        return Pending(self.images, self.shape, self.normalization, self.strides, self.patches)

    def view(self, index: int) -> "Pending":
        """One entry of a stack."""
        self.has_views = True
        count = len(self.images) // self.shape[0]
        start, stop = index * count, (index + 1) * count
        patches = [
            p._replace(image=p.image - start) for p in self.patches if start <= p.image < stop
        ]
        images, shape = self.images[start:stop], self.shape[1:]
        strides, base = self.strides and self.strides[1:], (self, index)
        return Pending(images, shape, self.normalization, strides, tuple(patches), base=base)

    def erase(self, index: Any, value: Any) -> bool:
        """Record `image[index] = value` if that fills a box of one image. Returns whether."""
        is_one_image = len(self.shape) == 3 and self.normalization.dtype is torch.float32
        box = _box(index, self.shape) if is_one_image and self.is_editable else None
        if box is None:
            return False
        if type(value) in (int, float):
            value = torch.tensor(value, dtype=torch.float32, device="cpu")
        if type(value) is not Tensor or not value.is_cpu or value.requires_grad or value.ndim > 3:
            return False
        sizes = zip(reversed(value.shape), reversed(box), strict=False)
        if any(size not in (1, part.stop - part.start) for size, part in sizes):
            return False
        self.patches += (Patch(0, box, value.to(torch.float32, copy=True)),)
        return True

    def compute(self) -> Tensor:
        if self.values is None:
            base = self.base
            self.values = self._floats() if base is None else base[0].compute()[base[1]]
            self.images, self.patches = [], ()
        return self.values

    def _floats(self) -> Tensor:
        if self.strides is None:
            pixels = np.empty(self.shape, np.uint8)
        else:
            empty = torch.empty_strided(self.shape, self.strides, dtype=torch.uint8, device="cpu")
            pixels = empty.numpy()
        for position, source in enumerate(self.images):
            image_at(pixels, position)[...] = source
        values = self.normalization.apply(torch.from_numpy(pixels))
        for image, box, patch in self.patches:
            image_at(values, image)[box] = patch
        return values


def _box(index: Any, shape: tuple[int, ...]) -> Box | None:
    """None unless `index` is three plain slices that select something."""
    if type(index) is not tuple or len(index) != 3:
        return None
    parts = (slice(None), *index[1:]) if index[0] is Ellipsis else index
    if any(type(part) is not slice or part.step is not None for part in parts):
        return None
    box = tuple(slice(*part.indices(size)[:2]) for part, size in zip(parts, shape, strict=True))
    return box if all(part.start < part.stop for part in box) else None


def stack(parts: Sequence[Pending]) -> Pending:
    """Of parts that are lazy, and agree in shape and normalization."""
    images: list[Pixels] = []
    patches: list[Patch] = []
    for part in parts:
        if part.patches:
            patches += (patch._replace(image=len(images) + patch.image) for patch in part.patches)
        images += part.images
    first = parts[0]
    return Pending(images, (len(parts), *first.shape), first.normalization, None, tuple(patches))


def interleaved(shape: tuple[int, ...]) -> tuple[int, ...] | None:
    """The strides of a (C, H, W) tensor that is a permuted HWC array."""
    channels, _, width = shape
    return None if channels == 1 else (1, width * channels, channels)


def image_at(values: Any, position: int) -> Any:
    """A view of one (C, H, W) image, counting through all the dimensions before those."""
    if values.ndim < 5:
        return values if values.ndim == 3 else values[position]
    return values[tuple(map(int, np.unravel_index(position, values.shape[:-3])))]
