"""What the colour and blur kernels share: contiguous planes, and vectors of their values."""

from typing import Any

import numpy as np

from prefetch.compiled.loops import inline, intrinsic, scratch
from prefetch.compiled.vectors import call, cast, emitting, load, store
from prefetch.vision import kernels
from prefetch.vision.plan import Pixels

LANES = 32  # A loop's last vector overlaps the one before it, so a plane must fill one.


def contiguous(pixels: Pixels) -> Pixels:
    """The pixels themselves, or else a copy in slot 0 of the thread's scratch memory."""
    if pixels.flags.c_contiguous:
        return pixels
    result = scratch(pixels.shape)
    copy_into(pixels, result)
    return result


def copy_into(source: Pixels, target: Pixels) -> None:
    if isinstance(copy := kernels.find("copy"), str):
        target[...] = source
    else:
        copy(source, target)


@inline
def load_colours(planes: Any, at: int) -> Any:
    return load(planes, (0, at), LANES), load(planes, (1, at), LANES), load(planes, (2, at), LANES)


@inline
def store_colours(planes: Any, at: int, red: Any, green: Any, blue: Any) -> None:
    store(planes, (0, at), red)
    store(planes, (1, at), green)
    store(planes, (2, at), blue)


@inline
def floats(values: Any) -> Any:
    return cast(values, np.float32)


@inline
def truncate(values: Any) -> Any:
    """Floats from 0 to below 256, as bytes."""
    return cast(cast(values, np.int32), np.uint8)


@intrinsic
def fma(typing: Any, left: Any, right: Any, addend: Any) -> Any:
    """`left * right + addend` for three vectors of float32, rounded once."""

    def emit(context: Any, builder: Any, *values: Any) -> Any:
        return call(builder, f"llvm.fma.v{left.lanes}f32", values[0].type, *values)

    return emitting(left, (left, right, addend), emit)
