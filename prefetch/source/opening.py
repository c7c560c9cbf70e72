"""Starting an epoch of the user's loader without changing that loader."""

import os
import sys
from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from prefetch import torch_private
from prefetch.device import has_streams
from prefetch.extension import Extension
from prefetch.source import copying, handover, traits
from prefetch.source.sampling import EmptyIterator, RecordingIterator, SamplerProxy
from prefetch.source.worker_rngs import WorkerRngs
from prefetch.source.worker_state import WorkerStates
from prefetch.source.workers import Workers
from prefetch.transport.buffers import SharedBuffers, obstacle


class Source:
    """Opens the wrapped loader for each epoch. The loop's thread calls it.

    It owns the persistent workers and the shared buffers, until `close`.
    """

    _persistent: Workers | None = None

    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device,
        *,
        depth: int,
        shared_buffers: bool | None,
        normalizing: bool,
        extension: Extension,
    ) -> None:
        self.loader: Any = extension.unwrap(loader)
        self._extension = extension
        self.bookmark: copying.Bookmark | None = None
        self._wrapped = loader
        self._device = device
        self._depth = depth
        self._normalizing = normalizing
        self._requested = shared_buffers
        self._shared: SharedBuffers | None = None
        self._check_shared()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if is_finalizing() or self._persistent is None or copying.is_private(self.loader):
            return
        if (workers := self._reusable_workers()) and workers.is_private:
            handover.leave(self.loader, workers.batches)

    def open(
        self, indices: RecordingIterator, worker_rngs: WorkerStates = (), *, is_idle: bool = False
    ) -> Workers:
        """Call `iter()` on the loader. If its sampler can be proxied, `indices` reads that."""
        self._persistent = self._reusable_workers()
        workers = self._persistent or self._new_workers()
        if workers.sampler_proxy is not None:
            workers.sampler_proxy.next_iterator = indices
        if is_idle and workers.rngs is not None:
            workers.rngs.starts_idle = True
        workers.start_epoch(worker_rngs)
        if traits.is_persistent(workers.loader):
            self._persistent = workers
        self.bookmark = None
        if workers.is_private and traits.is_torchdata_loader(self.loader):
            self.bookmark = copying.Bookmark()
            torch_private.set_persistent_iterator(self.loader, self.bookmark)
        return workers

    @property
    def can_skip(self) -> bool:
        """Whether the next `open` proxies the sampler, and so can skip samples unloaded."""
        if workers := self._reusable_workers():
            return workers.sampler_proxy is not None
        return self._can_proxy_sampler() and not self._why_not_copied()

    @property
    def is_warm(self) -> bool:
        """Whether the plain loader would reuse workers now, and so draw no seed for them."""
        is_started = self._reusable_workers() is not None or self._has_own_workers()
        has_run = is_started or handover.has_states(self.loader)
        return has_run and traits.is_persistent(self.loader)

    @property
    def needs_warm_up(self) -> bool:
        """Whether `open` would start persistent workers, and an empty epoch may come first."""
        loader = self.loader
        if not traits.is_persistent(loader) or self._reusable_workers():
            return False
        if traits.is_stateful(loader) and not copying.starts_anew(loader):
            return False
        return not (self._has_own_workers() and self._why_not_copied())

    def warm_up(self, *, is_idle: bool) -> None:
        """Start persistent workers, as an earlier epoch would have. Idle ones read no stream."""
        self.open(EmptyIterator(), is_idle=is_idle)

    def worker_rngs(self) -> WorkerStates:
        """The states in which persistent workers begin their next epoch. Nothing may be reading."""
        workers = self._reusable_workers()
        if workers is None and self.is_warm and self.needs_warm_up:
            return handover.states(self.loader)
        if workers is None or workers.rngs is None:
            return []
        workers.feed.drain()
        return workers.rngs.latest()

    def set_attribute(self, name: str, value: Any) -> None:
        """Assign to the user's loader. As in torch, only workers that start later see it."""
        resets_workers = name == "_iterator" and traits.can_copy(self.loader)
        if resets_workers and value is not None:
            raise AttributeError("A PrefetchLoader runs its own iterator. Assign None, or nothing.")
        setattr(self._wrapped, name, value)
        if resets_workers:  # how Lightning and others have persistent workers start anew
            self._persistent = None
            handover.forget(self.loader)

    def stop_workers(self) -> None:
        if self._persistent is not None:
            self._persistent.owns_workers = traits.is_stock(self._persistent.loader)
        self._persistent = None

    def close(self) -> None:
        self.stop_workers()
        self._shared = None
        self._extension.close()

    def _reusable_workers(self) -> Workers | None:
        loader, workers = self.loader, self._persistent
        if workers is None or workers.process != os.getpid() or not traits.is_persistent(loader):
            return None
        if not workers.is_private:
            return workers
        # `load_state_dict` on the user's own object takes the bookmark away.
        has_moved = self.bookmark and torch_private.persistent_iterator(loader) is not self.bookmark
        return workers if loader.num_workers and not has_moved else None

    def _new_workers(self) -> Workers:
        self._check_shared()
        if self._why_not_copied():
            return Workers(self.loader, self._extension)
        handover.forget(self.loader)
        # Made anew each time, so that it follows what the user has assigned meanwhile.
        loader = copying.private_copy(self.loader)
        if traits.is_torchdata_loader(loader):
            copying.move_state(self.loader, loader)
        settings = vars(loader)  # a DataLoader refuses assignment to some of these
        settings.update(self._extension.changes(loader))
        workers = Workers(loader, self._extension, is_private=True)
        if self._can_proxy_sampler():
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            lead = loader.num_workers * (loader.prefetch_factor or 0)
            settings[name] = workers.sampler_proxy = SamplerProxy(settings[name], lead)
        if loader.num_workers and not traits.is_stateful(loader):
            settings["worker_init_fn"] = workers.rngs = WorkerRngs(loader)
        if not self.why_not_shared:
            self._share_buffers(workers)
        return workers

    def _share_buffers(self, workers: Workers) -> None:
        # Reordering is cheap on a device, and free where normalization writes a new tensor.
        keeps_layout = self.loader.collate_fn is default_collate and (
            has_streams(self._device) or self._normalizing
        )
        try:
            self._shared = self._shared or SharedBuffers(self._device, self._depth)
            workers.collate = self._shared.collate_for(workers.loader, keep_layout=keeps_layout)
        except OSError as error:
            self.why_not_shared: str | None = f"the system refuses their memory ({error})"
            if self._requested:
                raise RuntimeError(
                    f"shared_buffers=True cannot apply: {self.why_not_shared}. "
                    "Raise the limit on address space (ulimit -v), or leave shared_buffers out."
                ) from error
        else:
            workers.shared, workers.keeps_layout = self._shared, keeps_layout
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
        # New workers would draw other random numbers. Only an extension is worth that.
        is_optional = self._extension.is_identity and type(loader) is not DataLoader
        if is_optional and self._has_own_workers():
            return f"the {name} has started its workers already"
        return None

    def _has_own_workers(self) -> bool:
        if not isinstance(self.loader, DataLoader):
            return False
        iterator = torch_private.persistent_iterator(self.loader)
        is_started = iterator is not None and not isinstance(iterator, copying.Bookmark)
        is_reused = traits.is_persistent(self.loader) or torch_private.has_unread_iterator(
            self.loader
        )
        return is_started and is_reused
