"""What an entry was decoded from, and how to tell that it has not changed since."""

import io
import os
import stat
import threading
from contextlib import suppress
from typing import TYPE_CHECKING

from xxhash import xxh3_128_digest

from prefetch.file_versions import current_status, identity_of, version_of
from prefetch.forking import cached_property

if TYPE_CHECKING:
    from prefetch.vision.cache.entry import Entry

FilePath = str | bytes | os.PathLike

READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_PRELOAD_CHUNK = 1 << 20


def name_of(path: FilePath) -> bytes:
    name = os.fsencode(path)
    return name if name.startswith(b"/") else os.path.abspath(name)


class Origin:
    """An encoded image.

    Attributes:
        name: Selects the entry. A file keeps its name when it changes, so the entry is replaced.
        version: If not empty, an equal version means equal content, which then need not be read.
        changed: When the file was last changed, in nanoseconds. 0 for bytes in memory.
        found: A recipe, and the current entry that an earlier lookup has found for it.
        is_open: Whether it holds a descriptor.
    """

    name: bytes
    size: int
    version = b""
    changed = 0
    found: "tuple[str, Entry] | None" = None
    is_open = False

    @property
    def data(self) -> bytes:
        """The content. Decode this: a second read of the file could give other bytes."""
        raise NotImplementedError

    @property
    def digest(self) -> bytes:
        return xxh3_128_digest(self.data)


class Encoded(Origin):
    """Bytes in memory, as from a tar or Arrow file. They are known by their content."""

    data = b""

    def __init__(self, data: bytes) -> None:
        self.data, self.size = data, len(data)

    @cached_property
    def name(self) -> bytes:
        return xxh3_128_digest(self.data)

    @property
    def digest(self) -> bytes:
        return self.name


class EncodedFile(Origin):
    """A regular file. It is opened no sooner than needed, and then stays open until it is read."""

    _file: io.FileIO
    _data: bytes | None = None

    def __init__(self, path: FilePath, opened: io.FileIO | None = None) -> None:
        """`opened` is the file if the caller has it open. It stays open, and at its position."""
        self.name = self._path = os.fsencode(path)
        if not self.name.startswith(b"/"):  # Dropping a ".." after a link would name another file.
            self.name, self._path = name_of(path), os.path.join(os.getcwdb(), self._path)
        if opened is None:
            status = current_status(self._path)
        else:
            self._file, self.is_open, status = opened, True, os.fstat(opened.fileno())
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path!r} is not a regular file")
        self.size, self.changed = status.st_size, status.st_ctime_ns
        self._lock = threading.Lock()  # one thread must not close it while another reads
        self._identity, self.version = identity_of(status), version_of(status)

    def is_unchanged(self, path_or_descriptor: FilePath | int) -> bool:
        """Whether the path or descriptor leads to this version of the file."""
        with suppress(OSError):
            return identity_of(os.stat(path_or_descriptor)) == self._identity
        return False

    def preload(self, nbytes: int) -> None:
        """Open it, and bring up to `nbytes` of it into the page cache."""
        file, nbytes = self._open(), min(nbytes, self.size)
        for _ in range(0, nbytes, _PRELOAD_CHUNK):
            file.read(min(nbytes, _PRELOAD_CHUNK))
        file.seek(0)

    def peek(self) -> bytes:
        """The content, which it does not keep. It stays open."""
        with self._lock:
            return self._read()

    def detach(self) -> int:
        """A descriptor of the file, which the caller must close."""
        with self._lock:
            descriptor = os.dup(self._open().fileno())
            self._release()
        return descriptor

    @property
    def data(self) -> bytes:
        with self._lock:
            if self._data is None:
                self._data = self._read()
                self._release()
            return self._data

    def _open(self) -> io.FileIO:
        if not self.is_open:
            self._file, self.is_open = _OwnFile(self._path), True
            if not self.is_unchanged(self._file.fileno()):
                # The version that was seen may come back, as when a link is moved twice.
                self.version, self._identity = b"", ()
        return self._file

    def _read(self) -> bytes:
        position = (file := self._open()).tell()
        file.seek(0)
        data = file.readall()
        file.seek(position)
        return data

    def _release(self) -> None:
        self.is_open = False
        del self._file


class _OwnFile(io.FileIO):
    """Closes without a warning when it is dropped, as one that was read ahead in vain is."""

    __del__ = io.FileIO.close
