"""The RNGs that a loader may share with the loop: the process's three, and `generator=`."""

import ctypes
import hashlib
import json
import pickle
import random
import struct
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from functools import cache, lru_cache
from typing import Any

import numpy as np
import torch

from prefetch.device import device_module
from prefetch.source import traits
from prefetch.torch_private import generator_address, mark_generator

GLOBAL, DEVICE = ("torch", "python", "numpy"), "device"

# RNG states by their names. The names and forms are part of the saved format.
RngStates = dict[str, Any]

PYTHON_RNG: random.Random = vars(random)["random"].__self__
NUMPY_RNG: np.random.RandomState = vars(np.random)["rand"].__self__
GLOBAL_RNGS = torch.default_generator, PYTHON_RNG, NUMPY_RNG

_RNG_TYPES = torch.Generator, np.random.Generator, np.random.RandomState, random.Random
_MT19937 = struct.Struct(f"{624 * 4}si")  # NumPy's key and position
# Torch's twister and spare Gaussians: as `get_state` gives them, and as its generator holds them.
_TORCH_STATE = struct.Struct("5016s8xd8xi4xf?3x")
_TORCH_OFFSET, _TORCH_FIELDS = 80, struct.Struct("Q2512xf?3xd?")
PYTHON_CORE = random.Random.__mro__[1]  # the class in C, whose fields are only numbers


class Generators:
    """Gets and sets the states of the global RNGs, of a loader's own, and of an accelerator's."""

    def __init__(self, loader: Any = None, device: torch.device | None = None) -> None:
        self._device = None if device is None or device.type == "cpu" else device
        own = {f"own {index}": rng for index, rng in enumerate(traits.own_generators(loader))}
        self._torch_generators = own | {"torch": torch.default_generator}

    def get(self, names: Iterable[str] | None = None) -> RngStates:
        states: RngStates = {"python": python_state(python_memory()), "numpy": numpy_state()}
        for name, generator in self._torch_generators.items():
            states[name] = torch_state(generator)
        if self._device is not None:
            state = device_module(self._device).get_rng_state(self._device)
            states[DEVICE] = state.numpy().tobytes()
        return states if names is None else {name: states[name] for name in states.keys() & names}

    def set(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._torch_generators.items():
            if name in states:
                set_torch_state(generator, states[name])
        if "python" in states:
            PYTHON_RNG.setstate(states["python"])
        if states.get("numpy"):
            set_numpy_state(NUMPY_RNG, states["numpy"])
        if self._device is not None and DEVICE in states:
            now = self.get()[DEVICE]
            # One of another size is another kind of device's. To set one stalls cuDNN's RNNs.
            if len(states[DEVICE]) == len(now) and states[DEVICE] != now:
                state = torch.frombuffer(bytearray(states[DEVICE]), dtype=torch.uint8)
                device_module(self._device).set_rng_state(state, self._device)

    @contextmanager
    def kept(self, names: Iterable[str] | None = None) -> Iterator[None]:
        """Set them back at the end of the block."""
        before = self.get(names)
        try:
            yield
        finally:
            self.set(before)


class DatasetGenerators:
    """Gets and sets the states of those of a dataset's `rngs` that `Generators` does not."""

    def __init__(self, loader: Any, rngs: Iterable[Any]) -> None:
        shared = *GLOBAL_RNGS, *traits.own_generators(loader)
        own = (rng for rng in rngs if rng not in shared)
        self._rngs = {f"dataset's {index}": rng for index, rng in enumerate(own)}

    def get(self) -> RngStates:
        return {name: pickle.dumps(rng_state(rng)) for name, rng in self._rngs.items()}

    def set(self, states: Mapping[str, Any]) -> None:
        for name, rng in self._rngs.items():
            if name in states:
                set_rng_state(rng, pickle.loads(states[name]))


def torch_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_torch_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def is_rng(value: Any) -> bool:
    """Whether `rng_state` and `set_rng_state` take it."""
    return type(value) in _RNG_TYPES


def rng_state(rng: Any) -> Any:
    if isinstance(rng, torch.Generator):
        return torch_state(rng)
    if isinstance(rng, np.random.Generator):
        return rng.bit_generator.state
    return rng.getstate() if isinstance(rng, random.Random) else rng.get_state(legacy=False)


def set_rng_state(rng: Any, state: Any) -> None:
    if isinstance(rng, torch.Generator):
        set_torch_state(rng, state)
    elif isinstance(rng, np.random.Generator):
        rng.bit_generator.state = state
    elif isinstance(rng, random.Random):
        rng.setstate(state)
    else:
        rng.set_state(state)


def watch_python_and_numpy() -> Callable[[], RngStates]:
    """Returns a getter of the states that their global RNGs have now, if those have since moved."""
    python, numpy = python_memory(), numpy_state()

    def earlier_states() -> RngStates:
        states = {} if python_memory() == python else {"python": python_state(python)}
        return states if numpy_state() == numpy else states | {"numpy": numpy}

    return earlier_states


def new_seed() -> int:
    """A seed that follows from the state of torch's global RNG, whose draws stay as they would be.

    The next call gives another, unless that RNG has been seeded or restored in between.
    """
    mark_generator(torch.default_generator)
    return hashed(torch_state(torch.default_generator))


def hashed(data: bytes) -> int:
    """A seed of 63 bits."""
    return int.from_bytes(hashlib.blake2b(data, digest_size=8).digest(), "little") >> 1


# The libraries' own getters take 9 to 45 µs, which is too long for each batch. So these look at
# the generators' memory, and call a getter only for what that does not tell.

PythonMemory = tuple[bytes, float | None]  # the generator's C fields, and its spare Gaussian


def python_memory(rng: random.Random = PYTHON_RNG) -> PythonMemory:
    return fields_of(rng, PYTHON_CORE).tobytes(), vars(rng)["gauss_next"]


def set_python_memory(rng: random.Random, memory: PythonMemory) -> None:
    fields, vars(rng)["gauss_next"] = memory
    ctypes.memmove(id(rng) + object.__basicsize__, fields, len(fields))


@lru_cache(maxsize=1)
def python_state(memory: PythonMemory) -> tuple[Any, ...]:
    """What `random.getstate()` gave at the time of `python_memory`, in this process or a worker."""
    set_python_memory(rng := random.Random(0), memory)
    return rng.getstate()


def numpy_state(rng: np.random.RandomState = NUMPY_RNG) -> tuple[Any, ...]:
    """Its state, with the key as bytes. If its generator is no twister, one item of JSON."""
    if not (twister := numpy_twister(rng)):
        return (json.dumps(rng.get_state(legacy=False), default=np.ndarray.tolist),)
    fields = fields_of(rng, np.random.RandomState).tobytes()
    return numpy_state_from(twister.tobytes(), _spare_gaussian(rng, fields))


def numpy_twister(rng: np.random.RandomState) -> memoryview:
    """A view of its key and position, for as long as it keeps its generator."""
    generator = rng._bit_generator  # Only the global one has a public getter.
    is_known = type(generator) is np.random.MT19937
    return _view(generator.ctypes.state_address, _MT19937.size) if is_known else memoryview(b"")


def numpy_state_from(twister: bytes, spare_gaussian: tuple[Any, ...]) -> tuple[Any, ...]:
    return "MT19937", *_MT19937.unpack(twister), *spare_gaussian


def set_numpy_state(rng: np.random.RandomState, state: tuple[Any, ...]) -> None:
    """Only the global one may have another kind of generator than the state is for."""
    if len(state) == 1:
        whole = json.loads(state[0])
        kind = whole["bit_generator"]
    else:
        kind, whole = state[0], (state[0], np.frombuffer(state[1], np.uint32), *state[2:])
    if type(rng._bit_generator).__name__ != kind:
        np.random.set_bit_generator(getattr(np.random, kind)(0))  # type: ignore[attr-defined]
    rng.set_state(whole)


@lru_cache(maxsize=128)
def _spare_gaussian(rng: np.random.RandomState, fields: bytes) -> tuple[Any, ...]:
    """Whether it has one, and its value. They lie somewhere in `fields`."""
    state: Any = rng.get_state()
    return tuple(state[3:])


def torch_fields(generator: torch.Generator) -> memoryview | None:
    """A view of a CPU generator's state. None if this build of torch lays it out otherwise."""
    return _torch_fields(generator) if _knows_torchs_layout() else None


def torch_state_from(fields: bytes) -> bytes:
    """What `torch_state` gave at the time of these `torch_fields`."""
    _torch_fields(generator := torch.Generator())[:] = fields
    return torch_state(generator)


def _torch_fields(generator: torch.Generator) -> memoryview:
    return _view(generator_address(generator) + _TORCH_OFFSET, _TORCH_FIELDS.size).cast("B")


@cache
def _knows_torchs_layout() -> bool:
    generator = torch.Generator().manual_seed(0x5EED_5EED_5EED)
    state = torch_state(generator)
    if len(state) != _TORCH_STATE.size:
        return False
    spares = 0.25, True, 0.5, True  # Gaussians, as a double and a float
    set_torch_state(generator, _TORCH_STATE.pack(_TORCH_STATE.unpack(state)[0], *spares))
    seed, *found = _TORCH_FIELDS.unpack(fields := _torch_fields(generator).tobytes())
    is_in_place = seed == generator.initial_seed() and found == [0.5, True, 0.25, True]
    return is_in_place and torch_state_from(fields) == torch_state(generator)


def fields_of(rng: object, kind: type) -> memoryview:
    """A view of the C fields that the class gives an object, without its reference count."""
    header = object.__basicsize__
    return _view(id(rng) + header, kind.__basicsize__ - header)


def _view(address: int, size: int) -> memoryview:
    return memoryview((ctypes.c_char * size).from_address(address))
