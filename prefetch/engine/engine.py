"""Puts the stages together for each epoch, and keeps what outlasts one."""

import warnings
import weakref
from dataclasses import dataclass, field
from functools import partial
from typing import Any

import torch

from prefetch.device import device_module, has_streams, rank_and_world_size
from prefetch.engine.checkpoint.progress import Progress
from prefetch.engine.epoch import Epoch
from prefetch.engine.reader import Reader, ThreadReader
from prefetch.engine.work import DeviceWork
from prefetch.forking import protect_forked_children
from prefetch.source import traits
from prefetch.source.opening import Source, Workers
from prefetch.stats.fast_paths import FastPaths
from prefetch.stats.meter import Meter
from prefetch.stats.summary import Stats
from prefetch.transfer.staging import Stager


@dataclass(eq=False)
class Engine:
    source: Source
    work: DeviceWork
    fast_paths: FastPaths
    depth: int
    background: bool | None
    _epochs: weakref.WeakSet[Epoch] = field(default_factory=weakref.WeakSet)
    _last_reader: Reader | None = None
    _unfinished: Epoch | None = None  # of a one-shot source, which cannot read its batches again
    checks_sharding: bool = True  # once, and not where a framework has seen to it

    def __post_init__(self) -> None:
        self.progress = Progress(self.source)
        self.device = self.work.device
        self.stats = Stats(self.fast_paths)
        protect_forked_children()

    def start(self) -> Epoch:
        if self._unfinished is not None and not self._unfinished.is_closed:
            return self._unfinished
        loader = self.source.loader
        self._warn_if_unsharded()
        self._make_way()
        meter = self.work.new_meter()
        workers, position = self.progress.begin()
        issuer = self.work.begin_epoch(workers, meter, position.seed, position.epoch)
        reader = self._last_reader = self._reader(workers, issuer.stager, meter)
        epoch = Epoch(reader, issuer, self.progress, position)
        self._epochs.add(epoch)
        self._unfinished = epoch if traits.is_one_shot(loader) else None
        self.fast_paths.update(
            loader, self._why_no_thread(), self.source.why_not_shared, workers.shared
        )
        self.stats.begin(position.epoch, meter)
        return epoch

    def set_attribute(self, name: str, value: Any) -> None:
        """Assign to the wrapped loader, with the effect that it has on the plain one."""
        self.source.set_attribute(name, value)

    def stop(self, because: str) -> None:
        for epoch in list(self._epochs):
            epoch.close(because)
        self._unfinished = None

    def rest(self, because: str) -> None:
        """Stop, and wait until no thread reads from the source."""
        self.stop(because)
        if self._last_reader is not None:
            self._last_reader.join()

    def _make_way(self) -> None:
        independent = traits.has_independent_iterators(self.source.loader)
        if independent is False:
            self.rest("a newer one has restarted the source, which serves one at a time")
        elif independent is None and all(epoch.is_closed for epoch in self._epochs):
            self.rest("")

    def _why_no_thread(self) -> str | None:
        if self.background is False or self.depth == 0:
            return "depth=0" if self.depth == 0 else "background=False"
        return None if self.background else traits.thread_obstacle(self.source.loader)

    def _reader(self, workers: Workers, stager: Stager, meter: Meter) -> Reader:
        work = workers, stager, meter, self.progress.snapshotter(workers)
        if self._why_no_thread():
            return Reader(*work)
        loader = self.source.loader
        stream = None
        if has_streams(self.device):
            stream = device_module(self.device).current_stream(self.device)
        carries_over = traits.is_persistent(loader) or bool(traits.own_generators(loader))
        set_up = partial(_adopt, self.device, stream)
        return ThreadReader(*work, depth=self.depth, set_up=set_up, drain=carries_over)

    def _warn_if_unsharded(self) -> None:
        is_due, self.checks_sharding = self.checks_sharding, False
        if is_due and rank_and_world_size()[1] > 1 and traits.is_unsharded(self.source.loader):
            warnings.warn(
                "This DataLoader is not sharded, so every rank reads its whole dataset. Give it "
                "sampler=DistributedSampler(dataset), unless each rank has its own dataset. Under "
                "Lightning or Accelerate, prefetch.integrations lets the framework shard it.",
                stacklevel=4,
            )


def _adopt(device: torch.device, stream: Any) -> None:
    """A source that uses the device must find it as it would on the caller's thread."""
    if stream is not None:
        module = device_module(device)
        module.set_device(device.index)  # first, or the thread opens a context on device 0
        module.set_stream(stream)
