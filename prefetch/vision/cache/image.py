"""An image file whose pixels come from the cache, or go there."""

from dataclasses import replace
from functools import partial
from typing import cast

from prefetch.forking import cached_property
from prefetch.vision.cache.file import CachedFile
from prefetch.vision.formats import Decoder
from prefetch.vision.formats.encoded import EncodedImage
from prefetch.vision.plan import Box, Flip, Operations, Pixels, Resize, ToGray, ToRGB, runner


class CachedImage:
    """A plan's source that uses the cache. Its pixels are the same for a hit and for a miss."""

    has_views = False
    _is_counted = False
    _resized: tuple[str, Box, Pixels] | None = None  # the latest, with its recipe and window

    def __init__(self, file: CachedFile, *, is_draft: bool) -> None:
        self.size, self.mode, self.is_cached = file.size, file.mode, bool(file.notes.recipe)
        self.nbytes = file.size[0] * file.size[1] * len(file.mode)
        self.held_bytes = file.origin.size
        self._file, self._policy, self._is_draft = file, file.policy, is_draft and file.can_reduce

    def start(self, operations: Operations) -> tuple[Pixels, Operations]:
        length, resize = _leading_resize(operations)
        self._policy.observe(resize, self.size)
        if resize and (pixels := self._resize(operations[: length - 1], resize)) is not None:
            operations = operations[length:]
        else:
            scale, likely_scales, operations = self._encoded.draft(operations)
            if not self._file.has(scale):
                for each in sorted({scale, *likely_scales}, reverse=True):  # for later crops
                    self._save_decoded(each)
            self._encoded.has_views = self.has_views
            pixels = self._encoded.decode(scale, operations)
        if not self._is_counted:
            self._is_counted = True
            self._policy.record(hit=self._file.decoder is None)
        return pixels, operations

    def whole(self) -> Pixels:
        """All its pixels, for an image that gets no plan. They say nothing of a fixed resize."""
        self._save_decoded(1)
        pixels = self._encoded.decode(1)
        self._policy.record(hit=self._file.decoder is None)
        return pixels

    @cached_property
    def _encoded(self) -> EncodedImage:
        return EncodedImage(cast(Decoder, self._file), is_draft=self._is_draft)

    def _resize(self, before: Operations, resize: Resize) -> Pixels | None:
        """The result of a leading resize, if the cache has it or is to get it."""
        policy, file, scale, steps = self._policy, self._file, 1, (*before, resize)
        if self._is_draft:
            scale, _, steps = self._encoded.draft(steps)
        recipe = f"{before} {resize.size} {resize.filter} 1/{scale}"
        may_have = self._resized is None and (policy.has_fixed_resize or file.notes.window)
        if may_have and (found := file.find(recipe)) and found[1]:
            pixels = policy.cache.read(found[0])
            self._resized = None if pixels is None else (recipe, found[1], pixels)
        resized = self._resized
        if resized and resized[0] == recipe and (part := _cut(*resized[1:], resize)) is not None:
            return part
        window = policy.window_to_cache(resize, self.size)
        if window is None or (file.has(scale) and not policy.is_confirmed):
            return None
        steps = (*steps[:-1], replace(resize, window=window))
        self._encoded.has_views = self.has_views
        pixels = runner.apply(self._encoded.decode(scale, steps), steps)
        self._resized = resized = recipe, window, pixels
        save = partial(self._save_resized, resized, scale, policy.is_centred)
        if policy.is_confirmed:
            save()
        else:
            policy.unconfirmed.append(save)
        return _cut(window, pixels, resize)

    def _save_resized(self, resized: tuple[str, Box, Pixels], scale: int, centred: bool) -> None:
        if self._policy.has_fixed_resize and self._policy.is_centred == centred:
            self._file.save(*resized)
        else:
            self._save_decoded(scale)

    def _save_decoded(self, scale: int) -> None:
        # The whole image serves any plan, so it becomes the main entry.
        self._file.save_decoded(scale, is_main=scale == 1 and not self._is_draft)


def _leading_resize(operations: Operations) -> tuple[int, Resize | None]:
    """A resize of the whole image that nothing random comes before, and how many steps it ends."""
    for length, operation in enumerate(operations, 1):
        if type(operation) is Resize and operation.box is None:
            return length, operation
        if type(operation) not in (Flip, ToRGB, ToGray):
            break
    return 0, None


def _cut(window: Box, pixels: Pixels, resize: Resize) -> Pixels | None:
    """The resize's own window, out of the pixels of another. None unless it lies inside."""
    (x, y, x_end, y_end), (left, top, right, bottom) = window, resize.window
    if x <= left and y <= top and right <= x_end and bottom <= y_end:
        return pixels[:, top - y : bottom - y, left - x : right - x]
    return None
