"""Keeps a forked child from collecting what belongs to its parent.

A DataLoader worker inherits the parent's garbage. Collecting an abandoned iterator there would
stop the parent's workers and call CUDA, which aborts a forked process.
"""

import os
import weakref

_parents_own: weakref.WeakValueDictionary[int, object] = weakref.WeakValueDictionary()
_held: list[list[object]] = []


def keep_alive_in_children(value: object) -> None:
    _parents_own[id(value)] = value


def _hold() -> None:
    _held.append([reference() for reference in _parents_own.valuerefs()])


if hasattr(os, "register_at_fork"):
    os.register_at_fork(before=_hold, after_in_parent=_held.pop)
