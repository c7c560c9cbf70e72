"""Torchvision's steps on a lazy image, where Pillow's methods would not keep it lazy or quick.

These repeat torchvision's own draws or arithmetic, so each proves itself before its first use.
"""

import functools
import math
import re
import sys
import threading
from collections.abc import Callable, Iterable
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from PIL import Image, ImageOps
from torch.overrides import TorchFunctionMode, has_torch_function

from prefetch.vision import plan as operations
from prefetch.vision.context import current, note_off, unpatched, using
from prefetch.vision.floats.tensor import LazyTensor
from prefetch.vision.patches.compose import in_float32
from prefetch.vision.patches.pillow import are_numbers, is_too_large, margins_of
from prefetch.vision.patching import Function
from prefetch.vision.plan import (
    Crop,
    Flip,
    Hue,
    Operation,
    Pad,
    Plan,
    Resize,
    ToGray,
    TorchBlur,
    ToRGB,
)
from prefetch.vision.plan import image as images
from prefetch.vision.plan.image import derive_image, derive_padded, lazy_image
from prefetch.vision.report import Report
from prefetch.vision.session import Session

_V1, _V2 = "torchvision.transforms", "torchvision.transforms.v2"
_FILTERS = {
    name: Image.Resampling[name.upper()].value for name in ("bilinear", "bicubic", "lanczos")
}
_ATTEMPTS = 10  # of RandomResizedCrop
_JITTERS = operations.Brightness, operations.Contrast, operations.Saturation
_STRENGTHS = (0.4, 0.4, 0.4, 0.1), (0, 0, 0.5, 0)  # of the jitters that the probe tries
_DRAWING = re.compile("rand|uniform|normal_?$|bernoulli|multinomial|poisson")
_ANY_TENSOR = (torch.empty(0, device="cpu"),)

# Torchvision draws before it loads a file, so a bad file must not raise ahead of the draws.
plan_of = functools.partial(images.plan_of, may_load=False)
plan_for = functools.partial(images.plan_for, may_load=False)


def _probed(examples: Callable[[], Iterable[tuple[Any, ...]]]) -> Callable[[Function], Function]:
    """Use a handler only if it has the original's results and draws, for these arguments."""

    def decorate(handler: Function) -> Function:
        @functools.cache
        def agrees(original: Function) -> bool:
            # An error means that the library's classes have changed.
            with suppress(AttributeError, KeyError, TypeError), using(Session(), Report()):
                with _PrivateDraws():
                    cases = list(examples())
                for seed, arguments in enumerate(cases):
                    with unpatched():
                        expected = _outcome(seed, original, *arguments)
                    if _outcome(seed, handler, original, *arguments) != expected:
                        return False
                return True
            return False

        def probed_handler(original: Function, *args: Any, **kwargs: Any) -> Any:
            # A mode, as `set_default_device` has, may send the original's draws elsewhere.
            if torch.get_default_dtype() is torch.float32 and not has_torch_function(_ANY_TENSOR):
                if agrees(original):
                    return handler(original, *args, **kwargs)
                note_off("kernels", f"this torchvision has another {original.__qualname__}")
            return original(*args, **kwargs)

        return probed_handler

    return decorate


class _PrivateDraws(TorchFunctionMode):
    """Sends this thread's draws to a generator of its own, so that a probe disturbs nobody's."""

    def __init__(self, seed: int = 0) -> None:
        super().__init__()
        self.generator = torch.Generator().manual_seed(seed)

    def __torch_function__(
        self, func: Function, types: Any, args: Any = (), kwargs: Any = None
    ) -> Any:
        draws = _DRAWING.search(getattr(func, "__name__", ""))
        return func(*args, **(kwargs or {}) | ({"generator": self.generator} if draws else {}))


def _outcome(seed: int, function: Function, *arguments: Any) -> tuple[Any, ...]:
    with _PrivateDraws(seed) as draws:
        result = function(*arguments)
    if isinstance(result, Image.Image):
        result = result.size, result.mode, result.info, result.tobytes()
    return result, draws.generator.get_state().numpy().tobytes()


def _noise(width: int = 5, height: int = 4) -> Image.Image:
    pixels = np.random.default_rng(0).integers(256, size=(3, height, width), dtype=np.uint8)
    return lazy_image(Plan.of(pixels), {"dpi": (9, 9)})


class _Cells(threading.local):
    """Tensors to draw into. Making new ones takes torchvision longer than the draws do."""

    def __init__(self) -> None:
        with torch.inference_mode(False):
            self.real = torch.empty(1, dtype=torch.float32, device="cpu")
            self.whole = torch.empty(1, dtype=torch.int64, device="cpu")


_cells = _Cells()


@functools.lru_cache(maxsize=64)
def _logarithms(low: float, high: float) -> list[float]:
    return torch.tensor([low, high], device="cpu").log().tolist()


def _draw_box(size: Any, scale: Any, ratio: Any, log_ratio: Any) -> tuple[Any, ...]:
    """Draw `RandomResizedCrop`'s top, left, height and width, from the same RNG values."""
    (width, height), real, whole = size, _cells.real, _cells.whole
    for _ in range(_ATTEMPTS):
        area = height * width * real.uniform_(scale[0], scale[1]).item()
        aspect = real.uniform_(*log_ratio).exp_().item()
        columns, rows = round(math.sqrt(area * aspect)), round(math.sqrt(area / aspect))
        if 0 < columns <= width and 0 < rows <= height:
            top = whole.random_(0, height - rows + 1).item()
            return top, whole.random_(0, width - columns + 1).item(), rows, columns
    # The largest centre crop that has an allowed aspect ratio.
    rows = round(width / min(ratio)) if width / height < min(ratio) else height
    columns = round(height * max(ratio)) if width / height > max(ratio) else width
    return (height - rows) // 2, (width - columns) // 2, rows, columns


def _crop_examples() -> list[Image.Image]:
    return [_noise(50, 37), _noise(37, 50), _noise(90, 1)]


def _examples(name: str, *arguments: Any) -> Callable[[], list[tuple[Any, ...]]]:
    return lambda: [(getattr(sys.modules[_V1], name)(*arguments), x) for x in _crop_examples()]


def _is_int_size(size: Any) -> bool:
    """Whether `size` is two Python ints. NumPy's can overflow, so `pillow.py` converts those."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        return False
    width, height = size
    is_int = type(width) is int and type(height) is int
    return is_int and min(size) > 0 and width * height <= (Image.MAX_IMAGE_PIXELS or math.inf)


def _filter_of(step: Any) -> int | None:
    """Pillow's filter for a resizing step. None for the rarer ones, and if the step would warn."""
    return _FILTERS.get(getattr(step.interpolation, "value", "")) if step.antialias else None


@_probed(_examples("RandomResizedCrop", (6, 9)))
def random_resized_crop(original: Function, self: Any, img: Any) -> Any:
    is_stock = self.get_params is sys.modules[_V1].RandomResizedCrop.get_params
    is_usual = is_stock and len(self.ratio) == 2 and len(self.size) == 2
    size: Any = is_usual and (self.size[1], self.size[0])
    if not (_is_int_size(size) and (filter := _filter_of(self)) and (plan := plan_of(img))):
        return original(self, img)
    top, left, rows, columns = _draw_box(
        plan.size, self.scale, self.ratio, _logarithms(*self.ratio)
    )
    if not rows or not columns:
        return img.crop((left, top, left + columns, top + rows)).resize(size, filter)
    crop = Crop((left, top, left + columns, top + rows))
    if (columns, rows) == size:
        return derive_image(img, plan, crop)
    return derive_image(img, plan, crop, Resize(size, filter, None, (0, 0, size[0], size[1])))


@_probed(_examples("Resize", 7))
def resize(original: Function, self: Any, img: Any) -> Any:
    if (filter := _filter_of(self)) and self.max_size is None and (plan := plan_of(img)):
        (width, height), size = plan.size, self.size
        if type(size) is int:  # the shorter side
            longer = int(size * max(width, height) / min(width, height))
            size = (longer, size) if width <= height else (size, longer)
        if _is_int_size(size) and (size := (size[1], size[0])) != plan.size:
            return derive_image(img, plan, Resize(size, filter, None, (0, 0, size[0], size[1])))
    return original(self, img)


@_probed(_examples("CenterCrop", (1, 8)))
def centre_crop(original: Function, self: Any, img: Any) -> Any:
    if _is_int_size(self.size) and (plan := plan_of(img)) is not None:
        (width, height), (rows, columns) = plan.size, self.size
        if columns <= width and rows <= height:
            left, top = round((width - columns) / 2), round((height - rows) / 2)
            return derive_image(img, plan, Crop((left, top, left + columns, top + rows)))
    return original(self, img)


@_probed(_examples("RandomHorizontalFlip"))
def random_flip(original: Function, self: Any, img: Any) -> Any:
    if type(self.p) not in (int, float) or (plan := plan_of(img)) is None:
        return original(self, img)
    is_flipped = _cells.real.uniform_().item() < in_float32(self.p)
    return derive_image(img, plan, Flip(True, False, False)) if is_flipped else img


@_probed(_examples("RandomGrayscale", 0.5))
def random_grayscale(original: Function, self: Any, img: Any) -> Any:
    if type(self.p) not in (int, float) or (plan := plan_of(img)) is None or plan.mode != "RGB":
        return original(self, img)
    is_gray = _cells.real.uniform_().item() < in_float32(self.p)
    return derive_image(img, plan, ToGray(), ToRGB(), keeps_info=False) if is_gray else img


@_probed(_examples("RandomApply", [ImageOps.flip]))
def random_apply(original: Function, self: Any, img: Any) -> Any:
    if type(self.p) not in (int, float):
        return original(self, img)
    if _cells.real.uniform_().item() <= in_float32(self.p):
        for step in self.transforms:
            img = step(img)
    return img


@_probed(lambda: [(sys.modules[_V2].RandomResizedCrop(4), [image]) for image in _crop_examples()])
def random_box_v2(original: Function, self: Any, flat_inputs: list[Any]) -> Any:
    image = flat_inputs[0] if len(flat_inputs) == 1 else None
    if not isinstance(image, Image.Image | LazyTensor):
        return original(self, flat_inputs)
    size = image.size if isinstance(image, Image.Image) else (image.size(-1), image.size(-2))
    box = _draw_box(size, self.scale, self.ratio, self._log_ratio.tolist())
    return dict(zip(("top", "left", "height", "width"), box, strict=True))


def _jitter(image: Image.Image, plan: Plan, order: list[int], factors: list[Any]) -> Image.Image:
    """Record a colour jitter. `factors` has brightness, contrast, saturation and hue, or Nones."""
    steps: list[Operation] = [
        _JITTERS[index](factor) if index < 3 else _hue_for(factor)
        for index in order
        if (factor := factors[index]) is not None
    ]
    keeps_info = all(type(step) is operations.Saturation for step in steps)
    return derive_image(image, plan, *steps, keeps_info=keeps_info) if steps else image


def _plan_to_jitter(step: Any, image: Any) -> Plan | None:
    is_usual = isinstance(image, Image.Image) and image.mode == "RGB"
    if not is_usual or (step.hue and not -0.5 <= min(step.hue) <= max(step.hue) <= 0.5):
        return None
    return plan_for(image, Hue)


@_probed(lambda: [(sys.modules[_V1].ColorJitter(*strengths), _noise()) for strengths in _STRENGTHS])
def colour_jitter(original: Function, self: Any, img: Any) -> Any:
    is_stock = self.get_params is sys.modules[_V1].ColorJitter.get_params
    if not is_stock or (plan := _plan_to_jitter(self, img)) is None:
        return original(self, img)
    order, real = torch.randperm(4).tolist(), _cells.real
    ranges = self.brightness, self.contrast, self.saturation, self.hue
    return _jitter(img, plan, order, [ends and real.uniform_(*ends).item() for ends in ranges])


def _jitter_examples_v2() -> Iterable[tuple[Any, ...]]:
    steps = [sys.modules[_V2].ColorJitter(*strengths) for strengths in _STRENGTHS]
    return [(step, _noise(), step.make_params([])) for step in steps]


@_probed(_jitter_examples_v2)
def colour_jitter_v2(original: Function, self: Any, inpt: Any, params: dict[str, Any]) -> Any:
    if type(self) is not sys.modules[_V2].ColorJitter or not (plan := _plan_to_jitter(self, inpt)):
        return original(self, inpt, params)
    factors = [params[f"{name}_factor"] for name in ("brightness", "contrast", "saturation", "hue")]
    return _jitter(inpt, plan, params["fn_idx"].tolist(), factors)


def _hue_for(factor: float) -> Hue:
    return Hue(int(factor * 255) % 256)


@_probed(lambda: [(_noise(), factor) for factor in (-0.23, 0.0, 0.41)])
def adjust_hue(original: Function, img: Any, hue_factor: Any) -> Any:
    is_usual = type(hue_factor) in (int, float) and abs(hue_factor) <= 0.5
    if not is_usual or (plan := plan_for(img, Hue)) is None or plan.mode != "RGB":
        return original(img, hue_factor)
    return derive_image(img, plan, _hue_for(hue_factor), keeps_info=False)


@_probed(lambda: [(_noise(), 3)])
def to_grayscale(original: Function, img: Any, num_output_channels: Any) -> Any:
    if num_output_channels != 3 or (plan := plan_of(img)) is None:
        return original(img, num_output_channels)
    steps = (ToGray(), ToRGB()) if plan.mode == "RGB" else (ToRGB(),)
    return derive_image(img, plan, *steps, keeps_info=False)


@_probed(lambda: [(_noise(), [1, 2], 7, mode) for mode in Pad.METHODS])
def pad(
    original: Function, img: Any, padding: Any, fill: Any = 0, padding_mode: Any = "constant"
) -> Any:
    margins = margins_of(padding)
    if margins and padding_mode in Pad.METHODS and (plan := plan_of(img, Pad)) is not None:
        channels = len(plan.mode)
        colour = [fill or 0] * channels if fill is None or type(fill) in (int, float) else fill
        if are_numbers(colour, channels) and all(0 <= value <= 255 for value in colour):
            step = Pad(margins, padding_mode, tuple(map(int, colour)))
            if not is_too_large(*step.size_after(plan.size)):
                return derive_padded(img, plan, step, lambda x: original(x, 1, fill, padding_mode))
    return original(img, padding, fill, padding_mode)


def gaussian_blur(original: Function, *args: Any, **kwargs: Any) -> Any:
    image, kernel_size, sigma = _blur_arguments(*args, **kwargs)
    if current().fidelity != "exact" and isinstance(image, Image.Image):
        is_usual = are_numbers(kernel_size, 2) and are_numbers(sigma, 2) and min(sigma) > 0
        is_usual = is_usual and all(
            type(length) is int and length % 2 and 0 < length < 2 * side
            for length, side in zip(kernel_size, image.size, strict=True)
        )
        if is_usual and (plan := plan_for(image, TorchBlur)) is not None:
            step = TorchBlur((kernel_size[0], kernel_size[1]), (float(sigma[0]), float(sigma[1])))
            return derive_image(image, plan, step, keeps_info=False)
    return original(*args, **kwargs)


def _blur_arguments(img: Any = None, kernel_size: Any = None, sigma: Any = None, **_: Any) -> Any:
    return img, kernel_size, sigma
