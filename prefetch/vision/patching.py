"""Sends calls of other libraries' functions through our handlers, on threads that have a session.

A Python function gets other code and stays the same object. So the patch also reaches a function
that was imported by name, stored in a table or wrapped, and the function can still be pickled.
"""

import copyreg
import functools
import inspect
import pkgutil
import sys
from collections.abc import Callable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.compiler import is_compiling

from prefetch.forking import fork_safe_lock
from prefetch.vision.context import active

if TYPE_CHECKING:
    from prefetch.vision.session import Session

Function = Callable[..., Any]
_ABSENT = object()


class Route(NamedTuple):
    """One function to patch, once the program has imported `module`, and if it exists.

    One that the program has replaced is left alone, as a handler knows only the library's own.

    Attributes:
        name: A function, such as "open", or a method, such as "Compose.__call__".
        handler: Called as `handler(original, *args, **kwargs)`. The patched functions that
            `original` calls go to their handlers too, unless under `unpatched()`.
    """

    module: str
    name: str
    handler: Function


class _Patch:
    """Sets one attribute, and puts back what was there."""

    active, is_compiling = active, staticmethod(is_compiling)

    def __init__(self, route: Route, owner: Any, name: str, original: Any) -> None:
        self.handler, self.original = route.handler, original
        self._owner, self._name = owner, name
        self.reference = f"{route.module}:{route.name}"
        if type(original) is FunctionType and original.__closure__ is None:
            self._owner, self._name, self.original = original, "__code__", _copy(original)
            self._old, self._new = original.__code__, self._code_for(original)
            vars(original).setdefault("__wrapped__", self.original)  # for `inspect` and TorchScript
            return
        self._old = vars(owner).get(name, _ABSENT)
        entry = FunctionType(_entry.__code__, {"_patch": self, "__name__": __name__})
        self._new = functools.wraps(original)(entry)
        found = inspect.getattr_static(owner, name, None)
        if isinstance(found, staticmethod | classmethod | BuiltinFunctionType):
            self._new = _Unbound(self._new)

    def _code_for(self, function: FunctionType) -> Any:
        """`_entry`, made to find this patch among the function's own globals."""
        name, code = f"_prefetch_patch_{id(self):x}", _entry.__code__
        function.__globals__[name] = self
        names = tuple(name if each == "_patch" else each for each in code.co_names)
        return code.replace(co_names=names, co_name=function.__name__)

    def apply(self) -> None:
        if self._name == "__code__":
            self._owner.__code__ = self._new
        elif vars(self._owner).get(self._name, _ABSENT) is self._old:
            setattr(self._owner, self._name, self._new)

    def undo(self) -> None:
        if self._name == "__code__":
            self._owner.__code__ = self._old
        elif vars(self._owner).get(self._name) is not self._new:
            pass  # Somebody has patched over ours, which does nothing without a session.
        elif self._old is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._old)


class _Unbound(staticmethod):
    """A function that does not become a method in a class, just as a built-in one does not."""

    def __reduce__(self) -> tuple[Any, ...]:
        return pkgutil.resolve_name, (self.__func__.__globals__["_patch"].reference,)


_patch: Any = None  # each copy of `_entry` finds its own patch in place of this one


def _entry(*args: Any, **kwargs: Any) -> Any:
    if _patch.is_compiling() or _patch.active.session is None:
        return _patch.original(*args, **kwargs)
    return _patch.handler(_patch.original, *args, **kwargs)


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    return copy


_lock = fork_safe_lock()
# A loader without workers patches for each batch, so nothing is looked up twice.
_patches: dict[Route, _Patch] = {}
_found: dict[tuple[Route, ...], tuple[int, list[_Patch]]] = {}  # with the number of modules
# A patch is listed only while it is applied, as a fork or Ctrl-C may come at any point.
_applied: dict[_Patch, None] = {}
_readers = 0


def install(routes: Sequence[Route]) -> None:
    """Apply the patches for the rest of the process's life, as a worker does."""
    global _readers
    _readers = max(_readers, 1)
    catch_up(routes)


def catch_up(routes: Sequence[Route]) -> None:
    """Patch the modules that have been imported since `install`, or since `patched` began."""
    with _lock:
        modules, patches = _found.get(routes := tuple(routes), (0, []))
        if modules != len(sys.modules):
            found = (_patches.get(r) or _find(r) for r in routes if r.module in sys.modules)
            patches = [patch for patch in found if patch is not None]
            _found[routes] = len(sys.modules), patches
        for patch in patches:
            if patch not in _applied:
                patch.apply()
                _applied[patch] = None


class patched:
    """Send this thread's calls to the handlers during a block, and then undo the patches."""

    def __init__(self, routes: Sequence[Route], session: "Session") -> None:
        self._routes, self._session = routes, session

    def __enter__(self) -> None:
        global _readers
        with _lock:
            catch_up(self._routes)
            _readers += 1
        self._before = active.session, active.report
        active.session, active.report = self._session, self._session.report

    def __exit__(self, *exception: object) -> None:
        global _readers
        active.session, active.report = self._before
        with _lock:
            _readers -= 1
            while _applied and not _readers:
                _applied.popitem()[0].undo()


def _find(route: Route) -> _Patch | None:
    *path, name = route.name.split(".")
    module = sys.modules[route.module]
    if path and path[0] not in vars(module):
        return None  # To ask a lazy alias for it would import what the program has not.
    try:
        owner = functools.reduce(getattr, path, module)
        original = getattr(owner, name)
    except AttributeError:  # another version of the library
        return None
    # By its globals, as `functools.wraps` copies `__module__`.
    home = getattr(original, "__globals__", {}).get("__name__", route.module)
    if home.partition(".")[0] != route.module.partition(".")[0]:
        return None
    is_patched = getattr(original, "__code__", None) in [p._new for p in _patches.values()]
    if is_patched or isinstance(original, functools.partial):  # another name for one function
        return None
    if isinstance(original, BuiltinFunctionType):
        copyreg.pickle(BuiltinFunctionType, _reduce_builtin)
    patch = _patches[route] = _Patch(route, owner, name, original)
    return patch


def _reduce_builtin(function: Any) -> Any:
    """Pickle a patched built-in by name. Pickle would refuse it, as the name is now our patch's."""
    for patch in list(_applied):
        if patch.original is function:
            return pkgutil.resolve_name, (patch.reference,)
    return function.__reduce__()
