"""Accelerate. Prefetching goes underneath its loader, between that and the DataLoader.

Accelerate's own loop thus stays on top and on the caller's thread. It alone issues collectives
and marks the last batch, so reading ahead can move neither.
"""

import itertools
import weakref
from collections import defaultdict
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any, TypeAlias

import torch

from prefetch import dataloader_private
from prefetch.device import DeviceLike
from prefetch.engine.iterator import LoaderIterator
from prefetch.integrations.support import check_unwrapped, for_one_loader, require
from prefetch.loader import PrefetchLoader
from prefetch.source import traits
from prefetch.stats.summary import Stats

require("accelerate", "accelerate")

from accelerate import Accelerator, PartialState, data_loader  # noqa: E402
from accelerate.utils import recursively_apply  # noqa: E402

__all__ = ["prepare", "skip_first_batches"]

Prepared: TypeAlias = data_loader.DataLoaderShard | data_loader.DataLoaderDispatcher

_counters: defaultdict[int, Iterator[int]] = defaultdict(itertools.count)  # by their owners' ids


def prepare(accelerator: Accelerator, loader: Iterable[Any], **options: Any) -> Prepared:
    """`accelerator.prepare(loader)`, with prefetching.

    `options` are `PrefetchLoader`'s or, with `optimize=True`, `prefetch.optimize`'s.
    A loader that Accelerate has prepared already is changed in place, and returned.
    """
    check_unwrapped(loader)
    if is_prefetching(loader):
        raise ValueError("This loader prefetches already. Call prepare once, with all the options.")
    prepared = loader if is_prepared(loader) else accelerator.prepare(loader)
    if not is_prepared(prepared):
        raise TypeError(
            f"Accelerate has no loader to prefetch for in a {type(prepared).__name__}. Pass a "
            "DataLoader, or shard the source yourself and wrap it in a PrefetchLoader."
        )
    return _insert(
        prepared, {"device": accelerator.device} | options, 0, _number(accelerator, options)
    )


def optimize_prepared(prepared: Prepared, device: DeviceLike, options: dict[str, Any]) -> Prepared:
    """What `prefetch.optimize` does with a prepared loader. Earlier options are dropped."""
    options = options | {"optimize": True}
    options["device"] = PartialState().device if device is None else device
    if not is_prefetching(prepared):
        return _insert(prepared, options, 0, _number(prepared.dataset, options))
    feed = prepared.base_dataloader
    prepared.base_dataloader = feed.source
    try:
        return _insert(prepared, options, feed.skipped, feed.number)
    except BaseException:
        prepared.base_dataloader = feed
        raise


def skip_first_batches(loader: Prepared, num_batches: int = 0) -> Prepared:
    """Accelerate's `skip_first_batches`, for what `prepare` has returned."""
    if not is_prefetching(loader):
        return data_loader.skip_first_batches(loader, num_batches)
    feed = loader.base_dataloader
    loader.base_dataloader = feed.source
    try:
        rest = data_loader.skip_first_batches(loader, num_batches)
    finally:
        loader.base_dataloader = feed
    rest.iteration = loader.iteration  # Accelerate before 1.15 starts again from epoch 0.
    # From an iterable dataset Accelerate drops batches after us, so those count by themselves.
    skipped = feed.skipped + num_batches if traits.is_indexed(feed.source) else 0
    rest = _insert(rest, feed.options, skipped, feed.number)
    report_stats(rest, feed.report)
    return rest


def report_stats(loader: Prepared, report: Callable[[Stats], None] | None) -> None:
    """Have a prefetching loader call `report` with its statistics whenever an epoch starts."""
    loader.base_dataloader.report = report


def close_after_each_epoch(loader: Prepared) -> None:
    """Have a prefetching loader give up its buffers between epochs, unless its workers persist."""
    feed = loader.base_dataloader
    feed.closes = not traits.is_persistent(feed.source)


def continue_first_loader(loader: Prepared) -> None:
    """Give `transform` the first loader's random numbers, as a Trainer may resume with this one."""
    loader.base_dataloader.number = 0


def is_prefetching(loader: object) -> bool:
    return isinstance(getattr(loader, "base_dataloader", None), _Feed)


def is_prepared(loader: object) -> bool:
    return isinstance(loader, Prepared)


def _number(owner: object, options: dict[str, Any]) -> int:
    """Count the loaders with a `transform` that an accelerator, or a dataset, has had.

    Accelerate counts each one's epochs from 0, so this is what gives each its own random numbers.
    """
    if options.get("transform") is None:
        return 0
    if id(owner) not in _counters:
        with suppress(TypeError):  # A list has no weak references, so its counter stays.
            weakref.finalize(owner, _counters.pop, id(owner))
    return next(_counters[id(owner)])


def _insert(prepared: Prepared, options: dict[str, Any], skipped: int, number: int) -> Prepared:
    kind = _StatefulFeed if traits.is_stateful(prepared.base_dataloader) else _Feed
    prepared.base_dataloader = kind(prepared, options, skipped, number)
    prepared.device = None  # or it would move the fields of `keep_on_cpu`
    return prepared


class _Loader(PrefetchLoader[Any]):
    """A loader that leaves sharding, counting epochs and keeping state to Accelerate."""

    def start(self, epoch: int, skipped: int, number: int) -> Iterator[Any]:
        if (progress := self._engine.progress).needs_seeds and progress.seed is None:
            progress.seed = torch.initial_seed() + number
        self._engine.assume_sharded()
        self._engine.next_epoch = epoch
        return LoaderIterator(self._engine, self.__len__).start(skipped=skipped)

    def source_state(self) -> dict[str, Any]:
        return self._engine.source_state()

    def load_source_state(self, state: dict[str, Any]) -> None:
        self._engine.load_source_state(state)


class _Feed:
    """Takes the place of `base_dataloader` in Accelerate's loader, and prefetches from that.

    Accelerate's loader forwards unknown attributes, such as `stats`, to this object.
    """

    report: Callable[[Stats], None] | None = None
    closes = False  # after each epoch
    _resumed_at = _open_iterators = number = 0

    def __init__(
        self, prepared: Prepared, options: dict[str, Any], skipped: int, number: int
    ) -> None:
        self.source = prepared.base_dataloader
        self.options = options
        self.skipped, self.number = skipped, number
        self._prepared = prepared
        is_dispatcher = isinstance(prepared, data_loader.DataLoaderDispatcher)
        self._broadcasts = is_dispatcher and prepared.state.num_processes > 1
        if self._broadcasts and options.get("channels_last"):
            raise ValueError(
                "channels_last=True cannot apply: Accelerate broadcasts these batches from rank 0 "
                "into contiguous tensors. Pass it DataLoaderConfiguration(dispatch_batches=False)."
            )
        self._loader = _Loader(self.source, **for_one_loader(options, None))

    def __iter__(self) -> Iterator[Any]:
        if self.report is not None:
            self.report(self._loader.stats)
        if self._broadcasts and self._prepared.state.process_index:
            return iter(self.source)  # never read, but its start draws from the loop's generator
        batches = self._loader.start(
            self._prepared.iteration, self.skipped + self._resumed_at, self.number
        )
        self._resumed_at = 0
        if self.closes:
            batches = self._then_close(batches)
        return map(_contiguous, batches) if self._broadcasts else batches

    def _then_close(self, batches: Iterator[Any]) -> Iterator[Any]:
        self._open_iterators += 1
        try:
            yield from batches
        finally:
            self._open_iterators -= 1
            if not self._open_iterators:
                self._loader.close()

    def __len__(self) -> int:
        return len(self.source)

    def __getattr__(self, name: str) -> Any:
        if name in ("source", "_loader") or name.startswith("__"):
            raise AttributeError(name)
        if name == "multiprocessing_context":  # read by whatever builds a DataLoader like this one
            raise TypeError(
                "A loader rebuilt from this one would neither prefetch nor normalize. To skip "
                "batches, use prefetch.integrations.accelerate.skip_first_batches."
            )
        return getattr(self._loader if name in ("stats", "close") else self.source, name)


class _StatefulFeed(_Feed):
    """Also passes torchdata's own state through, as Accelerate edits and saves that."""

    def state_dict(self) -> dict[str, Any]:
        return self._loader.source_state()

    def load_state_dict(self, state_dict: dict[str, Any]) -> None:
        self._loader.load_source_state(state_dict)
        self._resumed_at = dataloader_private.torchdatas_batches(state_dict)


def _contiguous(batch: Any) -> Any:
    """Make the tensors contiguous, as the ranks that receive a broadcast assume that layout."""
    return recursively_apply(torch.Tensor.contiguous, batch)
