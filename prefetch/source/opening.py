"""Starting an epoch of the user's loader without changing that loader."""

import os
import weakref
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import torch
from torch.utils.data import default_collate

from prefetch import dataloader_private
from prefetch.device import has_streams
from prefetch.extension import Extension
from prefetch.source import copying, forkserver, handover, persistence, traits
from prefetch.source.generators import Generators
from prefetch.source.persistence import Kept
from prefetch.source.sampling import EmptyIterator, RecordingIterator, SamplerProxy
from prefetch.source.worker_rngs import WorkerRngs
from prefetch.source.worker_state import WorkerStates
from prefetch.source.workers import Workers
from prefetch.transport.buffers import SharedBuffers, obstacle


@dataclass
class _StockIteration:
    """Iterates over a DataLoader as torch does, whatever its class."""

    loader: Any

    def __iter__(self) -> Iterator[Any]:
        return traits.stock_class(self.loader).__iter__(self.loader)


class Source:
    """Opens the wrapped loader for each epoch. The loop's thread calls it.

    Attributes:
        kept: The persistent workers and the shared buffers, until `close`. Its extension is the one
            that runs, and may be an earlier wrapper's.
    """

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device,
        *,
        depth: int,
        shared_buffers: bool | None,
        normalization: dict[str, Any],
        normalizing: bool,
        extension: Extension,
    ) -> None:
        kind = type(extension), extension.function, extension.arguments
        settings = repr((device, depth, shared_buffers, normalization, kind))
        kept = persistence.kept_by(loader)
        self.kept = kept if kept and kept.settings == settings else Kept(settings, extension)
        self.loader: Any = self.kept.extension.unwrap(loader)
        self.bookmark: copying.Bookmark | None = None
        self._extension = self.kept.extension
        self._wrapped = loader
        self._device = device
        self._depth = depth
        self._normalizing = normalizing
        self._requested = shared_buffers
        self._check_shared()

    def open(
        self,
        indices: RecordingIterator,
        worker_rngs: WorkerStates = (),
        *,
        is_resumed: bool = False,
    ) -> Workers:
        """Call `iter()` on the loader. If its sampler can be proxied, `indices` reads that."""
        # Torchdata's `state_dict()` starts an epoch. A copy repeats that, and must not draw again.
        rngs = Generators(self.loader)
        drawn = rngs.get() if dataloader_private.has_unread_iterator(self.loader) else {}
        self.kept.workers = self._reusable_workers()
        workers = self.kept.workers or self._new_workers()
        if is_resumed and dataloader_private.is_at_epochs_end(copying.loaded_state(workers.loader)):
            # Torchdata starts the saved epoch once more, with a seed that it must not draw.
            with torch.random.fork_rng(devices=[]), forkserver.preloading():
                workers.loader.state_dict()
        if workers.sampler_proxy is not None:
            workers.sampler_proxy.next_iterator = indices
        if workers.rngs is None and self.is_persistent:
            handover.give(persistence.iterator_behind(self._data_loader), worker_rngs)
        workers.start_epoch(worker_rngs)
        rngs.set(drawn)
        if traits.is_persistent(workers.loader):
            self.kept.workers = workers
        self.bookmark = None
        if workers.is_private and traits.is_torchdata_loader(self.loader):
            self.bookmark = copying.Bookmark()
        is_users = workers.loader is self._data_loader or workers.loader is self._wrapped
        if self.is_persistent and not is_users:
            persistence.keep(self._wrapped, self.kept, self.bookmark)
        elif self.bookmark is not None:
            dataloader_private.set_persistent_iterator(self.loader, self.bookmark)
        return workers

    @property
    def can_skip(self) -> bool:
        """Whether the next `open` proxies the sampler, and so can skip samples unloaded."""
        if workers := self._reusable_workers():
            return workers.sampler_proxy is not None
        return self._can_proxy_sampler() and self.runs_a_copy

    @property
    def runs_a_copy(self) -> bool:
        """Whether a private copy of the DataLoader runs, and not the user's own object."""
        return not self._why_not_copied()

    @property
    def is_persistent(self) -> bool:
        """Whether it is a DataLoader with persistent workers, or is known to hold one."""
        return traits.is_persistent(self._data_loader)

    @property
    def is_warm(self) -> bool:
        """Whether the plain loader would reuse workers now, and so draw no seed for them."""
        if not self.is_persistent:
            return False
        if not self.runs_a_copy:
            return persistence.iterator_behind(self._data_loader) is not None
        return (
            bool(self._reusable_workers()) or persistence.running_iterator(self.loader) is not None
        )

    @property
    def needs_warm_up(self) -> bool:
        """Whether `open` would start persistent workers, and an empty epoch may come first."""
        if not self.is_persistent or self.is_warm:
            return False
        return not traits.is_stateful(self.loader) or copying.starts_anew(self.loader)

    def warm_up(self) -> None:
        """Start persistent workers, as an earlier epoch would have."""
        if self.runs_a_copy:
            self.open(EmptyIterator())
        else:  # Its own `__iter__` may start them only with its first batch.
            self._extension.start(_StockIteration(self._data_loader))

    def worker_rngs(self) -> WorkerStates:
        """The states in which persistent workers begin their next epoch."""
        if not self.is_warm:
            return []
        workers = self._reusable_workers()
        if workers is None or workers.rngs is None or self.kept.is_in_use:
            return handover.ask(persistence.iterator_behind(self._data_loader))
        # Their notes outlast them, as when Ctrl-C has ended them before a last checkpoint.
        self.kept.wait_for_closed_reader()
        workers.feed.drain()
        return workers.rngs.latest()

    def has_moved_on(self, position: object) -> bool:
        """Whether the persistent workers have begun another's epoch since that of `position`."""
        is_last = self.kept.workers is not None and self.kept.last_position == weakref.ref(position)
        return self.runs_a_copy and self.is_warm and not is_last

    def set_attribute(self, name: str, value: Any) -> None:
        """Assign to the user's loader. As in torch, only workers that start later see it."""
        resets_workers = name == "_iterator" and traits.can_copy(self.loader)
        if resets_workers and value is not None:
            raise AttributeError("A PrefetchLoader runs its own iterator. Assign None, or nothing.")
        setattr(self._wrapped, name, value)
        if resets_workers:  # how Lightning and others have persistent workers start anew
            self.kept.workers = None

    def stop_workers(self) -> None:
        if self.kept.workers is not None:
            self.kept.workers.owns_workers = traits.is_stock(self.kept.workers.loader)
        self.kept.workers = None

    def forget_workers(self) -> None:
        """Have `open` start new ones, even if the DataLoader or another wrapper has some."""
        if self.runs_a_copy:
            self.stop_workers()
            persistence.drop_workers(self.loader)

    def close(self) -> None:
        self.stop_workers()
        self.kept.buffers = None
        self._extension.close()
        persistence.release(self._wrapped, self.kept)

    @property
    def _data_loader(self) -> Any:
        return traits.data_loader_in(self._wrapped)

    def _reusable_workers(self) -> Workers | None:
        loader, workers = self.loader, self.kept.workers
        if workers is None or workers.process != os.getpid() or not traits.is_persistent(loader):
            return None
        if not workers.is_private:
            return workers
        # `load_state_dict` on the user's own object takes the bookmark away.
        is_torchdata_loader = traits.is_torchdata_loader(loader)
        has_moved = is_torchdata_loader and persistence.kept_by(self._wrapped) is not self.kept
        return workers if loader.num_workers and not has_moved else None

    def _new_workers(self) -> Workers:
        self._check_shared()
        if not self.runs_a_copy:
            return Workers(self.loader, self._extension)
        # Made anew each time, so that it follows what the user has assigned meanwhile.
        with copying.successor_of(self.loader) as loader:
            return self._workers_for(loader)

    def _workers_for(self, loader: Any) -> Workers:
        is_default_collate = loader.collate_fn is default_collate
        settings = vars(loader)  # a DataLoader refuses assignment to some of these
        settings.update(self._extension.changes(loader))
        workers = Workers(loader, self._extension, is_private=True)
        if self._can_proxy_sampler():
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            lead = loader.num_workers * (loader.prefetch_factor or 0)
            settings[name] = workers.sampler_proxy = SamplerProxy(settings[name], lead)
        if loader.num_workers and (traits.is_indexed(loader) or not traits.is_stateful(loader)):
            settings["worker_init_fn"] = workers.rngs = WorkerRngs(loader)
        if not self.why_not_shared:
            self._share_buffers(workers, is_default_collate)
        return workers

    def _share_buffers(self, workers: Workers, is_default_collate: bool) -> None:
        # Reordering is cheap on a device, and free where normalization writes a new tensor.
        keeps_layout = is_default_collate and (has_streams(self._device) or self._normalizing)
        try:
            self.kept.buffers = self.kept.buffers or SharedBuffers(self._device, self._depth)
            workers.collate = self.kept.buffers.collate_for(
                workers.loader, keep_layout=keeps_layout
            )
        except OSError as error:
            self.why_not_shared: str | None = f"the system refuses their memory ({error})"
            if self._requested:
                raise RuntimeError(
                    f"shared_buffers=True cannot apply: {self.why_not_shared}. "
                    "Raise the limit on address space (ulimit -v), or leave shared_buffers out."
                ) from error
        else:
            workers.shared, workers.keeps_layout = self.kept.buffers, keeps_layout
            vars(workers.loader).update(pin_memory=False, collate_fn=workers.collate)

    def _check_shared(self) -> None:
        if self._requested is False:
            self.why_not_shared = "shared_buffers=False"
        else:
            self.why_not_shared = obstacle(self.loader) or self._why_not_copied()
        if self._requested and self.why_not_shared:
            raise ValueError(
                f"shared_buffers=True cannot apply: {self.why_not_shared}. "
                "Change that, or leave shared_buffers out."
            )

    def _can_proxy_sampler(self) -> bool:
        return traits.is_indexed(self.loader) and not traits.is_stateful(self.loader)

    def _why_not_copied(self) -> str | None:
        loader, name = self.loader, type(self.loader).__name__
        if not traits.can_copy(loader):
            return f"a {name} does not iterate as torch's DataLoader does"
        is_a_stream_here = not (traits.is_indexed(loader) or traits.has_workers(loader))
        if is_a_stream_here and dataloader_private.has_unread_iterator(loader):
            return f"the {name} has started its stream already"  # which may have changed it
        return None
