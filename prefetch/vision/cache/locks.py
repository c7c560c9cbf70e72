"""File locks, which the system releases when their holder dies.

`filelock` waits by polling, which is too slow for a lock that every write takes.
"""

import os
import sys
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress

if sys.platform == "win32":
    import msvcrt

    def try_lock(descriptor: int) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _lock(descriptor: int) -> None:
        while not try_lock(descriptor):
            time.sleep(0.001)

    def _unlock(descriptor: int) -> None:
        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def try_lock(descriptor: int) -> bool:
        try:
            fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _lock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_EX)

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


_wanted: set[tuple[int, int, str]] = set()  # process, thread and path


def is_locking(path: str) -> bool:
    """Whether this thread is inside `locked(path)`, as a finalizer that GC runs may be."""
    return (os.getpid(), threading.get_ident(), path) in _wanted


def open_or_create(path: str, flags: int = 0) -> int:
    flags |= os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)
    return os.open(path, flags, 0o666)


@contextmanager
def locked(path: str) -> Iterator[int]:
    """Exclude other threads and processes, and yield the file's descriptor."""
    _wanted.add(mark := (os.getpid(), threading.get_ident(), path))
    try:
        while True:
            descriptor = open_or_create(path)
            try:
                _lock(descriptor)
                if os.fstat(descriptor).st_nlink:  # else it was deleted while we waited
                    yield descriptor
                    return
            finally:
                with suppress(OSError):
                    _unlock(descriptor)  # closing is not enough if a forked child has a copy
                os.close(descriptor)
    finally:
        _wanted.discard(mark)
