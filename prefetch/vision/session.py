"""The session: the settings that patched functions read, and the report that they write to.

Outside a session, the reporting functions do nothing.
"""

import os
import threading
from collections.abc import Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any, Literal

from prefetch.vision.report import Report, Stopwatch

Fidelity = Literal["exact", "close", "draft"]


@dataclass(eq=False)
class Session:
    """One loader's settings and unsent report, in one process that loads its samples.

    Attributes:
        cache: The loader's image cache, or None.
        strict: Only normalization moves, and an obstacle to that is an error.
        threads: How many may run its plans, the loading one included.
        skip_unreadable: How many files may fail to read or decode.
        unreadable_list: The file in which all workers list those.
        overlaps: Whether a batch is returned while the pool is still computing its images.
        stopwatch: Set while the current batch is one of those that are timed.
        is_fetching: Whether a batch is being loaded.
        tensors, images: What the recording of each keeps, made at first use.
    """

    fidelity: Fidelity = "exact"
    cache: Any = None
    strict: bool = False
    threads: int = 1
    skip_unreadable: int = 0
    unreadable_list: str = ""
    overlaps: bool = False
    report: Report = field(default_factory=Report)
    stopwatch: Stopwatch | None = None
    is_fetching: bool = False
    tensors: Any = None
    images: Any = None

    def begin_epoch(self) -> None:
        """Forget what the last epoch's images had in common, as the transform may have changed."""
        if self.images is not None:
            self.images.history.begin_epoch()


class _Active(threading.local):
    # A worker sets this on the class, for all its threads. Elsewhere, a thread sets its own.
    session: Session | None = None


active = _Active()
_UNTIMED = nullcontext()
_claims: dict[Session, object] = {}


@contextmanager
def claimed(session: Session) -> Iterator[Session]:
    """`session` for one batch, or a spare one if another iterator's thread is loading with it."""
    claim = object()
    if _claims.setdefault(session, claim) is not claim:
        yield Session(
            session.fidelity,
            session.cache,
            session.strict,
            skip_unreadable=session.skip_unreadable,
            unreadable_list=session.unreadable_list,
        )
        return
    try:
        yield session
    finally:
        del _claims[session]


def current() -> Session | None:
    """The session of the loader that this thread is loading for. A route's handler has one."""
    return active.session


class using:
    """Make `session` this thread's for a block. With None, patched functions run as original."""

    __slots__ = ("_before", "_session")

    def __init__(self, session: Session | None) -> None:
        self._session = session

    def __enter__(self) -> None:
        self._before, active.session = active.session, self._session

    def __exit__(self, *exception: object) -> None:
        active.session = self._before


def use_in_process(session: Session | None) -> None:
    """Make `session` that of every thread of this process."""
    _Active.session = session
    vars(active).pop("session", None)


def note_on(path: str, how: str = "") -> None:
    """One image took the fast path `path`, such as "decode". `how` may name the library."""
    if (session := active.session) is not None:
        session.report.paths[path, True, how] += 1


def note_off(path: str, obstacle: str) -> None:
    """One image missed the fast path. Keep file names out of `obstacle`: equal texts add up."""
    if (session := active.session) is not None:
        session.report.paths[path, False, obstacle] += 1


def count(name: str, amount: int = 1) -> None:
    """Add to a counter, which the parent sums over the workers."""
    if (session := active.session) is not None:
        session.report.counts[name] += amount


def timed(name: str) -> AbstractContextManager[None]:
    """Add a block's time to `name`, less that of the timed blocks inside it."""
    session = active.session
    if session is None or session.stopwatch is None:
        return _UNTIMED
    return session.stopwatch.span(name)


if hasattr(os, "register_at_fork"):  # a child forked during a read is not loading for us
    os.register_at_fork(after_in_child=lambda: use_in_process(None))
