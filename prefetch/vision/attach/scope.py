"""Sets up the DataLoaders that other code starts, and hands that code ordinary CPU tensors.

Some libraries keep torch's iterator, and some make it without a DataLoader. So a scope hooks the
iterator's classes, and the iterator stays torch's own. Nothing is read ahead.

Only running a dataset shows whether it loads images, so every loader is set up. Until an image
appears, its batches are collated and sent as without us.
"""

import atexit
import functools
import os
import threading
import warnings
import weakref
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from time import perf_counter
from typing import Any, Self

import torch
from torch.utils.data import get_worker_info

from prefetch import torch_private
from prefetch.forking import finalize_in_this_process, fork_safe_lock, protect_forked_children
from prefetch.source import copying, forkserver, traits
from prefetch.source.prospects import holds_images
from prefetch.transport import file
from prefetch.transport.buffers import SharedBuffers
from prefetch.transport.collate import SharedCollate
from prefetch.vision.attach import loading
from prefetch.vision.attach.cpu_batches import IMAGE_BATCHES, OnceImagesAppear, WithRealFloats
from prefetch.vision.attach.setup import Setup
from prefetch.vision.context import active
from prefetch.vision.options import Options
from prefetch.vision.session import Session

_STATE = "_prefetch"  # the attribute in which an iterator that has been seen keeps its `_Started`
_MAX_RECORDS = 64  # A program may make a dataset for each step.
# Without workers, patching for a batch costs as much as loading a small one of tensors. So until
# an image appears, only the first few batches of every so many are watched.
_WATCHED, _WATCHED_EVERY = 2, 256


@dataclass(eq=False)
class Record:
    """What a scope knows of the loaders over one dataset.

    Attributes:
        waiting, working: The seconds that the loop has spent in them, and between their batches.
    """

    name: str
    setup: Setup
    process: int
    has_images: bool = False
    batches: int = 0
    waiting: float = 0
    working: float = 0

    @property
    def watches_next_batch(self) -> bool:
        is_due = self.batches % _WATCHED_EVERY < _WATCHED
        return self.has_images or is_due or self.setup.options.skip_unreadable > 0


@dataclass(eq=False)
class _Started:
    """What an iterator that has been set up holds on to."""

    scope: "Scope"
    record: Record
    is_persistent: bool
    session: Session | None = None  # without workers
    buffers: SharedBuffers | None = None  # with workers
    last_batch_time: float | None = None


class Scope:
    """Speeds up the image loaders that start while it is open. Leaving a `with` block closes it.

    Attributes:
        setup: That of all its loaders. With None, each dataset gets its own.
    """

    def __init__(self, options: Options, setup: Setup | None = None) -> None:
        self.options, self.setup = options, setup
        self.records: list[Record] = []
        self._warnings: set[str] = set()
        self._by_dataset: dict[tuple[Any, ...], Record] = {}
        self._running: weakref.WeakSet[_Started] = weakref.WeakSet()

    def open(self, *, outermost: bool = False) -> Self:
        """Cover all threads. Of several open scopes, the innermost applies."""
        _hooks.add_user()
        _open_scopes.insert(0 if outermost else len(_open_scopes), self)
        atexit.register(self._check_at_exit)
        return self

    def close(self) -> None:
        if self not in _open_scopes:
            return
        _open_scopes.remove(self)
        atexit.unregister(self._check_at_exit)
        _hooks.remove_user()
        self._by_dataset.clear()
        running = list(self._running)
        for started in running:
            started.record.setup.close()
        has_workers = any(each.session is None and each.record.has_images for each in running)
        if has_workers and (self.options.fidelity != "exact" or self.options.skip_unreadable):
            warnings.warn(
                f"A DataLoader's workers outlive this block, and keep {self.options}. To load "
                "without that, build the loader anew after the block.",
                stacklevel=3,
            )
        self.warn_if_idle("this block", "Iterate over the loader within the block")

    def __enter__(self) -> Self:
        return self if self in _open_scopes else self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Cover one call, on this thread alone."""
        _hooks.add_user()
        try:
            with _on_this_thread(self):
                return function(*arguments)
        finally:
            _hooks.remove_user()

    @property
    def is_idle(self) -> bool:
        return not any(record.has_images for record in self.records)

    def warn_if_idle(self, place: str, remedy: str) -> None:
        # An earlier warning has named the cause more exactly.
        if self.options != _DEFAULTS and self.is_idle and not self._warnings:
            self._warn(
                f"{self.options} has no effect, as no DataLoader of images has started inside "
                f"{place}. {remedy}."
            )
        if self.setup is not None and self._warnings:
            self.setup.checks_cache = False  # which would say the same again

    def start(self, iterator: Any, loader: Any, initialize: Callable[[Any], None]) -> None:
        """Call `initialize` with `loader`, or with a view of it that has our settings."""
        if copying.is_private(loader):
            if self.options != _DEFAULTS and holds_images(loader.dataset, loader.collate_fn):
                self._warn(
                    f"{self.options} has no effect on a loader inside optimize or PrefetchLoader, "
                    "which keeps its own options. Pass that to prefetch.optimize for this loader."
                )
            with _on_this_thread(None):
                return initialize(loader)
        record, began = self._record_of(loader), perf_counter()
        started = _Started(self, record, traits.is_persistent(loader))
        changes = record.setup.changes(loader, WithRealFloats(loader.collate_fn))
        view: Any = _View(loader, changes)
        send = ours = changes["collate_fn"]
        if not loader.num_workers:
            started.session = record.setup.new_session(0)
            finalize_in_this_process(started, started.session.close)
        elif file.is_supported():
            protect_forked_children()
            with suppress(OSError):  # Batches then take the DataLoader's own way.
                started.buffers = SharedBuffers(torch.device("cpu"), depth=0)
                send = started.buffers.collate_for(view, keep_layout=False)
        changes["collate_fn"] = OnceImagesAppear(
            loader.collate_fn, ours, send, started.session, record.has_images
        )
        vars(iterator)[_STATE] = started
        self._running.add(started)
        with _on_this_thread(None), forkserver.preloading():
            initialize(view)
        record.waiting += perf_counter() - began

    def next_batch(self, iterator: Any, read: Callable[[], Any]) -> Any:
        started = vars(iterator).get(_STATE)
        if started is None or started.scope is not self:
            self._check_foreign(iterator, started)
            return read()
        record, began = started.record, perf_counter()
        last_batch_time, started.last_batch_time = started.last_batch_time, None
        record.working += began - (last_batch_time or began)
        try:
            is_watched = started.session is not None and record.watches_next_batch
            batch = record.setup.load(read, started.session) if is_watched else read()
        except StopIteration:
            record.waiting += perf_counter() - began  # for the workers to stop
            if started.session is None and not started.is_persistent:
                self._running.discard(started)
            if self.setup is None and record.has_images:
                record.setup.end_epoch()
            raise
        started.last_batch_time = perf_counter()
        record.waiting += started.last_batch_time - began
        record.batches += 1
        record.has_images = record.has_images or IMAGE_BATCHES in record.setup.totals.counts()
        return batch

    def _record_of(self, loader: Any) -> Record:
        """By dataset, as trainers build a new loader for each epoch or evaluation."""
        dataset, workers = loader.dataset, loader.num_workers
        key = id(dataset), workers, getattr(loader.collate_fn, "__code__", type(loader.collate_fn))
        record = self._by_dataset.get(key)
        if record is not None and record.process == os.getpid():
            return record
        name = f"{type(dataset).__name__}, num_workers={workers}"
        record = self._by_dataset[key] = Record(
            name, self.setup or Setup(self.options), os.getpid()
        )
        if len(self.records) >= _MAX_RECORDS:
            self.records.remove(min(self.records, key=lambda each: (each.has_images, each.batches)))
        self.records.append(record)
        try:
            weakref.finalize(dataset, self._by_dataset.pop, key, None)
        except TypeError:  # A list has no weak references.
            weakref.finalize(loader, self._by_dataset.pop, key, None)
        return record

    def _check_foreign(self, iterator: Any, started: _Started | None) -> None:
        """Warn of an image loader that has started outside this scope, and lacks its options."""
        if started is None:
            vars(iterator)[_STATE] = None
            dataset, collate_fn = torch_private.dataset_and_collate(iterator)
            is_ours = isinstance(collate_fn, loading.Collate | SharedCollate)
            misses_out = not is_ours and holds_images(dataset, collate_fn)
        else:
            has_our_workers = started.session is None and started.scope.options == self.options
            misses_out = started.record.has_images and not has_our_workers
        if misses_out:
            self._warn(
                "A DataLoader had started before prefetch could set it up, so it goes on as it "
                "was, workers and all. Call prefetch.enable() before the loader is built, or use "
                "`prefetch run`."
            )

    def _check_at_exit(self) -> None:
        if self.records:  # A process that only launches ranks has none.
            remedy = "Read the images with Pillow, OpenCV or torchvision.io, or leave that out"
            self.warn_if_idle("this process", remedy)

    def _warn(self, text: str) -> None:
        if text not in self._warnings:
            self._warnings.add(text)
            warnings.warn(text, stacklevel=3)


class _View:
    """A loader as its iterator sees it while starting. The loader itself is not changed."""

    def __init__(self, loader: Any, changes: dict[str, Any]) -> None:
        self._loader, self._changes = loader, changes

    def __getattr__(self, name: str) -> Any:
        return self._changes[name] if name in self._changes else getattr(self._loader, name)


_DEFAULTS = Options()
_open_scopes: list[Scope] = []
_thread = threading.local()


@contextmanager
def _on_this_thread(scope: Scope | None) -> Iterator[None]:
    scopes = vars(_thread).setdefault("scopes", [])
    scopes.append(scope)
    try:
        yield
    finally:
        scopes.pop()


def _applicable_scope() -> Scope | None:
    """None inside a dataset, whose own DataLoaders run with the outer loader's settings."""
    if active.session is not None or get_worker_info() is not None:
        return None
    return next(reversed(getattr(_thread, "scopes", None) or _open_scopes), None)


def _hook_start(original: Callable[..., None]) -> Callable[..., None]:
    @functools.wraps(original)
    def start(iterator: Any, loader: Any, *arguments: Any, **options: Any) -> None:
        def initialize(settings: Any) -> None:
            original(iterator, settings, *arguments, **options)

        vars(iterator).setdefault(_STATE, None)  # It is left alone, unless a scope sets it up.
        if (scope := _applicable_scope()) is None:
            return initialize(loader)
        scope.start(iterator, loader, initialize)

    return start


def _hook_next(original: Callable[[Any], Any]) -> Callable[[Any], Any]:
    @functools.wraps(original)
    def next_batch(iterator: Any) -> Any:
        is_left_alone = vars(iterator).get(_STATE, True) is None
        if is_left_alone or (scope := _applicable_scope()) is None:
            return original(iterator)
        return scope.next_batch(iterator, functools.partial(original, iterator))

    return next_batch


class _Hooks:
    """Keeps torch's iterators hooked for as long as any scope needs that."""

    def __init__(self) -> None:
        self._users = 0
        self._applied: list[tuple[type, str, Any, Any]] = []
        self._lock = fork_safe_lock()

    def add_user(self) -> None:
        with self._lock:
            self._users += 1
            if self._users == 1:
                base = torch_private.iterator_base()
                self._set(base, "__next__", _hook_next(vars(base)["__next__"]))
                # torchdata may be imported later.
                self._set(base, "__init_subclass__", classmethod(self._hook_class))
                self._hook_class(base)

    def remove_user(self) -> None:
        with self._lock:
            self._users -= 1
            while self._applied and not self._users:
                owner, name, old, new = self._applied.pop()
                if vars(owner).get(name) is not new:
                    continue  # Somebody has patched over our hook, which needs a scope to act.
                if old is None:
                    delattr(owner, name)
                else:
                    setattr(owner, name, old)

    def _hook_class(self, kind: type) -> None:
        if torch_private.is_complete_iterator(kind):
            self._set(kind, "__init__", _hook_start(vars(kind)["__init__"]))
        subclasses: list[type] = type.__subclasses__(kind)
        for subclass in subclasses:
            self._hook_class(subclass)

    def _set(self, owner: type, name: str, new: Any) -> None:
        self._applied.append((owner, name, vars(owner).get(name), new))
        setattr(owner, name, new)


_hooks = _Hooks()
