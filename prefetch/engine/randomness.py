"""Gives each call of `transform` its own RNG state."""

import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any, ClassVar

import torch

from prefetch.device import device_module, rank_and_world_size
from prefetch.resume.position import Position
from prefetch.resume.progress import Progress
from prefetch.source.generators import hashed, new_seed


class SeededTransform:
    """A loader's `transform`, with its `seed=`. It lives as long as the loader."""

    def __init__(self, call: Callable[[Any], Any], seed: int | None, device: torch.device) -> None:
        self.call = call
        self.seed = seed
        self._device = device

    @cached_property
    def swap(self) -> "_RngSwap":
        return (_CudaRngSwap if self._device.type == "cuda" else _RngSwap)(self._device)

    def for_epoch(self, progress: Progress, position: Position) -> "SeededCalls":
        """Choose the seeds of the epoch that begins."""
        if self.seed is not None:
            return SeededCalls(self, (self.seed, position.epoch))
        rank, seed = rank_and_world_size()[0], progress.seed
        if seed is None:
            if position.epoch_seed is None:
                position.epoch_seed = new_seed()
            return SeededCalls(self, (position.epoch_seed, rank))
        key: tuple[int, ...] = seed, rank, position.epoch
        if progress.follows_framework:  # whose loaders have one seed, and may run side by side
            taken = [calls.key for calls in SeededCalls.running if calls.transform is not self]
            while key in taken:
                key += (0,)
        return SeededCalls(self, key)


class SeededCalls:
    """Calls a transform with torch's generators seeded for the batch, and then restores them.

    Whether a batch is issued early or late can then not reorder the model's draws. One serves one
    epoch, on the loop's thread.
    """

    running: ClassVar[weakref.WeakSet["SeededCalls"]] = weakref.WeakSet()

    def __init__(self, transform: SeededTransform, key: tuple[int, ...]) -> None:
        self.transform, self.key = transform, key
        self.running.add(self)

    @property
    def kind(self) -> Any:
        """Identifies the transform's code, also where it is made anew for each loader."""
        call = self.transform.call
        return getattr(call, "__code__", None) or type(call)

    def __call__(self, batch: Any, index: int) -> Any:
        swap = self.transform.swap
        saved = swap.seed(hashed(repr((*self.key, index)).encode()))
        try:
            return self.transform.call(batch)
        finally:
            swap.restore(saved)

    def close(self) -> None:
        self.running.discard(self)


class _RngSwap:
    """Saves, seeds and restores the generators of the CPU and of the current device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else device_module(device)

    def seed(self, seed: int) -> Any:
        on_device = self._module and self._module.get_rng_state(self._device)
        saved = torch.default_generator.get_state(), on_device
        torch.default_generator.manual_seed(seed)
        if self._module:
            self._module.manual_seed(seed)
        return saved

    def restore(self, saved: Any) -> None:
        torch.default_generator.set_state(saved[0])
        if self._module:
            self._module.set_rng_state(saved[1], self._device)


class _CudaRngSwap(_RngSwap):
    """Points CUDA's generator at another state, in place of seeding it.

    Seeding it, or `set_state`, would make cuDNN initialize the dropout of RNNs again, with a
    synchronization, in the next step.
    """

    def __init__(self, device: torch.device) -> None:
        super().__init__(device)
        self._own = torch.Generator(device)
        self._default = torch.cuda.default_generators[device.index]

    def seed(self, seed: int) -> Any:
        saved = torch.default_generator.get_state(), self._default.graphsafe_get_state()
        torch.default_generator.manual_seed(seed)
        self._default.graphsafe_set_state(self._own.manual_seed(seed))
        return saved

    def restore(self, saved: Any) -> None:
        torch.default_generator.set_state(saved[0])
        self._default.graphsafe_set_state(saved[1])
