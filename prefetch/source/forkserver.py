"""A fork server for our workers, which has imported the large libraries once for all epochs.

It is apart from Python's own server, which may be running already, and whose other children and
preload list stay as they are.
"""

import functools
import json
import os
import site
import sys
from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from importlib.machinery import PathFinder
from multiprocessing import forkserver
from pathlib import Path
from types import ModuleType
from typing import NamedTuple

from prefetch.installed import is_installed

PRELOAD_VARIABLE = "PREFETCH_PRELOAD"  # holds a `Preload`, as JSON

_LIBRARIES = (
    *("numpy", "torch", "torchvision", "torchdata", "PIL.Image", "cv2", "simplejpeg"),
    *("timm", "albumentations", "kornia", "monai", "webdataset", "datasets", "pandas", "scipy"),
    *("sklearn", "lightning", "pytorch_lightning", "accelerate", "transformers"),
)
_OWN_MODULES = ("prefetch.loader", "prefetch.vision.")
_PACKAGE_FILE = Path(__file__).parent.parent / "__init__.py"
_pythons_connect = forkserver.connect_to_new_process


@contextmanager
def preloading() -> Iterator[None]:
    """Have our server fork the processes that start in this block, if they use forkserver."""
    before = forkserver.connect_to_new_process
    forkserver.connect_to_new_process = _connect
    try:
        yield
    finally:
        if before is not _connect:  # Otherwise another thread's block restores it.
            forkserver.connect_to_new_process = before


def _connect(fds: Sequence[int]) -> tuple[int, int]:
    return _server(os.getpid()).connect_to_new_process(fds)


class Preload(NamedTuple):
    """What the parent tells a server that it starts.

    Attributes:
        libraries: The modules to import.
        path: The parent's `sys.path`, so that the server finds the same copies of them.
        users_files: Those of the user's own top-level modules, which each worker must run anew.
    """

    libraries: list[str]
    path: list[str]
    users_files: list[str]


class _Server(forkserver.ForkServer):
    """Imports what Python's own server would, and then the installed libraries that are in use."""

    def __init__(self, users_preload: list[str]) -> None:
        super().__init__()
        self.set_forkserver_preload([*users_preload, "prefetch.source.preload"])
        users_files = [file for file in top_level_files() if not is_installed(file)]
        libraries = [
            name
            for name in _LIBRARIES
            if sys.modules.get(name)
            and _file_of(sys.modules[name.partition(".")[0]]) not in users_files
        ]
        libraries += (name for name in list(sys.modules) if name.startswith(_OWN_MODULES))
        self._preload = json.dumps(Preload(libraries, [*map(str, sys.path)], users_files))

    def ensure_running(self) -> None:
        os.environ[PRELOAD_VARIABLE] = self._preload  # A server takes only the names of modules.
        try:
            super().ensure_running()
        finally:
            os.environ.pop(PRELOAD_VARIABLE, None)


@functools.cache
def _server(process: int) -> forkserver.ForkServer:
    """One for each process, as only its parent can watch over a server."""
    pythons: forkserver.ForkServer = _pythons_connect.__self__  # type: ignore[attr-defined]
    if _would_import_another_copy():
        return pythons
    return _Server(getattr(pythons, "_preload_modules", []))


def top_level_files() -> set[str]:
    """The files of the top-level modules that this process has imported."""
    modules = (module for name, module in sys.modules.copy().items() if "." not in name)
    return {file for module in modules if (file := _file_of(module))}


def _file_of(module: ModuleType | None) -> str | None:
    """The file of a module, or the first folder of a namespace package."""
    spec = getattr(module, "__spec__", None)
    if spec is None:
        return None
    folders = spec.submodule_search_locations or ()
    return spec.origin if spec.has_location else next(iter(folders), None)


def _would_import_another_copy() -> bool:
    """Whether a server, which may start without the script's `sys.path`, finds another prefetch."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    spec = PathFinder.find_spec("prefetch", [os.getcwd(), *given, *users, *site.getsitepackages()])
    return bool(spec and spec.origin and not _PACKAGE_FILE.samefile(spec.origin))
