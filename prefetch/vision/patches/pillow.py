"""Pillow's operations on a lazy image. Arguments that are unusual or wrong go to Pillow itself."""

import math
from typing import Any, cast

import numpy as np
from PIL import Image, ImageFile, ImageFilter
from PIL.Image import Resampling

from prefetch.vision import plan as operations
from prefetch.vision.context import current, note_off, timed
from prefetch.vision.patching import Function
from prefetch.vision.plan import (
    CONVERSIONS,
    Affine,
    Box,
    Crop,
    DropAlpha,
    Flip,
    Operation,
    Pad,
    Plan,
    Point,
    Resize,
    runner,
)
from prefetch.vision.plan.image import (
    PixelAccess,
    access_of,
    derive_image,
    derive_padded,
    lazy_image,
    pixels_of,
    plan_for,
    plan_of,
)

_FILTERS = frozenset(Resampling)
_AFFINE_FILTERS = (Resampling.NEAREST, Resampling.BILINEAR, Resampling.BICUBIC)
_BLURS: dict[type, Any] = {
    ImageFilter.GaussianBlur: operations.GaussianBlur,
    ImageFilter.BoxBlur: operations.BoxBlur,
}
_MAX_RADIUS = 10_000
_WHOLE = int, np.integer
_REAL: Any = *_WHOLE, float, np.floating


def fromarray(original: Function, obj: Any, mode: str | None = None) -> Any:
    # Pillow copies an RGB array too, but a gray image goes on sharing its array's memory.
    is_rgb = type(obj) is np.ndarray and obj.dtype == np.uint8 and obj.shape[2:] == (3,)
    if not (is_rgb and obj.size and mode is None):
        return original(obj, mode)
    current().images.add_source(obj.nbytes)
    return lazy_image(Plan.of(obj.copy().transpose(2, 0, 1)), {})


def load(original: Function, self: Image.Image) -> Any:
    # `putpalette` relies on this call to apply the palette.
    if "_im" in vars(self) or (self.palette and self.palette.dirty):
        return original(self)
    return access_of(self) or PixelAccess(self)


def tobytes(original: Function, self: Image.Image, *args: Any, **kwargs: Any) -> Any:
    if args or kwargs or plan_of(self, Crop) is None:
        return original(self, *args, **kwargs)
    return runner.interleaved(pixels_of(self)).tobytes()


def copy(original: Function, self: Image.Image) -> Any:
    return original(self) if (plan := plan_of(self, Crop)) is None else derive_image(self, plan)


def convert(original: Function, self: Image.Image, mode: Any = None, *args: Any, **kw: Any) -> Any:
    kind = DropAlpha if self.mode == "RGBA" else Operation
    if not args and not kw and (plan := plan_of(self, kind)) is not None:
        if mode is None or mode == plan.mode:
            return derive_image(self, plan)
        if mode in ("RGB", "L"):
            return derive_image(self, plan, *CONVERSIONS[plan.mode, mode])
    return original(self, mode, *args, **kw)


def crop(original: Function, self: Image.Image, box: Any = None) -> Any:
    if not are_numbers(box, 4) or (plan := plan_of(self, Crop)) is None:
        return original(self, box)
    (left, top, right, bottom), (width, height) = map(round, box), plan.size
    inside = max(left, 0), max(top, 0), min(right, width), min(bottom, height)
    if inside[0] >= inside[2] or inside[1] >= inside[3] or is_too_large(right - left, bottom - top):
        return original(self, box)
    if inside == (left, top, right, bottom):
        return derive_image(self, plan, Crop(inside))
    margins = inside[0] - left, inside[1] - top, right - inside[2], bottom - inside[3]
    return derive_image(self, plan, Crop(inside), Pad(margins, "constant", (0,) * len(plan.mode)))


def expand(original: Function, image: Any, border: Any = 0, fill: Any = 0) -> Any:
    is_usual = type(border) is int or (type(border) is tuple and len(border) != 1)
    margins = is_usual and margins_of(border)
    if margins and fill is not None and (plan := plan_of(image, Pad, may_load=False)) is not None:
        # Pillow may search the pixels for a free place in the palette, to put a colour there.
        is_known = type(fill) is int or plan.palette is None
        step = is_known and Pad(margins, "constant", _colour_of(plan.mode, fill))
        if step and not is_too_large(*step.size_after(plan.size)):
            return derive_padded(image, plan, step, lambda pixel: original(pixel, 1, fill))
    return original(image, border, fill)


def transpose(original: Function, self: Image.Image, method: Any) -> Any:
    is_usual = isinstance(method, int) and method in operations.FLIPS
    if not is_usual or (plan := plan_of(self, Flip)) is None:
        return original(self, method)
    return derive_image(self, plan, operations.FLIPS[Image.Transpose(method)])


def resize(
    original: Function,
    self: Image.Image,
    size: Any,
    resample: Any = None,
    box: Any = None,
    reducing_gap: Any = None,
) -> Any:
    filter = Resampling.BICUBIC if resample is None else resample
    is_usual = isinstance(filter, int) and filter in _FILTERS and is_size(size)
    if is_usual and reducing_gap is None and (box is None or _is_box_in(box, self.size)):
        read = math.inf if box is None else (box[2] - box[0]) * (box[3] - box[1])
        filter = Resampling.NEAREST if self.mode == "P" else filter
        is_nearest = filter == Resampling.NEAREST  # which Pillow does quicker than it copies
        is_left = is_nearest and plan_of(self, Resize) is None
        plan = None if is_left else plan_for(self, Resize, pixels_read=read)
        if plan is not None:
            size = width, height = int(size[0]), int(size[1])
            box = None if box is None or box == (0, 0, *plan.size) else tuple(map(float, box))
            if box is None and size == plan.size:
                return derive_image(self, plan)
            return derive_image(self, plan, Resize(size, int(filter), box, (0, 0, width, height)))
    note_off("resize", f"Pillow resizes this image of mode {self.mode}")
    with timed("resizing"):
        return original(self, size, resample, box, reducing_gap)


def transform(
    original: Function,
    self: Image.Image,
    size: Any,
    method: Any,
    data: Any = None,
    resample: Any = Resampling.NEAREST,
    fill: Any = 1,
    fillcolor: Any = None,
) -> Any:
    """Record an affine `transform`. Pillow's `rotate` calls it too."""
    is_affine = isinstance(method, int) and method == Image.Transform.AFFINE
    is_usual = isinstance(resample, int) and resample in _AFFINE_FILTERS and is_size(size)
    if isinstance(self, ImageFile.ImageFile) and self.format != "JPEG":
        is_usual = False  # Pillow copies `info` before it loads the file, which may add to it
    is_usual = is_affine and is_usual and are_numbers(data, 6)
    if is_usual and (plan := plan_for(self, Affine, pixels_read=int(size[0]) * int(size[1]))):
        size, matrix = (int(size[0]), int(size[1])), tuple(map(float, data))
        colour = _colour_of(plan.mode, fillcolor)
        return derive_image(self, plan, Affine(size, matrix, int(resample), colour))
    return original(self, size, method, data, resample, fill, fillcolor)


def apply_filter(original: Function, self: Image.Image, filter: Any) -> Any:
    if (kind := _BLURS.get(type(filter))) is not None and "filter" not in vars(filter):
        radius = filter.radius
        radius = (radius, radius) if type(radius) in (int, float) else radius
        is_usual = are_numbers(radius, 2) and 0 < min(radius) <= max(radius) < _MAX_RADIUS
        if is_usual and (plan := plan_for(self, kind)) is not None:
            return derive_image(self, plan, kind((float(radius[0]), float(radius[1]))))
    return original(self, filter)


def point(original: Function, self: Image.Image, lut: Any, mode: Any = None) -> Any:
    """Record a lookup table. Pillow's `solarize`, `posterize` and `invert` call this too."""
    is_known = type(lut) in (list, tuple) or (callable(lut) and not hasattr(lut, "point"))
    if mode is not None or not is_known or (plan := plan_of(self)) is None:
        return original(self, lut, mode)
    channels = len(plan.mode)
    values = [lut(level) for level in range(256)] * channels if callable(lut) else lut
    try:
        table = bytes(values)
    except (TypeError, ValueError):  # Pillow rounds and clips such values
        table = b""
    if len(table) != 256 * channels:
        return original(self, values, mode)
    return derive_image(
        self, plan, Point(table[:256] if table == table[:256] * channels else table)
    )


def by_histogram(
    kind: type[Operation], original: Function, image: Any, *args: Any, **kwargs: Any
) -> Any:
    if args or kwargs or (plan := plan_for(image, kind)) is None:
        return original(image, *args, **kwargs)
    return derive_image(image, plan, kind())


def enhancer(kind: type, original: Function, self: Any, image: Any) -> None:
    """Set up an enhancer with a lazy `degenerate`: its result for a factor of 0. See `blend`."""
    plan = plan_of(image, may_load=False)
    if plan is None or (kind is operations.Saturation and plan.mode == "L"):
        return original(self, image)
    keeps_info = kind in (operations.Saturation, operations.Sharpness)
    degenerate = lazy_image(plan.then(kind(0.0)), image.info.copy() if keeps_info else {})
    vars(degenerate)["_enhances"] = plan, kind
    self.image, self.degenerate = image, degenerate
    if kind is operations.Saturation:
        self.intermediate_mode = "L"


def blend(original: Function, im1: Any, im2: Any, alpha: Any) -> Any:
    """Record an enhancer's `enhance`, which blends `degenerate` with the image."""
    enhanced, kind = cast(Any, getattr(im1, "_enhances", (None, None)))
    is_known = enhanced and plan_of(im1) and plan_of(im2) is enhanced
    if not (is_known and are_numbers((alpha,), 1)):
        return original(im1, im2, alpha)
    blended = derive_image(im2, enhanced, kind(float(alpha)), keeps_info=False)
    blended.info.update(im1.info)
    return blended


def _colour_of(mode: str, colour: Any) -> tuple[int, ...]:
    """`colour` as a value for each channel. A bad one raises Pillow's error."""
    if colour is None:
        return (0,) * len(mode)
    pixel: Any = Image.new(mode, (1, 1), colour).getpixel((0, 0))
    return pixel if len(mode) > 1 else (pixel,)


def are_numbers(values: Any, count: int) -> bool:
    """Whether `values` is a tuple or list of `count` finite numbers of ordinary size."""
    if not isinstance(values, tuple | list) or len(values) != count:
        return False
    return all(isinstance(value, _REAL) and abs(value) < 2**30 for value in values)


def margins_of(padding: Any) -> Box | None:
    """The left, top, right and bottom margins, if `padding` is 1, 2 or 4 ints that add pixels."""
    sides = [padding] if type(padding) is int else padding
    is_usual = type(sides) in (list, tuple) and len(sides) in (1, 2, 4)
    if not (is_usual and all(type(side) is int and side >= 0 for side in sides)):
        return None
    left, top, right, bottom = tuple(sides) * (4 // len(sides))
    return left, top, right, bottom


def is_too_large(width: int, height: int) -> bool:
    return width * height > (Image.MAX_IMAGE_PIXELS or math.inf)


def is_size(size: Any) -> bool:
    """Whether `size` is two whole numbers that Pillow takes for an image's sides."""
    if not isinstance(size, tuple | list) or len(size) != 2:
        return False
    width, height = size
    are_whole = isinstance(width, _WHOLE) and isinstance(height, _WHOLE)
    return are_whole and width > 0 and height > 0 and not is_too_large(int(width), int(height))


def _is_box_in(box: Any, size: tuple[int, int]) -> bool:
    if type(box) is not tuple or not are_numbers(box, 4):
        return False
    left, top, right, bottom = box
    return 0 <= left <= right - 1 <= size[0] - 1 and 0 <= top <= bottom - 1 <= size[1] - 1
