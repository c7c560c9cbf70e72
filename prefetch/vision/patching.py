"""Sends calls of other libraries' functions through our handlers, on threads that have a session.

A Python function gets other code and stays the same object. So the patch also reaches a function
that was imported by name, stored in a table or wrapped, and the function can still be pickled.
"""

import copyreg
import functools
import inspect
import operator
import pkgutil
import sys
from collections.abc import Callable, Iterable, Sequence
from types import BuiltinFunctionType, FunctionType
from typing import TYPE_CHECKING, Any, NamedTuple

from torch.compiler import is_compiling

from prefetch.forking import fork_safe_lock
from prefetch.installed import package_of
from prefetch.vision.context import active

if TYPE_CHECKING:
    from prefetch.vision.session import Session

Function = Callable[..., Any]
_ABSENT = object()


class Replacement:
    """Sets one attribute, and puts back what was there."""

    def __init__(self, owner: object, name: str, new: object) -> None:
        self._owner, self._name, self._new = owner, name, new
        self._old = vars(owner).get(name, _ABSENT)

    def apply(self) -> None:
        if vars(self._owner).get(self._name, _ABSENT) is self._old:
            setattr(self._owner, self._name, self._new)

    def undo(self) -> None:
        if vars(self._owner).get(self._name) is not self._new:
            pass  # Somebody has patched over ours, which does nothing without a session.
        elif self._old is _ABSENT:
            delattr(self._owner, self._name)
        else:
            setattr(self._owner, self._name, self._old)


class Patches:
    """Replacements that stay applied for as long as any thread holds them."""

    def __init__(self) -> None:
        self.lock = fork_safe_lock()
        self.holders = 0
        # One is listed only while it is applied, as a fork or Ctrl-C may come at any point.
        self.applied: dict[Replacement, None] = {}

    def apply(self, replacements: Iterable[Replacement]) -> None:
        with self.lock:
            for replacement in replacements:
                if replacement not in self.applied:
                    replacement.apply()
                    self.applied[replacement] = None

    def hold(self) -> None:
        with self.lock:
            self.holders += 1

    def release(self) -> None:
        with self.lock:
            self.holders -= 1
            while self.applied and not self.holders:
                self.applied.popitem()[0].undo()


class Stock:
    """Functions that a shortcut skips. It applies only while they are their library's own.

    Attributes:
        read: Gives them as they are now. While that equals `known`, they need no `check`.
    """

    def __init__(self, module: str, owner: str, names: str) -> None:
        """`owner` is a class or module within `module`, or empty. Spaces separate the `names`."""
        self._module, self._owner, self._names = module, owner, names.split()
        self.read: Callable[[], object] = tuple
        self.known: object = None

    def check(self) -> bool:
        if (owner := _resolve(self._module, self._owner)) is None:
            return True
        namespace = vars(owner)
        names = [name for name in self._names if name in namespace]  # Versions differ.
        if names:
            self.read = functools.partial(operator.itemgetter(*names), namespace)
        found = self.read()
        if all(_is_stock(namespace[name], name, self._module) for name in names):
            self.known = found
        return self.known is found


def _is_stock(value: Any, name: str, module: str) -> bool:
    value = getattr(value, "__func__", value)
    if not isinstance(value, FunctionType | type | BuiltinFunctionType):
        return False
    return package_of(value) in (module.partition(".")[0], "prefetch") and value.__name__ == name


class Route(NamedTuple):
    """One function to patch, once the program has imported `module`, and if it exists.

    One that the program has replaced is left alone, as a handler knows only the library's own.

    Attributes:
        name: A function, such as "open", or a method, such as "Compose.__call__".
        handler: Called as `handler(original, *args, **kwargs)`. The patched functions that
            `original` calls go to their handlers too, unless under `unpatched()`.
        skips: What the handler does not call, but `original` does.
    """

    module: str
    name: str
    handler: Function
    skips: tuple[Stock, ...] = ()


class Attribute(NamedTuple):
    """An attribute to add to a class, such as "Image._im"."""

    module: str
    name: str
    value: object


Patch = Route | Attribute


def _entry(*args: Any, _prefetch: Any, **kwargs: Any) -> Any:
    """The code of every patched function. It runs among that function's globals."""
    if _prefetch.is_compiling() or _prefetch.active.session is None:
        return _prefetch.original(*args, **kwargs)
    for stock in _prefetch.skips:
        if stock.read() != stock.known and not stock.check():
            return _prefetch.original(*args, **kwargs)
    return _prefetch.handler(_prefetch.original, *args, **kwargs)


class _Target:
    """All that `_entry` needs for one function."""

    active, is_compiling = active, staticmethod(is_compiling)

    def __init__(self, route: Route, original: Function) -> None:
        self.handler, self.skips, self.original = route.handler, route.skips, original
        self.reference = f"{route.module}:{route.name}"


class _CodeReplacement(Replacement):
    """Gives a function the code of `_entry`. Another thread may call it at any point of that."""

    def __init__(self, function: FunctionType, route: Route) -> None:
        self._function, self._original = function, _copy(function)
        self._code = _entry.__code__.replace(co_name=function.__name__)
        target = _Target(route, self._original)
        self._defaults = (function.__kwdefaults__ or {}) | {"_prefetch": target}
        self._is_wrapper = "__wrapped__" in vars(function)

    def apply(self) -> None:
        function = self._function
        if not self._is_wrapper:  # for `inspect` and TorchScript
            vars(function)["__wrapped__"] = self._original
        function.__kwdefaults__ = self._defaults
        function.__code__ = self._code

    def undo(self) -> None:
        function = self._function
        function.__code__ = self._original.__code__
        function.__kwdefaults__ = self._original.__kwdefaults__
        if not self._is_wrapper:
            vars(function).pop("__wrapped__", None)


def _copy(function: FunctionType) -> FunctionType:
    copy = FunctionType(function.__code__, function.__globals__, None, function.__defaults__)
    copy.__kwdefaults__ = function.__kwdefaults__
    functools.update_wrapper(copy, function)
    del vars(copy)["__wrapped__"]
    return copy


class _Unbound(staticmethod):
    """A function that does not become a method in a class, just as a built-in one does not."""

    def __reduce__(self) -> tuple[Any, ...]:
        target = (self.__func__.__kwdefaults__ or {})["_prefetch"]
        return pkgutil.resolve_name, (target.reference,)


class _BuiltinPickling(Replacement):
    """Pickles a patched built-in by name. Pickle would refuse, as the name is now our patch's."""

    def __init__(self) -> None:
        self.references: dict[Function, str] = {}

    def apply(self) -> None:
        copyreg.dispatch_table.setdefault(BuiltinFunctionType, self._reduce)

    def undo(self) -> None:
        if copyreg.dispatch_table.get(BuiltinFunctionType) == self._reduce:
            del copyreg.dispatch_table[BuiltinFunctionType]

    def _reduce(self, function: Any) -> Any:
        reference = self.references.get(function)
        return (pkgutil.resolve_name, (reference,)) if reference else function.__reduce__()


class _Libraries(Patches):
    """This process's patches of libraries. Without workers, they are applied for each batch."""

    def __init__(self) -> None:
        super().__init__()
        self._pickling = _BuiltinPickling()
        self._found: dict[Patch, Replacement] = {}
        self._functions: set[FunctionType] = set()  # A library may have two names for one.
        self._wanted: Sequence[Patch] = ()
        self._lists: dict[int, tuple[Sequence[Patch], int, list[Replacement]]] = {}

    def install(self, patches: Sequence[Patch]) -> None:
        """Apply the patches, until a matching `release`."""
        with self.lock:
            self._wanted = patches
            self.apply(self._replacements(patches))
            self.holders += 1

    def catch_up(self) -> None:
        """Patch the modules that have been imported since the latest `install`."""
        if self._lists[id(self._wanted)][1] != len(sys.modules):
            with self.lock:
                self.apply(self._replacements(self._wanted))

    def _replacements(self, patches: Sequence[Patch]) -> list[Replacement]:
        _, modules, found = self._lists.get(id(patches), ((), 0, []))
        if modules != len(sys.modules):
            found = [self._pickling, *filter(None, map(self._find, patches))]
            self._lists[id(patches)] = patches, len(sys.modules), found
        return found

    def _find(self, patch: Patch) -> Replacement | None:
        if patch not in self._found:
            path, _, name = patch.name.rpartition(".")
            if (owner := _resolve(patch.module, path)) is None:
                return None
            if isinstance(patch, Attribute):
                self._found[patch] = Replacement(owner, name, patch.value)
            elif replacement := self._route(patch, owner, name):
                self._found[patch] = replacement
        return self._found.get(patch)

    def _route(self, route: Route, owner: object, name: str) -> Replacement | None:
        original = getattr(owner, name, None)
        if original is None or isinstance(original, functools.partial):
            return None
        if type(original) is FunctionType:
            library = original.__globals__.get("__name__", "").partition(".")[0]
            if library != route.module.partition(".")[0] or original in self._functions:
                return None
            if original.__closure__ is None:
                self._functions.add(original)
                return _CodeReplacement(original, route)
        entry = FunctionType(_entry.__code__, globals())
        entry.__kwdefaults__ = {"_prefetch": _Target(route, original)}
        wrapper: Any = functools.wraps(original)(entry)
        if isinstance(original, BuiltinFunctionType):
            self._pickling.references[original] = f"{route.module}:{route.name}"
        stored = inspect.getattr_static(owner, name, None)
        is_unbound = isinstance(stored, staticmethod | classmethod | BuiltinFunctionType)
        return Replacement(owner, name, _Unbound(wrapper) if is_unbound else wrapper)


def _resolve(module: str, path: str) -> Any:
    """What a dotted path leads to from a module. None if that is not imported, or lacks it."""
    found, names = sys.modules.get(module), path.split(".") if path else []
    if found is None or (names and names[0] not in vars(found)):
        return None  # To ask a lazy alias for the name would import what the program has not.
    for name in names:
        found = getattr(found, name, None)
    return found


libraries = _Libraries()


class patched:
    """Send this thread's calls to the handlers during a block, and then undo the patches."""

    def __init__(self, patches: Sequence[Patch], session: "Session") -> None:
        self._patches, self._session = patches, session

    def __enter__(self) -> None:
        libraries.install(self._patches)
        self._before = active.session, active.report
        active.session, active.report = self._session, self._session.report

    def __exit__(self, *exception: object) -> None:
        active.session, active.report = self._before
        libraries.release()
