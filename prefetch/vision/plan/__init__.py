"""What is to be done to an image, as data: a source and a sequence of operations.

`operation.py` says how to declare one, and `runner.py` computes the pixels.
"""

from prefetch.vision.plan.colour import (
    CONVERSIONS,
    Autocontrast,
    Brightness,
    Contrast,
    DropAlpha,
    Equalize,
    Hue,
    Point,
    Saturation,
    ToGray,
    ToRGB,
)
from prefetch.vision.plan.filters import BoxBlur, GaussianBlur, Sharpness, TorchBlur
from prefetch.vision.plan.geometry import FLIPS, TORCH_FILTERS, Affine, Crop, Flip, Pad, Resize, cut
from prefetch.vision.plan.operation import (
    MODES,
    Box,
    Operation,
    Operations,
    Pixels,
    Size,
    region_read,
)
from prefetch.vision.plan.tree import Plan, Source

__all__ = [
    "CONVERSIONS",
    "FLIPS",
    "MODES",
    "TORCH_FILTERS",
    "Affine",
    "Autocontrast",
    "Box",
    "BoxBlur",
    "Brightness",
    "Contrast",
    "Crop",
    "DropAlpha",
    "Equalize",
    "Flip",
    "GaussianBlur",
    "Hue",
    "Operation",
    "Operations",
    "Pad",
    "Pixels",
    "Plan",
    "Point",
    "Resize",
    "Saturation",
    "Sharpness",
    "Size",
    "Source",
    "ToGray",
    "ToRGB",
    "TorchBlur",
    "cut",
    "region_read",
]
