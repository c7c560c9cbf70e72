"""The RNGs that a loader may share with the loop: the process's three, and `generator=`."""

import random
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import torch

from prefetch.engine.checkpoint.plain import rng_state, set_rng_state
from prefetch.source import traits

GLOBAL = ("torch", "python", "numpy")


class Generators:
    """Their states by name. The names and the forms of the states are part of the saved format."""

    def __init__(self, loader: Any) -> None:
        own = {f"own {index}": rng for index, rng in enumerate(traits.own_generators(loader))}
        self._torchs = own | {"torch": torch.default_generator}

    def get(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        states = {name: rng_state(generator) for name, generator in self._torchs.items()}
        states |= {"python": random.getstate(), "numpy": _numpy_state()}
        return states if names is None else {name: states[name] for name in names}

    def set(self, states: Mapping[str, Any]) -> None:
        for name, generator in self._torchs.items():
            if name in states:
                set_rng_state(generator, states[name])
        if "python" in states:
            random.setstate(states["python"])
        if states.get("numpy"):
            kind, key, position, has_gauss, gauss = states["numpy"]
            np.random.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


def _numpy_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return (state[0], state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else ()
