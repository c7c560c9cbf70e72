"""One session's access to files: reading ahead, the cache, and the files that are left unread."""

import io
import weakref
from collections.abc import Sequence
from contextlib import suppress
from typing import Any

from prefetch.vision.cache import Cache, EncodedFile, Origin
from prefetch.vision.cache.policy import CachePolicy
from prefetch.vision.cache.unopened import UnopenedFile, unopened
from prefetch.vision.context import current
from prefetch.vision.pool import Pool
from prefetch.vision.read.ahead import ReadAhead
from prefetch.vision.read.decode_ahead import DecodeAhead
from prefetch.vision.read.forecast import Forecast
from prefetch.vision.read.unreadable import SubstitutingDataset, Unreadable


class FileAccess:
    """The state that a session's readers share.

    Attributes:
        policy: None without a cache.
        decoding: None without a pool, and with a cache, which spares most decoding.
        encoded_sizes: Of the files that this batch has written itself, as JPEG augmentation does.
            Those will not come again, and stay out of the cache.
    """

    def __init__(self, cache: Cache | None, pool: Pool, *, is_draft: bool) -> None:
        self.policy = None if cache is None else CachePolicy(cache, is_draft=is_draft)
        self._forecast, self.unreadable = Forecast(), Unreadable()
        self.ahead, self.decoding = ReadAhead(self._forecast, self.policy), None
        if pool.threads and cache is None:
            self.decoding = DecodeAhead(self._forecast, self.ahead, pool)
        self.encoded_sizes: set[int] = set()
        self._unopened: list[weakref.ref[UnopenedFile]] = []
        self._unread: list[weakref.ref[Origin]] = []

    def begin_epoch(self) -> None:
        for part in (self._forecast, self.decoding, self.policy):
            if part is not None:
                part.begin_epoch()

    def begin_batch(self, dataset: Any, indices: Sequence[Any]) -> Any:
        """Prepare to read ahead for these indices, and return the dataset to load them from."""
        self._forecast.begin_batch(dataset, indices)
        self.ahead.begin_batch(len(indices))
        if self.policy is not None:
            self.policy.begin_batch(dataset, len(indices))
        if (session := current()).skip_unreadable:
            return SubstitutingDataset(dataset, self.unreadable, session)
        return dataset

    def open_cached(self, path: str | bytes, file: EncodedFile | None) -> io.BufferedReader | None:
        """A stand-in for `open(path, "rb")`, if the cache has the file's current image."""
        if self.policy is None or (raw := unopened(self.policy.cache, path, file)) is None:
            return None
        self._unopened.append(weakref.ref(raw))
        self._unread.append(weakref.ref(raw.origin))
        return io.BufferedReader(raw)

    def put_off(self, origin: Origin) -> None:
        """Note a file that a plan may still have to read."""
        self._unread.append(weakref.ref(origin))

    def read_unopened(self) -> None:
        """Open and read the files that were put off, before something changes or removes them."""
        self._open_streams()
        pending, self._unread = self._unread, []
        for reference in pending:
            if (origin := reference()) is not None:
                with suppress(OSError):  # It raises again if a plan needs it.
                    _ = origin.data

    def end_batch(self) -> None:
        if self.decoding is not None:
            self.decoding.end_batch()
        self.ahead.end_batch()
        self._forecast.end_batch()
        self._open_streams()  # The dataset has kept them.
        self._unread = [reference for reference in self._unread if reference() is not None]
        self.encoded_sizes.clear()
        self.unreadable.begin_sample()

    @property
    def has_unconfirmed(self) -> bool:
        return self.policy is not None and bool(self.policy.unconfirmed)

    def save_unconfirmed(self) -> None:
        """Run the saves that the policy has put off. Call it after a batch's last image."""
        while self.policy is not None and self.policy.unconfirmed:
            self.policy.unconfirmed.pop()()

    def close(self) -> None:
        self.ahead.stop()

    def _open_streams(self) -> None:
        streams, self._unopened = self._unopened, []
        for reference in streams:
            if (raw := reference()) is not None and not raw.closed:
                with suppress(OSError):  # It raises again if it is read.
                    raw.fileno()
