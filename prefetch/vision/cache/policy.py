"""What a loader's earlier images tell about the next. It decides what to cache, never a value."""

import math
from collections.abc import Callable, Sized
from contextlib import suppress
from typing import Literal

from prefetch.vision.cache.cache import Cache
from prefetch.vision.cache.notes import MAIN_KEYS, notes_of
from prefetch.vision.cache.origin import EncodedFile, Origin
from prefetch.vision.plan import Box, Resize, Size

_IMAGES_TO_CONFIRM = 4  # that go through the same resize, before it counts as fixed
_MAX_GROWTH = 4  # of a resize's result over the decoded image, for it to be cached instead
_USABLE_ROOM = 0.9  # of the cache's, as the dataset's size is an estimate
_PACKED_GROWTH = 1.4  # of a photo's packed form over its file
_LEAST_BYTES_TO_PACK = 4096  # No entry takes less on disk.


def packed_size_of(origin: Origin) -> int:
    """About how many bytes a JPEG's packed form takes."""
    return int(_PACKED_GROWTH * origin.size)


class CachePolicy:
    """One session's use of a cache.

    Attributes:
        is_draft: Whether a JPEG may be decoded at a reduced scale.
        cache_coverage: Whether the cached files have had all the pixels that were asked of them.
        file_recipes: Those under which files have been looked up.
        has_fixed_resize: One rule, such as "the shorter side is 256", gave all images their sizes.
        is_centred: Every resize so far was kept whole, or cropped in the centre.
        is_confirmed: Enough images have been observed to trust those two.
        unconfirmed: The saves that wait for that, or for the end of the batch.
    """

    def __init__(self, cache: Cache, *, is_draft: bool = False) -> None:
        self.cache, self.is_draft = cache, is_draft
        self._length: int | None = None  # of the dataset. 0 stands for an unknown one.
        self._samples = self._seen = self._weighed = self._weight = 0  # for `prefers_packed`
        self.cache_coverage: Literal["unknown", "full", "partial"] = "unknown"
        self.file_recipes: set[str] = set()
        self.unconfirmed: list[Callable[[], None]] = []
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._rules: set[tuple[str, object]] = set()
        self._images = 0
        self.has_fixed_resize, self.is_centred, self.is_confirmed = False, True, False
        if self.cache_coverage == "partial":
            self.cache_coverage = "unknown"
        self._length = None

    def begin_batch(self, dataset: object, samples: int) -> None:
        self._samples += samples
        if self._length is None:
            self._length = 0
            with suppress(Exception):  # A dataset may declare a length that it cannot tell.
                self._length = len(dataset) if isinstance(dataset, Sized) else 0

    def prefers_packed(self, nbytes: int, origin: Origin) -> bool:
        """Whether to store a JPEG's packed form, in the place of so many bytes of pixels.

        That is so unless the dataset will fit as pixels, to judge by the images so far.
        """
        self._weighed += 1
        self._weight += nbytes
        per_sample = self._seen / self._samples if self._samples else 1
        images = (self._length or math.inf) * max(per_sample, 1)
        fits = images * self._weight / self._weighed <= _USABLE_ROOM * self.cache.room
        return not fits and nbytes > max(packed_size_of(origin), _LEAST_BYTES_TO_PACK)

    def observe(self, resize: Resize | None, file_size: Size) -> None:
        """Note the resize that a whole image starts with. None stands for one to its own size."""
        if self._images and not self._rules:
            return
        size = file_size if resize is None else resize.size
        rules: set[tuple[str, object]] = {("both", size), ("short", min(size)), ("long", max(size))}
        self._rules = self._rules & rules if self._images else rules
        self._images += 1
        self.has_fixed_resize = bool(self._rules)
        self.is_confirmed = self._images >= _IMAGES_TO_CONFIRM
        if resize is not None:
            left, top, right, bottom = resize.window
            self.is_centred &= abs(left + right - size[0]) <= 1 and abs(top + bottom - size[1]) <= 1

    def window_to_cache(self, resize: Resize, file_size: Size) -> Box | None:
        """The part of a resize's result that later epochs will ask for, if that is known."""
        window = resize.window if self.is_centred else (0, 0, *resize.size)
        area = (window[2] - window[0]) * (window[3] - window[1])
        is_small = area <= _MAX_GROWTH * file_size[0] * file_size[1]
        return window if self.has_fixed_resize and is_small else None

    def record(self, *, hit: bool, packed: bool = False) -> None:
        """Count one image."""
        self._seen += 1
        self.cache.record(hit=hit, packed=packed)
        if self.cache_coverage == "unknown" and (hit or not self.cache.was_full):
            self.cache_coverage = "full"

    def expects_hit(self, file: EncodedFile) -> bool:
        """Whether this loader is likely to get the file's image without opening it."""
        if self.cache_coverage != "partial":
            for recipe in tuple(self.file_recipes):
                if (entry := self.cache.peek(file.name, recipe)) and entry.is_of(file):
                    file.found = recipe, entry
                    if recipe not in MAIN_KEYS.values():
                        return True
                    return bool((notes := notes_of(entry)) and notes.opened)
        return False
