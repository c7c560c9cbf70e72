"""Resizes uint8 pixels: with torch's SIMD kernels where they have Pillow's filter, else Pillow."""

import math
import platform
from typing import NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image

from prefetch.vision.session import note_off, note_on, timed, using

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom


class _Filter(NamedTuple):
    name: str
    radius: int


_FILTERS = {
    Image.Resampling.BILINEAR: _Filter("bilinear", 1),
    Image.Resampling.BICUBIC: _Filter("bicubic", 2),
}
_CPU = torch.backends.cpu.get_cpu_capability()
# Without SIMD, torch is slower than Pillow.
_HAS_KERNELS = _CPU in ("AVX2", "AVX512") or (
    platform.machine().lower() in ("arm64", "aarch64") and torch.__version__ >= "2.14"
)
RESIZERS = f"Pillow {PIL.__version__}, torch {torch.__version__} {_CPU}"


def obstacle_to_torch(mode: str, resample: int, fidelity: str) -> str | None:
    if fidelity == "exact":
        return 'fidelity="exact" keeps Pillow\'s resize'
    if mode != "RGB":  # it may be a mask, whose values must not change
        return f"Pillow resizes images of mode {mode}"
    if resample not in _FILTERS:
        return f"only Pillow has the {Image.Resampling(resample).name.lower()} filter"
    return None if _HAS_KERNELS else "torch has no fast resize for this CPU"


def extent_needed(source: Size, size: Size, window: Box, resample: int) -> Size:
    """How much of the source, from its top left corner, `resize_with_torch` needs for `window`."""
    radius = _FILTERS[Image.Resampling(resample)].radius
    extent = []
    for before, after, end in zip(source, size, window[2:], strict=True):
        step = before / after
        needed = min(before, math.ceil((end + 1) * step + radius * max(step, 1)))
        # Torch skips an axis whose length does not change.
        extent.append(before if math.floor(needed * (after / before)) == needed else needed)
    return extent[0], extent[1]


def resize_with_torch(pixels: np.ndarray, source: Size, size: Size, resample: int) -> np.ndarray:
    """Resize an image from `source` to `size`. Given its top left part, return that part's."""
    note_on("resize", "torch")
    with timed("resizing"):
        if pixels.shape[1::-1] == source:
            geometry: dict = {"size": size[::-1]}
        else:
            # The excess keeps torch from rounding a whole axis's length down.
            factors = [after / before + 1e-13 for before, after in zip(source, size, strict=True)]
            geometry = {"scale_factor": factors[::-1]}
        resized = torch.nn.functional.interpolate(
            as_tensor(pixels[None]).permute(0, 3, 1, 2),
            mode=_FILTERS[Image.Resampling(resample)].name,
            antialias=True,
            **geometry,
        )
        return resized.numpy()[0].transpose(1, 2, 0)


def resize_with_pillow(pixels: np.ndarray, size: Size, resample: int, why: str) -> np.ndarray:
    note_off("resize", why)
    with timed("resizing"), using(None):
        return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).resize(size, resample))


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    """A contiguous tensor, for reading only. Torch warns about read-only arrays."""
    is_usable = pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) >= 0
    return torch.from_numpy(pixels if is_usable else pixels.copy())
