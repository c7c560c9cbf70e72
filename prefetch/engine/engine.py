"""Puts the stages together for each epoch, and keeps what outlasts one."""

import warnings
import weakref
from collections.abc import Callable
from dataclasses import dataclass, field
from functools import partial
from time import perf_counter
from typing import Any

import torch

from prefetch.device import device_module, has_streams, rank_and_world_size
from prefetch.engine.checkpoint import fit, format, saving
from prefetch.engine.checkpoint.position import Position
from prefetch.engine.checkpoint.progress import Progress
from prefetch.engine.epoch import Epoch
from prefetch.engine.opener import Opened, Opener, Postponed
from prefetch.engine.reader import Reader, ThreadReader
from prefetch.engine.work import DeviceWork
from prefetch.forking import protect_forked_children
from prefetch.source import traits
from prefetch.source.opening import Source
from prefetch.source.workers import Workers
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.meter import Meter
from prefetch.stats.summary import Stats
from prefetch.transfer.staging import Stager

_LOADED = "a state was loaded. Iterate over the loader again"


@dataclass(eq=False)
class Engine:
    """Owns a loader's source, device work, books and statistics. The loop's thread calls it.

    `iter(loader)` is `open`, which starts the source. The first `next()` is `_start`, which starts
    the reader and makes the `Epoch`. Each batch then goes through `Epoch.__next__`.
    """

    source: Source
    work: DeviceWork
    fast_paths: FastPaths
    depth: int
    background: bool | None
    _epochs: weakref.WeakSet[Epoch] = field(default_factory=weakref.WeakSet)
    _last_reader: Reader | None = None
    _unfinished: Epoch | None = None  # of a one-shot source, which cannot read its batches again
    _checks_sharding: bool = True  # once, and not where a framework has seen to it

    def __post_init__(self) -> None:
        self._progress = Progress(self.source.loader)
        self._opener = Opener(self.source, self._progress)
        self.device = self.work.device
        self.stats = Stats(self.fast_paths)
        protect_forked_children()

    def open(self) -> Callable[[], Epoch]:
        """Start the source, and return the function that starts reading from it."""
        if traits.is_one_shot(self.source.loader):
            return partial(self._start, None, 0.0)
        began = perf_counter()
        opened = self._opener.postpone_resume() or self._open_source()
        return partial(self._start, opened, perf_counter() - began)

    def _open_source(self) -> Opened:
        self._warn_if_unsharded()
        self._make_way()
        return self._opener.open()

    def _start(self, opened: Opened | Postponed | None, seconds_in_iter: float) -> Epoch:
        if self._unfinished is not None and not self._unfinished.is_closed:
            return self._unfinished
        meter = self.work.new_meter()
        meter.add_to_startup(seconds_in_iter)
        if not isinstance(opened, Opened) or opened.workers is None:
            opened = self._open_source()
        elif self._opener.is_outdated(opened):
            opened = self._opener.reopen(opened)
        workers, position, opened.workers = opened.workers, opened.position, None
        assert workers is not None
        position.epoch = self._progress.next_epoch
        self._progress.begin(position, opened.after_iter)
        issuer = self.work.begin_epoch(workers, meter, position.seed, position.epoch)
        why_no_thread = self._why_no_thread(workers)
        reader = self._reader(workers, issuer.stager, meter, position, not why_no_thread)
        epoch = Epoch(reader, issuer, self._progress, position)
        self._epochs.add(epoch)
        self._last_reader, loader = reader, self.source.loader
        self._unfinished = epoch if traits.is_one_shot(loader) else None
        self.fast_paths.update(loader, why_no_thread, self.source.why_not_shared, workers.shared)
        self.stats.begin(position.epoch, meter)
        return epoch

    def set_epoch(self, epoch: int) -> None:
        self._progress.set_epoch(epoch)

    def set_attribute(self, name: str, value: Any) -> None:
        """Assign to the wrapped loader, with the effect that it has on the plain one."""
        self.source.set_attribute(name, value)

    def state_dict(self, *, without_last: int = 0) -> dict[str, Any]:
        """The last `without_last` batches that were yielded count as still to come."""
        saved = saving.save(self._progress, is_warm=self.source.is_warm, without_last=without_last)
        return format.encode(saved, rank_and_world_size()[0])

    def load_state_dict(self, state: Any, *, strict: bool) -> None:
        saved = format.decode(state, rank_and_world_size()[0])
        fit.check(saved.loader, self.source.loader, saved.batches, strict)
        self._stop_reading(_LOADED)
        self.source.stop_workers()
        saving.load(self._progress, saved)
        self._opener.is_strict = strict

    def close(self) -> None:
        self._close_iterators("its loader was closed. Iterate over the loader again")
        self.source.close()
        self.work.close()

    # For frameworks, which count epochs and keep states in their own ways.

    @property
    def next_epoch(self) -> int:
        """The number of the epoch that starts next. Setting it tells no sampler."""
        return self._progress.next_epoch

    @next_epoch.setter
    def next_epoch(self, epoch: int) -> None:
        self._progress.next_epoch = epoch

    def leave_saved_epoch(self) -> None:
        """Go on with the epoch after the loaded one, whose end the saved run never asked for."""
        saved = self._progress.pending
        if saved is not None and saved.batches:
            saved.was_open = False
            saved.next_epoch = self.next_epoch = saved.epoch + 1

    def assume_sharded(self) -> None:
        self._checks_sharding = False

    def source_state(self) -> Any:
        """A stateful source's own state, after the last batch yielded."""
        return saving.source_state(self._progress)

    def load_source_state(self, state: Any) -> None:
        self._stop_reading(_LOADED)
        self._progress.current = None
        self.source.loader.load_state_dict(state)

    def _close_iterators(self, because: str) -> None:
        for epoch in list(self._epochs):
            epoch.close(because)
        self._opener.cancel_unread()
        self._unfinished = None

    def _stop_reading(self, because: str) -> None:
        self._close_iterators(because)
        self._wait_for_closed_reader()

    def _wait_for_closed_reader(self) -> None:
        if self._last_reader is not None:
            self._last_reader.join()

    def _make_way(self) -> None:
        independent = traits.has_independent_iterators(self.source.loader)
        if independent is False:
            self._stop_reading("a newer one has restarted the source, which serves one at a time")
        elif independent is None and all(epoch.is_closed for epoch in self._epochs):
            self._wait_for_closed_reader()

    def _why_no_thread(self, workers: Workers) -> str | None:
        loader = self.source.loader
        if self.background is False or self.depth == 0:
            return "depth=0" if self.depth == 0 else "background=False"
        if traits.may_restart(loader):
            name = type(loader).__name__
            return f"what is read ahead of a {name} would be lost, as its __iter__ may restart it"
        return None if self.background else traits.thread_obstacle(loader, workers.tap is not None)

    def _reader(
        self, workers: Workers, stager: Stager, meter: Meter, position: Position, on_thread: bool
    ) -> Reader:
        loader, work = self.source.loader, (workers, stager, meter, position.record)
        if not on_thread:
            return Reader(*work, reads_ahead=not traits.may_restart(loader))
        stream = None
        if has_streams(self.device):
            stream = device_module(self.device).current_stream(self.device)
        carries_over = traits.is_persistent(loader) or bool(traits.own_generators(loader))
        set_up = partial(_adopt, self.device, stream)
        return ThreadReader(*work, depth=self.depth, set_up=set_up, drain=carries_over)

    def _warn_if_unsharded(self) -> None:
        is_due, self._checks_sharding = self._checks_sharding, False
        if is_due and rank_and_world_size()[1] > 1 and traits.is_unsharded(self.source.loader):
            warnings.warn(
                "This DataLoader is not sharded, so every rank reads its whole dataset. Give it "
                "sampler=DistributedSampler(dataset), unless each rank has its own dataset. Under "
                "Lightning or Accelerate, prefetch.integrations lets the framework shard it.",
                stacklevel=6,
            )


def _adopt(device: torch.device, stream: Any) -> None:
    """A source that uses the device must find it as it would on the caller's thread."""
    if stream is not None:
        module = device_module(device)
        module.set_device(device.index)  # first, or the thread opens a context on device 0
        module.set_stream(stream)
