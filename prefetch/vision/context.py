"""What each thread is loading for, and the functions by which it reports on that."""

import threading
from collections.abc import Callable
from contextlib import AbstractContextManager, nullcontext
from functools import partial
from typing import TYPE_CHECKING

from prefetch.forking import in_forked_child
from prefetch.vision.report import Report

if TYPE_CHECKING:
    from prefetch.vision.session import Session


class _Active(threading.local):
    """A worker sets these on the class, for all its threads. Elsewhere, a thread sets its own.

    Attributes:
        session: With None, patched functions run as their originals.
        report: Where the thread's counts and times go. Nobody reads the default one.
    """

    session: "Session | None" = None
    report = Report()


active = _Active()
# The session, for code that only runs within one, such as a patch's handler.
current: Callable[[], "Session"] = partial(getattr, active, "session")
_UNTIMED = nullcontext()


class unpatched:
    """Have this thread's calls of patched functions run the originals, for a block."""

    __slots__ = ("_session",)

    def __enter__(self) -> None:
        self._session, active.session = active.session, None

    def __exit__(self, *exception: object) -> None:
        active.session = self._session


class using:
    """Make `session` and `report` this thread's for a block."""

    def __init__(self, session: "Session | None", report: Report) -> None:
        self._during = session, report

    def __enter__(self) -> None:
        self._before = active.session, active.report
        active.session, active.report = self._during

    def __exit__(self, *exception: object) -> None:
        active.session, active.report = self._before


def use_in_process(session: "Session | None") -> None:
    """Make `session` that of every thread of this process."""
    _Active.session, _Active.report = session, Report() if session is None else session.report
    vars(active).clear()


def note_on(path: str, how: str = "") -> None:
    """One image took the fast path `path`, such as "decode". `how` may name the library."""
    active.report.paths[path, True, how] += 1


def note_off(path: str, obstacle: str) -> None:
    """One image missed the fast path. Keep file names out of `obstacle`: equal texts add up."""
    active.report.paths[path, False, obstacle] += 1


def count(name: str, amount: int = 1) -> None:
    """Add to a counter, which the parent sums over the workers."""
    active.report.counts[name] += amount


def timed(name: str) -> AbstractContextManager[None]:
    """Add a block's time to `name`, less that of the timed blocks inside it."""
    stopwatch = active.report.stopwatch
    return _UNTIMED if stopwatch is None else stopwatch.span(name)


in_forked_child(lambda: use_in_process(None))  # A child forked during a read is not loading for us.
