"""File locks, which the system releases when their holder dies, and which nobody waits long for.

`filelock` has no way to tell a suspended holder from a queue of busy ones, and polls too slowly for
a lock that every write takes.
"""

import errno
import os
import sys
import threading
import time
from contextlib import suppress

PATIENCE = 2.0  # seconds for which a locked file may stay unchanged
_FIRST_PAUSE, _LONGEST_PAUSE = 20e-6, 2e-3
_OPEN_FLAGS = os.O_RDWR | os.O_CREAT | getattr(os, "O_BINARY", 0) | getattr(os, "O_NOFOLLOW", 0)

if sys.platform == "win32":
    import msvcrt

    def try_lock(descriptor: int, *, shared: bool = False) -> bool:
        try:
            msvcrt.locking(descriptor, msvcrt.LK_NBLCK, 1)
        except PermissionError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        os.lseek(descriptor, 0, os.SEEK_SET)
        msvcrt.locking(descriptor, msvcrt.LK_UNLCK, 1)

else:
    import fcntl

    def try_lock(descriptor: int, *, shared: bool = False) -> bool:
        """Lock without waiting. On NFS, a file that is open only for reading needs `shared`."""
        try:
            fcntl.flock(descriptor, (fcntl.LOCK_SH if shared else fcntl.LOCK_EX) | fcntl.LOCK_NB)
        except BlockingIOError:
            return False
        return True

    def _unlock(descriptor: int) -> None:
        fcntl.flock(descriptor, fcntl.LOCK_UN)


_wanted: set[tuple[int, int, str]] = set()  # process, thread and path
_blocked: dict[str, tuple[int, float]] = {}  # by path: its modification time, and when we saw that


def is_locking(path: str) -> bool:
    """Whether this thread is inside `locked(path)`, as a finalizer that GC runs may be."""
    return (os.getpid(), threading.get_ident(), path) in _wanted


def open_or_create(path: str, flags: int = 0) -> int:
    return os.open(path, flags | _OPEN_FLAGS, 0o666)


class locked:
    """Exclude other threads and processes during a block, which gets the file's descriptor.

    Raises:
        TimeoutError: The file has stayed locked and unchanged for `PATIENCE`, so its holder is
            probably suspended. While that lasts, later attempts of this process raise at once.
    """

    def __init__(self, path: str) -> None:
        self._path = path
        self._mark = os.getpid(), threading.get_ident(), path

    def __enter__(self) -> int:
        _wanted.add(self._mark)
        try:
            while True:
                self._descriptor = open_or_create(self._path)
                try:
                    _wait_for_lock(self._descriptor, self._path)
                    if os.fstat(self._descriptor).st_nlink:  # else it was deleted while we waited
                        return self._descriptor
                except BaseException:
                    self._release()
                    raise
                self._release()
        except BaseException:
            _wanted.discard(self._mark)
            raise

    def __exit__(self, *exception: object) -> None:
        try:
            self._release()
        finally:
            _wanted.discard(self._mark)

    def _release(self) -> None:
        with suppress(OSError):
            _unlock(self._descriptor)  # closing is not enough if a forked child has a copy
        os.close(self._descriptor)


def _wait_for_lock(descriptor: int, path: str) -> None:
    pause = _FIRST_PAUSE
    while not try_lock(descriptor):
        modified, now = os.fstat(descriptor).st_mtime_ns, time.monotonic()
        seen, since = _blocked.get(path, (None, now))
        if seen != modified:
            _blocked[path] = modified, now
        elif now - since > PATIENCE:
            raise TimeoutError(errno.ETIMEDOUT, "Another job holds its lock, and may be suspended")
        time.sleep(pause)
        pause = min(2 * pause, _LONGEST_PAUSE)
    _blocked.pop(path, None)
