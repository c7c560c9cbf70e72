"""Where a loader is: the last batch yielded, not the last one read."""

import copy
import warnings
from collections.abc import Callable, Sized
from dataclasses import dataclass, field, replace
from functools import partial
from typing import Any

import torch
from torch.utils.data import DataLoader

from prefetch.device import rank_and_world_size
from prefetch.engine.checkpoint import format
from prefetch.engine.checkpoint.generators import GLOBAL, Generators
from prefetch.engine.reader import Item
from prefetch.source import traits
from prefetch.source.opening import Source, Workers


@dataclass
class Position:
    """Its fields are part of the saved format."""

    epoch: int
    seed: int  # of `transform`
    epochs_told: list[int | None]  # to each of `Progress._listeners`
    warm: bool  # the epoch reused persistent workers
    batches: int = 0  # yielded, errors included
    shuffle: dict[str, Any] = field(default_factory=dict)  # generators' states at the start
    source_state: Any = None


class Progress:
    def __init__(self, source: Source) -> None:
        self._source = source
        self._loader = source.loader
        self._is_stateful = traits.is_stateful(source.loader)
        self._last_read: list[Any] = []
        self.next_epoch = 0
        self._told: int | None = None
        self._seed: int | None = None
        self._drawn_from = ["torch"] if isinstance(source.loader, DataLoader) else []
        self._unsifted: Position | None = None
        self.current: Position | None = None  # None between epochs
        self.pending: Position | None = None  # loaded, and not yet begun

    def set_epoch(self, epoch: int) -> None:
        for listener in self._listeners():
            listener.set_epoch(epoch)
        self.next_epoch = self._told = epoch
        if self.current is not None and self.current.epoch != epoch:
            self.current = None

    def begin(self) -> tuple[Workers, Position]:
        generators = Generators(self._loader)
        resumed = self._take_pending(generators)
        position = resumed or self._epoch_start()
        if self._is_stateful:
            workers = self._source.open()
            position.source_state = _snapshot(self._state_holder(workers))
            self._last_read = [position.source_state]
            self._show(position)
        elif resumed:
            loops_own = generators.get(name for name in resumed.shuffle if name in GLOBAL)
            generators.set(resumed.shuffle)
            try:
                workers = self._source.open(skip=resumed.batches)
            finally:
                generators.set(loops_own)
        else:
            position.shuffle, self._unsifted = generators.get(), position
            workers = self._source.open()
        self.next_epoch = position.epoch + 1
        self.current, self.pending = position, None
        return workers, position

    def advance(self, position: Position, item: Item) -> None:
        if position is self._unsifted:
            self._sift(position)
        position.batches += 1
        position.source_state = item.source_state
        self.current = position

    def finish(self, position: Position) -> None:
        if self._last_read:
            position.source_state = self._last_read[0]
        if self.current is position:
            self.current = None

    def _show(self, position: Position) -> None:
        if self._source.bookmark is not None:
            self._source.bookmark.get_state = partial(getattr, position, "source_state")

    def snapshotter(self, workers: Workers) -> Callable[[], Any] | None:
        """What the reader calls after each batch, since by its yield the source has moved on."""
        holder, last_read = self._state_holder(workers), self._last_read

        def snapshot() -> Any:
            last_read[0] = _snapshot(holder)
            return last_read[0]

        return snapshot if self._is_stateful else None

    def state_dict(self) -> dict[str, Any]:
        position = self.pending or self.current
        if position is None:
            position = self._epoch_start()
            position.source_state = _snapshot(self._loader) if self._is_stateful else None
        elif position is self.current and self._source.bookmark is not None:
            self._show(position)  # a subclass may add to torchdata's state
            position = replace(position, source_state=_snapshot(self._loader))
        if isinstance(position.source_state, Exception):
            raise position.source_state
        generators = Generators(self._loader)
        shuffling = [] if self._is_stateful else [*self._drawn_from, *generators.own]
        contents = {
            "loader": self._description(),
            "position": vars(position),
            "generators": generators.get(shuffling),  # the later epochs' shuffles come from these
        }
        return format.encode(contents, rank_and_world_size()[0])

    def load_state_dict(self, state: Any, stop_reading: Callable[[], None]) -> None:
        contents = format.decode(state, rank_and_world_size()[0])
        position = Position(**contents["position"])
        self._check_fit(contents["loader"], position)
        stop_reading()
        self._source.close()
        for listener, epoch in zip(self._listeners(), position.epochs_told, strict=True):
            if epoch is not None:
                listener.set_epoch(epoch)
                self._told = epoch
        if self._is_stateful:
            self._loader.load_state_dict(copy.deepcopy(position.source_state))
        Generators(self._loader).set(contents["generators"])
        self._drawn_from = [name for name in contents["generators"] if name in GLOBAL]
        self.next_epoch, self._seed = position.epoch, position.seed
        self.current, self.pending = None, position

    def _listeners(self) -> list[Any]:
        loader = self._loader
        owners = (*traits.samplers(loader), getattr(loader, "dataset", None), loader)
        return [owner for owner in owners if callable(getattr(owner, "set_epoch", None))]

    def _epochs_told(self) -> list[int | None]:
        # Users and frameworks also call the sampler's `set_epoch` directly.
        epochs = (getattr(listener, "epoch", None) for listener in self._listeners())
        return [epoch if type(epoch) is int else self._told for epoch in epochs]

    def _epoch_start(self) -> Position:
        seed = torch.initial_seed() if self._seed is None else self._seed
        return Position(self.next_epoch, seed, self._epochs_told(), self._source.is_running)

    def _take_pending(self, generators: Generators) -> Position | None:
        """The loaded position, if the epoch that begins is the one that it is in the middle of."""
        pending = self.pending
        if pending is None:
            return None
        goes_on = (pending.epoch, pending.epochs_told) == (self.next_epoch, self._epochs_told())
        is_abandoned = pending.batches > 0 and not goes_on
        if is_abandoned:
            self._warn_of_rest(pending)
        if self._is_stateful:
            if is_abandoned:
                self._source.open()  # uses up the state that it was given
        elif pending.warm or is_abandoned:
            states = generators.get()
            self._source.warm_up()
            generators.set(states)
        return replace(pending) if goes_on and pending.batches else None

    def _warn_of_rest(self, pending: Position) -> None:
        length = _length(self._loader)
        if length is not None and pending.batches < length:
            warnings.warn(
                f"The loaded state is at batch {pending.batches} of epoch {pending.epoch}, but "
                "set_epoch has since chosen another epoch, which starts from its beginning. "
                "To finish the saved epoch, resume the loop at that one.",
                stacklevel=7,
            )

    def _sift(self, position: Position) -> None:
        """Keep the generators that the start of the epoch drew from. The rest are not ours."""
        now = Generators(self._loader).get()
        position.shuffle = {
            name: state
            for name, state in position.shuffle.items()
            if name not in GLOBAL or state != now[name]
        }
        self._drawn_from = [name for name in position.shuffle if name in GLOBAL]
        self._unsifted = None

    def _state_holder(self, workers: Workers) -> Any:
        # Torchdata's loader answers for its newest iterator, which may not be this one.
        is_copy = workers.loader is not self._loader and traits.is_torchdatas(self._loader)
        is_torchdatas = traits.is_torchs(getattr(self._loader, "state_dict", None))
        return workers.batches if is_copy or is_torchdatas else self._loader

    def _description(self) -> dict[str, Any]:
        loader = self._loader
        is_dataloader = isinstance(loader, DataLoader)
        return {
            "world size": rank_and_world_size()[1],
            "statefulness": self._is_stateful,
            "length": _length(loader.dataset if is_dataloader else loader),
            "batch size": _batch_size(loader) if is_dataloader else None,
            "samplers": [type(sampler).__name__ for sampler in traits.samplers(loader)],
            "number of generators": len(traits.own_generators(loader)),
            "number of set_epoch methods": len(self._listeners()),
        }

    def _check_fit(self, saved: dict[str, Any], position: Position) -> None:
        for name, value in self._description().items():
            if saved[name] != value:
                raise ValueError(
                    f"This state is of another loader: its {name} was {saved[name]}, and here it "
                    f"is {value}. Build the loader as it was, or start without the state."
                )
        is_unordered = getattr(self._loader, "in_order", True) is False
        if position.batches and is_unordered and not self._is_stateful:
            raise ValueError(
                "With in_order=False, a count of batches does not say which were delivered. "
                "Use in_order=True, or a state saved between epochs."
            )


def _snapshot(holder: Any) -> Any:
    try:
        return copy.deepcopy(holder.state_dict())  # it may alias what the next read changes
    except Exception as error:  # of no concern unless somebody saves
        return error.with_traceback(None)


def _length(sized: Any) -> int | None:
    try:
        return len(sized) if isinstance(sized, Sized) else None
    except (TypeError, NotImplementedError):
        return None


def _batch_size(loader: DataLoader[Any]) -> int | None:
    size = loader.batch_size or getattr(loader.batch_sampler, "batch_size", None)
    return size if type(size) is int else None
