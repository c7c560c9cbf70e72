"""Speeds up the DataLoaders that other code starts, and hands that code ordinary tensors.

Only running a dataset shows whether it loads images, so it attaches to every loader. Without a
device, no batch is read ahead.
"""

import atexit
import os
import warnings
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import partial
from time import perf_counter
from typing import Any, Self

import torch

from prefetch import dataloader_private
from prefetch.dataloader_private import SCOPE_STATE
from prefetch.device import CPU, DeviceLike, resolve_device
from prefetch.forking import finalize_in_this_process, protect_forked_children
from prefetch.source import copying, forkserver, traits
from prefetch.source.prospects import holds_images
from prefetch.transport import file
from prefetch.transport.buffers import SharedBuffers
from prefetch.transport.collate import SharedCollate
from prefetch.vision.attach import side_stream
from prefetch.vision.attach.attachment import Attachment
from prefetch.vision.attach.collate import ImageCollate, Receiver
from prefetch.vision.attach.iterators import hooks
from prefetch.vision.options import AUTO, Options
from prefetch.vision.read.unreadable import spare_indices
from prefetch.vision.session import Session

_DEFAULTS = Options()
_MAX_SUMMARIES = 64  # A program may make a dataset for each step.
# Without workers, patching for a batch costs as much as loading a small one of tensors. So until
# an image appears, only the first few batches of every so many are watched.
_WATCHED, _WATCHED_EVERY = 2, 256


@dataclass(eq=False)
class LoaderSummary:
    """What a scope knows of the loaders over one dataset.

    Attributes:
        waiting, working: The seconds that the loop has spent in them, and between their batches.
        side_stream: Where the images go, and how. Empty if they stay on the CPU.
    """

    name: str
    attachment: Attachment
    process: int
    batches: int = 0
    waiting: float = 0
    working: float = 0
    side_stream: str = ""

    @property
    def watches_next_batch(self) -> bool:
        is_due = self.batches % _WATCHED_EVERY < _WATCHED
        return self.attachment.has_images or is_due or self.attachment.options.skip_unreadable > 0


@dataclass(eq=False)
class IteratorState:
    """What a scope keeps with an iterator that it has attached to."""

    scope: "Scope"
    summary: LoaderSummary
    has_workers: bool
    is_persistent: bool
    session: Session | None = None  # without workers
    buffers: SharedBuffers | None = None  # with workers
    last_batch_time: float | None = None
    spare_indices: Sequence[Any] = ()
    reads: int = 0

    def attach(self, loader: Any, receiver: Receiver) -> dict[str, Any]:
        """The attributes that the iterator must see on its loader."""
        attachment = self.summary.attachment
        self.spare_indices = spare_indices(loader, attachment.options.skip_unreadable)
        changes = attachment.attach(loader, loader.collate_fn, receiver)
        if self.has_workers and file.is_supported():
            protect_forked_children()
            with suppress(OSError):  # Batches then take the DataLoader's own way.
                view: Any = _View(loader, changes)
                self.buffers = SharedBuffers(CPU, depth=0 if receiver is Receiver.LOOP else 2)
                to_buffer = self.buffers.collate_for(view, keep_layout=False)
                changes["collate_fn"] = replace(view.collate_fn, collate_to_buffer=to_buffer)
        return changes

    def read(self, read: Callable[[], Any]) -> Any:
        attachment = self.summary.attachment
        self.reads += 1
        # A summary may have served other datasets, so a loader that goes on is watched once too.
        if self.has_workers or not (self.summary.watches_next_batch or self.reads == _WATCHED + 1):
            return read()
        if self.session is None:
            self.session = attachment.new_session(0)
            self.session.spare_indices = self.spare_indices
            finalize_in_this_process(self, self.session.close)
        return attachment.load(read, self.session)


class Scope:
    """Speeds up the image loaders that start while it is open. Leaving a `with` block closes it.

    Attributes:
        attachment: That of all its loaders. With None, each dataset gets its own.
        device: Where the images go, as the user has named it. With None, they stay on the CPU.
    """

    def __init__(
        self, options: Options, attachment: Attachment | None = None, device: DeviceLike = None
    ) -> None:
        self.options, self.attachment, self.device = options, attachment, device
        self.summaries: list[LoaderSummary] = []
        self._warnings: set[str] = set()
        self._by_dataset: dict[tuple[Any, ...], LoaderSummary] = {}
        self._spare: dict[tuple[Any, ...], LoaderSummary] = {}  # by the class of their datasets
        self._running: weakref.WeakSet[IteratorState] = weakref.WeakSet()

    def open(self, *, outermost: bool = False) -> Self:
        """Cover all threads. Of several open scopes, the innermost applies."""
        hooks.hold()
        hooks.scopes.insert(0 if outermost else len(hooks.scopes), self)
        atexit.register(self._check_at_exit)
        return self

    def close(self) -> None:
        if self not in hooks.scopes:
            return
        hooks.scopes.remove(self)
        atexit.unregister(self._check_at_exit)
        hooks.release()
        self._by_dataset.clear()
        running = list(self._running)
        for state in running:
            state.summary.attachment.close()
        has_workers = any(
            each.has_workers and each.summary.attachment.has_images for each in running
        )
        if has_workers and (self.options.fidelity != "exact" or self.options.skip_unreadable):
            warnings.warn(
                f"A DataLoader's workers outlive this block, and keep {self.options}. To load "
                "without that, build the loader anew after the block.",
                stacklevel=3,
            )
        self.warn_if_idle("this block", "Iterate over the loader within the block")

    def __enter__(self) -> Self:
        return self if self in hooks.scopes else self.open()

    def __exit__(self, *exception: object) -> None:
        self.close()

    def call(self, function: Callable[..., Any], *arguments: Any) -> Any:
        """Cover one call, on this thread alone."""
        hooks.hold()
        try:
            with hooks.on_this_thread(self):
                return function(*arguments)
        finally:
            hooks.release()

    @property
    def is_idle(self) -> bool:
        return not any(summary.attachment.has_images for summary in self.summaries)

    def warn_if_idle(self, place: str, remedy: str) -> None:
        # An earlier warning has named the cause more exactly.
        if self.options != _DEFAULTS and self.is_idle and not self._warnings:
            self._warn(
                f"{self.options} has no effect, as no DataLoader of images has started inside "
                f"{place}. {remedy}."
            )
        if self.attachment is not None and self._warnings:
            self.attachment.checks_cache = False  # which would say the same again

    def start(self, iterator: Any, loader: Any, initialize: Callable[[Any], None]) -> None:
        """Call `initialize` with `loader`, or with a view of it that has our settings."""
        if copying.is_private(loader):
            if self.options != _DEFAULTS and holds_images(loader.dataset, loader.collate_fn):
                self._warn(
                    f"{self.options} has no effect on a loader inside optimize or PrefetchLoader, "
                    "which keeps its own options. Pass that to prefetch.optimize for this loader."
                )
            with hooks.on_this_thread(None):
                return initialize(loader)
        state, began = self._new_state(loader), perf_counter()
        # A subclass's own code would get the images before they have become floats.
        is_stock = dataloader_private.is_complete_iterator(type(iterator))
        summary, device = state.summary, self._device() if is_stock else None
        view = _View(
            loader, state.attach(loader, Receiver.LOOP_ON_DEVICE if device else Receiver.LOOP)
        )
        if device is not None:
            why_not = side_stream.why_not_ahead(loader, summary.attachment.totals)
            summary.side_stream = f"{device}, without reading ahead, as {why_not}"
            mover = side_stream.MoveImages(device, summary.attachment.totals)
            dataloader_private.map_batches(iterator, mover)
        vars(iterator)[SCOPE_STATE] = state
        with hooks.on_this_thread(None), forkserver.preloading():
            initialize(view)
        summary.waiting += perf_counter() - began

    def own_iterator(self, loader: Any) -> side_stream.DeviceIterator | None:
        """An iterator that reads ahead for the device, if the loader allows that."""
        if copying.is_private(loader) or (device := self._device()) is None:
            return None
        totals, began = self._summary_of(loader).attachment.totals, perf_counter()
        if side_stream.why_not_ahead(loader, totals):
            return None
        state = self._new_state(loader)
        attach = partial(state.attach, receiver=Receiver.LOOP_ON_DEVICE)
        iterator = side_stream.DeviceIterator(
            loader, device, totals, attach, partial(self._wait_for, state)
        )
        state.summary.side_stream = str(device)
        state.summary.waiting += perf_counter() - began
        return iterator

    def next_batch(self, iterator: Any, read: Callable[[], Any]) -> Any:
        state = vars(iterator).get(SCOPE_STATE)
        if state is None or state.scope is not self:
            self._check_foreign(iterator, state)
            return read()
        return self._wait_for(state, partial(state.read, read))

    def _device(self) -> torch.device | None:
        """Found anew for each loader, as a script may choose its GPU at any time before."""
        if self.device is None:
            return None
        device = resolve_device(None if self.device == AUTO else self.device)
        return None if device.type == "cpu" else device

    def _new_state(self, loader: Any) -> IteratorState:
        summary = self._summary_of(loader)
        state = IteratorState(self, summary, loader.num_workers > 0, traits.is_persistent(loader))
        self._running.add(state)
        return state

    def _wait_for(self, state: IteratorState, read: Callable[[], Any]) -> Any:
        summary, began = state.summary, perf_counter()
        last_batch_time, state.last_batch_time = state.last_batch_time, None
        summary.working += began - (last_batch_time or began)
        try:
            batch = read()
        except StopIteration:
            summary.waiting += perf_counter() - began  # for the workers to stop
            if state.has_workers and not state.is_persistent:
                self._running.discard(state)
            if self.attachment is None and summary.attachment.has_images:
                summary.attachment.end_epoch()
            raise
        state.last_batch_time = perf_counter()
        summary.waiting += state.last_batch_time - began
        summary.batches += 1
        return batch

    def _summary_of(self, loader: Any) -> LoaderSummary:
        """By dataset, as trainers build a new loader for each epoch or evaluation."""
        dataset, workers = loader.dataset, loader.num_workers
        key = id(dataset), workers, getattr(loader.collate_fn, "__code__", type(loader.collate_fn))
        summary = self._by_dataset.get(key)
        if summary is not None and summary.process == os.getpid():
            return summary
        summary = self._spare.pop((type(dataset), *key[1:]), None)
        if summary is None or summary.process != os.getpid():
            summary = self._new_summary(f"{type(dataset).__name__}, num_workers={workers}")
        self._by_dataset[key] = summary
        try:
            weakref.finalize(dataset, self._retire, key, type(dataset))
        except TypeError:  # A list has no weak references.
            weakref.finalize(loader, self._retire, key, type(dataset))
        return summary

    def _retire(self, key: tuple[Any, ...], kind: type) -> None:
        """A summary without images serves the next such dataset, as each step may make one."""
        summary = self._by_dataset.pop(key, None)
        if summary is not None and not summary.attachment.has_images:
            self._spare[kind, *key[1:]] = summary

    def _new_summary(self, name: str) -> LoaderSummary:
        attachment = self.attachment or Attachment(self.options, times_steps=False)
        summary = LoaderSummary(name, attachment, os.getpid())
        if len(self.summaries) >= _MAX_SUMMARIES:
            self.summaries.remove(
                min(self.summaries, key=lambda each: (each.attachment.has_images, each.batches))
            )
        self.summaries.append(summary)
        return summary

    def _check_foreign(self, iterator: Any, state: IteratorState | None) -> None:
        """Warn of an image loader that has started outside this scope, and lacks its options."""
        if state is None:
            vars(iterator)[SCOPE_STATE] = None
            dataset, collate_fn = dataloader_private.dataset_and_collate(iterator)
            is_ours = isinstance(collate_fn, ImageCollate | SharedCollate)
            misses_out = not is_ours and holds_images(dataset, collate_fn)
        else:
            has_our_workers = state.has_workers and state.scope.options == self.options
            misses_out = state.summary.attachment.has_images and not has_our_workers
        if misses_out:
            self._warn(
                "A DataLoader had started before prefetch could set it up, so it goes on as it "
                "was, workers and all. Call prefetch.enable() before the loader is built, or use "
                "`prefetch run`."
            )

    def _check_at_exit(self) -> None:
        if self.summaries:  # A process that only launches ranks has none.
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
