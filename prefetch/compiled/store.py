"""The cache folder of machine code, and the starting of compilers that fill it.

`NAME.o` appears, whole, when a module is compiled. Until then `NAME.HOST.log` has a line for each
compiler that was started, and their output. It is also the lock that a running compiler holds.
Each host has its own, since a shared home folder may have locks that other hosts do not see.
"""

import contextlib
import hashlib
import os
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator
from pathlib import Path
from typing import BinaryIO

from prefetch.compiled import sources
from prefetch.forking import cached_property
from prefetch.locks import try_lock

COMPILING = "its kernel is still compiling"
_MAX_STARTS = 3  # A compiler that is killed this often in a row counts as failed.
_RETRY_SECONDS = 600  # After a failure, no process starts another compiler for this long.
_STARTED = "A compiler started at "
_DIGEST_SIZE = 32  # The code's SHA-256 follows it in the file.


class Store:
    """The code for this processor. A module's `digest` is that of its sources."""

    def path(self, module: str, digest: str) -> Path:
        """The file for a module's code, named by a hash of all that the code depends on."""
        import llvmlite

        python, machine = (sys.implementation.cache_tag, sys.platform), os.uname().machine
        inputs = digest, python, llvmlite.__version__, self._numba_settings
        version = hashlib.sha256(repr(inputs).encode()).hexdigest()[:20]
        return self.folder / f"{module.removeprefix('prefetch.')}-{machine}-{version}.o"

    def read(self, module: str, digest: str) -> bytes | None:
        """The stored code, unless it is missing or damaged."""
        try:
            stored = self.path(module, digest).read_bytes()
        except FileNotFoundError:
            return None
        code, checksum = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
        return code if hashlib.sha256(code).digest() == checksum else None

    def compile(self, module: str, digest: str, is_urgent: bool) -> str:
        """Start a compiler, unless one runs or has just failed. Return why there is no code yet."""
        path = self.path(module, digest)
        path.parent.mkdir(0o700, parents=True, exist_ok=True)
        with open(path.with_suffix(f".{os.uname().nodename}.log"), "a+b", buffering=0) as log:
            if not try_lock(log.fileno()):
                return COMPILING
            if self.read(module, digest):  # It finished a moment ago, so the next call loads it.
                return COMPILING
            if failure := _recent_failure(log):
                return f"its kernel failed to compile: {failure} (see {log.name})"
            log.write(f"{_STARTED}{time.time():.0f}\n".encode())
            compiler = sys.executable, "-P", sources.file_of("prefetch.compiled.compiler")
            command = "nice", "-n", "3" if is_urgent else "10", *compiler
            # The shell exits at once, so the compiler is nobody's child. It inherits the lock.
            subprocess.run(
                ["/bin/sh", "-c", '"$@" &', "sh", *command, module, digest, path, log.name],
                stdin=subprocess.DEVNULL,
                stdout=log,
                stderr=log,
                cwd=path.parent,
                env=self._environment(),
                process_group=0,  # In a session of its own, Linux would ignore its niceness.
                check=False,
            )
        return COMPILING

    @cached_property
    def folder(self) -> Path:
        """One that has file locks, and that only this user can write to, as its files are run."""
        for folder in _candidates():
            with contextlib.suppress(OSError):
                folder.mkdir(0o700, parents=True, exist_ok=True)
                status = folder.lstat()
                if status.st_uid == os.getuid() and not status.st_mode & 0o022:
                    with tempfile.TemporaryFile(dir=folder) as trial:
                        try_lock(trial.fileno())
                    return folder
        raise OSError("no private folder can be written. Set XDG_CACHE_HOME")

    @cached_property
    def _numba_settings(self) -> dict[str, str]:
        """LLVM's name and features of the CPU to compile for, and whether to check bounds."""
        from llvmlite import binding

        name, features = os.environ.get("NUMBA_CPU_NAME"), os.environ.get("NUMBA_CPU_FEATURES", "")
        if not name:
            name, features = binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()
        return {
            "NUMBA_CPU_NAME": name,
            "NUMBA_CPU_FEATURES": features,
            "NUMBA_BOUNDSCHECK": "1" if os.environ.get("NUMBA_BOUNDSCHECK") == "1" else "0",
        }

    def _environment(self) -> dict[str, str]:
        """The compiler's: this process's import path, but not its other settings for Numba."""
        kept = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
        return kept | {
            "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
            "OPENBLAS_NUM_THREADS": "1",
            **self._numba_settings,
        }


def _recent_failure(log: BinaryIO) -> str | None:
    """Why the last compiler left no code, if it is too soon for another. Empties an old log."""
    log.seek(0)
    lines = log.read().decode(errors="replace").strip().splitlines()
    # The file's own time would be by a file server's clock.
    starts = [int(line.removeprefix(_STARTED)) for line in lines if line.startswith(_STARTED)]
    if not starts or abs(time.time() - starts[-1]) > _RETRY_SECONDS:
        log.truncate(0)
        return None
    if not lines[-1].startswith(_STARTED):
        return lines[-1]
    return "the compiler was stopped before it finished" if len(starts) >= _MAX_STARTS else None


def _candidates() -> Iterator[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if cache.is_absolute():
        yield cache / "prefetch" / "kernels"
    yield Path(tempfile.gettempdir(), f"prefetch-kernels-{os.getuid()}")
