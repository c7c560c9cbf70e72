"""A loader's view of the cache: look an image up, store it, and report on both."""

import os
import time
import warnings
from collections.abc import Mapping
from contextlib import suppress
from itertools import islice
from typing import Any

import numpy as np

from prefetch.sizes import parse_size
from prefetch.stats.figures import CacheFigures
from prefetch.vision.cache import entry
from prefetch.vision.cache.entry import FORMAT, Entry
from prefetch.vision.cache.lifetime import Lease
from prefetch.vision.cache.machine import (
    USER_ID,
    default_budget,
    temporary_folder,
)
from prefetch.vision.cache.origin import Encoded, Origin
from prefetch.vision.cache.store import Store
from prefetch.vision.context import count, note_off, note_on, timed, unpatched

FOLDER_PREFIX = "prefetch-cache-v"
FULL = "it is full"

_HITS, _MISSES, _PACKED = "cache hits", "cache misses", "cache packed"
_WRITE_ERROR = "cache write error: "
_SAMPLE = 1000  # entries
_DELETED = FileNotFoundError | FileExistsError  # what a race with the folder's deletion raises


def open_cache(cache: object, cache_size: object) -> "Cache | None":
    """The cache for `optimize`'s two options."""
    limit = None if cache_size is None else parse_size(cache_size)
    if cache is False or cache is None:
        return None
    if cache is True:
        return Cache(None, limit)
    if not isinstance(cache, str | os.PathLike):
        raise TypeError(f"cache must be True, False or a folder, got {cache!r}")
    if not os.fspath(cache):
        raise ValueError("cache is an empty path; pass a folder, or True for a temporary cache")
    folder = os.path.abspath(os.path.expanduser(os.fsdecode(cache)))
    if os.path.exists(folder) and not os.path.isdir(folder):
        raise NotADirectoryError(f"cache must be a folder, but {folder} is a file")
    return Cache(folder, limit)


def store_in(folder: str) -> Store:
    return Store(os.path.join(folder, f"{FOLDER_PREFIX}{FORMAT}"))


def temporary_store_in(folder: str) -> Store:
    """This user's temporary cache. It has a kept one's name, followed by the user's number."""
    return Store(f"{store_in(folder).root}-{USER_ID or 0}")


def packed_share(store: Store) -> float:
    """The share of the entries that are packed. Names are hashes, so the first are a sample."""
    packed = total = 0
    for listed in islice(store.entries(), _SAMPLE):
        with suppress(OSError):
            if (found := entry.read_head(listed.path, store.key_at(listed.path), None)) is not None:
                packed, total = packed + found.metadata.startswith(entry.PACKED), total + 1
    return packed / max(total, 1)


class Cache:
    """Maps an origin and a recipe to pixels, and owns the loader's lease on the store.

    The recipe names all else that the pixels depend on: decoder, version, settings and steps.
    `attach`, `supervise` and `figures` are for the loader's process. The other methods are for
    any thread that loads samples, and never raise for a fault of the cache.

    Attributes:
        room: What was left of the budget when the loader joined.
        was_full: Whether this process's latest entry found no room.
    """

    def __init__(self, folder: str | None, limit: int | None) -> None:
        self._folder, self._limit = folder, limit
        self._lease: Lease | None = None
        self._error: str | None = None  # why this process has stopped writing
        self._has_warned = self.was_full = self._is_waiting = False
        self.budget = self.room = limit or 0
        self._opened = time.time_ns()
        self.attach()

    def __getstate__(self) -> dict[str, Any]:
        return vars(self) | {"_lease": None}

    def attach(self) -> None:
        """Become a user of the store, unless this process is one. Call it before workers start."""
        if self._lease is not None and self._lease.is_held():
            return
        has_joined = self._lease is not None or self._is_waiting
        self._lease, self._error, self._is_waiting = None, None, False
        if self._folder is None:
            self.store = temporary_store_in(temporary_folder())
        else:
            self.store = store_in(self._folder)
        try:
            self._lease = Lease(self.store, temporary=self._folder is None, limit=self._limit)
            with self.store.ledger() as ledger:
                self.budget = self._limit or default_budget(self.store.root, ledger.size)
                ledger.budget = self.budget
        except OSError as error:
            # A suspended job holds the ledger, or the folder is still being deleted.
            if isinstance(error, TimeoutError) or (has_joined and isinstance(error, _DELETED)):
                self._lease, self._is_waiting = None, True  # `supervise` tries again.
                with suppress(OSError):  # Workers that start meanwhile keep this budget.
                    held = self.store.peek().size
                    self.budget = self.budget or default_budget(self.store.root, held)
            else:
                self._error = _reason(error)
                self._warn(self._error)
        ledger = self.store.peek()
        self._run_start, self.room = ledger.run_start, self.budget - ledger.size
        # A kept cache may be read-only. A temporary one that we cannot join may be anybody's.
        self._is_trusted = self._folder is not None or self._lease is not None or self._is_waiting

    def supervise(self, counts: Mapping[str, int]) -> None:
        """Act on the counters that came with a batch: warn once, and restore a deleted folder."""
        if self._lease is not None or self._is_waiting:
            self.attach()
        for name in counts:
            if name.startswith(_WRITE_ERROR):
                self._warn(name.removeprefix(_WRITE_ERROR))

    def figures(self, counts: Mapping[str, int]) -> CacheFigures:
        hits, misses, packed = (counts.get(name, 0) for name in (_HITS, _MISSES, _PACKED))
        return CacheFigures(hits, misses, self.store.peek().size, self.budget, packed)

    def record(self, *, hit: bool, packed: bool) -> None:
        """Count one image."""
        count(_HITS if hit else _MISSES)
        if packed:
            count(_PACKED)
        if hit:
            note_on("decode", "from the cache, packed" if packed else "from the cache")
        if not hit and self._error is not None:
            note_off("cache", f"cannot write to it: {self._error}")
        elif not hit and self.was_full:
            note_off("cache", FULL)
        else:
            note_on("cache")

    def find(self, origin: Origin, recipe: str) -> Entry | None:
        """The entry for the origin as it is now. That is read, unless its version tells."""
        found = self.peek(origin.name, recipe)
        if found is not None and not found.is_of(origin):
            if origin.digest != found.digest:
                return None
            found.renew_stamp(origin)
        return found

    def peek(self, name: bytes, recipe: str) -> Entry | None:
        """The entry for the origin of that name. It may be out of date."""
        if not self._is_trusted:
            return None
        key = entry.key_of(name, recipe)
        owner = USER_ID if self._folder is None else None
        try:
            return entry.read_head(self.store.path_of(key), key, owner)
        except OSError:
            return None

    def read(self, found: Entry, start: int = 0, stop: int | None = None) -> np.ndarray | None:
        """As `Entry.read`. An entry that a run does not read may be evicted before the next."""
        with timed("cache"):
            if found.last_used < self._run_start:
                with suppress(OSError):
                    os.utime(found.path)
            return found.read(start, stop)

    def identify(self, origin: Origin, recipe: str) -> Origin:
        """The origin to look a file up by: itself, or its content if its name may not come again.

        A file that has appeared since the cache was opened is probably a download.
        """
        if origin.changed <= self._opened or self.peek(origin.name, recipe):
            return origin
        return Encoded(origin.data)

    def has_room(self, origin: Origin, recipe: str, pixel_bytes: int) -> bool:
        """Whether to compute an entry that would not be computed without a cache."""
        if self._error is None and self.was_full:  # asking takes the ledger's lock
            key, size = entry.key_of(origin.name, recipe), entry.size_of(pixel_bytes)
            try:
                return self.store.has_room(key, size, self.budget)
            except OSError as error:
                self._stop_writing(error)
                return False
        return self._error is None

    def save(self, origin: Origin, recipe: str, pixels: np.ndarray, metadata: bytes = b"") -> None:
        """Store what was computed from `origin.data`, if there is room."""
        if self._error is not None or not entry.can_hold(pixels):
            return
        key, size = entry.key_of(origin.name, recipe), entry.size_of(pixels.nbytes, len(metadata))
        file = None
        try:
            with (
                timed("cache"),
                unpatched(),
            ):  # Replacing an entry is no change to the dataset's files.
                file = self.store.create(key, size, self.budget)
            self.was_full = file is None
            if file is not None:
                with timed("cache"), file:
                    entry.write(file, key, origin, pixels, metadata)
        except OSError as error:
            self._stop_writing(error)
            if file is not None:
                with suppress(OSError):
                    self.store.discard(key)

    def _stop_writing(self, error: OSError) -> None:
        # These pass: the parent restores a deleted folder, a suspended job lets go of the ledger,
        # and Windows guards an entry only while it is being read.
        is_sharing_violation = getattr(error, "winerror", None) == 32
        if isinstance(error, _DELETED | TimeoutError) or is_sharing_violation:
            return
        self._error = _reason(error)
        count(_WRITE_ERROR + self._error)

    def _warn(self, reason: str) -> None:
        if not self._has_warned:
            self._has_warned = True
            warnings.warn(
                f"prefetch cannot write to the image cache in {self.store.root}: {reason}. Images "
                "that it lacks are decoded each time. Free some space, or pass another folder as "
                "`cache`",
                RuntimeWarning,
                stacklevel=2,
            )


def _reason(error: OSError) -> str:
    return error.strerror or type(error).__name__
