"""Tells from a file's status, without reading it, that its content has not changed."""

import ctypes
import os
import sys
import time
from operator import attrgetter

# Timestamps tick as slowly as every 2 s, so a younger file can change again and keep its times.
SETTLED_NS = 3 * 10**9
# Windows has no change time, and a copy restores the modification time.
_HAS_CHANGE_TIME = os.name == "posix"
_statx = getattr(ctypes.CDLL(None), "statx", None) if sys.platform == "linux" else None
_STATX_OUTPUT = ctypes.create_string_buffer(256)  # which is never read
_AT_FDCWD, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS = -100, 0x2000, 0x7FF

identity_of = attrgetter("st_dev", "st_ino", "st_size", "st_mtime_ns", "st_ctime_ns")


def version_of(status: os.stat_result) -> bytes:
    """Equal versions mean equal content. Empty if the status cannot tell."""
    identity = identity_of(status)
    has_settled = status.st_ctime_ns and time.time_ns() - max(identity[3:]) > SETTLED_NS
    return b"%d %d %d %d %d" % identity if _HAS_CHANGE_TIME and has_settled else b""


def current_status(path: bytes) -> os.stat_result:
    """`os.stat`, after a refresh. NFS and FUSE would otherwise answer from memory for a while."""
    if _statx is not None:
        _statx(_AT_FDCWD, path, _AT_STATX_FORCE_SYNC, _STATX_BASIC_STATS, _STATX_OUTPUT)
    return os.stat(path)
