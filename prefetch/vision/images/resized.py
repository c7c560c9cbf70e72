"""A resize that has been asked for: how much of it to compute, and from which scale of a file."""

import math
import threading

import numpy as np

from prefetch.vision.images import resize
from prefetch.vision.images.resize import Box, Size
from prefetch.vision.images.stored import Reduced, StoredImage
from prefetch.vision.images.views import View, cut

_MIN_WIDTH_TO_REDUCE = 64  # of narrower images, the decoder cannot tell the scales apart
_SMALL_CROP = 0.28  # of an image's mean side: RandomResizedCrop's default rarely goes below
_MAX_GROWTH_IN_CACHE = 4


class _Context(threading.local):
    size_is_fixed = False  # set while a step runs whose output size is known not to be random


context = _Context()


class Resized:
    """The source that results from resizing a view.

    Its pixels depend on the arguments and the region only, never on the state of the cache.
    """

    prefers_planes = False

    def __init__(self, view: View, mode: str, size: Size, resample: int, fidelity: str) -> None:
        self._view, self._size, self._resample, self._fidelity = view, size, resample, fidelity
        self._obstacle = resize.obstacle_to_torch(mode, resample, fidelity)
        self._mode, self._size_is_fixed = mode, context.size_is_fixed
        self._computed: dict[Box, np.ndarray] = {}

    def region(self, box: Box) -> np.ndarray:
        """A centre crop is computed alone. Other crops tend to be random, and share the whole."""
        width, height = self._size
        whole = (0, 0, width, height)
        is_centred = abs(box[0] + box[2] - width) <= 1 and abs(box[1] + box[3] - height) <= 1
        if is_centred and box != whole and whole not in self._computed:
            return self._window(box)
        pixels = self._window(whole)
        self._view = View.of(pixels)  # frees the larger image
        return cut(pixels, box)

    def _window(self, window: Box) -> np.ndarray:
        if window not in self._computed:
            file = self._view.source
            if isinstance(file, StoredImage) and self._is_worth_caching(file, window):
                self._computed[window] = self._cached(file, window)
            else:
                self._computed[window] = self._compute(window)
        return self._computed[window]

    def _cached(self, file: StoredImage, window: Box) -> np.ndarray:
        steps = (self._view[2:], self._size, self._resample, window, self._fidelity)
        recipe = f"{steps} {resize.RESIZERS}"
        if not (self.prefers_planes and self._mode == "RGB" and file.has_cache):
            return file.result(recipe, lambda: self._compute(window))
        planes = file.result(
            f"{recipe} CHW", lambda: self._compute(window).transpose(2, 0, 1).copy()
        )
        return planes.transpose(1, 2, 0)

    def _is_worth_caching(self, file: StoredImage, window: Box) -> bool:
        if not self._size_is_fixed or self._view.box != (0, 0, *file.size):
            return False
        area = (window[2] - window[0]) * (window[3] - window[1])
        return area <= _MAX_GROWTH_IN_CACHE * math.prod(file.size)

    def _compute(self, window: Box) -> np.ndarray:
        view = self._reduced_view() if self._fidelity == "draft" else self._view
        source, size, resample = view.size, self._size, self._resample
        if self._obstacle is not None:
            pixels = resize.resize_with_pillow(view.pixels(), size, resample, self._obstacle)
        else:
            if window[2:] != size:
                view = view.crop((0, 0, *resize.extent_needed(source, size, window, resample)))
            pixels = resize.resize_with_torch(view.pixels(), source, size, resample)
        return cut(pixels, window)

    def _reduced_view(self) -> View:
        """The same view of a smaller decoding of the file, to the nearest of its pixels."""
        view, file = self._view, self._view.source
        if not isinstance(file, StoredImage) or not file.header.is_plain_jpeg:
            return view
        if self._resample == 0 or file.size[0] < _MIN_WIDTH_TO_REDUCE:  # nearest suits masks
            return view
        scale = _scale_for(min(view.size[0] / self._size[0], view.size[1] / self._size[1]))
        likely: tuple[int, ...] = ()
        if view.box != (0, 0, *file.size):
            # Random crops keep to two scales, so that two cached copies serve nearly all of them.
            finest = _scale_for(_SMALL_CROP * math.sqrt(math.prod(file.size)) / max(self._size))
            coarsest = min(2 * finest, _scale_for(min(file.size) / min(self._size)))
            scale, likely = min(scale, coarsest), (min(finest, coarsest), coarsest)
        left, top, right, bottom = ((edge + scale // 2) // scale for edge in view.box)
        return view._replace(source=Reduced(file, scale, likely), box=(left, top, right, bottom))


def _scale_for(shrinkage: float) -> int:
    """The most that the decoder may reduce an image which a resize then shrinks by this much."""
    return 8 if shrinkage >= 8 else 4 if shrinkage >= 4 else 2 if shrinkage >= 2 else 1
