"""An anonymous shared file on Linux, and mappings of its parts.

The calls go through libc. Many builds of Python lack `os.memfd_create`, and `mmap.mmap` would
hold a file descriptor for each mapping.
"""

import ctypes
import errno
import functools
import mmap
import os
import sys
import weakref
from ctypes import c_int, c_int64, c_size_t, c_void_p
from typing import Any

import numpy as np
from numpy.typing import NDArray

from prefetch.forking import finalize_in_this_process

Bytes = NDArray[np.uint8]

_MFD_CLOEXEC = 1
_MADV_DONTDUMP = 16
_PUNCH_HOLE = 3  # FALLOC_FL_PUNCH_HOLE | FALLOC_FL_KEEP_SIZE
_MAP_FAILED = c_void_p(-1).value


@functools.cache
def _libc() -> ctypes.CDLL:
    libc = ctypes.CDLL(None, use_errno=True)
    libc.mmap.argtypes = c_void_p, c_size_t, c_int, c_int, c_int, c_int64
    libc.mmap.restype = c_void_p
    libc.munmap.argtypes = c_void_p, c_size_t
    libc.madvise.argtypes = c_void_p, c_size_t, c_int
    libc.fallocate.argtypes = c_int, c_int, c_int64, c_int64
    return libc


def _last_error() -> OSError:
    number = ctypes.get_errno()
    return OSError(number, os.strerror(number))


def is_supported() -> bool:
    return sys.platform == "linux" and hasattr(_libc(), "memfd_create")


class SharedFile:
    """Owns a descriptor of the file. Pickles for a worker that is being spawned.

    Unlike a file in /dev/shm, it has no size limit and cannot outlive a killed job. It is sparse:
    a page takes memory once it is touched.
    """

    def __init__(self, descriptor: int) -> None:
        self.descriptor = descriptor
        weakref.finalize(self, os.close, descriptor).atexit = False

    @classmethod
    def create(cls) -> "SharedFile":
        descriptor = _libc().memfd_create(b"prefetch", _MFD_CLOEXEC)
        if descriptor < 0:
            raise _last_error()
        return cls(descriptor)

    def __reduce__(self) -> tuple[Any, ...]:
        from multiprocessing.reduction import DupFd  # not on Windows

        return _attach, (DupFd(self.descriptor),)

    def resize(self, nbytes: int) -> None:
        os.ftruncate(self.descriptor, nbytes)

    def discard(self, offset: int, nbytes: int) -> None:
        """Free these pages for every process. Where a sandbox refuses, closing the file does."""
        _libc().fallocate(self.descriptor, _PUNCH_HOLE, offset, nbytes)

    def try_lock(self, offset: int) -> bool:
        """Lock one byte for this process. The kernel unlocks it when the process ends."""
        import fcntl  # not on Windows

        try:
            fcntl.lockf(self.descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB, 1, offset)
        except OSError as error:
            return error.errno not in (errno.EACCES, errno.EAGAIN)  # a sandbox may lack locks
        return True


def _attach(duplicate: Any) -> SharedFile:
    return SharedFile(duplicate.detach())


class MemoryMap:
    """Whole pages of a `SharedFile`, mapped until this object and every array on it have died."""

    def __init__(self, file: SharedFile, offset: int, nbytes: int) -> None:
        libc, access = _libc(), mmap.PROT_READ | mmap.PROT_WRITE
        nbytes += -nbytes % mmap.PAGESIZE
        start: int = libc.mmap(None, nbytes, access, mmap.MAP_SHARED, file.descriptor, offset)
        if start == _MAP_FAILED:
            raise _last_error()
        # A driver may keep locked pages from a forked child, which can then reuse the addresses.
        finalize_in_this_process(self, libc.munmap, start, nbytes)
        libc.madvise(start, nbytes, _MADV_DONTDUMP)  # a core dump would allocate every page
        self.offset, self.nbytes = offset, nbytes
        self.start, self.stop = start, start + nbytes
        self.is_locked = False
        self.__array_interface__ = {
            "version": 3,
            "shape": (nbytes,),
            "typestr": "|u1",
            "data": (start, False),
        }

    def array(self) -> Bytes:
        """A new array on these pages. Its slices keep it alive, so its death ends their use."""
        return np.asarray(self)


def address_of(memory: Bytes) -> int:
    address: int = memory.__array_interface__["data"][0]
    return address
