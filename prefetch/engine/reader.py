"""Reading and staging batches, on the caller's thread or on one of their own."""

import atexit
import sys
import threading
import time
import traceback
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from prefetch.engine.issuer import NOTHING, Issued
from prefetch.extension import Unfinished
from prefetch.forking import in_forked_child
from prefetch.source import traits
from prefetch.source.feeds import Feed, is_timeout, stands_for_a_batch
from prefetch.source.workers import Workers
from prefetch.stats.meter import Meter
from prefetch.transfer.staging import Staged, Stager

PATIENCE_SECONDS = 1.0  # for a read under way, when an iterator is dropped or the program ends


@dataclass(slots=True)
class Item:
    """The result of one `next()` on the source: a batch, an error or the end."""

    staged: Staged | None = None
    error: BaseException | None = None
    is_end: bool = False
    source_state: Any = None
    issued: Issued = NOTHING
    is_failed_wait: bool = False  # a timeout or a worker's death, which stands for no batch
    is_from_source: bool = True  # and not a timeout of the loop's own wait
    is_delivered: bool = False  # early, as the user's loader would have taken it


Recorder = Callable[[Any], Any]  # makes `source_state` from the batch, or from None without one


class Reader:
    """Reads each batch when asked, on the loop's thread. Holds the workers until it is closed."""

    def __init__(
        self,
        workers: Workers,
        stager: Stager,
        meter: Meter,
        record: Recorder | None,
        reads_ahead: bool = True,
    ) -> None:
        self._work: tuple[Workers, Stager, Recorder | None] | None = workers, stager, record
        self._feed: Feed | None = workers.feed
        self._meter = meter
        self._reads_ahead = reads_ahead
        self._timeout = workers.timeout
        self._unfinished: Unfinished | None = None

    def _read(self, may_leave_unfinished: bool = False) -> Any:
        """Read and stage one `Item`. None if its batch is left unfinished for the next call."""
        assert self._work is not None
        workers, stager, record = self._work
        item, batch, is_read = Item(), None, False
        try:
            with self._meter.read:
                batch, self._unfinished = self._unfinished or workers.feed.read(), None
                if type(batch) is Unfinished:
                    if may_leave_unfinished and record is None:  # `record` reads the batch
                        self._unfinished = batch
                        return None
                    batch.finish()
                    batch = batch.batch
            is_read = True
            if record is not None:
                item.source_state = record(batch)
            with self._meter.stage:
                if stager.must_copy:
                    batch = stager.receive(batch)
                item.staged = stager.stage(batch)
        except Exception as error:
            if traits.has_workers(workers.loader):
                # Torch's frames hold a worker's error in a cycle, which would keep ours alive.
                traceback.clear_frames(error.__traceback__)
            state = item.source_state
            # This frame lives on in the traceback, and must not keep the workers or the item.
            del workers, stager, item, batch
            return Item(error=error, source_state=state) if is_read else _no_batch(error, record)
        return item

    get: Callable[..., Item] = _read

    def get_if_ready(self) -> Item | None:
        """The next item, for reading ahead. None if there is none yet."""
        if not self._reads_ahead:
            return None
        item: Item | None = self._read(may_leave_unfinished=True)
        # The loop is not waiting for this batch yet, so its time is not up.
        return None if item and item.is_failed_wait and self._may_retry(item) else item

    def deliver(self, item: Item) -> bool:
        """Note that the loop gets this item. False if it is stale, and the next takes its place."""
        if item.is_failed_wait or self._feed is None:
            return True
        try:
            return self._feed.deliver()
        except Exception as error:  # the sampler's, which replaces this batch without us too
            traceback.clear_frames(error.__traceback__)
            item.error = error
            return True

    def close(self) -> None:
        self._work = self._feed = self._unfinished = None

    def join(self) -> None:
        """Wait until a closed reader has left the source."""

    def _may_retry(self, item: Item) -> bool:
        return bool(self._timeout and item.error is not None and is_timeout(item.error))


def _no_batch(error: Exception, record: Recorder | None) -> Item:
    """The item for a `next()` that raised: the end, a failed wait or a failed batch."""
    if not stands_for_a_batch(error):
        return Item(error=error, is_failed_wait=True)
    state = None if record is None else record(None)
    is_end = isinstance(error, StopIteration)
    return Item(error=None if is_end else error, is_end=is_end, source_state=state)


class ThreadReader(Reader):
    """Owns a thread that keeps up to `depth` batches ready. The loop's thread calls its methods.

    The thread does host work only. It never refers to the iterator that it serves, so dropping
    that iterator can close it. It lets go of the source itself, after its last read.
    """

    def __init__(self, *work: Any, depth: int, set_up: Callable[[], None]) -> None:
        """Start the thread, which first calls `set_up`."""
        super().__init__(*work)
        self._is_closed = False
        self._items: SimpleQueue[Item] = SimpleQueue()
        self._room: SimpleQueue[bool] = SimpleQueue()
        for _ in range(depth):
            self._room.put(True)
        if not self._timeout:  # the queue's own method, which saves a Python call for each batch
            vars(self)["get"] = self._items.get
        self._thread = threading.Thread(
            target=self._run, args=(set_up,), name="prefetch-reader", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def get(self) -> Item:
        """Wait for the next item. Only this wait counts towards the DataLoader's `timeout`."""
        while True:
            outstanding = self._tasks_outstanding()
            try:
                return self._items.get(timeout=self._timeout)
            except Empty:
                if self._tasks_outstanding() == outstanding:
                    break
        error = RuntimeError(f"DataLoader timed out after {self._timeout} seconds")
        return Item(error=error, is_failed_wait=True, is_from_source=False)

    def _tasks_outstanding(self) -> Any:
        return work[0].tasks_outstanding() if (work := self._work) else None

    def get_if_ready(self) -> Item | None:
        return None if self._items.empty() else self._items.get()

    def deliver(self, item: Item) -> bool:
        is_fresh = super().deliver(item)  # first, as the next read may need the task that it sends
        if item.is_from_source:
            self._room.put(True)
        return is_fresh

    def close(self) -> None:
        self._feed = None
        self._stop()
        if self._thread is not threading.current_thread():  # the collector can run anywhere
            self._thread.join(PATIENCE_SECONDS)
        self._discard_items()

    def join(self) -> None:
        self._thread.join()

    def _stop(self) -> None:
        self._is_closed = True
        self._room.put(False)

    def _discard_items(self) -> None:
        with suppress(Empty):
            while True:
                self._items.get_nowait()
        self._items.put(Item(error=RuntimeError("The iterator was closed while it was waiting.")))

    def _run(self, set_up: Callable[[], None]) -> None:
        try:
            set_up()
            while self._room.get() and not self._is_closed and self._pass_on(self._read()):
                pass
        except BaseException as error:  # such as SystemExit, which only the caller can act on
            self._items.put(Item(error=error, is_end=True))
        finally:
            if not _exiting.is_set():  # at exit, multiprocessing ends the workers faster
                if self._is_closed:  # `close` may have given up waiting for the last read
                    self._discard_items()
                self._work = None
                _running.discard(self)

    def _pass_on(self, item: Item) -> bool:
        """Queue the item for the loop, and return whether to read on."""
        while item.is_failed_wait and self._may_retry(item):
            if self._is_closed:
                return False
            item = self._read()
        self._items.put(item)
        return not item.is_end


_running: set[ThreadReader] = set()
_exiting = threading.Event()


@atexit.register
def _stop_readers() -> None:
    """Stop the threads at exit. One that is still inside torch can abort the process."""
    _exiting.set()
    deadline = time.monotonic() + PATIENCE_SECONDS
    for reader in list(_running):
        reader._stop()
    for reader in list(_running):
        reader._thread.join(max(deadline - time.monotonic(), 0))


def _forget_readers() -> None:
    """Make the readers raise in a forked child, which has none of their threads."""
    error = RuntimeError("This iterator belongs to the parent process. Iterate over the loader.")
    for reader in _running:
        reader._items.put(Item(error=error, is_end=True))


in_forked_child(_forget_readers)


def is_exiting() -> bool:
    return _exiting.is_set() or sys.is_finalizing()
