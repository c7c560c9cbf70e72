"""What an entry was decoded from, and how to tell that it has not changed since."""

import ctypes
import os
import stat
import sys
import threading
import time
from contextlib import suppress

from xxhash import xxh3_128_digest

from prefetch.forking import cached_property

# Timestamps tick as slowly as every 2 s, so a younger file can change again and keep its times.
SETTLED_NS = 3 * 10**9
# Windows has no change time, and a copy restores the modification time.
_HAS_CHANGE_TIME = os.name == "posix"
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_CHUNK, _PRELOAD_CHUNK = 1 << 16, 1 << 20
_statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
_STATX_OUTPUT = ctypes.create_string_buffer(256)  # which is never read
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = -100, 0x2000, 0x7FF


def name_of(path: str | bytes | os.PathLike[str]) -> bytes:
    name = os.fsencode(path)
    return name if name.startswith(b"/") else os.path.abspath(name)


class Origin:
    """An encoded image.

    Attributes:
        name: Selects the entry. A file keeps its name when it changes, so the entry is replaced.
        version: If not None, an equal version means equal content, which then need not be read.
        changed: When the file was last changed, in nanoseconds. 0 for bytes in memory.
    """

    name: bytes
    size: int
    version: bytes | None = None
    changed: int = 0

    @property
    def is_open(self) -> bool:
        return False

    def was_settled_at(self, time_ns: int) -> bool:
        """Whether the file was certainly this version at that time already."""
        return self.version is not None and time_ns - self.changed > SETTLED_NS

    @property
    def data(self) -> bytes:
        """The content. Decode this: a second read of the file could give other bytes."""
        raise NotImplementedError

    @property
    def digest(self) -> bytes:
        return xxh3_128_digest(self.data)


class Encoded(Origin):
    """Bytes in memory, as from a tar or Arrow file. They are known by their content."""

    def __init__(self, data: bytes) -> None:
        self._data, self.size = data, len(data)

    @cached_property
    def name(self) -> bytes:
        return xxh3_128_digest(self._data)

    @property
    def data(self) -> bytes:
        return self._data

    @property
    def digest(self) -> bytes:
        return self.name


class EncodedFile(Origin):
    """A regular file. It is opened no sooner than needed, and then stays open until it is read."""

    _descriptor = -1
    _data: bytes | None = None
    _identity: tuple[int, ...] = ()

    def __init__(self, path: str | bytes | os.PathLike[str], descriptor: int | None = None) -> None:
        """`descriptor` is that of the file if the caller has it open. It stays as it is."""
        self.name = self._path = os.fsencode(path)
        if not self.name.startswith(b"/"):  # Dropping a ".." after a link would name another file.
            self.name, self._path = name_of(path), os.path.join(os.getcwdb(), self._path)
        if descriptor is None:
            status = _current_status(self._path)
        else:
            if hasattr(os, "pread"):
                self._descriptor = os.dup(descriptor)
            elif not os.path.sameopenfile(descriptor, self._open()):
                raise OSError(f"{path!r} has been replaced since it was opened")
            status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path!r} is not a regular file")
        self.size, self.changed = status.st_size, status.st_ctime_ns
        self._lock = threading.Lock()  # one thread must not close it while another reads
        self._identity = identity = _identity_of(status)
        if _HAS_CHANGE_TIME and self.changed and time.time_ns() - max(identity[3:]) > SETTLED_NS:
            self.version = b"%d %d %d %d %d" % identity

    @property
    def is_open(self) -> bool:
        return self._descriptor >= 0

    def is_unchanged(self, path_or_descriptor: str | bytes | os.PathLike[str] | int) -> bool:
        """Whether the path or descriptor leads to this version of the file."""
        with suppress(OSError):
            return _identity_of(os.stat(path_or_descriptor)) == self._identity
        return False

    def preload(self, nbytes: int) -> None:
        """Open it, and bring up to `nbytes` of it into the page cache."""
        descriptor, nbytes = self._open(), min(nbytes, self.size)
        for _ in range(0, nbytes, _PRELOAD_CHUNK):
            os.read(descriptor, min(nbytes, _PRELOAD_CHUNK))
        os.lseek(descriptor, 0, os.SEEK_SET)

    def detach(self) -> int:
        """A descriptor of the file, which the caller must close."""
        with self._lock:
            descriptor, self._descriptor = self._open(), -1
        return descriptor

    @property
    def data(self) -> bytes:
        with self._lock:
            if self._data is None:
                self._open()
                parts = [self._read(self.size, 0)]
                while part := self._read(_CHUNK, sum(map(len, parts))):  # it may have grown
                    parts.append(part)
                self._data = b"".join(parts)
                self.close()
            return self._data

    def _open(self) -> int:
        if self._descriptor < 0:
            self._descriptor = os.open(self._path, os.O_RDONLY | getattr(os, "O_BINARY", 0))
            if not self.is_unchanged(self._descriptor):
                # The version that was seen may come back, as when a link is moved twice.
                self.version, self._identity = None, ()
        return self._descriptor

    def _read(self, size: int, offset: int) -> bytes:
        if hasattr(os, "pread"):  # leaves alone the position, which a duplicate or a fork shares
            return os.pread(self._descriptor, size, offset)
        os.lseek(self._descriptor, offset, os.SEEK_SET)
        return os.read(self._descriptor, size)

    def close(self) -> None:
        descriptor, self._descriptor = self._descriptor, -1
        if descriptor >= 0:
            os.close(descriptor)

    __del__ = close


def _current_status(path: bytes) -> os.stat_result:
    """`os.stat`, after a refresh. NFS and FUSE would otherwise answer from memory for a while."""
    if _statx is not None:
        _statx(_AT_FDCWD, path, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_OUTPUT)
    return os.stat(path)


def _identity_of(status: os.stat_result) -> tuple[int, ...]:
    return status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns, status.st_ctime_ns
