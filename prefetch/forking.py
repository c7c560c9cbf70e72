"""All that happens at a fork. No other module registers a hook.

A child has only the forking thread, so no other thread may hold a lock at that moment. It also
inherits the parent's garbage. Collecting an abandoned iterator there would stop the parent's
workers, and collecting a batch under `record_stream` would call CUDA, which aborts a child.
"""

from __future__ import annotations

import gc
import os
import threading
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")
Action = Callable[[], object]


class _Hooks:
    """Before a fork it runs the actions, and then takes the locks, which those may wait for."""

    def __init__(self) -> None:
        self.before: list[Action] = []
        self.in_child: list[Action] = []
        self.locks: list[threading.RLock] = []
        self.freezes_garbage = False
        self.forking = threading.RLock()
        self._held: list[threading.RLock] = []
        self._has_paused_gc = False

    def prepare(self) -> None:
        self._hold(self.forking)
        for action in self.before:
            action()
        for lock in reversed(self.locks):  # A module takes its lock before those that it imports.
            self._hold(lock)
        # Other libraries' hooks run in the child before ours, and could set off a collection.
        if self.freezes_garbage and gc.isenabled():
            self._has_paused_gc = True
            gc.disable()

    def resume(self) -> None:
        if self._has_paused_gc:
            self._has_paused_gc = False
            gc.enable()
        held, self._held = self._held, []
        for lock in reversed(held):
            lock.release()

    def start_child(self) -> None:
        if self.freezes_garbage:
            gc.freeze()
        self.resume()
        for action in self.in_child:
            action()

    def _hold(self, lock: threading.RLock) -> None:
        lock.acquire()
        self._held.append(lock)


_hooks = _Hooks()
if hasattr(os, "register_at_fork"):
    os.register_at_fork(
        before=_hooks.prepare, after_in_parent=_hooks.resume, after_in_child=_hooks.start_child
    )

# While a thread holds this, no fork is under way, and none of its actions is running.
no_fork = _hooks.forking


def before_fork(action: Action) -> None:
    _hooks.before.append(action)


def in_forked_child(action: Action) -> None:
    _hooks.in_child.append(action)


def fork_safe_lock() -> threading.RLock:
    """A lock for the life of the process. A fork waits until it is free."""
    _hooks.locks.append(lock := threading.RLock())
    return lock


def protect_forked_children() -> None:
    """From now on, keep children from collecting the garbage that they inherit."""
    _hooks.freezes_garbage = True


def finalize_in_this_process(
    owner: object, action: Callable[..., Any], *arguments: Any
) -> weakref.finalize[..., object]:
    """Call `action` when `owner` dies, but not when a forked child's copy does, nor at exit."""
    finalizer = weakref.finalize(owner, _call_in, os.getpid(), action, arguments)
    finalizer.atexit = False
    return finalizer


def _call_in(pid: int, action: Callable[..., Any], arguments: tuple[Any, ...]) -> None:
    if os.getpid() == pid:
        action(*arguments)


class cached_property(Generic[Value]):
    """As in Python 3.12. Before that, all objects share one lock, which a child may inherit."""

    def __init__(self, compute: Callable[[Any], Value]) -> None:
        self._compute = compute

    def __get__(self, owner: Any, kind: type | None = None) -> Value:
        if owner is None:
            return self  # type: ignore[return-value]
        return vars(owner).setdefault(self._compute.__name__, self._compute(owner))
