"""Reading ahead of a source that runs in this process, where it may share an RNG with the loop."""

from collections.abc import Callable
from typing import Any

import torch

from prefetch.device import device_module
from prefetch.engine.reader import Item, Reader
from prefetch.source.generators import DatasetGenerators, Generators

_DEVICE = "device"


class Draws:
    """The names of the RNGs that a loader's source, and its loop, have been seen to draw from."""

    def __init__(self, loader: Any, device: torch.device) -> None:
        self.loader, self.device = loader, device
        self.by_source: set[str] = set()
        self.by_loop = {_DEVICE}  # as dropout does. Setting that RNG back would stall cuDNN

    @property
    def are_shared(self) -> bool:
        return not self.by_source.isdisjoint(self.by_loop)


class RngAwareReader(Reader):
    """Reads ahead on the loop's thread, as long as that does not reorder anyone's random draws.

    It watches who draws from which RNG, and stops reading ahead once both have used the same one.
    The loop's first draw may come at any step, though. So if a read can be repeated, what it has
    drawn is taken back until its batch is due, and the batch is read anew if the loop has drawn
    meanwhile. Any other source is read ahead only after a read that has drawn nothing.
    """

    def __init__(self, *work: Any, draws: Draws, repeat: Callable[[], None] | None) -> None:
        """`repeat` makes the source give its last batch again."""
        super().__init__(*work)
        self._draws, self._repeat = draws, repeat
        self._generators, self._datasets = Generators(draws.loader), DatasetGenerators(draws.loader)
        self._device_module = device_module(draws.device)
        self._states: dict[str, Any] = {}  # as last seen
        self._taken_back: dict[str, Any] = {}  # the states after the read ahead
        self._is_ahead = self._may_read_ahead = False

    def get(self) -> Item:
        draws = self._draws
        if self._is_ahead or draws.are_shared:  # ahead, a batch that only has to be finished
            return self._read()
        is_first = not self._states
        draws.by_loop |= self._drawn()
        item = self._read()
        drawn = self._drawn()
        if self._repeat is None or not is_first:  # else it may be the sampler, which is done now
            draws.by_source |= drawn
        self._may_read_ahead = not drawn or (self._repeat is not None and not is_first)
        return item

    def get_if_ready(self) -> Item | None:
        if not self._may_read_ahead or self._draws.are_shared:
            return None
        before = self._states
        item = super().get_if_ready()
        self._is_ahead = item is not None or self._unfinished is not None
        if drawn := self._drawn():
            self._draws.by_source |= drawn
            self._may_read_ahead = self._repeat is not None
            if self._repeat is not None:
                self._taken_back = {name: self._states[name] for name in drawn - {_DEVICE}}
                self._set({name: before[name] for name in self._taken_back})
        return item

    def deliver(self, item: Item) -> bool:
        if self._is_ahead:
            taken_back, self._taken_back, self._is_ahead = self._taken_back, {}, False
            drawn = self._drawn()
            self._draws.by_loop |= drawn
            if self._repeat is not None and not drawn.isdisjoint(taken_back):
                self._repeat()
                return False
            self._set(taken_back)
        return super().deliver(item)

    def _drawn(self) -> set[str]:
        """The RNGs that have changed since the last call."""
        before, now = self._states, self._generators.get() | self._datasets.get()
        now[_DEVICE] = self._device_module.get_rng_state(self._draws.device).numpy().tobytes()
        self._states = now
        return set() if now == before else {name for name in before if now[name] != before[name]}

    def _set(self, states: dict[str, Any]) -> None:
        if states:
            self._generators.set(states)
            self._datasets.set(states)
            self._states = self._states | states
