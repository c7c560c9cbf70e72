"""Hooks torch's iterators, so that a scope reaches every DataLoader that starts within it.

Some libraries keep torch's iterator, and some make it without a DataLoader. So the hooks are on
the iterator's classes, and the iterator stays torch's own unless a scope reads ahead.
"""

import functools
import threading
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any, Protocol

from torch.utils.data import DataLoader, get_worker_info

from prefetch import dataloader_private
from prefetch.dataloader_private import SCOPE_STATE
from prefetch.vision.context import active
from prefetch.vision.patching import Function, Patches, Replacement


class Listener(Protocol):
    def own_iterator(self, loader: Any) -> Any: ...

    def start(self, iterator: Any, loader: Any, initialize: Callable[[Any], None]) -> None: ...

    def next_batch(self, iterator: Any, read: Callable[[], Any]) -> Any: ...


class _ThreadScopes(threading.local):
    def __init__(self) -> None:
        self.stack: list[Listener | None] = []


class _Hooks(Patches):
    """Keeps torch's iterators hooked for as long as any scope needs that.

    Attributes:
        scopes: Those that cover all threads, the innermost last.
    """

    def __init__(self) -> None:
        super().__init__()
        self.scopes: list[Listener] = []
        self._thread = _ThreadScopes()

    def hold(self) -> None:
        with self.lock:
            if not self.applied:
                base = dataloader_private.iterator_base()
                on_subclass: Any = classmethod(self._hook_class)  # torchdata may be imported later
                self._set(base, "__next__", self._next_hook(vars(base)["__next__"]))
                self._set(base, "__init_subclass__", on_subclass)
                self._hook_class(base)
                name = dataloader_private.NEW_ITERATOR
                self._set(DataLoader, name, self._new_iterator_hook(vars(DataLoader)[name]))
            self.holders += 1

    @contextmanager
    def on_this_thread(self, scope: Listener | None) -> Iterator[None]:
        self._thread.stack.append(scope)
        try:
            yield
        finally:
            self._thread.stack.pop()

    def _scope(self) -> Listener | None:
        """None inside a dataset, whose own DataLoaders run with the outer loader's settings."""
        if active.session is not None or get_worker_info() is not None:
            return None
        return next(reversed(self._thread.stack or self.scopes), None)

    def _hook_class(self, kind: type) -> None:
        if dataloader_private.is_complete_iterator(kind):
            self._set(kind, "__init__", self._start_hook(vars(kind)["__init__"]))
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            self._hook_class(subclass)

    def _set(self, owner: type, name: str, new: object) -> None:
        self.apply([Replacement(owner, name, new)])

    def _new_iterator_hook(self, original: Function) -> Function:
        @functools.wraps(original)
        def new_iterator(loader: Any) -> Any:
            ours = (scope := self._scope()) and scope.own_iterator(loader)
            return original(loader) if ours is None else ours

        return new_iterator

    def _start_hook(self, original: Function) -> Function:
        @functools.wraps(original)
        def start(iterator: Any, loader: Any, *arguments: Any, **options: Any) -> None:
            def initialize(settings: Any) -> None:
                original(iterator, settings, *arguments, **options)

            vars(iterator).setdefault(SCOPE_STATE, None)
            if (scope := self._scope()) is None:
                return initialize(loader)
            scope.start(iterator, loader, initialize)

        return start

    def _next_hook(self, original: Function) -> Function:
        @functools.wraps(original)
        def next_batch(iterator: Any) -> Any:
            is_left_alone = vars(iterator).get(SCOPE_STATE, True) is None
            if is_left_alone or (scope := self._scope()) is None:
                return original(iterator)
            return scope.next_batch(iterator, functools.partial(original, iterator))

        return next_batch


hooks = _Hooks()
