"""Where the channels of the input and the output lie in memory."""

import functools
import math
from collections.abc import Callable, Sequence
from typing import NamedTuple

import torch
from torch import Tensor

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}
ALIGNMENT = 16  # bytes, of the addresses that a replay takes
Relaunch = Callable[[int, int, int], None]  # takes a stream's handle and two addresses


class Blocks(NamedTuple):
    """Dense input and output, each either planar (RRR GGG BBB) or interleaved (RGB RGB RGB)."""

    images: int
    channels: int
    pixels: int
    source_interleaved: bool
    target_interleaved: bool

    def views(self, source: Tensor, target: Tensor) -> tuple[Tensor, Tensor]:
        """Both tensors, with the shape (images, channels, pixels)."""
        shape, size = self[:3], self.channels * self.pixels
        strides = {True: (size, 1, self.channels), False: (size, self.pixels, 1)}
        return (
            source.as_strided(shape, strides[self.source_interleaved]),
            target.as_strided(shape, strides[self.target_interleaved]),
        )


class Layout(NamedTuple):
    strides: tuple[int, ...]  # of the output
    broadcast: tuple[int, ...]
    blocks: Blocks | None  # None for unusual strides


@functools.lru_cache(maxsize=256)
def plan_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], channel_dim: int | None, channels_last: bool
) -> Layout:
    """Lay out a non-empty output. `channel_dim` counts from 0, or is None if all are alike."""
    channels_last = channels_last and len(shape) in CHANNELS_LAST
    target = _dense_strides(shape, innermost=1 if channels_last else None)
    broadcast = broadcast_shape(shape, channel_dim)
    return Layout(target, broadcast, _blocks(shape, strides, target, channel_dim))


def broadcast_shape(shape: Sequence[int], channel_dim: int | None) -> tuple[int, ...]:
    """The shape that lines a number for each channel up with the channels."""
    return tuple(size if dim == channel_dim else 1 for dim, size in enumerate(shape))


def _blocks(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int], dim: int | None
) -> Blocks | None:
    def same(one: Sequence[int], other: Sequence[int]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(shape, one, other, strict=True))

    if same(source, target):  # What lies beyond the channels in memory counts as images.
        count = math.prod(shape)
        if dim is None or shape[dim] == 1:
            return Blocks(1, 1, count, False, False)
        if target[dim] == 1:
            return Blocks(1, shape[dim], count // shape[dim], True, True)
        return Blocks(count // (shape[dim] * target[dim]), shape[dim], target[dim], False, False)
    if dim is None or shape[dim] == 1:
        dim = min(1, len(shape) - 1)  # only the layout changes, and channels-last moves this one
    planar, interleaved = _dense_strides(shape), _dense_strides(shape, innermost=dim)
    if not all(same(each, planar) or same(each, interleaved) for each in (source, target)):
        return None
    images, pixels = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    return Blocks(images, shape[dim], pixels, same(source, interleaved), same(target, interleaved))


def _dense_strides(shape: Sequence[int], innermost: int | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (dim != innermost, -dim)):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)
