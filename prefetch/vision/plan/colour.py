"""The operations on colours and levels."""

from dataclasses import dataclass

import numpy as np
from PIL import ImageEnhance, ImageOps
from PIL.Image import Image, merge

from prefetch.vision.plan.operation import Operation, Operations, Pixels


@dataclass(slots=True)
class ToGray(Operation):
    """From three channels to one."""

    name, mode = "grayscale", "L"
    is_pointwise = True

    def reference(self, image: Image) -> Image:
        return image.convert("L")


@dataclass(slots=True)
class ToRGB(Operation):
    """From one channel to three."""

    name, mode = "grayscale", "RGB"
    is_pointwise = is_view = True

    def reference(self, image: Image) -> Image:
        return image.convert("RGB")

    def move(self, pixels: Pixels) -> Pixels:
        return np.broadcast_to(pixels, (3, *pixels.shape[1:]))


@dataclass(slots=True)
class DropAlpha(Operation):
    """From four channels to three."""

    name, input_modes, mode = "dropping alpha", ("RGBA",), "RGB"
    is_pointwise = is_view = True

    def reference(self, image: Image) -> Image:
        return image.convert("RGB")

    def move(self, pixels: Pixels) -> Pixels:
        return pixels[:3]


@dataclass(slots=True)
class Point(Operation):
    """Replace each value, as solarizing, posterizing and inverting do."""

    table: bytes  # 256 values for all channels, or 256 for each

    name = "point table"
    is_pointwise = True

    def reference(self, image: Image) -> Image:
        return image.point(self.table * len(image.mode) if len(self.table) == 256 else self.table)


@dataclass(slots=True)
class Brightness(Operation):
    factor: float

    name = "brightness"
    is_pointwise = True

    def reference(self, image: Image) -> Image:
        return ImageEnhance.Brightness(image).enhance(self.factor)


@dataclass(slots=True)
class Contrast(Operation):
    factor: float

    name = "contrast"

    def reference(self, image: Image) -> Image:
        return ImageEnhance.Contrast(image).enhance(self.factor)


@dataclass(slots=True)
class Saturation(Operation):
    factor: float

    name = "saturation"
    is_pointwise = True

    def reference(self, image: Image) -> Image:
        return ImageEnhance.Color(image).enhance(self.factor)


@dataclass(slots=True)
class Hue(Operation):
    shift: int  # 0 to 255, added to the hue of Pillow's HSV. For three channels only

    name = "hue"
    is_pointwise = True

    def reference(self, image: Image) -> Image:
        hue, *others = image.convert("HSV").split()
        turned = hue.point(lambda level: (level + self.shift) % 256)
        return merge("HSV", (turned, *others)).convert("RGB")


@dataclass(slots=True)
class Autocontrast(Operation):
    name = "autocontrast"

    def reference(self, image: Image) -> Image:
        return ImageOps.autocontrast(image)


@dataclass(slots=True)
class Equalize(Operation):
    name = "equalize"

    def reference(self, image: Image) -> Image:
        return ImageOps.equalize(image)


# From one of Pillow's modes to another.
CONVERSIONS: dict[tuple[str, str], Operations] = {
    ("L", "RGB"): (ToRGB(),),
    ("RGB", "L"): (ToGray(),),
    ("RGBA", "RGB"): (DropAlpha(),),
    ("RGBA", "L"): (DropAlpha(), ToGray()),
}
