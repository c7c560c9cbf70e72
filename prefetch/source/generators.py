"""The RNGs that a loader may share with the loop: the process's three, and `generator=`."""

import ctypes
import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from prefetch.source import traits

GLOBAL = ("torch", "python", "numpy")

_MT19937_BYTES = 624 * 4 + 4  # its key and its position
_last_numpy: tuple[bytes, tuple[Any, ...]] = b"", ()


class Generators:
    """Gets and sets the RNG states. Their names and forms are part of the saved format."""

    def __init__(self, loader: Any) -> None:
        own = {f"own {index}": rng for index, rng in enumerate(traits.own_generators(loader))}
        self._torch_generators = own | {"torch": torch.default_generator}

    def get(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        states: dict[str, Any] = {"python": random.getstate(), "numpy": _numpy_state()}
        states |= {name: torch_state(rng) for name, rng in self._torch_generators.items()}
        return states if names is None else {name: states[name] for name in names}

    def set(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._torch_generators.items():
            if name in states:
                set_torch_state(generator, states[name])
        if "python" in states:
            random.setstate(states["python"])
        if states.get("numpy"):
            kind, key, position, has_gauss, gauss = states["numpy"]
            np.random.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


def torch_state(generator: torch.Generator) -> bytes:
    return generator.get_state().numpy().tobytes()


def set_torch_state(generator: torch.Generator, state: bytes) -> None:
    generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8))


def _numpy_state() -> tuple[Any, ...]:
    """NumPy's global state. `get_state` takes 100 µs, so it is called only after a change."""
    global _last_numpy
    generator = vars(np.random)["get_bit_generator"]()  # public, but missing from the type stubs
    if type(generator) is not np.random.MT19937:
        return ()
    memory = ctypes.string_at(generator.ctypes.state_address, _MT19937_BYTES)
    last_memory, state = _last_numpy
    if memory != last_memory or state[3]:  # using a spare Gaussian leaves that memory as it is
        legacy: Any = np.random.get_state()
        state = (legacy[0], legacy[1].tobytes(), *legacy[2:])
        _last_numpy = memory, state
    return state
