"""Sends calls of a few entry points in other libraries through our handlers."""

import functools
import inspect
import os
import sys
import threading
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any, NamedTuple

from prefetch.vision.session import Session, current, using

_INHERITED = object()


class Route(NamedTuple):
    """One entry point. It is routed once the program has imported `module`, and if it exists.

    One that the program has replaced is left alone, as a handler knows only the library's own.

    Attributes:
        name: A function, such as "open", or a method, such as "Compose.__call__".
        handler: Called as `handler(original, *args, **kwargs)` on threads that have a session.
            Entry points that `original` calls are routed too, unless under `using(None)`.
    """

    module: str
    name: str
    handler: Callable[..., Any]


class _Patch(NamedTuple):
    owner: Any
    name: str
    original: Any
    replaced: Any
    replacement: Any


class _Patches:
    """The routes that are installed in this process. Any thread may call it."""

    def __init__(self) -> None:
        self.lock = threading.RLock()
        self.readers = 0
        self._installed: dict[Route, _Patch | None] = {}

    def install(self, routes: Sequence[Route]) -> None:
        with self.lock:
            for route in routes:
                if route.module in sys.modules and route not in self._installed:
                    self._installed[route] = _apply(route)

    def remove(self) -> None:
        while self._installed:
            patch = self._installed.popitem()[1]
            if patch is None or vars(patch.owner).get(patch.name) is not patch.replacement:
                continue  # somebody has patched over ours, which does nothing without a session
            if patch.replaced is _INHERITED:
                delattr(patch.owner, patch.name)
            else:
                setattr(patch.owner, patch.name, patch.replaced)


_patches = _Patches()
_known: dict[Route, _Patch] = {}  # a loader without workers installs them for every batch


def install(routes: Sequence[Route]) -> None:
    """For good, as in a worker."""
    _patches.readers = max(_patches.readers, 1)
    _patches.install(routes)


def catch_up(routes: Sequence[Route]) -> None:
    """Add the routes into the modules imported since `install`, or since `routed` began."""
    _patches.install(routes)


@contextmanager
def routed(routes: Sequence[Route], session: Session) -> Iterator[None]:
    """Route this thread's calls during a block, and leave the process as it was."""
    with _patches.lock:
        _patches.readers += 1
    try:
        _patches.install(routes)
        with using(session):
            yield
    finally:
        with _patches.lock:
            _patches.readers -= 1
            if not _patches.readers:
                _patches.remove()


def _apply(route: Route) -> _Patch | None:
    *path, name = route.name.split(".")
    try:
        owner = functools.reduce(getattr, path, sys.modules[route.module])
        original = getattr(owner, name)
    except AttributeError:  # another version of the library
        return None
    if _is_foreign(original, route.module):
        return None
    patch = _known.get(route)
    if patch is None or patch.owner is not owner or patch.original != original:
        replacement: Any = _entry_point(original, route.handler)
        if isinstance(inspect.getattr_static(owner, name, None), staticmethod | classmethod):
            replacement = staticmethod(replacement)
        replaced = vars(owner).get(name, _INHERITED)
        patch = _known[route] = _Patch(owner, name, original, replaced, replacement)
    setattr(owner, name, patch.replacement)
    return patch


def _is_foreign(function: Any, module: str) -> bool:
    """By its globals, as `functools.wraps` copies `__module__`."""
    home = getattr(function, "__globals__", {}).get("__name__", module)
    is_elsewhere = home.partition(".")[0] != module.partition(".")[0]
    return is_elsewhere or isinstance(function, functools.partial)


def _entry_point(original: Callable[..., Any], handler: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(original)
    def entry_point(*args: Any, **kwargs: Any) -> Any:
        if current() is None:
            return original(*args, **kwargs)
        return handler(original, *args, **kwargs)

    return entry_point


if hasattr(os, "register_at_fork"):  # another thread may have held the lock
    os.register_at_fork(after_in_child=lambda: setattr(_patches, "lock", threading.RLock()))
