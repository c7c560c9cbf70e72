"""Keeps what was read ahead of a generator, so that its next wrapper starts with that."""

import gc
import os
import sys
import threading
import traceback
import weakref
from collections import deque
from collections.abc import Callable, Iterator
from typing import Any

from prefetch.batch.flat import take_apart
from prefetch.source.feeds import Feed, stands_for_a_batch
from prefetch.transfer.cloning import clone_tensor


class _Backlog:
    """What was read from one iterator and has reached no loop. Its wrappers share it."""

    def __init__(self) -> None:
        self.results: dict[int, list[Any]] = {}  # a batch and an error, by their number
        self.delivered = self.count = 0
        self.reading = threading.Lock()

    def protect_last(self) -> None:
        """Clone the last batch if it is still here, as the next read may refill its tensors."""
        number = self.count - 1
        if (result := self.results.get(number)) is not None and result[1] is None:
            tree = take_apart(result[0], raw=True)
            result[0] = tree.build([clone_tensor(leaf) for leaf in tree.leaves])


class IteratorFeed(Feed):
    """Reads an iterator that cannot be restarted, through its backlog."""

    def __init__(self, next_batch: Callable[[], Any], iterator: Iterator[Any]) -> None:
        super().__init__(next_batch)
        self._iterator = iterator
        self._backlog = _backlogs.take(iterator)
        self._undelivered: deque[int] = deque()  # the numbers that this feed has read
        self._next_number = 0

    def read(self) -> Any:
        backlog = self._backlog
        with backlog.reading:  # an earlier wrapper's thread may still be in the iterator
            number = max(self._next_number, backlog.delivered)
            if number == backlog.count:
                backlog.protect_last()
                backlog.results[number] = self._read_result()
                backlog.count += 1
            batch, error = backlog.results.get(number, (None, None))
        self._next_number = number + 1
        self._undelivered.append(number)
        if error is None:
            return batch
        try:
            raise error
        finally:
            del error  # or its traceback would hold it in a cycle

    def _read_result(self) -> list[Any]:
        try:
            return [self._next_batch(), None]
        except Exception as error:
            if isinstance(error, StopIteration) or not stands_for_a_batch(error):
                raise
            return [None, error]

    def deliver(self) -> bool:
        number = self._undelivered.popleft()
        if self._backlog.results.pop(number, None) is None:  # another wrapper has delivered it
            return False
        self._backlog.delivered = number + 1
        return True

    def close(self) -> None:
        for _, error in list(self._backlog.results.values()):
            if error is not None:  # whose frames would keep the iterator alive
                traceback.clear_frames(error.__traceback__)
        _backlogs.keep(self._iterator, self._backlog)


class _Backlogs:
    """The backlogs of this process, by the `id` of their iterators. None outlives its iterator."""

    def __init__(self) -> None:
        self._in_use: weakref.WeakValueDictionary[int, _Backlog] = weakref.WeakValueDictionary()
        # Each with a weak reference to its iterator, or the iterator itself if it allows none.
        self._kept: dict[int, tuple[_Backlog, object]] = {}
        self._process = os.getpid()

    def take(self, iterator: Iterator[Any]) -> _Backlog:
        kept = self._kept.pop(id(iterator), None)
        return self._in_use.setdefault(id(iterator), kept[0] if kept else _Backlog())

    def keep(self, iterator: Iterator[Any], backlog: _Backlog) -> None:
        key, kept = id(iterator), self._kept
        if not backlog.results:
            kept.pop(key, None)
            return
        try:
            kept[key] = backlog, weakref.ref(iterator, lambda _: kept.pop(key, None))
        except TypeError:  # such as `map`, `zip` and `itertools.cycle`
            kept[key] = backlog, iterator
            if self._drop_unreachable not in gc.callbacks:
                gc.callbacks.append(self._drop_unreachable)

    def _drop_unreachable(self, *_: object) -> None:
        """Let go of the iterators that nothing else refers to. Each garbage collection calls it."""
        if os.getpid() == self._process:  # in a forked child, that would stop the parent's workers
            for key, entry in self._kept.copy().items():
                is_held = not isinstance(entry[1], weakref.ref)
                if is_held and sys.getrefcount(entry[1]) <= 2:  # the entry's, and the argument
                    self._kept.pop(key, None)


_backlogs = _Backlogs()
