"""The format of one entry: a header, the caller's metadata, and the pixels.

Nothing is synced to disk, and writes are not atomic. The checksum is verified at every read, so
an entry that a killed writer, a power loss or anything else has damaged is just a miss. Files are
read and not mapped, as a mapped file that is cut short kills its reader with SIGBUS.
"""

import io
import math
import os
import struct
from contextlib import suppress
from typing import BinaryIO, NamedTuple

import numpy as np
from xxhash import xxh3_64, xxh3_64_intdigest, xxh3_128_digest

from prefetch.vision.cache.origin import READ_FLAGS, Origin

FORMAT = 1

_DTYPES = tuple(map(np.dtype, ("u1", "<u2", ">u2", "<i2", "<i4", "<f4", "<f8", "?", "i1")))
# The stamp comes first and is outside the checksum, so that it can be renewed in place.
_PREFIX = struct.Struct("<16sQ")  # stamp, checksum of all that follows
_HEADER = struct.Struct("<16s16sIBB4I2x")  # key, origin's digest, metadata size, dtype, ndim, shape
_METADATA_START = _PREFIX.size + _HEADER.size
_FIRST_READ = 4096


class Entry(NamedTuple):
    pixels: np.ndarray
    metadata: bytes
    path: str
    last_used: int
    digest: bytes  # of the content that the pixels were decoded from


class Head(NamedTuple):
    """An entry without its pixels."""

    metadata: bytes
    digest: bytes
    stamp: bytes

    def is_of(self, origin: Origin) -> bool:
        """Whether the entry is known to be of this version of the origin, which is not read."""
        return _stamp_of(origin, self.digest) == self.stamp


def key_of(name: bytes, recipe: str) -> bytes:
    return xxh3_128_digest(b"%d\0%b\0%b" % (FORMAT, recipe.encode(), name))


def _stamp_of(origin: Origin, digest: bytes) -> bytes | None:
    """A hash that ties a file's version to its digest, so that a lookup need not read the file."""
    return origin.version and xxh3_128_digest(origin.version + digest)


def can_hold(pixels: np.ndarray) -> bool:
    return pixels.dtype in _DTYPES and pixels.ndim <= 4


def size_of(pixel_bytes: int, metadata: bytes = b"") -> int:
    return _pixels_start(len(metadata)) + pixel_bytes


def write(file: BinaryIO, key: bytes, origin: Origin, pixels: np.ndarray, metadata: bytes) -> None:
    digest, shape = origin.digest, (*pixels.shape, 0, 0, 0, 0)[:4]
    head = _HEADER.pack(
        key, digest, len(metadata), _DTYPES.index(pixels.dtype), pixels.ndim, *shape
    )
    head = (head + metadata).ljust(_pixels_start(len(metadata)) - _PREFIX.size, b"\0")
    body = np.ascontiguousarray(pixels).reshape(-1).view(np.uint8).data
    checksum = xxh3_64(head)
    checksum.update(body)
    file.write(_PREFIX.pack(_stamp_of(origin, digest) or b"", checksum.intdigest()) + head)
    file.write(body)


def read(path: str, key: bytes, origin: Origin, owner: int | None) -> Entry | None:
    """Read an entry. None if it is damaged or out of date, or has another key or `owner`."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        status = os.fstat(descriptor)
        if status.st_size < _METADATA_START or owner not in (None, status.st_uid):
            return None
        content = np.empty(status.st_size, np.uint8)
        if _read_into(descriptor, view := content.data) != len(content):
            return None
    finally:
        os.close(descriptor)
    stamp, checksum = _PREFIX.unpack_from(view)
    if checksum != xxh3_64_intdigest(view[_PREFIX.size :]):
        return None
    found, digest, metadata_size, dtype, ndim, *shape = _HEADER.unpack_from(view, _PREFIX.size)
    start, shape = _pixels_start(metadata_size), shape[:ndim]
    if found != key or dtype >= len(_DTYPES):
        return None
    if len(content) != start + math.prod(shape) * _DTYPES[dtype].itemsize:
        return None
    if _stamp_of(origin, digest) != stamp:
        if origin.digest != digest:
            return None
        if current_stamp := _stamp_of(origin, digest):  # It spares the next lookup the reading.
            with suppress(OSError), io.FileIO(path, "r+") as writable:
                writable.write(current_stamp)
    pixels = np.ndarray(shape, _DTYPES[dtype], content, start)
    metadata = bytes(view[_METADATA_START : _METADATA_START + metadata_size])
    return Entry(pixels, metadata, path, status.st_mtime_ns, digest)


def read_head(path: str, key: bytes, owner: int | None) -> Head | None:
    """As `read`, but the checksum does not vouch for the metadata, and it may be out of date."""
    descriptor = os.open(path, READ_FLAGS)
    try:
        start = os.read(descriptor, _FIRST_READ)
        status = os.fstat(descriptor)
        if len(start) < _METADATA_START or owner not in (None, status.st_uid):
            return None
        found, digest, size = _HEADER.unpack_from(start, _PREFIX.size)[:3]
        end = _METADATA_START + size
        if found != key or end > status.st_size:
            return None
        if end > len(start):
            start += os.read(descriptor, end - len(start))
        return Head(start[_METADATA_START:end], digest, start[:16])
    finally:
        os.close(descriptor)


def _read_into(descriptor: int, buffer: memoryview) -> int:
    if hasattr(os, "readv"):  # a file object costs a fifth of a lookup
        return os.readv(descriptor, [buffer])
    with open(descriptor, "rb", buffering=0, closefd=False) as file:
        return file.readinto(buffer)


def _pixels_start(metadata_size: int) -> int:
    return -(-(_METADATA_START + metadata_size) // 16) * 16  # aligned for any dtype
