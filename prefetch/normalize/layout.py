"""Where the channels of the input and the output lie in memory."""

import functools
import math
from collections.abc import Sequence
from typing import NamedTuple

import torch

CHANNELS_LAST = {4: torch.channels_last, 5: torch.channels_last_3d}


class Blocks(NamedTuple):
    """Dense input and output, each either planar (RRR GGG BBB) or interleaved (RGB RGB RGB)."""

    images: int
    channels: int
    pixels: int
    source_interleaved: bool
    target_interleaved: bool


class Layout(NamedTuple):
    memory_format: torch.memory_format  # of the output
    strides: tuple[int, ...]  # of the output
    broadcast: tuple[int, ...]  # the shape that lines the constants up with the channels
    blocks: Blocks | None  # None for unusual strides


@functools.lru_cache(maxsize=256)
def plan_layout(
    shape: tuple[int, ...], strides: tuple[int, ...], channel_dim: int | None, channels_last: bool
) -> Layout:
    """Choose the output's layout. `channel_dim` counts from 0, or is None if all are alike."""
    channels_last = channels_last and len(shape) in CHANNELS_LAST
    memory_format = CHANNELS_LAST[len(shape)] if channels_last else torch.contiguous_format
    target = _dense_strides(shape, innermost=1 if channels_last else None)
    broadcast = tuple(size if dim == channel_dim else 1 for dim, size in enumerate(shape))
    return Layout(memory_format, target, broadcast, _blocks(shape, strides, target, channel_dim))


def _blocks(
    shape: Sequence[int], source: Sequence[int], target: Sequence[int], dim: int | None
) -> Blocks | None:
    def same(one: Sequence[int], other: Sequence[int]) -> bool:
        return all(size == 1 or a == b for size, a, b in zip(shape, one, other, strict=True))

    if dim is None or shape[dim] == 1:
        if same(source, target):
            return Blocks(1, 1, math.prod(shape), False, False)
        dim = min(1, len(shape) - 1)  # only the layout changes, and channels-last moves this one
    planar, interleaved = _dense_strides(shape), _dense_strides(shape, innermost=dim)
    if not all(same(each, planar) or same(each, interleaved) for each in (source, target)):
        return None
    images, pixels = math.prod(shape[:dim]), math.prod(shape[dim + 1 :])
    interleaving = same(source, interleaved), same(target, interleaved)
    if all(interleaving):
        images, pixels = 1, images * pixels
    return Blocks(images, shape[dim], pixels, *interleaving)


def _dense_strides(shape: Sequence[int], innermost: int | None = None) -> tuple[int, ...]:
    strides, step = [0] * len(shape), 1
    for dim in sorted(range(len(shape)), key=lambda dim: (dim != innermost, -dim)):
        strides[dim] = step
        step *= shape[dim]
    return tuple(strides)
