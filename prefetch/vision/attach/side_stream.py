"""Brings a loader's images to the device under `enable`, and leaves the rest of a batch alone.

The engine gets each batch as its images and an object that it cannot look into. The script does not
know of the side stream, and may have streams of its own, which takes two more guards.
"""

from collections import deque
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from functools import partial
from typing import Any, Self, cast

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch import dataloader_private
from prefetch.batch.tree import Tree
from prefetch.device import device_module, has_streams
from prefetch.engine.iterator import LoaderIterator
from prefetch.extension import Extension
from prefetch.loader import PrefetchLoader
from prefetch.source import copying, traits
from prefetch.source.prospects import holds_images
from prefetch.transfer.staging import Staged
from prefetch.vision.attach.iterators import hooks
from prefetch.vision.context import active
from prefetch.vision.floats.collate import UINT8, RawImages, with_leaves
from prefetch.vision.floats.device import NormalizeRaw
from prefetch.vision.report import IMAGE_BATCHES, Totals

Read = Callable[[], Any]

_HELD_BATCHES = 2


def why_not_ahead(loader: Any, totals: Totals) -> str | None:
    """The reason not to read ahead of a DataLoader, if there is one."""
    owners = loader, loader.dataset, *traits.samplers(loader)
    if any(hasattr(type(owner), "state_dict") for owner in owners):
        return "that would falsify its saved position"
    if not traits.can_copy(loader):
        return f"a {type(loader).__name__} iterates in its own way"
    if not traits.has_workers(loader):
        return "without workers, the loop could notice"
    if totals.has_reports:
        state = totals.state_of("normalization")
        has_images = state is not None and state.how == UINT8
    else:
        has_images = holds_images(loader.dataset, loader.collate_fn)
    return None if has_images else "no image was expected in it"


class _Remainder:
    """A batch whose images are on their way.

    Attributes:
        arrived: An event on the side stream, after their floats have been made.
    """

    __slots__ = ("arrived", "batch", "images", "tree")

    def __init__(self, batch: Any, totals: Totals) -> None:
        self.batch, self.arrived = batch, cast(Any, None)
        self.images: list[Tensor] = []
        # A worker's report comes with its batch. This process's may not have been added yet.
        if totals.has_counted(IMAGE_BATCHES) or (active.session and active.session.has_images):
            with suppress(ValueError):  # It contains itself, so the workers have sent floats.
                self.tree = Tree(batch, raw=True)
                found = {id(leaf): leaf for leaf in self.tree.leaves if type(leaf) is RawImages}
                self.images = list(found.values())

    def joined(self, floats: list[Tensor]) -> Any:
        if not floats:
            return self.batch
        return with_leaves(self.tree, dict(zip(map(id, self.images), floats, strict=True)))


class _Source(Extension):
    """Starts the engine's private copy with our settings, and splits each of its batches."""

    def __init__(
        self,
        totals: Totals,
        device: torch.device,
        changes: Callable[[Any], dict[str, Any]] = lambda loader: {},
    ) -> None:
        self._totals, self._changes = totals, changes
        self.steps = NormalizeRaw({}, totals), partial(_mark_arrival, device)

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        return self._changes(loader)

    def start(self, loader: Any) -> Iterator[Any]:
        with hooks.on_this_thread(None):
            return iter(loader)

    def read(self, batches: Iterator[Any]) -> Any:
        batch = next(batches)
        remainder = batch if type(batch) is _Remainder else _Remainder(batch, self._totals)
        return remainder.images, remainder


def _mark_arrival(device: torch.device, leaves: list[Tensor], staged: Staged) -> None:
    if leaves and has_streams(device):
        (remainder,) = staged.tree.unmovable
        remainder.arrived = device_module(device).Event()
        remainder.arrived.record()


class _Batches:
    """Runs the engine, and puts its batches together again."""

    def __init__(
        self, source: Iterable[Any], device: torch.device, depth: int, extension: _Source
    ) -> None:
        self.loader = PrefetchLoader(
            source, device, keep_on_cpu=1, depth=depth, shared_buffers=False, _extension=extension
        )
        self.loader._engine.assume_sharded()  # The plain script gets no such warning.
        self._held: deque[list[Tensor]] = deque(maxlen=_HELD_BATCHES)
        self.restart()

    def restart(self) -> None:
        # At once, so that a `set_epoch` after `iter()` has the effect that it has without us.
        self._epoch = cast(LoaderIterator, iter(self.loader)).start()

    def __next__(self) -> Any:
        with torch.inference_mode(False):  # The batch that is issued now may be for training.
            floats, remainder = next(self._epoch)
        # A stream of the script's may read them until its own prefetcher hands them over, a batch
        # later. If they were freed before that, the side stream could reuse their memory.
        self._held.append(floats)
        if remainder.arrived is not None:
            # Only the current stream has waited for them. The others are ordered by the host.
            remainder.arrived.synchronize()
        return remainder.joined(floats)


class DeviceIterator(dataloader_private.IteratorStandIn):
    """Takes the place of a DataLoader's own iterator, and reads ahead.

    `changes` attaches to the loader that runs, and `wait` wraps each wait of the script.
    """

    def __init__(
        self,
        loader: DataLoader[Any],
        device: torch.device,
        totals: Totals,
        changes: Callable[[Any], dict[str, Any]],
        wait: Callable[[Read], Any],
    ) -> None:
        # A copy, as the loader may hold this object, and must still stop its workers as it dies.
        source = copying.private_copy(loader)
        self._batches = _Batches(source, device, 2, _Source(totals, device, changes))
        self._wait = wait
        self._num_yielded = 0  # as torch's iterators count

    @property
    def runner(self) -> Any:
        return self._batches.loader.loader

    def restart(self, loader: Any) -> None:
        self._batches.restart()
        self._num_yielded = 0

    def close(self) -> None:
        self._batches.loader.close()

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        self._num_yielded += 1
        return self._wait(self._batches.__next__)

    def __len__(self) -> int:
        return len(self._batches.loader)


class MoveImages:
    """Moves the images of each batch that it is called with, without reading ahead."""

    def __init__(self, device: torch.device, totals: Totals) -> None:
        self._device, self._totals = device, totals
        self._waiting: list[_Remainder] = []
        self._batches: _Batches | None = None  # A loader without images never touches the device.

    def __call__(self, batch: Any) -> Any:
        if not (remainder := _Remainder(batch, self._totals)).images:
            return batch
        self._waiting[:] = [remainder]
        batches, self._batches = self._batches, None  # An interrupt would leave it closed.
        if batches is None:
            source = iter(self._waiting.pop, None)
            batches = _Batches(source, self._device, 0, _Source(self._totals, self._device))
        batch, self._batches = next(batches), batches
        return batch
