"""The RNGs that a loader may share with the loop: the process's three, and `generator=`."""

import ctypes
import hashlib
import random
from collections.abc import Callable, Iterable, Mapping
from typing import Any

import numpy as np
import torch

from prefetch.source import traits
from prefetch.torch_private import mark_generator

GLOBAL = ("torch", "python", "numpy")

# RNG states by their names. The names and forms are part of the saved format.
RngStates = dict[str, Any]

PYTHON_RNG: random.Random = vars(random)["random"].__self__
NUMPY_RNG: np.random.RandomState = vars(np.random)["rand"].__self__

_MT19937_BYTES = 624 * 4 + 4  # its key and its position


class Generators:
    """Gets and sets the states of the global RNGs, and of a loader's own."""

    def __init__(self, loader: Any = None) -> None:
        own = {f"own {index}": rng for index, rng in enumerate(traits.own_generators(loader))}
        self._torch_generators = own | {"torch": torch.default_generator}

    def get(self, names: Iterable[str] | None = None) -> RngStates:
        states: RngStates = {"python": _python_state(), "numpy": _numpy_state()}
        for name, generator in self._torch_generators.items():
            states[name] = torch_state(generator)
        return states if names is None else {name: states[name] for name in names}

    def set(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._torch_generators.items():
            if name in states:
                set_torch_state(generator, states[name])
        if "python" in states:
            PYTHON_RNG.setstate(states["python"])
        if states.get("numpy"):
            kind, key, position, has_gauss, gauss = states["numpy"]
            NUMPY_RNG.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


def torch_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_torch_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def new_seed() -> int:
    """A seed that follows from the state of torch's global RNG, whose draws stay as they would be.

    The next call gives another, unless that RNG has been seeded or restored in between.
    """
    mark_generator(torch.default_generator)
    return hashed(torch_state(torch.default_generator))


def hashed(data: bytes) -> int:
    """A seed of 63 bits."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


class _CachedState:
    """An RNG's state, read anew only when its memory has changed. Reading takes 10 to 50 µs."""

    def __init__(self, memory: Callable[[], object], read: Callable[[], tuple[Any, ...]]) -> None:
        self._memory, self._read = memory, read
        self._last: tuple[object, tuple[Any, ...]] = None, ()

    def __call__(self) -> tuple[Any, ...]:
        memory, last = self._memory(), self._last
        if memory != last[0]:
            self._last = last = memory, self._read()
        return last[1]


def _fields_of(rng: object) -> bytes:
    """The memory of the object's C fields, without its reference count."""
    header = object.__basicsize__
    return ctypes.string_at(id(rng) + header, type(rng).__basicsize__ - header)


def _numpy_memory() -> bytes:
    generator = vars(np.random)["get_bit_generator"]()  # public, but missing from the type stubs
    if type(generator) is not np.random.MT19937:
        return b""
    return _fields_of(NUMPY_RNG) + ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)


def _read_numpy() -> tuple[Any, ...]:
    if not _numpy_memory():
        return ()
    kind, key, *rest = NUMPY_RNG.get_state()
    return kind, np.asarray(key).tobytes(), *rest


_numpy_state = _CachedState(_numpy_memory, _read_numpy)
_python_state = _CachedState(
    lambda: (_fields_of(PYTHON_RNG), vars(PYTHON_RNG)["gauss_next"]), PYTHON_RNG.getstate
)
