"""A pool of threads that starts when it gets work, and that is never alive across a fork."""

import threading
import weakref
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from typing import Any, TypeVar

from prefetch.forking import before_fork, no_fork

Result = TypeVar("Result")


class Pool:
    """A `ThreadPoolExecutor` that can be stopped and started again, from any thread."""

    def __init__(self, threads: int, name: str) -> None:
        self.threads, self._name = threads, name
        self._executor: ThreadPoolExecutor | None = None

    def submit(self, work: Callable[..., Result], *arguments: Any) -> Future[Result] | None:
        """Queue `work`. None means that no thread can take it now, so the caller has to."""
        with no_fork, suppress(RuntimeError):
            if (executor := self._executor) is None:
                executor = ThreadPoolExecutor(self.threads, self._name, _mark_thread)
                self._executor = executor
                _pools.add(self)
            return executor.submit(work, *arguments)
        return None

    def stop(self) -> None:
        """End the threads, once they have done what was submitted. Later work starts new ones."""
        # The executor stays in place meanwhile, so that a fork on another thread waits too.
        if (executor := self._executor) is None:
            return
        try:
            executor.shutdown(wait=not _thread.is_in_pool)  # The collector can call this anywhere.
        finally:
            if self._executor is executor:
                self._executor = None


class _Thread(threading.local):
    is_in_pool = False


_thread = _Thread()
_pools: "weakref.WeakSet[Pool]" = weakref.WeakSet()


def _mark_thread() -> None:
    _thread.is_in_pool = True


def _stop_pools() -> None:
    """Stop all pools before a fork. A lock that a thread held would never be free in the child."""
    for pool in list(_pools):
        pool.stop()


before_fork(_stop_pools)
