"""The random generators that a loader's shuffle can come from, with states that torch can save."""

import random
from collections.abc import Callable, Iterable
from typing import Any

import numpy as np
import torch

from prefetch.source import traits

GLOBAL = ("torch", "python", "numpy")


def _numpy_state() -> tuple[Any, ...]:
    state: Any = np.random.get_state()
    return (state[0], state[1].tobytes(), *state[2:]) if isinstance(state, tuple) else ()


def _set_numpy_state(state: Any) -> None:
    if state:
        kind, key, position, has_gauss, gauss = state
        np.random.set_state((kind, np.frombuffer(key, np.uint32), position, has_gauss, gauss))


def _access(generator: torch.Generator) -> tuple[Callable[[], Any], Callable[[Any], Any]]:
    return (
        lambda: generator.get_state().numpy().tobytes(),
        lambda state: generator.set_state(torch.frombuffer(bytearray(state), dtype=torch.uint8)),
    )


class Generators:
    """The process's three, and those of the loader and its samplers, by name."""

    def __init__(self, loader: Any) -> None:
        own = {f"own {index}": _access(g) for index, g in enumerate(traits.own_generators(loader))}
        self.own = list(own)
        self._access = own | {
            "torch": _access(torch.default_generator),
            "python": (random.getstate, random.setstate),
            "numpy": (_numpy_state, _set_numpy_state),
        }

    def get(self, names: Iterable[str] | None = None) -> dict[str, Any]:
        return {
            name: self._access[name][0]() for name in (self._access if names is None else names)
        }

    def set(self, states: dict[str, Any]) -> None:
        for name, state in states.items():
            self._access[name][1](state)
