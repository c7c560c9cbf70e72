"""What decides a worker's next draws: its global RNGs, its seed, and its dataset's own RNGs."""

import pickle
import random
from collections.abc import Sequence
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from prefetch.resume import dataset_rngs
from prefetch.source.generators import (
    Generators,
    PythonMemory,
    RngStates,
    numpy_state,
    python_memory,
    python_state,
    set_numpy_state,
    torch_state,
)

# One for each worker. None if it is still as the DataLoader has seeded it.
WorkerStates = Sequence[RngStates | None]


class WorkerState:
    """Gets and sets the state of the worker that it is made in, with up to `most_rngs` own RNGs."""

    def __init__(self, most_rngs: int | None = None) -> None:
        self._worker = cast(Any, get_worker_info())
        self._paths = dataset_rngs.find(self._worker.dataset)[:most_rngs]

    def dumps(self) -> bytes:
        """A pickle of the states. It is quick enough for each batch."""
        states = {
            "torch": torch_state(torch.default_generator),
            "numpy": numpy_state(),
            "python": _Loaded(python_state, python_memory()),
            "seed": self._worker.seed,
        }
        own = dataset_rngs.read(self._worker.dataset, self._paths)
        return pickle.dumps(states | {"dataset": {path: _quick(rng) for path, rng in own.items()}})

    def set(self, states: RngStates) -> None:
        Generators().set(states)
        object.__setattr__(self._worker, "seed", states.get("seed", self._worker.seed))  # frozen
        dataset_rngs.restore(self._worker.dataset, states.get("dataset", {}))


class _Loaded:
    """Unpickles as `function(*arguments)`, so that the call is made only at a save."""

    def __init__(self, function: Any, *arguments: Any) -> None:
        self._call = function, arguments

    def __reduce__(self) -> tuple[Any, ...]:
        return self._call


def _quick(rng: Any) -> Any:
    """A stand-in that pickles faster than the RNG, and unpickles as a copy of it."""
    if type(rng) is random.Random:
        return _Loaded(_python_rng, python_memory(rng))
    if type(rng) is np.random.Generator:
        return _Loaded(_generator, type(rng.bit_generator), rng.bit_generator.state)
    if type(rng) is np.random.RandomState and (state := numpy_state(rng)):
        return _Loaded(_numpy_rng, state)
    return rng


def _python_rng(memory: PythonMemory) -> random.Random:
    (rng := random.Random(0)).setstate(python_state(memory))
    return rng


def _numpy_rng(state: tuple[Any, ...]) -> np.random.RandomState:
    set_numpy_state(rng := np.random.RandomState(0), state)
    return rng


def _generator(kind: type[np.random.BitGenerator], state: Any) -> np.random.Generator:
    (bits := kind(0)).state = state
    return np.random.Generator(bits)
