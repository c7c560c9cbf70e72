"""What a loader's earlier images tell about the next. It decides what to cache, never a value."""

import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

from prefetch.vision.cache import Origin
from prefetch.vision.context import current
from prefetch.vision.plan import Box, Resize, Size
from prefetch.vision.read.ahead import ReadAhead
from prefetch.vision.read.unopened import UnopenedFile
from prefetch.vision.read.unreadable import SubstitutingDataset, Unreadable

_IMAGES_TO_CONFIRM = 4  # that go through the same resize, before it counts as fixed
_MAX_GROWTH = 4  # of a resize's result over the decoded image, for it to be cached instead
_MAX_UNREAD_FILES = 64  # that hold a descriptor


class History:
    """What one session has learnt from its images, and the files that it has left unread.

    Attributes:
        is_centred: Whether every resize so far was kept whole, or cropped in the centre.
        encoded_sizes: Of the files that this batch has written itself, as JPEG augmentation does.
        unopened: What `open` has returned in this batch for files whose images are cached.
        last_opened: The latest image that Pillow has opened itself, its state then, and the time.
        just_missed: The path of `Image.open`'s cache miss, which Pillow's `open` need not look up.
        file_recipes: Those under which this loader has looked files up in the cache.
        needs_no_files: Whether the cache has had all the pixels that this loader asked for.
            None until a first image has shown it.
    """

    def __init__(self) -> None:
        self.encoded_sizes: set[int] = set()
        self.needs_no_files: bool | None = None
        self.ahead, self.unreadable = ReadAhead(), Unreadable()
        self.unopened: list[weakref.ref[UnopenedFile]] = []
        self.last_opened: tuple[Callable[[], object], bytes, int] = lambda: None, b"", 0
        self.just_missed: str | bytes | None = None
        self.file_recipes: set[str] = set()
        self._unread: weakref.WeakSet[Origin] = weakref.WeakSet()
        self._unconfirmed: list[Callable[[], None]] = []
        self.begin_epoch()

    def begin_epoch(self) -> None:
        self._rules: set[tuple[str, object]] | None = None
        self._images, self.is_centred = 0, True
        self.needs_no_files = self.needs_no_files or None
        self.ahead.begin_epoch()

    @property
    def has_fixed_resize(self) -> bool:
        """Whether one rule, such as "the shorter side is 256", gave every image so far its size."""
        return bool(self._rules)

    def observe(self, resize: Resize | None, file_size: Size) -> None:
        """Note the resize that a whole image starts with. None stands for one to its own size."""
        if self._rules is not None and not self._rules:
            return
        size = file_size if resize is None else resize.size
        rules: set[tuple[str, object]] = {("both", size), ("short", min(size)), ("long", max(size))}
        self._rules = rules if self._rules is None else self._rules & rules
        self._images += 1
        if resize is not None:
            left, top, right, bottom = resize.window
            self.is_centred &= abs(left + right - size[0]) <= 1 and abs(top + bottom - size[1]) <= 1

    @property
    def is_confirmed(self) -> bool:
        return self._images >= _IMAGES_TO_CONFIRM

    def window_to_cache(self, resize: Resize, file_size: Size) -> Box | None:
        """The part of a resize's result that later epochs will ask for, if that is known."""
        window = resize.window if self.is_centred else (0, 0, *resize.size)
        area = (window[2] - window[0]) * (window[3] - window[1])
        is_small = area <= _MAX_GROWTH * file_size[0] * file_size[1]
        return window if self.has_fixed_resize and is_small else None

    def once_confirmed(self, save: Callable[[], None]) -> None:
        """Call `save` when enough images have been observed, or at the end of the batch."""
        if self.is_confirmed:
            save()
        else:
            self._unconfirmed.append(save)

    def leave_unread(self, origin: Origin) -> None:
        """Put off reading a file if the cache has served this loader so far. Else read it now."""
        if self.needs_no_files and not (origin.is_open and len(self._unread) >= _MAX_UNREAD_FILES):
            self._unread.add(origin)
        else:
            _ = origin.data

    def read_files(self) -> None:
        """Open or read the files that were put off, before something changes or removes them."""
        self._open_files()
        with suppress(KeyError):  # None is left.
            while True:
                with suppress(OSError):  # It raises again if a plan needs it.
                    _ = self._unread.pop().data

    def _open_files(self) -> None:
        files, self.unopened = self.unopened, []
        for reference in files:
            if (file := reference()) is not None and not file.closed:
                with suppress(OSError):  # It raises again if it is read.
                    file.fileno()

    def begin_batch(self, dataset: Any, indices: Sequence[Any]) -> Any:
        """Prepare to read ahead for these indices, and return the dataset to load them from."""
        from prefetch.vision.patches.files import is_cached

        session = current()
        is_full = session.cache is not None and session.cache.was_full
        self.ahead.begin_batch(dataset, indices, partial(is_cached, session), is_cache_full=is_full)
        if session.skip_unreadable:
            return SubstitutingDataset(dataset, self.unreadable, session)
        return dataset

    def close(self) -> None:
        self.ahead.stop()

    def end_batch(self) -> None:
        self.ahead.end_batch()
        self._open_files()  # The dataset has kept them.
        self.encoded_sizes.clear()
        self.unreadable.begin_sample()

    @property
    def has_unconfirmed(self) -> bool:
        return bool(self._unconfirmed)

    def save_unconfirmed(self) -> None:
        """Run the saves that `once_confirmed` has put off. Call it after a batch's last image."""
        while self._unconfirmed:
            self._unconfirmed.pop()()
