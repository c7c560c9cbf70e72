"""The format of one entry: a head, and then an array.

The head is a header, the caller's metadata, and a checksum for each band of the array's bytes. So
a part of a large array is read and verified without the rest. In the first layout, which is still
read, the header's checksum covers the array too.

Nothing is synced to disk, and writes are not atomic. All that is read is verified, so an entry
that a killed writer, a power loss or anything else has damaged is just a miss. Files are read and
not mapped, as a mapped file that is cut short kills its reader with SIGBUS.
"""

import io
import math
import os
import struct
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_digest, xxh3_64_intdigest, xxh3_128_digest

from prefetch.vision.cache.origin import READ_FLAGS, Origin

FORMAT = 1  # of the folder and the keys
PACKED = b"packed"  # how the metadata starts, if the array holds a JPEG's coefficients

_WHOLE, _BANDED = 0, 1  # the layouts
_BAND, _CHECKSUM = 1 << 15, 8  # bytes
_DTYPES = tuple(map(np.dtype, ("u1", "<u2", ">u2", "<i2", "<i4", "<f4", "<f8", "?", "i1")))
_DTYPES += np.dtype("<u4"), np.dtype("<f2")  # An entry holds its place here, so add to the end.
# The stamp comes first and is outside the checksum, so that it can be renewed in place.
_PREFIX = struct.Struct("<16sQ")  # stamp, checksum of the rest of the head
# Key, origin's digest, metadata's size, dtype, ndim, shape, layout.
_HEADER = struct.Struct("<16s16sIBB4IH")
_METADATA_START = _PREFIX.size + _HEADER.size
_ALIGNMENT = 16  # of the array
_FIRST_READ = 4096


class Entry(NamedTuple):
    """An entry's head.

    Attributes:
        digest: Of the content that the array was decoded from.
        is_banded: If not, nothing vouches for the metadata until `read` has succeeded.
    """

    path: str
    head: bytes
    metadata: bytes
    digest: bytes
    shape: list[int]
    dtype: np.dtype
    nbytes: int
    is_banded: bool
    last_used: int

    def is_of(self, origin: Origin) -> bool:
        """Whether the entry is known to be of this version of the origin, which is not read."""
        return bool(origin.version) and self.head.startswith(_stamp_of(origin, self.digest))

    def renew_stamp(self, origin: Origin) -> None:
        """Spare the next lookup the reading of an origin that has the entry's digest."""
        if origin.version:
            with suppress(OSError), io.FileIO(self.path, "r+") as file:
                file.write(_stamp_of(origin, self.digest))
                # Pruning goes by this time, and must not take the write for a use.
                os.utime(self.path, ns=(self.last_used, self.last_used))

    def read(self, start: int = 0, stop: int | None = None) -> np.ndarray | None:
        """A new array, valid from byte `start` to `stop`. None if that part is damaged or gone."""
        array, head = np.empty(self.shape, self.dtype), self.head
        if not self.is_banded:
            start, stop = 0, None
        first, end = start // _BAND, -(-(self.nbytes if stop is None else stop) // _BAND)
        part = array.reshape(-1).view(np.uint8).data[first * _BAND : end * _BAND]
        try:
            if _read_into(part, self.path, len(head) + first * _BAND) != len(part):
                return None
        except OSError:
            return None
        if self.is_banded:
            offset = _METADATA_START + len(self.metadata) + first * _CHECKSUM
            return array if head.startswith(_checksums(part), offset) else None
        checksum = xxh3_64(head[_PREFIX.size :])
        checksum.update(part)
        return array if checksum.intdigest() == _PREFIX.unpack_from(head)[1] else None


def key_of(name: bytes, recipe: str) -> bytes:
    return xxh3_128_digest(b"%d\0%b\0%b" % (FORMAT, recipe.encode(), name))


def can_hold(array: np.ndarray) -> bool:
    return array.dtype in _DTYPES and array.ndim <= 4


def size_of(array_bytes: int, metadata_size: int = 0, layout: int = _BANDED) -> int:
    bands = -(-array_bytes // _BAND) if layout == _BANDED else 0
    head = _METADATA_START + metadata_size + bands * _CHECKSUM
    return head + -head % _ALIGNMENT + array_bytes


def write(file: BinaryIO, key: bytes, origin: Origin, array: np.ndarray, metadata: bytes) -> None:
    digest, shape = origin.digest, (*array.shape, 0, 0, 0, 0)[:4]
    body = np.ascontiguousarray(array).reshape(-1).view(np.uint8).data
    dtype = _DTYPES.index(array.dtype)
    head = _HEADER.pack(key, digest, len(metadata), dtype, array.ndim, *shape, _BANDED)
    padded = size_of(len(body), len(metadata)) - len(body) - _PREFIX.size
    head = (head + metadata + _checksums(body)).ljust(padded, b"\0")
    stamp = _stamp_of(origin, digest) if origin.version else b""
    file.write(_PREFIX.pack(stamp, xxh3_64_intdigest(head)) + head)
    file.write(body)


def read_head(path: str, key: bytes, owner: int | None) -> Entry | None:
    """The entry at `path`. None if its head is damaged, or it has another key or `owner`."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        head, status = os.read(descriptor, _FIRST_READ), os.fstat(descriptor)
        if len(head) < _METADATA_START or owner not in (None, status.st_uid):
            return None
        found, digest, size, dtype, ndim, *shape, layout = _HEADER.unpack_from(head, _PREFIX.size)
        if found != key or dtype >= len(_DTYPES) or layout > _BANDED:
            return None
        shape, dtype = shape[:ndim], _DTYPES[dtype]
        array_bytes = math.prod(shape) * dtype.itemsize
        if status.st_size != size_of(array_bytes, size, layout):
            return None
        end = status.st_size - array_bytes
        head = head[:end] if end <= len(head) else head + os.read(descriptor, end - len(head))
    finally:
        os.close(descriptor)
    is_banded = layout == _BANDED
    if is_banded and xxh3_64_intdigest(head[_PREFIX.size :]) != _PREFIX.unpack_from(head)[1]:
        return None
    metadata = head[_METADATA_START : _METADATA_START + size]
    used = status.st_mtime_ns
    return Entry(path, head, metadata, digest, shape, dtype, array_bytes, is_banded, used)


def _stamp_of(origin: Origin, digest: bytes) -> bytes:
    """A hash that ties a file's version to its digest, so that a lookup need not read the file."""
    return xxh3_128_digest(origin.version + digest)


def _checksums(bands: memoryview) -> bytearray:
    checksums = bytearray()
    for start in range(0, len(bands), _BAND):
        checksums += xxh3_64_digest(bands[start : start + _BAND])
    return checksums


def _read_into(buffer: memoryview, path: str, offset: int) -> int | None:
    descriptor = os.open(path, READ_FLAGS)
    try:
        if hasattr(os, "preadv"):  # a file object costs a fifth of a lookup
            return os.preadv(descriptor, [buffer], offset)
        os.lseek(descriptor, offset, os.SEEK_SET)
        return io.FileIO(descriptor, closefd=False).readinto(buffer)
    finally:
        os.close(descriptor)
