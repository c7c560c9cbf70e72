"""An image file whose pixels come from the cache, or go there."""

from dataclasses import replace
from functools import partial
from typing import cast

import numpy as np

from prefetch.forking import cached_property
from prefetch.vision.cache.file import CachedFile
from prefetch.vision.formats import Decoder
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.plan import (
    Box,
    DropAlpha,
    Flip,
    Operations,
    Pixels,
    Resize,
    ToGray,
    ToRGB,
    runner,
)


class CachedImage:
    """A plan's source that uses the cache. Its pixels are the same for a hit and for a miss."""

    has_views = False
    _is_counted = False

    def __init__(self, file: CachedFile) -> None:
        self.size, self.mode, self._file, self._policy = file.size, file.mode, file, file.policy
        self.is_cached = bool(file.notes.recipe) and not file.notes.packed
        self.nbytes = file.size[0] * file.size[1] * len(file.mode)
        self.held_bytes = file.origin.size
        self._resized: dict[str, tuple[Pixels, Box]] = {}  # with their windows, by recipe

    def start(self, operations: Operations) -> tuple[Pixels, Operations]:
        file, (length, resize) = self._file, _leading_resize(operations)
        self._policy.observe(resize, self.size)
        if resize and (pixels := self._resize(operations[: length - 1], resize)) is not None:
            operations = operations[length:]
        else:
            scale, likely_scales, operations = self._encoded.draft(operations)
            if likely_scales and file.find(f"1/{scale}") is None:
                for other in set(likely_scales) - {scale}:  # for later crops
                    self._save_decoded(other)
            file.keep(scale)
            self._encoded.has_views = self.has_views
            pixels = self._encoded.decode(scale, operations)
        if not self._is_counted:
            self._is_counted = True
            self._policy.record(hit=file.decoder is None, packed=file.is_packed)
        return pixels, operations

    def whole(self) -> Pixels:
        """All its pixels, for an image that gets no plan. They say nothing of a fixed resize."""
        self._file.keep(1)
        pixels = self._encoded.decode(1)
        self._policy.record(hit=self._file.decoder is None, packed=self._file.is_packed)
        return pixels

    @cached_property
    def _encoded(self) -> EncodedImage:
        return EncodedImage(cast(Decoder, self._file), is_draft=self._file.is_draft, stage="cache")

    def _resize(self, before: Operations, resize: Resize) -> Pixels | None:
        """The result of a leading resize, if the cache has it or is to get it."""
        policy, file, scale, steps = self._policy, self._file, 1, (*before, resize)
        if file.is_draft:
            scale, _, steps = self._encoded.draft(steps)
        recipe = f"{before} {resize.size} {resize.filter} 1/{scale}"
        if recipe not in self._resized and (policy.has_fixed_resize or file.notes.window):
            self._read_resized(recipe, before)
        if recipe in self._resized and (part := _cut(*self._resized[recipe], resize)) is not None:
            return part
        window = policy.window_to_cache(resize, self.size)
        if window is None or (not policy.is_confirmed and file.find(f"1/{scale}")):
            return None
        steps = (*steps[:-1], replace(resize, window=window))
        self._encoded.has_views = self.has_views
        pixels = runner.apply(self._encoded.decode(scale, steps), steps)
        self._resized[recipe] = pixels, window
        save = partial(self._save_resized, recipe, scale, was_centred=policy.is_centred)
        if policy.is_confirmed:
            save()
        else:
            policy.unconfirmed.append(save)
        return _cut(pixels, window, resize)

    def _read_resized(self, recipe: str, before: Operations) -> None:
        entry, notes = self._file.find(recipe) or (None, None)
        if entry is None or notes is None or notes.window is None:
            return
        mode, (left, top, right, bottom) = self.mode, notes.window
        for operation in before:
            mode = operation.mode or mode
        expected = np.uint8, [len(mode), bottom - top, right - left]  # Plans trust these.
        is_sound = (entry.dtype, entry.shape) == expected
        if is_sound and (pixels := self._policy.cache.read(entry)) is not None:
            self._resized[recipe] = pixels, notes.window

    def _save_resized(self, recipe: str, scale: int, *, was_centred: bool) -> None:
        if self._policy.has_fixed_resize and self._policy.is_centred == was_centred:
            pixels, window = self._resized[recipe]
            self._file.save(pixels, recipe, window)
        else:
            self._save_decoded(scale)

    def _save_decoded(self, scale: int) -> None:
        if self._file.find(f"1/{scale}") is None:
            self._file.keep(scale)
            self._file.decode((0, 0, 1, 1), scale)


def _leading_resize(operations: Operations) -> tuple[int, Resize | None]:
    """A resize of the whole image that nothing random comes before, and how many steps it ends."""
    for length, operation in enumerate(operations, 1):
        if type(operation) is Resize and operation.box is None:
            return length, operation
        if type(operation) not in (Flip, ToRGB, ToGray, DropAlpha):
            break
    return 0, None


def _cut(pixels: Pixels, window: Box, resize: Resize) -> Pixels | None:
    """The resize's own window, out of the pixels of another. None unless it lies inside."""
    (x, y, x_end, y_end), (left, top, right, bottom) = window, resize.window
    if x <= left and y <= top and right <= x_end and bottom <= y_end:
        return pixels[:, top - y : bottom - y, left - x : right - x]
    return None
