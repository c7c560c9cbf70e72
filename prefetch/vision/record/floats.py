"""Torchvision's last steps, v1 and v2, which timm's transforms and the presets also end in.

They are met at the functions that compute, so subclasses, hooks and lambdas run as they are.
"""

from collections.abc import Callable
from functools import partial
from typing import Any

import numpy as np
import PIL.Image
import torch
from torch import Tensor

from prefetch.subclass import plain
from prefetch.vision.images import pixels_of
from prefetch.vision.obstacles import Kind
from prefetch.vision.record.patching import Route
from prefetch.vision.record.tensor import LazyTensor, can_stand_for, lazy, pending_of, realize
from prefetch.vision.session import note_obstacle
from prefetch.vision.tensors.normalization import Normalization, scaling, with_statistics
from prefetch.vision.tensors.pending import Pending, Pixels

Function = Callable[..., Any]

_NOT_8_BITS = "not an image of 8 bits a channel"
MODES = ("RGB", "L", "RGBA")
_OTHER_8_BIT_MODES = ("P", "LA", "CMYK", "YCbCr", "HSV")


def _to_tensor(original: Function, pic: Any) -> Any:
    pixels, scaled = pixels_to_scale(pic, prefer_planes=True), scaling(torch.get_default_dtype())
    if pixels is None or scaled is None:
        note_obstacle(Kind.HINT, f"ToTensor is given {_describe(pic)}, {_NOT_8_BITS}")
        return original(pic)
    return lazy(Pending([pixels], pixels.shape, scaled))


def _pil_to_tensor(original: Function, pic: Any) -> Any:
    if not (isinstance(pic, PIL.Image.Image) and pic.mode in MODES):
        return original(pic)
    return torch.from_numpy(_channels_first(np.array(pixels_of(pic), order="C")))


def _convert_image_dtype(original: Function, image: Any, dtype: torch.dtype = torch.float) -> Any:
    floats = _to_float(image, dtype, 255, divides=True)
    return original(image, dtype) if floats is None else floats


def _normalize(
    original: Function, tensor: Any, mean: Any, std: Any, inplace: bool = False
) -> Tensor:
    normalized = _normalized(tensor, mean, std, inplace, is_v2=False)
    return original(tensor, mean, std, inplace) if normalized is None else normalized


def _kernel(original: Function, functional: Function, input_type: type, **options: Any) -> Any:
    """Every v2 step and function looks up here what to run for its input."""
    kernel = original(functional, input_type, **options)
    ours = _KERNELS.get(functional.__name__)
    if ours is None or not (issubclass(input_type, LazyTensor) or can_stand_for(input_type)):
        return kernel
    return partial(ours, kernel)


def _to_dtype_v2(
    kernel: Function, image: Any, dtype: torch.dtype = torch.float, scale: bool = False
) -> Tensor:
    floats = _to_float(image, dtype, 255 if scale else 1, divides=False)
    return kernel(image, dtype=dtype, scale=scale) if floats is None else floats


def _normalize_v2(kernel: Function, image: Any, mean: Any, std: Any, inplace: bool = False) -> Any:
    normalized = _normalized(image, mean, std, inplace, is_v2=True)
    return kernel(image, mean=mean, std=std, inplace=inplace) if normalized is None else normalized


def _to_dtype_by_class(original: Function, self: Any, inpt: Any, params: Any) -> Any:
    if isinstance(inpt, LazyTensor) and isinstance(self.dtype, dict):  # it looks up `type(inpt)`
        inpt = realize(inpt, "to")
    return original(self, inpt, params)


def _to_float(image: Any, dtype: torch.dtype, max_value: int, *, divides: bool) -> Tensor | None:
    if isinstance(image, LazyTensor):
        return None
    scaled = scaling(dtype, max_value, divides)
    if scaled is None:
        note_obstacle(Kind.HINT, f"{dtype} is not a float type that the device can normalize to")
    elif (pending := pending_floats(image, scaled)) is None:
        note_obstacle(Kind.HINT, f"the cast to float is given {_describe(image)}, {_NOT_8_BITS}")
    else:
        return lazy(pending, Tensor if divides else type(image))  # v1 drops the class
    return None


def pending_floats(image: Any, scaled: Normalization) -> Pending | None:
    """For a uint8 tensor. It is copied, as the dataset may write to it later."""
    if not can_stand_for(type(image)):
        return None
    image = plain(image)
    is_image = image.dtype is torch.uint8 and image.ndim >= 3 and image.numel()
    if not (is_image and image.is_cpu and image.layout is torch.strided):
        return None
    pixels = image.numpy().copy(order="K")
    images = [pixels] if pixels.ndim == 3 else list(pixels.reshape(-1, *pixels.shape[-3:]))
    strides = None if pixels.flags.c_contiguous else pixels.strides
    return Pending(images, pixels.shape, scaled, strides)


def _normalized(image: Any, mean: Any, std: Any, inplace: bool, *, is_v2: bool) -> Any:
    pending = pending_of(image)
    if pending is None:
        note_obstacle(Kind.UNKNOWN, "Normalize is given floats that no known step made from 8 bits")
        return None
    if not pending.normalization.is_scaling or pending.patches:
        return None
    normalization = with_statistics(pending.normalization, mean, std)
    if normalization is None:
        note_obstacle(Kind.HINT, "Normalize does not have one mean and std a channel")
        return None
    channels, shape = normalization.channels, pending.shape
    result = pending if inplace else pending.copy()
    if channels not in (None, shape[-3]):
        if not is_v2 or inplace or shape[-3] != 1:  # v2 broadcasts gray
            return None
        result.shape = (*shape[:-3], channels, *shape[-2:])
        result.images = [np.broadcast_to(pixels, result.shape[-3:]) for pixels in result.images]
        result.strides = None
    if not result.is_editable:
        return None
    result.normalization = normalization
    kind = image._kind if is_v2 else Tensor
    return image if inplace and kind is image._kind else lazy(result, kind)


def pixels_to_scale(pic: Any, *, prefer_planes: bool = False) -> Pixels | None:
    """What `ToTensor` would scale, in a form that nobody can write to later."""
    if isinstance(pic, PIL.Image.Image):
        if pic.mode in MODES:
            pixels = pixels_of(pic, prefer_planes=prefer_planes)
        elif pic.mode in _OTHER_8_BIT_MODES or pic.mode == "1":
            pixels = np.asarray(pic.convert("L") if pic.mode == "1" else pic)
        else:
            return None
    elif type(pic) is np.ndarray and pic.dtype == np.uint8 and pic.ndim in (2, 3):
        pixels = pic.copy()
    else:
        return None
    return _channels_first(pixels) if pixels.size else None


def _channels_first(pixels: Pixels) -> Pixels:
    return pixels[None] if pixels.ndim == 2 else pixels.transpose(2, 0, 1)


def _describe(value: Any) -> str:
    if isinstance(value, PIL.Image.Image):
        return f"a PIL image of mode {value.mode}"
    if isinstance(value, Tensor | np.ndarray):
        return f"{value.dtype} values in {value.ndim} dimensions"
    return f"a {type(value).__name__}"


_KERNELS: dict[str, Function] = {"to_dtype": _to_dtype_v2, "normalize": _normalize_v2}

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"

ROUTES = (
    Route(_V1, "functional.to_tensor", _to_tensor),
    Route(_V1, "functional.pil_to_tensor", _pil_to_tensor),
    Route(_V1, "functional.convert_image_dtype", _convert_image_dtype),
    Route(_V1, "functional.normalize", _normalize),
    Route(_V2, "ToDtype.transform", _to_dtype_by_class),
    Route(_V2, "functional.pil_to_tensor", _pil_to_tensor),
    # Private names. If one goes, its row is skipped, and that step makes floats as it always did.
    Route(_V2, "functional._type_conversion.pil_to_tensor", _pil_to_tensor),
    Route(_V2, "functional._misc._get_kernel", _kernel),
    Route(_V2, "_transform._get_kernel", _kernel),
)
