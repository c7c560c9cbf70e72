"""A fork server for our workers, which has imported the large libraries once for all epochs.

It is apart from Python's own server, which may be running already, and whose other children and
preload list stay as they are.
"""

import functools
import os
import site
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from importlib.machinery import PathFinder
from multiprocessing import forkserver
from typing import Any

# Never the user's modules, which each worker must run anew, as the plain loader's workers do.
_LIBRARIES = (
    *("numpy", "torch", "torchvision", "torchdata", "PIL.Image", "cv2", "simplejpeg"),
    *("timm", "albumentations", "kornia", "monai", "webdataset", "datasets", "pandas", "scipy"),
    *("sklearn", "lightning", "pytorch_lightning", "accelerate", "transformers", "prefetch"),
)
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


def _connect(fds: Any) -> tuple[int, int]:
    return _server(os.getpid()).connect_to_new_process(fds)


@functools.cache
def _server(process: int) -> Any:
    """One for each process, as only its parent can watch over a server."""
    pythons: Any = _pythons_connect.__self__  # type: ignore[attr-defined]
    libraries = [name for name in _LIBRARIES if sys.modules.get(name)]
    if not all(_is_found_by_server(name.partition(".")[0]) for name in libraries):
        return pythons
    ours = [name for name in list(sys.modules) if name.startswith("prefetch.vision.")]
    server = forkserver.ForkServer()
    users = getattr(pythons, "_preload_modules", [])
    server.set_forkserver_preload([*users, *libraries, *ours, "prefetch.source.reseeding"])
    return server


def _is_found_by_server(package: str) -> bool:
    """False if the server, which may lack the script's `sys.path`, would import another copy."""
    given = os.environ.get("PYTHONPATH", "").split(os.pathsep)
    users = [site.getusersitepackages()] if site.ENABLE_USER_SITE else []
    spec = PathFinder.find_spec(package, [os.getcwd(), *given, *users, *site.getsitepackages()])
    if spec is None or spec.origin is None:
        return True
    loaded = getattr(sys.modules[package], "__file__", None) or ""
    return os.path.realpath(spec.origin) == os.path.realpath(loaded)
