"""Where lazy tensors come from: torchvision's casts to float, and its `normalize`.

The patches are on the functions that compute, so subclasses, hooks and lambdas run as they are.
"""

import sys
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from prefetch.subclass import plain
from prefetch.vision.context import active
from prefetch.vision.floats.obstacles import Kind
from prefetch.vision.floats.operations import kind_of_result, pointwise
from prefetch.vision.floats.table import (
    INTERLEAVED,
    PLANAR,
    Floats,
    Frame,
    derive_table,
    frames_of,
    levels,
)
from prefetch.vision.floats.tensor import can_stand_for, floats_of, lazy, note, realize
from prefetch.vision.patching import Function
from prefetch.vision.plan import Plan
from prefetch.vision.plan.image import later_pixels_of, plan_of
from prefetch.vision.plan.jobs import PlannedPixels, queued
from prefetch.vision.report import NORMALIZED

_MODES_OF_8_BITS = ("RGB", "L", "RGBA", "P", "LA", "CMYK", "YCbCr", "HSV")
_NOT_8_BITS = "not an image of 8 bits a channel"


def to_tensor(original: Function, pic: Any) -> Any:
    pixels: Any = None
    if isinstance(pic, PIL.Image.Image):
        if pic.mode in _MODES_OF_8_BITS or pic.mode == "1":
            pixels = later_pixels_of(pic.convert("L") if pic.mode == "1" else pic)
    elif type(pic) is np.ndarray and pic.dtype == np.uint8 and pic.ndim in (2, 3):
        if min(pic.strides) < 0:  # Torch refuses most such arrays, with an error of its own.
            return original(pic)
        pixels = np.atleast_3d(pic).copy().transpose(2, 0, 1)  # The dataset may refill its array.
    if pixels is not None and 0 not in pixels.shape:
        scaled = derive_table(
            levels(pixels.shape[0]), original, None, lambda x: original(channels_last(x))
        )
        if scaled is not None:
            return lazy(Floats([Frame(pixels, scaled.table)]))
    note(Kind.HINT, f"ToTensor is given {_describe(pic)}, {_NOT_8_BITS}")
    return original(pic)


def channels_last(image: Tensor) -> np.ndarray:
    return image.permute(1, 2, 0).contiguous().numpy()


def pil_to_tensor(original: Function, pic: Any) -> Any:
    return original(pic) if (plan := plan_of(pic)) is None else lazy_uint8(plan)


def to_image(original: Function, inpt: Any) -> Any:
    if (plan := plan_of(inpt)) is None:
        return original(inpt)
    return lazy_uint8(plan, kind=sys.modules["torchvision.tv_tensors"].Image)


def lazy_uint8(plan: Plan, order: tuple[int, ...] = INTERLEAVED, kind: type = Tensor) -> Tensor:
    channels = len(plan.mode)
    frame = Frame(PlannedPixels(plan), levels(channels))
    return lazy(Floats([frame], (), order if channels > 1 else PLANAR), kind)


def from_uint8(image: Any, name: object, constants: object, function: Function) -> Tensor | None:
    """`function(image)` as a lazy tensor, if it makes floats of a uint8 one. See `derive_table`."""
    floats = floats_of(image, or_uint8=True)
    kind = type(image) if floats is None else image._kind
    if not can_stand_for(kind) or image.dtype is not torch.uint8:
        return None
    if floats is None and not _holds_images(image := plain(realize(image, "to"))):
        return None
    table, name = levels(image.shape[-3]), (name, kind, kind_of_result(kind))
    derived = derive_table(table, name, constants, lambda x: function(x.as_subclass(kind)))
    if derived is None or derived.table.channels != table.channels:
        return None
    if floats is not None:
        frames = [Frame(queued(frame.pixels), derived.table) for frame in floats.frames]
        return lazy(floats._replace(frames=frames), derived.kind)
    copy = image.clone()  # The dataset may write to its own. The floats would get these strides.
    order: tuple[int, ...] = PLANAR
    if not copy.is_contiguous():
        outer = copy.ndim - 3
        order = tuple(sorted(PLANAR, key=lambda dim: -copy.stride(outer + dim)))
        if not copy.permute(*range(outer), *(outer + dim for dim in order)).is_contiguous():
            return None
    frames = frames_of(copy.numpy(), [derived.table])
    return lazy(Floats(frames, tuple(image.shape[:-3]), order), derived.kind)


def _holds_images(tensor: Tensor) -> bool:
    is_dense = tensor.is_cpu and tensor.layout is torch.strided
    return is_dense and tensor.ndim >= 3 and tensor.numel() > 0


def to_dtype(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    floats = from_uint8(image, original, (args, kwargs), lambda x: original(x, *args, **kwargs))
    if floats is not None:
        return floats
    if floats_of(image) is None:
        dtype = kwargs.get("dtype", args[0] if args else torch.float32)
        given = f"the cast to float is given {_describe(image)}, {_NOT_8_BITS}"
        is_float = getattr(dtype, "is_floating_point", False)
        note(Kind.HINT, given if is_float else f"{dtype} is not a float type")
    return original(image, *args, **kwargs)


def normalize(original: Function, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    active.report.counts[NORMALIZED] += 1
    if (floats := floats_of(tensor)) is None:
        note(Kind.UNKNOWN, "Normalize is given floats that no known step made from 8 bits")
    elif tensor._kind is Tensor:
        result = pointwise(
            tensor,
            floats,
            original,
            (mean, std, inplace),
            lambda values: original(values, mean, std, inplace),
            in_place=inplace,
        )
        if result is not NotImplemented:
            return result
    return original(tensor, mean, std, inplace)


def normalize_v2(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    """As `normalize`, for v2, whose first argument has another name."""
    return normalize(original, image, *args, **kwargs)


def _describe(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        return f"a PIL image of mode {value.mode}"
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} values in {value.ndim} dimensions"
    return f"a {type(value).__name__}"
