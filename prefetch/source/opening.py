"""Starting the user's loader without changing it, and stopping its workers."""

import weakref
from collections.abc import Iterable, Iterator
from itertools import chain, islice
from typing import Any

import torch
from torch.utils.data import DataLoader, default_collate

from prefetch import torch_private
from prefetch.device import has_streams
from prefetch.source import copying, traits
from prefetch.source.setup import WorkerSetup
from prefetch.transport.buffers import SharedBuffers, obstacle
from prefetch.transport.collate import SharedCollate


class Workers:
    """A loader that has been started. Its workers stop when this object dies.

    Whoever reads from it holds it, so the workers are never stopped under a read.
    """

    def __init__(self, loader: Any, setup: WorkerSetup, *, is_private: bool = False) -> None:
        self.loader = loader
        self.setup = setup
        self.batches: Iterator[Any] = iter(())
        self.shared: SharedBuffers | None = None
        self.collate: SharedCollate | None = None
        self.keeps_layout = False
        # The persistent workers of the user's own object are for that object to keep.
        self.stops_them = traits.is_stock(loader) and (
            is_private or not traits.is_persistent(loader)
        )

    def __del__(self) -> None:
        if self.stops_them:
            _stop_workers(self.loader, self.batches)
        if self.collate is not None:
            self.collate.release()


def _stop_workers(loader: Any, batches: Any) -> None:
    """Now, since a traceback can keep the iterator alive for long."""
    torch_private.shut_down_workers(batches)
    if traits.is_persistent(loader) and torch_private.persistent_iterator(loader) is batches:
        torch_private.set_persistent_iterator(loader, None)


def _keep_queues_open(workers: Workers) -> None:
    """The cycle collector would close these first, and stopping would take 5 s for each worker."""
    queues = torch_private.index_queues(workers.batches)
    weakref.finalize(workers, id, queues).atexit = False


class _Skipping:
    """A sampler that leaves out its first `count` entries, or all of them if that is None."""

    def __init__(self, sampler: Any) -> None:
        self._sampler = sampler
        self.count: int | None = 0
        self.skipped: Iterator[Any] = iter(())

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        if self.count is None:
            return iter(())
        # Drawn at the same moments as without us, so that a seeded shuffle comes out the same.
        entries = iter(self._sampler)
        self.skipped = filter(lambda _: False, islice(entries, self.count))
        return chain(self.skipped, entries)


class Source:
    def __init__(
        self,
        loader: Iterable[Any],
        device: torch.device,
        *,
        depth: int,
        shared_buffers: bool | None,
        normalizing: bool,
        setup: WorkerSetup,
    ) -> None:
        self._wrapped = loader
        self.loader: Any = setup.unwrap(loader)
        self.bookmark: copying.Bookmark | None = None
        self.setup = setup
        self._device = device
        self._depth = depth
        self._normalizing = normalizing
        self._requested = shared_buffers
        self._persistent: Workers | None = None
        self._shared: SharedBuffers | None = None
        self._check_shared()

    @property
    def is_running(self) -> bool:
        """Whether the next epoch reuses workers, which changes what its start draws."""
        return self._persistent is not None

    def _check_shared(self) -> None:
        is_off = self._requested is False
        self.why_not_shared = "shared_buffers=False" if is_off else obstacle(self.loader)
        self.why_not_shared = self.why_not_shared or self._why_not_copied()
        if self._requested and self.why_not_shared:
            raise ValueError(
                f"shared_buffers=True cannot apply: {self.why_not_shared}. "
                "Change that, or leave shared_buffers out."
            )

    def _why_not_copied(self) -> str | None:
        loader, name = self.loader, type(self.loader).__name__
        if not traits.can_copy(loader):
            return f"a {name} does not iterate as torch's DataLoader does"
        # New workers would draw other random numbers. Only a setup is worth that.
        is_optional = type(self.setup) is WorkerSetup and type(loader) is not DataLoader
        if is_optional and self._has_own_workers():
            return f"the {name} has started its workers already"
        return None

    def _has_own_workers(self) -> bool:
        iterator = torch_private.persistent_iterator(self.loader)
        is_started = iterator is not None and not isinstance(iterator, copying.Bookmark)
        is_reused = traits.is_persistent(self.loader) or copying.has_unread_iterator(self.loader)
        return is_started and is_reused

    def set_attribute(self, name: str, value: Any) -> None:
        """Each new copy follows the user's loader, and running workers ignore it, as in torch."""
        self.setup.set_attribute(self._wrapped, name, value)
        if name == "_iterator":  # how Lightning and others have persistent workers start anew
            self._persistent = None

    def _reusable_workers(self) -> Workers | None:
        loader, workers = self.loader, self._persistent
        if workers is None or workers.loader is loader:
            return None if not traits.is_persistent(loader) else workers
        # `load_state_dict` on the user's own object takes the bookmark away.
        has_moved = self.bookmark and torch_private.persistent_iterator(loader) is not self.bookmark
        is_current = traits.is_persistent(loader) and loader.num_workers and not has_moved
        return workers if is_current else None

    def warm_up(self) -> None:
        """Start persistent workers, as an earlier epoch would have."""
        if not self.is_running and traits.is_persistent(self.loader):
            self.open(skip=None)

    def open(self, skip: int | None = 0) -> Workers:
        """Start an epoch at batch `skip`. With None, what it yields is never read."""
        self._persistent = self._reusable_workers()
        workers = self._persistent or self._new_workers(skipping=skip != 0)
        loader = workers.loader
        samplers = traits.samplers(loader) if loader is not self.loader else ()
        skipping = next((s for s in samplers if isinstance(s, _Skipping)), None)
        if skipping is not None:
            skipping.count = skip
        workers.batches = iter(loader)
        if workers is not self._persistent:
            _keep_queues_open(workers)
        if traits.is_persistent(loader):
            self._persistent = workers
        if loader is not self.loader and traits.is_torchdatas(loader):
            self.bookmark = copying.Bookmark()
            torch_private.set_persistent_iterator(self.loader, self.bookmark)
        if skipping is not None:
            next(skipping.skipped, None)
        elif skip:
            _replay(workers, skip)
        return workers

    def close(self) -> None:
        if self._persistent is not None:
            self._persistent.stops_them = traits.is_stock(self._persistent.loader)
        self._persistent = self._shared = None

    def _new_workers(self, *, skipping: bool) -> Workers:
        self._check_shared()
        if self._why_not_copied():
            return Workers(self.loader, self.setup)
        # Made anew each time, so that it follows what the user has assigned meanwhile.
        loader = copying.private_copy(self.loader)
        if traits.is_torchdatas(loader):
            copying.move_state(self.loader, loader)
        vars(loader).update(self.setup.changes(loader))
        changes: dict[str, Any] = {}
        if skipping and traits.is_indexed(loader):
            name = "sampler" if loader.batch_sampler is None else "batch_sampler"
            changes[name] = _Skipping(getattr(loader, name))
        workers = Workers(loader, self.setup, is_private=True)
        # Reordering is cheap on a device, and free where normalization writes a new tensor.
        keeps_layout = self.loader.collate_fn is default_collate and (
            has_streams(self._device) or self._normalizing
        )
        if (collate := self._shared_collate(loader, keeps_layout)) is not None:
            workers.shared, workers.collate = self._shared, collate
            workers.keeps_layout = keeps_layout
            changes |= {"pin_memory": False, "collate_fn": collate}
        vars(loader).update(changes)  # a DataLoader refuses assignment to some of these
        return workers

    def _shared_collate(self, loader: Any, keep_layout: bool) -> SharedCollate | None:
        if self.why_not_shared:
            return None
        try:
            self._shared = self._shared or SharedBuffers(self._device, self._depth)
            return self._shared.collate_for(loader, keep_layout=keep_layout)
        except OSError as error:
            self.why_not_shared = f"the system refuses their memory ({error})"
            if self._requested:
                raise RuntimeError(
                    f"shared_buffers=True cannot apply: {self.why_not_shared}. "
                    "Raise the limit on address space (ulimit -v), or leave shared_buffers out."
                ) from error
            return None


def _replay(workers: Workers, count: int) -> None:
    failure = None
    for index in range(count):
        try:
            workers.setup.read(workers.batches)
        except StopIteration:
            raise RuntimeError(
                f"Cannot resume after batch {count}: the source ended after {index}. "
                "Resume with the data that the state was saved with."
            ) from failure
        except Exception as error:  # the first run has had this error, and counted it
            failure = error
