"""Reading and staging batches, on the caller's thread or on one of their own."""

import atexit
import sys
import threading
import time
import traceback
from collections.abc import Callable
from dataclasses import dataclass
from queue import Empty, SimpleQueue
from typing import Any

from prefetch.engine.work import NOTHING, Issued
from prefetch.source import traits
from prefetch.source.opening import Workers
from prefetch.stats.meter import Meter
from prefetch.transfer.staging import Staged, Stager

PATIENCE_SECONDS = 1.0  # for a read under way, when an iterator is dropped or the program ends


@dataclass(slots=True)
class Item:
    """One turn of the source on its way to the user: a batch, an error or the end."""

    staged: Staged | None = None
    error: BaseException | None = None
    is_end: bool = False
    source_state: Any = None
    issued: Issued = NOTHING


class Reader:
    """Reads each batch when it is asked for."""

    def __init__(
        self,
        workers: Workers,
        stager: Stager,
        meter: Meter,
        snapshot: Callable[[], Any] | None,
    ) -> None:
        self._work: tuple[Workers, Stager, Callable[[], Any] | None] | None
        self._work = workers, stager, snapshot
        self._meter = meter

    def get(self) -> Item:
        return self._read()

    def get_if_ready(self) -> Item | None:
        return self._read()

    def make_room(self) -> None:
        """A batch was yielded."""

    def close(self) -> None:
        self._work = None

    def join(self) -> None:
        """Wait until a closed reader has left the source."""

    def _read(self) -> Item:
        assert self._work is not None
        workers, stager, snapshot = self._work
        item = Item()
        try:
            try:
                with self._meter.read:
                    batch = workers.setup.read(workers.batches)
            except StopIteration:
                return Item(is_end=True)
            finally:
                item.source_state = snapshot() if snapshot else None
            with self._meter.stage:
                item.staged = stager.stage(batch)
        except Exception as error:
            if traits.has_workers(workers.loader):
                # Torch's frames hold a worker's error in a cycle, which would keep ours alive.
                traceback.clear_frames(error.__traceback__)
            # This frame lives on in the traceback, and must not keep the workers or the item.
            state = item.source_state
            del workers, stager, snapshot, item
            return Item(error=error, source_state=state)
        return item


class ThreadReader(Reader):
    """Keeps up to `depth` batches ready.

    The thread does host work only. It never refers to the iterator that it serves, so dropping
    that iterator can close it. It lets go of the source itself, after its last read.
    """

    def __init__(self, *work: Any, depth: int, set_up: Callable[[], None], drain: bool) -> None:
        """With `drain`, a closed reader first makes the reads that it had room for. What the
        source carries into the next epoch then does not depend on timing."""
        super().__init__(*work)
        self._drain = drain
        self._stopping = self._is_closed = False
        self._items: SimpleQueue[Item] = SimpleQueue()
        self._room: SimpleQueue[bool] = SimpleQueue()
        for _ in range(depth):
            self._room.put(True)
        self._thread = threading.Thread(
            target=self._run, args=(set_up,), name="prefetch-reader", daemon=True
        )
        _running.add(self)
        self._thread.start()

    def get(self) -> Item:
        return self._items.get()

    def get_if_ready(self) -> Item | None:
        try:
            return self._items.get_nowait()
        except Empty:
            return None

    def make_room(self) -> None:
        self._room.put(True)

    def close(self) -> None:
        self._is_closed = True
        self._stop(at_once=not self._drain)
        if self._thread is not threading.current_thread():  # the collector can run anywhere
            self._thread.join(PATIENCE_SECONDS)
        self._discard_items()

    def join(self) -> None:
        self._thread.join()

    def _stop(self, *, at_once: bool) -> None:
        self._stopping |= at_once
        self._room.put(False)

    def _discard_items(self) -> None:
        while self.get_if_ready() is not None:
            pass
        self._items.put(Item(error=RuntimeError("The iterator was closed while it was waiting.")))

    def _run(self, set_up: Callable[[], None]) -> None:
        try:
            set_up()
            while self._room.get() and not self._stopping and self._pass_on(self._read()):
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
        self._items.put(item)
        return not item.is_end


_running: set[ThreadReader] = set()
_exiting = threading.Event()


@atexit.register
def _stop_readers() -> None:
    """A thread that is inside torch when the interpreter ends can abort the process."""
    _exiting.set()
    deadline = time.monotonic() + PATIENCE_SECONDS
    for reader in list(_running):
        reader._stop(at_once=True)
    for reader in list(_running):
        reader._thread.join(max(deadline - time.monotonic(), 0))


def is_exiting() -> bool:
    return _exiting.is_set() or sys.is_finalizing()
