"""Keeps a forked child from freeing what belongs to its parent.

A DataLoader worker inherits the parent's garbage. Collecting an abandoned iterator there would
stop the parent's workers. Collecting a batch under `record_stream` would call CUDA, which aborts
a forked process.
"""

import functools
import gc
import os
import weakref
from collections.abc import Callable
from typing import Any, Generic, TypeVar

Value = TypeVar("Value")

_was_enabled: list[bool] = []


def finalize_in_this_process(owner: object, action: Callable[..., Any], *arguments: Any) -> None:
    """Call `action` when `owner` dies, but not when a forked child's copy does, nor at exit."""
    weakref.finalize(owner, _call_in, os.getpid(), action, arguments).atexit = False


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


@functools.cache
def protect_forked_children() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause_gc, after_in_parent=_resume_gc, after_in_child=_freeze)


def _pause_gc() -> None:
    """Other hooks run in the child before ours, and could set off a collection."""
    _was_enabled.append(gc.isenabled())
    gc.disable()


def _resume_gc() -> None:
    if _was_enabled.pop():
        gc.enable()


def _freeze() -> None:
    gc.freeze()
    if any(_was_enabled):  # also the entries of other threads, which the child does not have
        gc.enable()
    _was_enabled.clear()
