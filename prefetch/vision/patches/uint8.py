"""Torchvision's colour jitter and blur on uint8 tensors, which kernels compute at once.

The jitter has torchvision's bits. The blur is within 1 level, so "exact" leaves it alone.
"""

import functools
import sys
from collections.abc import Callable
from typing import Any, NamedTuple, cast

import numpy as np
import torch
from torch import Tensor

from prefetch.vision import kernels, plan
from prefetch.vision.context import current, note_off, note_on, timed, unpatched
from prefetch.vision.floats.tensor import LazyTensor, floats_of, realize
from prefetch.vision.kernels import blur, colour
from prefetch.vision.kernels.colour import TORCH_V2
from prefetch.vision.kernels.planes import contiguous
from prefetch.vision.kernels.probing import probe_pixels
from prefetch.vision.patching import Function
from prefetch.vision.plan import Pixels
from prefetch.vision.plan.runner import interleaved_copy

_UNUSUAL = "its arguments are unusual"
# Few colours show how the hue or the gray level is rounded. The first ten here show it for the
# probe's turn of the hue, and the others for gray.
_DELICATE = np.frombuffer(
    bytes.fromhex(
        "bc9efa a67bd5 c63514 6dfb37 3b137b 4eb0f2 90a69b afd777 0fc5c9 b0e107 "
        "8cec17 beafce aa3daa 6e6f1a fa85ba fa3723"
    ),
    np.uint8,
).reshape(-1, 3)


class Step(NamedTuple):
    """One of torchvision's functions of an image.

    Attributes:
        kind: An operation whose kernel is compiled together with what `compute` needs.
        compute: `compute(pixels, rounding, *arguments)` returns new pixels. For arguments that
            are wrong or unusual it returns None, and torchvision gets the call.
        examples: Arguments for the probe.
    """

    name: str
    kind: type
    compute: Callable[..., Pixels | None]
    examples: tuple[tuple[Any, ...], ...]
    tolerance: int = 0


def _is_factor(value: Any) -> bool:
    """Whether a kernel takes this factor. It takes no int, by which v2 would multiply in uint8."""
    return isinstance(value, float) and value >= 0


def _brightness(pixels: Pixels, rounding: int, factor: Any) -> Pixels | None:
    return colour.blend_level(pixels, 0, factor, rounding) if _is_factor(factor) else None


def _contrast(pixels: Pixels, rounding: int, factor: Any) -> Pixels | None:
    if not _is_factor(factor):
        return None
    pixels = contiguous(pixels)
    gray = colour.gray_levels(pixels, rounding).astype(np.float32)
    mean = torch.from_numpy(gray).mean((0, 1, 2)).item()  # The order of its sum is torch's own.
    return colour.blend_level(pixels, mean, factor, rounding)


def _saturation(pixels: Pixels, rounding: int, factor: Any) -> Pixels | None:
    return colour.saturate(pixels, factor, rounding) if _is_factor(factor) else None


def _hue(pixels: Pixels, rounding: int, turn: Any) -> Pixels | None:
    is_usual = isinstance(turn, float) and -0.5 <= turn <= 0.5
    return colour.turn_hue(pixels, turn, rounding) if is_usual else None


def _blur(pixels: Pixels, rounding: int, kernel_size: Any, sigma: Any) -> Pixels | None:
    for pair, kind in (kernel_size, int), (sigma, float):
        if not isinstance(pair, list | tuple) or [*map(type, pair)] != [kind, kind]:
            return None
    return blur.torch_blur(pixels, plan.TorchBlur(kernel_size, sigma))


def handle(step: Step, rounding: int, original: Function, *args: Any, **kwargs: Any) -> Any:
    code = original.__code__
    later = code.co_varnames[len(args) : code.co_argcount]
    values = (*args, *map(kwargs.get, later))
    if kwargs.keys() == set(later) and len(values) == 1 + len(step.examples[0]):
        result = _by_kernel(step, rounding, original, *values)
        if not isinstance(result, str):
            note_on("kernels")
            return result
        note_off("kernels", result)
    return original(*args, **kwargs)


def _by_kernel(
    step: Step, rounding: int, original: Function, image: Any, *arguments: Any
) -> Tensor | str:
    """The result, or the reason to leave it to torchvision."""
    if floats_of(image) is None and isinstance(image, LazyTensor):  # of uint8
        image = realize(image, step.name)
    if (pixels := _pixels_of(image)) is None:
        return f"torchvision's {step.name} got a tensor that is not one uint8 image"
    if step.tolerance and current().fidelity == "exact":
        return f'the kernel for torchvision\'s {step.name} needs fidelity="close"'
    if isinstance(kernel := kernels.find(step.kind), str):
        return kernel
    if (layout := _layout(pixels)) is None or not _has_usual_arithmetic():
        return _UNUSUAL
    with timed(step.name):
        if (result := step.compute(pixels, rounding, *arguments)) is None:
            return _UNUSUAL
        if (wanted := _probe(step, rounding, original, len(pixels), layout)) is None:
            return f"the kernel's result differs from torchvision's {original.__name__}"
        return torch.from_numpy(_arranged(result, wanted))


def _pixels_of(image: Any) -> Pixels | None:
    if type(image) is getattr(sys.modules.get("torchvision.tv_tensors"), "Image", None):
        image = image[...]  # a plain tensor, unless results are set to keep their class
    if type(image) is not Tensor or image.dtype is not torch.uint8 or image.ndim != 3:
        return None
    try:
        return image.numpy() if len(image) in (1, 3) else None
    except (RuntimeError, TypeError):  # It is on another device, sparse, or inside `vmap`.
        return None


def _has_usual_arithmetic() -> bool:
    is_float32 = torch.get_default_dtype() is torch.float32 and not torch.is_autocast_enabled("cpu")
    return is_float32 and not torch.jit.is_tracing()


def _layout(pixels: Pixels) -> str | None:
    """The order of the values in memory, which decides that of torchvision's result."""
    (channels, height, width), (plane, row, column) = pixels.shape, pixels.strides
    if min(height, width) < 2 or row < width * column:
        return None
    if plane == 1:
        return "interleaved" if column == channels else None
    if column == 1 and plane == 0 and channels == 3:
        return "broadcast"
    return "planar" if column == 1 and plane >= height * row else None


def _arranged(pixels: Pixels, layout: str) -> Pixels:
    """Contiguous pixels in this layout."""
    return pixels if layout == "planar" else interleaved_copy(pixels)


@functools.cache
def _probe(step: Step, rounding: int, original: Function, channels: int, layout: str) -> str | None:
    """The layout of the original's result for this kind of input, or None if the values differ."""
    if rounding == TORCH_V2 and step.compute in (_contrast, _saturation) and not _is_add_fused():
        return None
    pixels = probe_pixels(channels).copy()
    pixels[:, 0, : len(_DELICATE)] = _DELICATE.T[:channels]
    image = torch.from_numpy(_arranged(pixels, layout))
    if layout == "broadcast":
        image = image[:1].contiguous().expand(image.shape)
    for arguments in step.examples:
        with unpatched():
            expected = original(image, *arguments).numpy()
        result = cast(Pixels, step.compute(image.numpy(), rounding, *arguments))
        if np.abs(result.astype(np.int16) - expected).max() > step.tolerance:
            return None
    wanted = "interleaved" if expected.strides[0] == 1 else "planar"
    return wanted if _arranged(result, wanted).strides == expected.strides else None


def _is_add_fused() -> bool:
    """Whether `add(alpha=)` rounds once, as the kernels do. Few pixels would show that."""
    factor = 1 + 2**-12  # Its square needs 25 bits.
    values = torch.full((67,), factor, device="cpu")  # whole vectors and a remainder
    return bool(torch.add(-(values * factor), values, alpha=factor).all())


_FACTORS = (0.3,), (1.2,)
JITTER = (
    Step("brightness", plan.Brightness, _brightness, _FACTORS),
    Step("contrast", plan.Contrast, _contrast, _FACTORS),
    Step("saturation", plan.Saturation, _saturation, _FACTORS),
    Step("hue", plan.Hue, _hue, ((0.0,), (-0.23,))),
)
BLUR = Step("blur", plan.TorchBlur, _blur, (((9, 5), (0.8, 1.9)),), tolerance=1)
