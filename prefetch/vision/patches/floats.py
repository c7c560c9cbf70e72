"""Where lazy tensors come from: torchvision's casts to float, and its `normalize`.

The patches are on the functions that compute, so subclasses, hooks and lambdas run as they are.
"""

from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from prefetch.subclass import plain
from prefetch.vision.floats.obstacles import Kind
from prefetch.vision.floats.operations import pointwise
from prefetch.vision.floats.table import PLANAR, Floats, Frame, derive, frames_of, levels
from prefetch.vision.floats.tensor import can_stand_for, floats_of, lazy, note
from prefetch.vision.patching import Function, Route
from prefetch.vision.plan.image import later_pixels_of, pixels_of
from prefetch.vision.plan.runner import interleaved_copy

MODES = ("RGB", "L", "RGBA")
_MODES_OF_8_BITS = (*MODES, "P", "LA", "CMYK", "YCbCr", "HSV")
_NOT_8_BITS = "not an image of 8 bits a channel"


def _to_tensor(original: Function, pic: Any) -> Any:
    pixels: Any = None
    if isinstance(pic, PIL.Image.Image):
        if pic.mode in _MODES_OF_8_BITS or pic.mode == "1":
            pixels = later_pixels_of(pic.convert("L") if pic.mode == "1" else pic)
    elif type(pic) is np.ndarray and pic.dtype == np.uint8 and pic.ndim in (2, 3):
        if min(pic.strides) < 0:  # Torch refuses most such arrays, with an error of its own.
            return original(pic)
        pixels = np.atleast_3d(pic).copy().transpose(2, 0, 1)  # The dataset may refill its array.
    if pixels is not None and pixels.size:
        scaled = derive(levels(len(pixels)), original, None, lambda x: original(channels_last(x)))
        if scaled is not None:
            return lazy(Floats([Frame(pixels, scaled.table)]))
    note(Kind.HINT, f"ToTensor is given {_describe(pic)}, {_NOT_8_BITS}")
    return original(pic)


def channels_last(image: Tensor) -> np.ndarray:
    return image.permute(1, 2, 0).contiguous().numpy()


def _pil_to_tensor(original: Function, pic: Any) -> Any:
    """Copy an image's pixels into a tensor. A lazy image skips the copy into Pillow's memory."""
    if not (isinstance(pic, PIL.Image.Image) and pic.mode in MODES and pic.width and pic.height):
        return original(pic)
    return torch.from_numpy(interleaved_copy(pixels_of(pic)))


def from_uint8(image: Any, name: Any, constants: Any, function: Function) -> Tensor | None:
    """`function(image)` as a lazy tensor, if it makes floats of a uint8 one. See `derive`."""
    if not can_stand_for(type(image)) or image.dtype is not torch.uint8:
        return None
    kind, image = type(image), plain(image)
    if not (image.ndim >= 3 and image.numel() and image.is_cpu and image.layout is torch.strided):
        return None
    table = levels(image.shape[-3])
    derived = derive(table, (name, kind), constants, lambda x: function(x.as_subclass(kind)))
    if derived is None or derived.table.channels != table.channels:
        return None
    copy = image.clone()  # The dataset may write to its own. The floats would get these strides.
    order: tuple[int, ...] = PLANAR
    if not copy.is_contiguous():
        outer = copy.ndim - 3
        order = tuple(sorted(PLANAR, key=lambda dim: -copy.stride(outer + dim)))
        if not copy.permute(*range(outer), *(outer + dim for dim in order)).is_contiguous():
            return None
    frames = frames_of(copy.numpy(), [derived.table])
    return lazy(Floats(frames, tuple(image.shape[:-3]), order), derived.kind)


def _cast(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    floats = from_uint8(image, original, (args, kwargs), lambda x: original(x, *args, **kwargs))
    if floats is not None:
        return floats
    if floats_of(image) is None:
        dtype = kwargs.get("dtype", args[0] if args else torch.float32)
        given = f"the cast to float is given {_describe(image)}, {_NOT_8_BITS}"
        is_float = getattr(dtype, "is_floating_point", False)
        note(Kind.HINT, given if is_float else f"{dtype} is not a float type")
    return original(image, *args, **kwargs)


def _normalize(original: Function, tensor: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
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


def _normalize_v2(original: Function, image: Any, *args: Any, **kwargs: Any) -> Any:
    """As `_normalize`, for v2, whose first argument has another name."""
    return _normalize(original, image, *args, **kwargs)


def _describe(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        return f"a PIL image of mode {value.mode}"
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} values in {value.ndim} dimensions"
    return f"a {type(value).__name__}"


_V1, _V2 = "torchvision.transforms.functional", "torchvision.transforms.v2.functional"

ROUTES = (
    Route(_V1, "to_tensor", _to_tensor),
    Route(_V1, "pil_to_tensor", _pil_to_tensor),
    Route(_V1, "convert_image_dtype", _cast),
    Route(_V1, "normalize", _normalize),
    Route(_V2, "to_dtype_image", _cast),
    Route(_V2, "normalize_image", _normalize_v2),
)
