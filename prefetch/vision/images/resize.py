"""Resizes uint8 pixels: with torch's SIMD kernels where they have Pillow's filter, else Pillow."""

import functools
import math
import platform
import random
from typing import NamedTuple

import numpy as np
import PIL
import torch
from PIL import Image
from torch.nn.functional import interpolate

from prefetch.vision.session import note_off, note_on, timed, using

Size = tuple[int, int]  # width, height
Box = tuple[int, int, int, int]  # left, top, right, bottom


class _Filter(NamedTuple):
    name: str
    radius: int


_FILTERS: dict[int, _Filter] = {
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
    radius = _FILTERS[resample].radius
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
        batch, mode = as_tensor(pixels[None]).permute(0, 3, 1, 2), _FILTERS[resample].name
        # The excess keeps torch from rounding the length of a whole axis down.
        across, down = size[0] / source[0] + 1e-13, size[1] / source[1] + 1e-13
        if _resizes_columns_first(source, size):  # the order of the passes changes the rounding
            batch, down = _interpolate(batch, mode, down, 1.0), 1.0
        return _interpolate(batch, mode, down, across).numpy()[0].transpose(1, 2, 0)


def _interpolate(batch: torch.Tensor, mode: str, down: float, across: float) -> torch.Tensor:
    return interpolate(batch, scale_factor=(down, across), mode=mode, antialias=True)


def _resizes_columns_first(source: Size, size: Size) -> bool:
    """Whether Pillow does."""
    lost_columns, lost_rows = source[0] - size[0], source[1] - size[1]
    return lost_rows > max(0, 2 * lost_columns) and _pillow_chooses_the_order()


@functools.cache
def _pillow_chooses_the_order() -> bool:
    """Older versions always resize the rows first."""
    noise = Image.frombytes("L", (8, 32), random.Random(0).randbytes(256))
    with using(None):
        return noise.resize((7, 7)) == noise.resize((8, 7)).resize((7, 7))


def resize_with_pillow(pixels: np.ndarray, size: Size, resample: int, why: str) -> np.ndarray:
    note_off("resize", why)
    with timed("resizing"), using(None):
        return np.asarray(Image.fromarray(np.ascontiguousarray(pixels)).resize(size, resample))


def as_tensor(pixels: np.ndarray) -> torch.Tensor:
    """A contiguous tensor, for reading only. Torch warns about read-only arrays."""
    is_usable = pixels.flags.c_contiguous and pixels.flags.writeable and min(pixels.strides) >= 0
    return torch.from_numpy(pixels if is_usable else pixels.copy())
