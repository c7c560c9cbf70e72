"""Every use of a private interface of torch's or torchdata's loader. None has a public one."""

import multiprocessing
import os
import queue
import sys
import threading
import traceback
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from functools import partial
from operator import length_hint
from types import SimpleNamespace
from typing import Any

import torch
from torch.utils.data import IterableDataset, default_collate

# Entry points that `vision` routes, by module and name. Should one go, values stay right:
# `default_collate` then makes floats, and there are no sample times.
COLLATE = "torch.utils.data._utils.collate", "collate"
FETCHES = (
    ("torch.utils.data._utils.fetch", "_MapDatasetFetcher.fetch"),
    ("torch.utils.data._utils.fetch", "_IterableDatasetFetcher.fetch"),
)
NEW_ITERATOR = "_get_iterator"  # the method by which a DataLoader starts
# The attribute in which an iterator keeps its scope's state. None says that it is left alone.
SCOPE_STATE = "_prefetch"


def collate_table() -> dict[Any, Any]:
    """The table that extends `default_collate`. It is documented, but has no public import."""
    from torch.utils.data._utils.collate import default_collate_fn_map

    return default_collate_fn_map


def is_stock_collate(entry: object) -> bool:
    """Whether an entry of `collate_table` is the one that torch put there."""
    return getattr(entry, "__module__", None) == default_collate.__module__


def persistent_iterator(loader: Any) -> Any:
    """The iterator that a DataLoader keeps for its persistent workers, or None."""
    return getattr(loader, "_iterator", None)


def set_persistent_iterator(loader: Any, iterator: Any) -> None:
    vars(loader)["_iterator"] = iterator


def shut_down_workers(iterator: Any) -> None:
    getattr(iterator, "_shutdown_workers", lambda: None)()


def index_queues(iterator: Any) -> Any:
    """The queues on which a DataLoader's iterator sends work to its workers, or None."""
    return getattr(iterator, "_index_queues", None)


def running_workers(iterator: Any) -> list[Any]:
    """The iterator's worker processes. Empty if one has ended, or if they are a parent's."""
    is_running = is_complete_iterator(type(iterator)) and not getattr(iterator, "_shutdown", True)
    workers = iterator._workers if is_running else []
    return workers if set(workers) <= set(multiprocessing.active_children()) else []


def has_parents_workers(iterator: Any) -> bool:
    return any(worker._parent_pid != os.getpid() for worker in getattr(iterator, "_workers", ()))


def settings_of(iterator: Any) -> dict[str, Any]:
    """Those that a DataLoader had as its workers started, and that may have been assigned since."""
    names = "collate_fn", "num_workers", "prefetch_factor"
    return {name: getattr(iterator, f"_{name}") for name in names}


def move_iterator(old: Any, loader: Any, collate_fn: Any, previous: object) -> None:
    """Make a running iterator that of `loader`, and keep `previous` until it is restarted.

    It becomes a new object, or whoever holds the old one would get batches meant for another.
    """
    from torch.utils.data._utils import signal_handling

    signals, kind = vars(signal_handling), type(old)
    new: Any = object.__new__(kind)
    own, reference = vars(new), weakref.ref(new)
    own.update(vars(old), _index_sampler=loader._index_sampler, _collate_fn=collate_fn)
    held = [previous, dict(vars(old))]

    def restart(loader: Any) -> None:
        kind._reset(reference(), loader)
        held.clear()

    own["_reset"] = restart
    own.pop("_next_data", None)  # from `map_batches`
    if SCOPE_STATE in own:
        own[SCOPE_STATE] = None
    vars(old).clear()
    old.__class__ = _MovedIterator
    signals["_remove_worker_pids"](id(old))
    signals["_set_worker_pids"](id(new), tuple(worker.pid for worker in new._workers))
    set_persistent_iterator(loader, new)
    if new._pin_memory and not loader.pin_memory:  # Its thread would copy each batch once more.
        _stop_pinning(new)
    elif new._pin_memory:
        getattr(new, "_register_persistent_workers_atexit", lambda: None)()


def _stop_pinning(iterator: Any) -> None:
    results = iterator._worker_result_queue
    iterator._pin_memory_thread_done_event.set()
    results.put((None, None))  # which wakes the thread
    iterator._pin_memory_thread.join()
    iterator._pin_memory, iterator._data_queue = False, results
    results.put(("end", None))
    while iterator._get_data()[0] != "end":  # A batch may have woken it first.
        pass


def restart_iterator(loader: Any) -> None:
    loader._iterator._reset(loader)


def call_in_workers(iterator: Any, calls: Sequence[Callable[[], None]]) -> None:
    """Have each worker make its call after the tasks that it has. The iterator notices nothing."""
    queues = iterator._index_queues if running_workers(iterator) else ()
    for tasks, call in zip(queues, calls, strict=False):
        tasks.put(Call(_call_and_pass, call))


class Call:
    """Unpickles as `function(*arguments)`."""

    def __init__(self, function: Callable[..., Any], *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _call_and_pass(call: Callable[[], None]) -> None:
    call()
    raise queue.Empty  # so that the worker takes it for no task


def tasks_outstanding(iterator: Any) -> int | None:
    """How many batches a DataLoader's workers owe."""
    return getattr(iterator, "_tasks_outstanding", None)


def iterates_as(cls: type, base: type) -> bool:
    """Whether a DataLoader subclass overrides nothing that decides its batches."""
    names = ("__iter__", "_get_iterator", "_index_sampler", "_auto_collation")
    return all(getattr(cls, name) is getattr(base, name) for name in names)


def iterator_base() -> type:
    """The base class of torch's and torchdata's iterators over a DataLoader."""
    from torch.utils.data.dataloader import _BaseDataLoaderIter

    return _BaseDataLoaderIter


def is_complete_iterator(cls: type) -> bool:
    """Whether this subclass of `iterator_base` is a library's own, and loads or starts workers."""
    is_known = cls.__module__.partition(".")[0] in ("torch", "torchdata")
    return is_known and cls is not iterator_base() and "_next_data" in vars(cls)


def dataset_and_collate(iterator: Any) -> tuple[Any, Any]:
    return getattr(iterator, "_dataset", None), getattr(iterator, "_collate_fn", None)


class IteratorStandIn:
    """An object that takes the place of a DataLoader's kept iterator."""

    @property
    def runner(self) -> Any:
        """The DataLoader that has the workers that it stands for, if any."""

    def close(self) -> None:
        """Stop those workers, as scripts ask of the loader's own iterator."""

    def restart(self, loader: Any) -> None:
        """Start an epoch. The loader calls this to reuse persistent workers."""
        loader._iterator = loader._get_iterator()

    def _shutdown_workers(self) -> None:
        self.close()

    def _reset(self, loader: Any) -> None:
        self.restart(loader)

    def __reduce__(self) -> tuple[Any, ...]:
        """A copy of the loader has no iterator."""
        return type(None), ()


class _MovedIterator(IteratorStandIn):
    """What `move_iterator` leaves of the old object."""

    def __iter__(self) -> Any:
        return self

    def __next__(self) -> Any:
        raise RuntimeError(
            "This iterator cannot go on: a newer one has taken its persistent workers. Give each "
            "of the two its own DataLoader."
        )


def map_batches(iterator: Any, function: Callable[[Any], Any]) -> None:
    """Pass each batch of a DataLoader's iterator through `function`, whoever asks for it."""
    next_data, reference = type(iterator)._next_data, weakref.ref(iterator)
    vars(iterator)["_next_data"] = lambda: function(next_data(reference()))


def has_batches_left(iterator: Any) -> bool:
    """Whether a DataLoader's iterator has yet to reach its length, or has none."""
    return bool(iterator._num_yielded < length_hint(iterator, sys.maxsize))


def has_held_unread_iterator(loader: Any) -> bool:
    """Whether its kept iterator has yielded nothing yet, and something else refers to that too."""
    is_held = sys.getrefcount(persistent_iterator(loader)) > 2  # the loader's, and the argument
    iterator = persistent_iterator(loader)
    return iterator is not None and is_held and not getattr(iterator, "_num_yielded", 0)


def has_unread_iterator(loader: Any) -> bool:
    """Whether `state_dict()` has made a `StatefulDataLoader` start its next epoch early."""
    return bool(getattr(loader, "_initial_iter_for_state_dict", False))


def forget_unread_iterator(loader: Any) -> None:
    loader._initial_iter_for_state_dict = False


class WorkerTasks:
    """Separates reading a batch of a DataLoader's iterator from sending its workers the next task.

    Torch does both in one `next()`. Here two threads may do one each.

    Attributes:
        lead: How many reads may be ahead of their `send`. A further one could find no task, and
            take that for the epoch's end.
    """

    def __init__(self, iterator: Any) -> None:
        self._iterator = iterator
        self._lock = threading.Lock()  # for the iterator's books, and not held during a wait
        self._withheld = 0
        self._capacity: int = iterator._prefetch_factor * iterator._num_workers
        is_stream = isinstance(iterator._dataset, IterableDataset)  # all but one worker may be done
        self.lead: int = iterator._prefetch_factor if is_stream else self._capacity

    @staticmethod
    def applies_to(iterator: Any) -> bool:
        methods = ("_try_put_index", "_get_data", "_process_data")
        if not all(hasattr(type(iterator), name) for name in methods):
            return False
        # For a stream, torchdata plans its rarer snapshots by the count of reads at the sending.
        plans_snapshots = (getattr(iterator, "_snapshot_interval", None) or 1) > 1
        return not (plans_snapshots and isinstance(iterator._dataset, IterableDataset))

    def read(self, next_batch: Callable[[], Any]) -> Any:
        """Call `next_batch`, which reads the iterator, and withhold the task that it would send."""
        own = vars(self._iterator)
        with self._lock:
            own["_get_data"], own["_process_data"] = self._wait, self._process
            try:
                return next_batch()
            finally:
                del own["_get_data"], own["_process_data"]

    def send(self) -> None:
        """Send one withheld task."""
        iterator = self._iterator
        if iterator._shutdown:  # A read that stops the workers holds the lock until they have gone.
            return
        with self._lock:
            if self._withheld and not iterator._shutdown:
                self._withheld -= 1
                iterator._try_put_index()

    def drain(self) -> None:
        """Wait until the workers have done their tasks, and drop the batches."""
        for _ in range(self._capacity):
            with suppress(Exception):  # the end, or a batch that nobody has asked for
                self.read(self._iterator.__next__)

    def _wait(self) -> Any:
        self._lock.release()
        try:
            return type(self._iterator)._get_data(self._iterator)
        finally:
            self._lock.acquire()

    def _process(self, *arguments: Any) -> Any:
        iterator = self._iterator
        self._withheld += 1
        iterator._try_put_index = lambda: None
        try:
            return type(iterator)._process_data(iterator, *arguments)
        finally:
            del iterator._try_put_index


Fetch = Callable[[Callable[[Any], Any], Any], Any]  # called as `fetch(load, indices)` for a batch


def wrap_fetch(iterator: Any, fetch: Fetch) -> None:
    """Have an iterator without workers load its batches through `fetch`."""
    if (fetcher := getattr(iterator, "_dataset_fetcher", None)) is not None:
        iterator._dataset_fetcher = _wrapped(fetcher, fetch)


def wrap_workers_fetch(fetch: Fetch) -> Callable[[], None]:
    """Have this worker load through it from its next epoch on. Returns a function to undo that."""
    return _hook_fetchers(lambda create, collate_fn: _wrapped(create(collate_fn), fetch))


def replace_workers_collate(collate_fn: Any) -> Callable[[], None]:
    """Have this worker collate by it from its next epoch on. Returns a function to undo that."""
    return _hook_fetchers(lambda create, _: create(collate_fn))


def workers_collate() -> Any:
    """The `collate_fn` that this worker has started with. Only its loop has that."""
    for frame, _ in traceback.walk_stack(sys._getframe()):
        if {"collate_fn", "index_queue"} <= set(frame.f_code.co_varnames):
            collate_fn = (variables := frame.f_locals)["collate_fn"]
            if type(variables) is dict:  # a copy, which would keep the others alive
                variables.clear()
            return collate_fn
    return None


def _wrapped(fetcher: Any, fetch: Fetch) -> Any:
    def load(indices: Any) -> Any:
        return fetcher.fetch(indices)  # looked up now, as `vision` may have patched it since

    return SimpleNamespace(dataset=fetcher.dataset, fetch=partial(fetch, load))


def _hook_fetchers(hook: Callable[[Callable[[Any], Any], Any], Any]) -> Callable[[], None]:
    kinds, worker = vars(torch.utils.data)["_DatasetKind"], torch.utils.data.get_worker_info()
    original = kinds.create_fetcher

    def create_fetcher(kind: int, dataset: Any, is_batched: bool, collate: Any, drop: bool) -> Any:
        def create(collate_fn: Any) -> Any:
            return original(kind, dataset, is_batched, collate_fn, drop)

        is_workers = worker is not None and dataset is worker.dataset  # and no DataLoader's in it
        return hook(create, collate) if is_workers else create(collate)

    kinds.create_fetcher = staticmethod(create_fetcher)
    return partial(setattr, kinds, "create_fetcher", staticmethod(original))


def is_at_epochs_end(state: Any) -> bool:
    """Whether this is a state that a `StatefulDataLoader` has saved after its last batch."""
    return bool(state and state.get("_iterator_finished"))


def torchdatas_batches(state: Any) -> int:
    """How far into its epoch a `StatefulDataLoader`'s state is, with workers or without."""
    if is_at_epochs_end(state):
        return 0
    if "_snapshot" in state:
        return int(state["_snapshot"]["_snapshot_step"]) + torchdatas_replays(state)
    return int(state["_num_yielded"])


def torchdatas_replays(state: Any) -> int:
    """How many batches a `StatefulDataLoader` loads again as it resumes from this state."""
    return int(state.get("_steps_since_snapshot", 0))
