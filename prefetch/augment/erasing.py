"""Random erasing: a mask over the whole batch on an accelerator, a loop on the CPU."""

import math
from collections.abc import Sequence
from dataclasses import KW_ONLY, dataclass
from functools import cached_property, reduce
from numbers import Real
from typing import Any, Literal, NamedTuple

import torch
from torch import Tensor

from prefetch.augment.base import (
    Augmentation,
    check_fits,
    check_probability,
    is_channels_last,
    is_count,
    layout_of,
    uniform,
)
from prefetch.buffers import BufferPool
from prefetch.normalize.cpu import allocate


class _Rectangles(NamedTuple):
    """One for each image, as whole numbers shaped (N, 1, 1, 1). A height of 0 erases nothing."""

    top: Tensor
    left: Tensor
    height: Tensor
    width: Tensor


@dataclass(frozen=True)
class RandomErasing(Augmentation):
    """Overwrites rectangles in each image with probability `p`.

    Args:
        p: The chance that an image is erased.
        scale: The range of a rectangle's share of the image, drawn uniformly, and then divided
            by the image's number of rectangles.
        ratio: The range of its height over its width, drawn log-uniformly. A rectangle that
            would stick out of the image keeps its area and takes the nearest ratio that fits.
        value: A number in the units of the batch, "random" for noise in every pixel, or
            "random_color" for one draw a rectangle and channel. Draws are standard normal for
            floats, and uniform for uint8.
        count: The number of rectangles in an erased image, or the (least, most) to draw it from.
        inplace: Write into the input, which on the CPU saves most of the time.
    """

    p: float = 0.5
    _: KW_ONLY
    scale: tuple[float, float] = (0.02, 0.33)
    ratio: tuple[float, float] = (0.3, 3.3)
    value: float | Literal["random", "random_color"] = 0
    count: int | tuple[int, int] = 1
    inplace: bool = False

    def __post_init__(self) -> None:
        check_probability(self.p)
        if not (_is_range(self.scale) and self.scale[1] <= 1):
            raise ValueError(f"scale must be (low, high), 0 < low <= high <= 1, got {self.scale!r}")
        if not _is_range(self.ratio):
            raise ValueError(f"ratio must be (low, high), 0 < low <= high, got {self.ratio!r}")
        if not isinstance(self.value, Real | str) or (
            isinstance(self.value, str) and self.value not in ("random", "random_color")
        ):
            raise ValueError(
                f"value must be one number or 'random' or 'random_color', got {self.value!r}"
            )
        if not (_is_range(self._counts) and all(is_count(end, 1) for end in self._counts)):
            raise ValueError(f"count must be a positive int or (least, most), got {self.count!r}")

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in vars(self).items() if name != "_outputs"}

    @property
    def _counts(self) -> tuple[int, ...]:
        return tuple(self.count) if isinstance(self.count, Sequence) else (self.count, self.count)

    @cached_property
    def _outputs(self) -> BufferPool:
        return BufferPool(limit=4)

    def _apply(self, images: Tensor) -> Tensor:
        if not isinstance(self.value, str):
            check_fits("value", self.value, images.dtype)
        layers = self._draw(images)
        # NumPy writes a slice in a fraction of torch's time, but is unknown to autograd.
        if images.device.type == "cpu" and not images.requires_grad:
            return self._write_rectangles(images if self.inplace else self._copy(images), layers)
        result = self._select_by_mask(images, layers)
        return images.copy_(result) if self.inplace else result

    def _draw(self, images: Tensor) -> list[_Rectangles]:
        """Each image's first rectangle, each image's second, and so on."""
        (rows, columns), (least, most) = images.shape[2:], self._counts
        counts = uniform(images, least, most + 1).floor_() if least < most else least
        layers = []
        for layer in range(most):
            area = uniform(images, *(share * rows * columns for share in self.scale))
            if most > 1:
                area /= counts
            ratio = uniform(images, *map(math.log, self.ratio)).exp_()
            height = (area * ratio).sqrt_().maximum(area / columns).clamp_(1, rows)
            width = (area / height).clamp_(1, columns).round_()
            if not layer:
                is_erased = uniform(images) < self.p
            height = height.round_() * (
                is_erased if layer < least else is_erased & (counts > layer)
            )
            top = (uniform(images) * (rows + 1 - height)).floor_()
            left = (uniform(images) * (columns + 1 - width)).floor_()
            layers.append(_Rectangles(top, left, height, width))
        return layers

    def _select_by_mask(self, images: Tensor, layers: list[_Rectangles]) -> Tensor:
        rows, columns = images.shape[2:]
        masks = [_span(r.top, r.height, rows).mT & _span(r.left, r.width, columns) for r in layers]
        if self.value == "random_color":
            for mask in masks:
                images = torch.where(mask, _noise(images, *images.shape[:2], 1, 1), images)
            return images
        if self.value != "random":
            paint = images.new_full((), float(self.value))
        elif is_channels_last(images):
            paint = _noise(images, *images.movedim(1, 3).shape).movedim(3, 1)
        else:
            paint = _noise(images, *images.shape)
        return torch.where(reduce(torch.logical_or, masks), paint, images)

    def _write_rectangles(self, images: Tensor, layers: list[_Rectangles]) -> Tensor:
        pixels, channels = _bits(images), images.shape[1]
        is_interleaved = is_channels_last(images)
        for layer in layers:
            boxes = torch.cat(layer, 1).flatten(1).int().tolist()
            regions = [
                pixels[index, :, top : top + height, left : left + width]
                for index, (top, left, height, width) in enumerate(boxes)
                if height
            ]
            if self.value == "random":
                noise = _bits(_noise(images, sum(region.size for region in regions)))
                for region in regions:
                    region = region.transpose(1, 2, 0) if is_interleaved else region
                    region[...] = noise[: region.size].reshape(region.shape)
                    noise = noise[region.size :]
            elif self.value == "random_color":
                colors = _bits(_noise(images, len(regions), channels, 1, 1))
                for region, color in zip(regions, colors, strict=True):
                    region[...] = color
            else:
                value = _bits(images.new_full((1,), float(self.value)))[0]
                for region in regions:
                    region.fill(value)
        torch.autograd.graph.increment_version(images)  # as a write by torch would
        return images

    def _copy(self, images: Tensor) -> Tensor:
        strides = torch.empty_like(images, device="meta", memory_format=layout_of(images)).stride()
        return allocate(self._outputs, images.shape, strides, images.dtype).copy_(images)


def _noise(images: Tensor, *shape: int) -> Tensor:
    noise = images.new_empty(shape)
    return noise.normal_() if noise.is_floating_point() else noise.random_(256)


def _bits(tensor: Tensor) -> Any:
    """A NumPy view of the same memory. NumPy has no bfloat16."""
    return (tensor.view(torch.int16) if tensor.dtype == torch.bfloat16 else tensor).numpy()


def _span(start: Tensor, length: Tensor, size: int) -> Tensor:
    """For each image, a mask of `size` that is true for `length` from `start`."""
    position = torch.arange(size, device=start.device)
    return (position >= start) & (position < start + length)


def _is_range(pair: object) -> bool:
    return (
        isinstance(pair, Sequence)
        and len(pair) == 2
        and all(isinstance(end, Real) for end in pair)
        and 0 < pair[0] <= pair[1] < math.inf
    )
