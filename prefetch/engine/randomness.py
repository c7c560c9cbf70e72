"""Gives each call of `transform` its own RNG state."""

import hashlib
import warnings
import weakref
from collections.abc import Callable
from functools import cached_property
from typing import Any

import torch

from prefetch.device import device_module, rank_and_world_size

# The transforms of running epochs whose seed nobody chose.
_unseeded: weakref.WeakSet["SeededCalls"] = weakref.WeakSet()


class SeededTransform:
    """A loader's `transform`, with its `seed=`. It lives as long as the loader."""

    def __init__(self, call: Callable[[Any], Any], seed: int | None, device: torch.device) -> None:
        self.call = call
        self.seed = seed
        self.has_drawn = self.has_warned = False
        self._device = device

    @cached_property
    def swap(self) -> "_RngSwap":
        return (_CudaRngSwap if self._device.type == "cuda" else _RngSwap)(self._device)


class SeededCalls:
    """Calls a transform with torch's generators seeded for the batch, and then restores them.

    Whether a batch is issued early or late can then not reorder the model's draws. One serves one
    epoch, on the loop's thread.
    """

    def __init__(self, transform: SeededTransform, default_seed: int, epoch: int) -> None:
        self._transform = transform
        self._same_seeds: list[SeededTransform] = []  # of other loaders, with the same seeds
        if transform.seed is not None:
            self._coordinates: tuple[int, ...] = (transform.seed, epoch)
            return
        self._coordinates = (default_seed, rank_and_world_size()[0], epoch)
        for other in list(_unseeded):
            if other._coordinates == self._coordinates and other._transform is not transform:
                self._same_seeds.append(other._transform)
                other._same_seeds.append(transform)
        _unseeded.add(self)

    @property
    def kind(self) -> Any:
        """Identifies the transform's code, also where it is made anew for each loader."""
        call = self._transform.call
        return getattr(call, "__code__", None) or type(call)

    def __call__(self, batch: Any, index: int) -> Any:
        transform = self._transform
        key = repr((*self._coordinates, index)).encode()
        seed = int.from_bytes(hashlib.blake2b(key, digest_size=8).digest(), "little") >> 1
        saved = transform.swap.seed(seed)
        try:
            if self._same_seeds and not transform.has_warned:
                return self._call_and_warn(batch)
            return transform.call(batch)
        finally:
            transform.swap.restore(saved)

    def close(self) -> None:
        _unseeded.discard(self)

    def _call_and_warn(self, batch: Any) -> Any:
        """Call the transform, and warn if it and another loader's both draw from the same seeds."""
        transform = self._transform
        before = transform.swap.states()
        batch = transform.call(batch)
        transform.has_drawn |= not all(map(torch.equal, before, transform.swap.states()))
        if transform.has_drawn and any(other.has_drawn for other in self._same_seeds):
            for each in (transform, *self._same_seeds):
                each.has_warned = True
            warnings.warn(
                "Two running PrefetchLoaders give their transforms the same random numbers, batch "
                "for batch. Give each a different seed=, or the same one if that is meant.",
                stacklevel=2,
            )
        return batch


class _RngSwap:
    """Saves, seeds and restores the generators of the CPU and of the current device."""

    def __init__(self, device: torch.device) -> None:
        self._device = device
        self._module = None if device.type == "cpu" else device_module(device)

    def states(self) -> list[torch.Tensor]:
        on_device = [self._module.get_rng_state(self._device)] if self._module else []
        return [torch.default_generator.get_state(), *on_device]

    def seed(self, seed: int) -> Any:
        saved = self.states()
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
