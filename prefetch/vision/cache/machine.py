"""Where a temporary cache goes, and how large a cache may be."""

import errno
import os
import shutil
import stat
import tempfile
from contextlib import suppress
from pathlib import Path

import psutil

from prefetch.limits import memory_limits

USER_ID = os.getuid() if hasattr(os, "getuid") else None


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
