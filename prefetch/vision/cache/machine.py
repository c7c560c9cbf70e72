"""Where a temporary cache goes, and how large a cache may be."""

import errno
import math
import os
import re
import shutil
import stat
import tempfile
from contextlib import suppress
from numbers import Real
from pathlib import Path

import psutil

from prefetch.limits import memory_limits

USER_ID = os.getuid() if hasattr(os, "getuid") else None

_SIZE = re.compile(r"\s*(\d+\.?\d*|\.\d+)\s*(?:([kmgt])(i?))?b?\s*", re.IGNORECASE)


def temporary_folder() -> str:
    """A temporary folder, if possible on disk: the kernel cannot evict the pages of one in RAM."""
    folders = [tempfile.gettempdir(), "/var/tmp", os.path.expanduser("~/.cache")]
    on_disk = (f for f in folders if os.access(f, os.W_OK | os.X_OK) and not _is_in_ram(f))
    return os.path.abspath(next(on_disk, folders[0]))


def make_private_folder(path: str) -> None:
    """Create the folder with mode 0700. Raise if another user has taken its predictable name."""
    with suppress(FileExistsError):
        os.mkdir(path, 0o700)
    status = os.lstat(path)
    is_private = stat.S_ISDIR(status.st_mode) and not status.st_mode & 0o077
    if USER_ID is not None and not (is_private and status.st_uid == USER_ID):
        raise PermissionError(errno.EACCES, "The folder is not private to this user")


def parse_size(size: object) -> int:
    """`cache_size` in bytes. GB is 10**9 bytes, and GiB is 2**30."""
    advice = f"cache_size must be a number of bytes or a text such as '40GB', got {size!r}"
    if isinstance(size, str):
        if not (match := _SIZE.fullmatch(size)):
            raise ValueError(advice)
        number, prefix, binary = match.groups()
        power = "kmgt".index(prefix.lower()) + 1 if prefix else 0
        size = float(number) * (1024 if binary else 1000) ** power
    if isinstance(size, bool) or not isinstance(size, Real):
        raise TypeError(advice)
    if not 1 <= float(size) < math.inf:
        raise ValueError(advice)
    return min(round(float(size)), 2**62)


def format_size(size: float) -> str:
    for power, unit in ((4, "TB"), (3, "GB"), (2, "MB"), (1, "kB")):
        if size >= 1000**power:
            return f"{size / 1000**power:.1f} {unit}"
    return f"{size:.0f} B"


def default_budget(folder: str, held: int) -> int:
    """Half of the memory and of the disk that would be free without the `held` bytes."""
    while not os.path.exists(folder) and folder != os.path.dirname(folder):
        folder = os.path.dirname(folder)
    memory = min([psutil.virtual_memory().available, *memory_limits()])
    memory_share = 4 if _is_in_ram(folder) else 2
    return min(memory // memory_share, (shutil.disk_usage(folder).free + held) // 2)


def _is_in_ram(folder: str) -> bool:
    path = Path(folder).resolve()
    kinds = {Path(mount.mountpoint): mount.fstype for mount in psutil.disk_partitions(all=True)}
    kind = next((kinds[level] for level in (path, *path.parents) if level in kinds), None)
    return kind in ("tmpfs", "ramfs")
