"""Gets a module's machine code into this process: from the cache folder, or by starting a compiler.

A module has two files there. `NAME.o` appears, whole, when it is compiled. `NAME.log` is the
compiler's output and also its lock: while it is locked a compiler runs, and if it is unlocked and
there is no code, that compiler failed.
"""

import contextlib
import ctypes
import functools
import hashlib
import importlib.util
import os
import re
import subprocess
import sys
import tempfile
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from prefetch.vision.kernels import loops

COMPILING = "its kernel is still compiling"
_RETRY_SECONDS = 600  # After a failure, no process starts another compiler for this long.
_DIGEST_SIZE = 32  # The code's SHA-256 follows it in the file.
_HERE = Path(__file__).parent
_IMPORT = r"(?m)^ *from [\w.]+\.kernels\b(?:[^(\n]*\([^)]*|.*)"

_outcomes: dict[str, str | None] = {}
_started: set[str] = set()


def load(module: str, compile: bool) -> str | None:
    """Make the module's loops callable, or return why they are not. Never waits for a compiler."""
    if module not in _outcomes:
        try:
            outcome = _load(module, compile)
        except Exception as error:  # The reference gives the same bits, so training goes on.
            outcome = f"kernels cannot be used here: {error}"
        if outcome == COMPILING:
            return outcome
        _outcomes[module] = outcome
    return _outcomes[module]


def _load(module: str, compile: bool) -> str | None:
    if os.name != "posix":
        return "kernels need Linux or macOS"
    if importlib.util.find_spec("numba") is None:
        return "Numba is not installed"
    path = _path(module)
    if code := _read(path):
        _link(module, code)
        return None
    return _compile(module, path) if compile else COMPILING


def _read(path: Path) -> bytes | None:
    """The stored code, unless it is missing or damaged."""
    try:
        stored = path.read_bytes()
    except FileNotFoundError:
        return None
    code, digest = stored[:-_DIGEST_SIZE], stored[-_DIGEST_SIZE:]
    return code if hashlib.sha256(code).digest() == digest else None


def _compile(module: str, path: Path) -> str:
    """Start a compiler, unless one is running or has just failed."""
    from prefetch.locks import try_lock  # The compiler's process does without it.

    path.parent.mkdir(0o700, parents=True, exist_ok=True)
    with open(path.with_suffix(".log"), "a+b", buffering=0) as log:
        if not try_lock(log.fileno()):
            return COMPILING
        if _read(path):
            return COMPILING  # It finished a moment ago, so the next call loads it.
        log.seek(0)
        lines = log.read().decode(errors="replace").strip().splitlines()
        age = time.time() - os.fstat(log.fileno()).st_mtime
        if lines and (module in _started or age < _RETRY_SECONDS):
            return f"its kernel failed to compile: {lines[-1]} (see {log.name})"
        log.truncate(0)
        log.write(b"The compiler was stopped before it finished\n")
        _started.add(module)
        niceness = "3" if module.endswith(".resize") else "10"  # Most samples need the resize.
        # The shell exits at once, so the compiler is nobody's child. It inherits the lock.
        command = [
            sys.executable,
            "-P",
            str(_HERE / "compiler.py"),
            module,
            str(path),
            *_processor(),
        ]
        subprocess.run(
            ["/bin/sh", "-c", '"$@" &', "sh", "nice", "-n", niceness, *command],
            stdin=subprocess.DEVNULL,
            stdout=log,
            stderr=log,
            cwd=path.parent,
            env=_environment(),
            process_group=0,  # In a session of its own, Linux would ignore its niceness.
            check=False,
        )
    return COMPILING


def _environment() -> dict[str, str]:
    """The compiler's environment: this process's import path, but not its settings for Numba."""
    kept = {name: value for name, value in os.environ.items() if not name.startswith("NUMBA_")}
    return kept | {
        "PYTHONPATH": os.pathsep.join(map(os.path.abspath, sys.path)),
        "OPENBLAS_NUM_THREADS": "1",
        **_settings(),
    }


@functools.cache
def _settings() -> dict[str, str]:
    name, features = _processor()
    return {
        "NUMBA_CPU_NAME": name,
        "NUMBA_CPU_FEATURES": features,
        "NUMBA_BOUNDSCHECK": "1" if os.environ.get("NUMBA_BOUNDSCHECK") == "1" else "0",
    }


@functools.cache
def _processor() -> tuple[str, str]:
    """LLVM's name and features of the CPU to compile for."""
    from llvmlite import binding

    if name := os.environ.get("NUMBA_CPU_NAME"):
        return name, os.environ.get("NUMBA_CPU_FEATURES", "")
    return binding.get_host_cpu_name(), binding.get_host_cpu_features().flatten()


@functools.cache
def sources() -> dict[str, str]:
    """This package's files. Call it on importing them, since an upgrade may replace them later."""
    return {path.stem: path.read_text("utf-8") for path in _HERE.glob("*.py")}


def file_name(module: str) -> str:
    """The name for a module's code, with a hash of all that the code depends on."""
    import llvmlite

    versions = sys.implementation.cache_tag, sys.platform, llvmlite.__version__, _settings()
    digest = hashlib.sha256(repr(versions).encode())
    names = [module.rpartition(".")[2], "compiler"]
    for name in names:  # The list grows by the modules of this package that each one imports.
        digest.update(sources()[name].encode())
        words = dict.fromkeys(re.findall(r"\w+", " ".join(re.findall(_IMPORT, sources()[name]))))
        names += [word for word in words if word in sources() and word not in names]
    return f"{names[0]}-{digest.hexdigest()[:20]}.o"


@functools.cache
def _path(module: str) -> Path:
    return _folder() / file_name(module)


@functools.cache
def _folder() -> Path:
    """A folder that has file locks, and that only this user can write to, as its files are run."""
    import fcntl

    for folder in _candidates():
        with contextlib.suppress(OSError):
            folder.mkdir(0o700, parents=True, exist_ok=True)
            status = folder.lstat()
            if status.st_uid == os.getuid() and not status.st_mode & 0o022:
                with tempfile.TemporaryFile(dir=folder) as trial:
                    fcntl.flock(trial, fcntl.LOCK_EX | fcntl.LOCK_NB)
                return folder
    raise OSError("no private folder can be written. Set XDG_CACHE_HOME")


def _candidates() -> Iterator[Path]:
    cache = Path(os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache"))
    if cache.is_absolute():
        yield cache / "prefetch" / "kernels"
    yield Path(tempfile.gettempdir(), f"prefetch-kernels-{os.getuid()}")


class _MethodDefinition(ctypes.Structure):
    """CPython's `PyMethodDef`."""

    _fields_ = (
        ("name", ctypes.c_char_p),
        ("address", ctypes.c_void_p),
        ("flags", ctypes.c_int),
        ("doc", ctypes.c_char_p),
    )


def _link(module: str, code: bytes) -> None:
    from llvmlite import binding

    binding.initialize_native_target()
    binding.initialize_native_asmprinter()
    machine = binding.Target.from_triple(binding.get_process_triple()).create_target_machine()
    engine = binding.create_mcjit_compiler(binding.parse_assembly(""), machine)
    engine.add_object_file(binding.ObjectFileRef.from_data(code))
    engine.finalize_object()
    for index, (loop, _) in enumerate(loops.LOOPS.get(module, ())):
        loop.call = _builtin(loop.name, engine.get_function_address(f"loop_{index}"))
    engine.detach()  # The code is never freed, as a thread may still run it when Python exits.


def _builtin(name: str, address: int) -> Callable[..., Any]:
    """A Python function for the machine code at `address`."""
    fast_call = 0x80  # METH_FASTCALL
    definition = _MethodDefinition(name.encode(), address, fast_call, None)
    prototype = ctypes.PYFUNCTYPE(
        ctypes.py_object, ctypes.c_void_p, ctypes.py_object, ctypes.c_void_p
    )
    create = prototype(("PyCFunction_NewEx", ctypes.pythonapi))
    # As the function's `self`, the definition lives as long as the function does.
    return create(ctypes.addressof(definition), definition, None)
