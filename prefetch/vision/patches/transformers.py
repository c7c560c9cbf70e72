"""Hugging Face's image processors, in both back ends: their input, rescaling and normalizing."""

import functools
import sys
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from prefetch.vision.context import count, timed, unpatched
from prefetch.vision.floats.table import PLANAR, Floats, Frame, derive_table, levels
from prefetch.vision.floats.tensor import lazy
from prefetch.vision.kernels.probing import probe_pixels
from prefetch.vision.patches.floats import from_uint8, lazy_uint8
from prefetch.vision.patching import Function
from prefetch.vision.plan import ToRGB, reference
from prefetch.vision.plan.image import plan_of
from prefetch.vision.report import NORMALIZED

BACKENDS = "transformers.image_processing_backends"
_SETTINGS = ("do_rescale", "rescale_factor", "do_normalize", "image_mean", "image_std")


def preprocess(original: Function, self: Any, *args: Any, **kwargs: Any) -> Any:
    with timed(type(self).__name__):
        return original(self, *args, **kwargs)


def process_image(original: Function, self: Any, image: Any, *args: Any, **options: Any) -> Any:
    """Make a lazy image a lazy uint8 tensor, so that its resize and crop are recorded."""
    is_usual = not args and options.get("device") is None and "convert_to_rgb" not in vars(self)
    if is_usual and (plan := plan_of(image)) is not None:
        given = options.get("do_convert_rgb"), options.get("input_data_format")
        kind: Any = type(self)
        if channels := _channels_after(original, kind, len(plan.mode), *given):
            return lazy_uint8(plan if channels == len(plan.mode) else plan.then(ToRGB()), PLANAR)
    return original(self, image, *args, **options)


@functools.cache
def _channels_after(original: Function, kind: Any, channels: int, *options: Any) -> int | None:
    """Those of the tensor for such an image. None unless it is just its pixels, contiguous."""
    pixels = probe_pixels(channels)
    with unpatched(), suppress(AttributeError):  # It needs a processor's own settings.
        result = original(object.__new__(kind), reference.to_image(pixels), *options)
        is_plain = type(result) is Tensor and result.dtype is torch.uint8 and result.is_contiguous()
        if is_plain and result.shape[1:] == pixels.shape[1:] and (result.numpy() == pixels).all():
            return len(result) if len(result) in (channels, 3) else None
    return None


def _is_stock(processor: Any, module: str, backend: str) -> bool:
    """Whether `rescale` and `normalize` are the library's. A model's own may not be pointwise."""
    base = getattr(sys.modules[module], backend)
    methods = {name: getattr(processor, name) for name in ("rescale", "normalize")}
    return all(getattr(m, "__func__", None) is getattr(base, name) for name, m in methods.items())


def with_torchvision(
    module: str, backend: str, original: Function, self: Any, images: Any, *args: Any, **kwargs: Any
) -> Any:
    def function(pixels: Tensor) -> Any:
        return original(self, pixels, *args, **kwargs)

    _count_normalized(kwargs.get("do_normalize", args[2] if len(args) > 2 else None))
    is_stock = _is_stock(self, module, backend)
    floats = (
        from_uint8(images, (original, type(self)), (args, kwargs), function) if is_stock else None
    )
    return function(images) if floats is None else floats


def with_pillow(original: Function, self: Any, images: Any, *args: Any, **options: Any) -> Any:
    """Make `pixel_values` lazy. Only a tensor can be, so this needs `return_tensors="pt"`."""

    def function(pixels: Tensor) -> Any:
        only_floats = options | {"do_resize": False, "do_center_crop": False}
        return original(self, [pixels.numpy()], **only_floats)["pixel_values"][0]

    _count_normalized(options.get("do_normalize"))
    is_usual = not args and options.get("return_tensors") == "pt" and not options.get("do_pad")
    is_stock = _is_stock(self, BACKENDS, "PilBackend")
    if is_usual and is_stock and len(forms := {*map(_form, images)}) == 1:
        channels, settings = forms.pop(), [options.get(name) for name in _SETTINGS]
        name = original, type(self)
        if channels and (derived := derive_table(levels(channels), name, settings, function)):
            as_uint8 = options | {"do_rescale": False, "do_normalize": False}
            features = original(self, images, **as_uint8 | {"return_tensors": None})
            arrays = features["pixel_values"]
            if {*map(_form, arrays)} == {channels} and len({a.shape for a in arrays}) == 1:
                frames = [Frame(array.copy("K"), derived.table) for array in arrays]
                features["pixel_values"] = lazy(Floats(frames, (len(frames),)))
                return features
    return original(self, images, *args, **options)


def _count_normalized(do_normalize: object) -> None:
    if do_normalize:
        count(NORMALIZED)


def _form(image: Any) -> int | None:
    """The number of channels of a uint8 image."""
    is_image = type(image) is np.ndarray and image.dtype == np.uint8 and image.ndim == 3
    return len(image) if is_image and image.size else None
