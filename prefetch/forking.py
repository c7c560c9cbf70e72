"""Keeps a forked child from collecting what belongs to its parent.

A DataLoader worker inherits the parent's garbage. Collecting an abandoned iterator there would
stop the parent's workers. Collecting a batch under `record_stream` would call CUDA, which aborts
a forked process.
"""

import functools
import gc
import os

_was_enabled: list[bool] = []


@functools.cache
def protect_forked_children() -> None:
    if hasattr(os, "register_at_fork"):
        os.register_at_fork(before=_pause, after_in_parent=_go_on, after_in_child=_freeze)


def _pause() -> None:
    """Other hooks run in the child before ours, and could set off a collection."""
    _was_enabled.append(gc.isenabled())
    gc.disable()


def _go_on() -> None:
    if _was_enabled.pop():
        gc.enable()


def _freeze() -> None:
    gc.freeze()
    if any(_was_enabled):  # also the entries of other threads, which the child does not have
        gc.enable()
    _was_enabled.clear()
