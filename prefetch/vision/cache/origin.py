"""What an entry was decoded from, and how to tell that it has not changed since."""

import os
import stat
import threading
import time
from functools import cached_property

from xxhash import xxh3_128_digest

# Timestamps tick as slowly as every 2 s, so a younger file can change again and keep its times.
SETTLED_NS = 3 * 10**9
# Windows has no change time, and a copy restores the modification time.
_HAS_CHANGE_TIME = os.name == "posix"
READ_FLAGS = os.O_RDONLY | getattr(os, "O_BINARY", 0) | getattr(os, "O_NONBLOCK", 0)
_CHUNK = 1 << 16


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
    def name(self) -> bytes:  # type: ignore[override]
        return xxh3_128_digest(self._data)

    @property
    def data(self) -> bytes:
        return self._data

    @property
    def digest(self) -> bytes:
        return self.name


class EncodedFile(Origin):
    """A regular file. It stays open until it is read, so it may be deleted or renamed meanwhile.

    Opening it also checks the permission to read, and makes NFS refresh the timestamps.
    """

    _descriptor = -1
    _data: bytes | None = None

    def __init__(self, path: str | bytes | os.PathLike[str], descriptor: int | None = None) -> None:
        """`descriptor` is that of the file if the caller has it open. It stays as it is."""
        if descriptor is not None and hasattr(os, "pread"):
            self._descriptor = os.dup(descriptor)
        else:
            self._descriptor = os.open(path, READ_FLAGS)
            if descriptor is not None and not os.path.sameopenfile(descriptor, self._descriptor):
                raise OSError(f"{path!r} has been replaced since it was opened")
        status = os.fstat(self._descriptor)
        if not stat.S_ISREG(status.st_mode):
            raise OSError(f"{path!r} is not a regular file")
        self.size, self.changed = status.st_size, status.st_ctime_ns
        self._lock = threading.Lock()  # one thread must not close it while another reads
        self.name = name_of(path)
        times = status.st_mtime_ns, status.st_ctime_ns
        if _HAS_CHANGE_TIME and times[1] and time.time_ns() - max(times) > SETTLED_NS:
            self.version = b"%d %d %d %d %d" % (status.st_dev, status.st_ino, self.size, *times)

    @property
    def data(self) -> bytes:
        with self._lock:
            if self._data is None:
                parts = [self._read(self.size, 0)]
                while part := self._read(_CHUNK, sum(map(len, parts))):  # it may have grown
                    parts.append(part)
                self._data = b"".join(parts)
                self.close()
            return self._data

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
