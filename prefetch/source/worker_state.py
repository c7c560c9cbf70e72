"""What decides a worker's next draws: its global RNGs, its seed, and its dataset's own RNGs."""

import pickle
import random
import sys
from collections.abc import Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from prefetch import torch_private
from prefetch.resume.dataset_rngs import DatasetRngs
from prefetch.source import traits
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
from prefetch.torch_private import Call

# One for each worker. None if it is still as the DataLoader has seeded it.
WorkerStates = Sequence[RngStates | None]


class WorkerState:
    """Gets and sets the state of the worker that it is made in."""

    def __init__(self) -> None:
        self.info = cast(Any, get_worker_info())
        self.dataset = self.info.dataset
        self.collate_fn = traits.users_collate(torch_private.workers_collate())
        self.dataset_rngs = DatasetRngs(self)

    def dumps(self, room: int = sys.maxsize) -> bytes:
        """A pickle of the states, of at most `room` bytes. It is quick enough for each batch."""
        own = self.dataset_rngs.get(is_quick=True)
        states = {
            "torch": torch_state(torch.default_generator),
            "numpy": numpy_state(),
            "python": Call(python_state, python_memory()),
            "seed": self.info.seed,
            "dataset": {path: quick(rng) for path, rng in own.items()},
            "is_partial": self.dataset_rngs.are_too_many,
        }
        if len(data := pickle.dumps(states)) <= room:
            return data
        return pickle.dumps(states | {"dataset": {}, "is_partial": True})

    def set(self, states: RngStates) -> None:
        object.__setattr__(self.info, "seed", states.get("seed", self.info.seed))  # it is frozen
        self.dataset_rngs.set(states.get("dataset", {}))
        self.dataset_rngs.is_mid_epoch = states.get("is_mid_epoch", False)
        Generators().set(states)  # last, as looking for an RNG may make one, with a drawn seed


this_worker = cache(WorkerState)  # A worker has no children that could inherit it.


def quick(rng: Any) -> Any:
    """A stand-in that pickles faster than the RNG, and unpickles as a copy of it."""
    if type(rng) is random.Random:
        return Call(_python_rng, python_memory(rng))
    if type(rng) is np.random.Generator:
        return Call(_generator, type(rng.bit_generator), rng.bit_generator.state)
    if type(rng) is np.random.RandomState and (state := numpy_state(rng)):
        return Call(_numpy_rng, state)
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
