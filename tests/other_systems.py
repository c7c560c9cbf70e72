"""Runs the package as Windows and macOS would: `python -m tests.other_systems`.

Torch and the standard library need Linux's names here, so they are hidden from our code only.
"""

import builtins
import ctypes
import fcntl
import importlib
import os
import pkgutil
import re
import sys
import tempfile
import types
from pathlib import Path
from sys import _getframe

import torch
from PIL import Image
from torch.utils.data import DataLoader
from torchvision import datasets, transforms

from tests.support import Numbered, labels_of

# For each module, a pattern of the names that the system lacks. None: it lacks the module.
MACOS = {
    "os": r"memfd_create|MFD_\w+|sched_[gs]etaffinity|posix_fa\w+|POSIX_FADV_\w+|eventfd\w*"
    r"|pipe2|fdatasync|splice|copy_file_range|getrandom|\w+xattr|unshare|setns|[gs]etres[ug]id"
    r"|pidfd_\w+|O_(TMPFILE|DIRECT|PATH|NOATIME)",
    "mmap": r"MADV_(?!NORMAL|RANDOM|SEQUENTIAL|WILLNEED|DONTNEED|FREE)\w+"
    r"|MAP_(POPULATE|STACK|DENYWRITE|EXECUTABLE|NORESERVE)",
    "signal": r"SIG(RTMIN|RTMAX|PWR|POLL|CLD|STKFLT)|sigwaitinfo|sigtimedwait|pidfd_\w+",
    "resource": r"prlimit|RUSAGE_THREAD|RLIMIT_(MSGQUEUE|NICE|RTPRIO|RTTIME|SIGPENDING)",
    "fcntl": r"F_(ADD_SEALS|GET_SEALS|SEAL_\w+|[GS]ETPIPE_SZ)|FICLONE\w*",
    "select": r"epoll|EPOLL\w+",
    "socket": r"SO_PEERCRED|SO_PASSCRED|SCM_CREDENTIALS|SOCK_(CLOEXEC|NONBLOCK)|MSG_CMSG_CLOEXEC",
    "time": r"CLOCK_BOOTTIME|pthread_getcpuclockid",
}
WINDOWS = {
    **dict.fromkeys(["resource", "fcntl", "pwd", "grp", "termios", "posix", "_posixshmem"]),
    "os": MACOS["os"] + r"|fork\w*|register_at_fork|sysconf\w*|get(e?[ug]id|pgid|pgrp|loadavg)"
    r"|[gs]etpriority|set(sid|pgid|pgrp)|killpg|nice|uname|f?statvfs|p(read|write)v?|readv|writev"
    r"|sendfile|lockf|[fl]?chown|fchmod|mkfifo|fwalk|sync|wait(id|3|4)?|WNOHANG|sched_\w+"
    r"|O_(CLOEXEC|NONBLOCK|NOFOLLOW|DIRECTORY|D?SYNC)|SEEK_(DATA|HOLE)",
    "mmap": r"MADV_\w+|MAP_\w+|PROT_\w+",
    "signal": r"SIG(?!ABRT|FPE|ILL|INT|SEGV|TERM|_DFL|_IGN)\w+|alarm|pause|[gs]etitimer|pthread_\w+"
    r"|sig(wait\w*|timedwait|pending|interrupt)|pidfd_\w+",
    "select": MACOS["select"] + r"|poll|POLL\w+|PIPE_BUF",
    "socket": MACOS["socket"] + r"|AF_UNIX|SCM_RIGHTS|CMSG_\w+|(send|recv)_fds",
    "time": r"CLOCK_\w+|clock_\w+|pthread_getcpuclockid|tzset",
    "multiprocessing.reduction": r"DupFd|sendfds|recvfds",
    "multiprocessing.resource_sharer": r"DupFd",
}
SYSTEMS = {"win32": WINDOWS, "darwin": MACOS}
LINUX_LIBC = r"memfd_create|malloc_trim|mallopt|prctl|fallocate\w*|mremap|gettid|sched_\w+affinity"
VARIABLE = "PREFETCH_TEST_SYSTEM"  # also tells a spawned worker


def pretended():
    """The system that the caller's caller should see, if that is code of ours."""
    module = _getframe(2).f_globals.get("__name__") or ""
    return os.environ.get(VARIABLE) if module.partition(".")[0] == "prefetch" else None


class Module(types.ModuleType):
    def __getattribute__(self, name):
        if system := pretended():
            module = super().__getattribute__("__name__")
            if (module, name) == ("sys", "platform"):
                return system
            if (module, name, system) == ("os", "name", "win32"):
                return "nt"
            if re.fullmatch(SYSTEMS[system].get(module) or "", name):
                raise AttributeError(f"{system} has no {module}.{name}")
        return super().__getattribute__(name)


class Library(ctypes.CDLL):
    def __init__(self, name, *args, **options):
        system = pretended()
        if system == "win32" and name is None:
            raise TypeError("win32 has no CDLL(None)")
        if system and ".so" in str(name):
            raise OSError(f"{system} has no {name}")
        super().__init__(name, *args, **options)

    def __getattr__(self, name):
        if (system := pretended()) and re.fullmatch(LINUX_LIBC, name):
            raise AttributeError(f"{system} has no {name} in its libc")
        return super().__getattr__(name)


class Msvcrt:
    """Stands in for Windows' file locks."""

    LK_NBLCK, LK_UNLCK = fcntl.LOCK_EX | fcntl.LOCK_NB, fcntl.LOCK_UN

    @staticmethod
    def locking(descriptor, mode, nbytes):
        try:
            fcntl.flock(descriptor, mode)
        except BlockingIOError:
            raise PermissionError("the file is locked") from None


def hide_linux():
    real_import = builtins.__import__

    def checked_import(name, globals=None, locals=None, fromlist=(), level=0):
        system = pretended()
        if (system, name) == ("win32", "msvcrt"):
            return Msvcrt
        if system and not level and SYSTEMS[system].get(name, "") is None:
            raise ModuleNotFoundError(f"{system} has no module {name}", name=name)
        return real_import(name, globals, locals, fromlist, level)

    for name in {"sys", *MACOS, *(name for name, lacking in WINDOWS.items() if lacking)}:
        importlib.import_module(name).__class__ = Module
    builtins.__import__, ctypes.CDLL = checked_import, Library


def import_every_module():
    for name in [name for name in sys.modules if name.partition(".")[0] == "prefetch"]:
        del sys.modules[name]
    package = importlib.import_module("prefetch")
    for module in pkgutil.walk_packages(package.__path__, "prefetch."):
        try:
            if module.name != "prefetch.__main__":
                importlib.import_module(module.name)
        except ImportError as error:
            is_optional = "pip install" in str(error) or error.name == "triton"
            if not is_optional:
                raise
    return package


def check_a_loader(package, start_method):
    options = {"num_workers": 1, "multiprocessing_context": start_method}
    source = DataLoader(Numbered(12), batch_size=4, persistent_workers=True, **options)
    wanted = torch.arange(12).view(3, 4).tolist()
    with package.PrefetchLoader(source, "cpu", mean=0, std=1, max_value=1) as loader:
        assert labels_of(loader) == labels_of(loader) == wanted
        assert loader.state_dict() and str(loader.stats)
        print(os.environ[VARIABLE], "shared buffers:", loader.stats.paths["shared_buffers"])


def check_optimize(package, folder):
    """Forks, as `check_a_loader` has shown that a spawned worker starts."""
    for index in range(4):
        Path(folder, "photos", str(index)).mkdir(parents=True)
        Image.effect_noise((40, 30), 50).convert("RGB").save(f"{folder}/photos/{index}/a.jpg")
    steps = [transforms.Resize((16, 16)), transforms.ToTensor(), transforms.Normalize(0.5, 0.5)]
    dataset = datasets.ImageFolder(f"{folder}/photos", transforms.Compose(steps))
    source = DataLoader(dataset, batch_size=2, num_workers=1, multiprocessing_context="fork")
    with package.optimize(source, "cpu", fidelity="exact", cache=f"{folder}/cache") as loader:
        for _ in range(2):
            torch.testing.assert_close(list(loader), list(source))
        assert loader.stats.paths["cache"].startswith("on"), loader.stats.paths


if __name__ in ("__main__", "__mp_main__"):
    hide_linux()
if __name__ == "__main__":
    # macOS spawns too, but one spawned worker is enough, and each costs seconds.
    for system, start_method in (("win32", "spawn"), ("darwin", "fork")):
        os.environ[VARIABLE] = system
        package = import_every_module()
        check_a_loader(package, start_method)
        with tempfile.TemporaryDirectory() as folder:
            check_optimize(package, folder)
