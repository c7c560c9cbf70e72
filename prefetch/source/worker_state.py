"""What decides a worker's next draws: its global RNGs, its seed, and its dataset's own RNGs."""

import io
import pickle
import random
import sys
from collections.abc import Callable, Sequence
from functools import cache
from typing import Any, cast

import numpy as np
import torch
from torch.utils.data import get_worker_info

from prefetch import dataloader_private
from prefetch.dataloader_private import Call
from prefetch.resume.dataset_rngs import FLAGS
from prefetch.resume.restoring import RestoredRngs
from prefetch.source import traits
from prefetch.source.generators import (
    NUMPY_RNG,
    PYTHON_CORE,
    PYTHON_RNG,
    Generators,
    PythonMemory,
    RngStates,
    fields_of,
    numpy_state,
    numpy_state_from,
    numpy_twister,
    python_memory,
    python_state,
    set_numpy_state,
    set_python_memory,
    torch_fields,
    torch_state,
    torch_state_from,
)

# One for each worker. None if it is still as the DataLoader has seeded it.
WorkerStates = Sequence[RngStates | None]

_PYTHONS = vars(PYTHON_RNG)


class WorkerState:
    """Gets and sets the state of the worker that it is made in."""

    def __init__(self) -> None:
        self.info = cast(Any, get_worker_info())
        self.dataset = self.info.dataset
        self.collate_fn = traits.users_collate(dataloader_private.workers_collate())
        self.dataset_rngs = RestoredRngs(self)
        self._torch = torch_fields(torch.default_generator)
        self._views: list[Any] = [b"", self._torch or b"", fields_of(PYTHON_RNG, PYTHON_CORE), b""]
        self._numpy_fields = fields_of(NUMPY_RNG, np.random.RandomState)
        self._pickled_for: object = None  # None: the next call pickles anew
        self._has_changed: Callable[[], bool] = lambda: True

    def dumps(self, room: int = sys.maxsize) -> bytes:
        """The states for `loads`, in at most `room` bytes.

        After a batch, any code is slow that the batch has not run. So the global RNGs' memory is
        only copied, and the rest is pickled when it has changed.
        """
        key = self._numpy_fields.tobytes(), _PYTHONS["gauss_next"], self.info.seed
        if key != self._pickled_for or self._has_changed():
            self._pickle_the_rest(room, key)
        return b"".join(self._views)

    def _pickle_the_rest(self, room: int, key: object) -> None:
        rngs = self.dataset_rngs
        own, flags = rngs.get(is_quick=True)
        views = self._views
        views[3] = twister = numpy_twister(NUMPY_RNG)
        may_last = self._torch and twister and not (own or rngs.is_behind)
        self._pickled_for, self._has_changed = key if may_last else None, rngs.watch.has_changed
        sizes = [memoryview(view).nbytes for view in views[1:]]
        torchs = None if self._torch else torch_state(torch.default_generator)
        numpys = numpy_state()[3:] if twister else numpy_state()
        shared = sizes, torchs, _PYTHONS["gauss_next"], numpys, self.info.seed
        saved = {path: quick(rng) for path, rng in own.items()} | {FLAGS: flags}
        views[0] = pickle.dumps((*shared, saved, rngs.are_too_many))
        if len(views[0]) + sum(sizes) > room:
            views[0] = pickle.dumps((*shared, {}, True))

    def search_anew(self) -> None:
        self._pickled_for = None
        self.dataset_rngs.search_anew()

    def set(self, states: RngStates) -> None:
        self._pickled_for = None
        object.__setattr__(self.info, "seed", states.get("seed", self.info.seed))  # it is frozen
        self.dataset_rngs.set(states.get("dataset", {}))
        if "is_strict" in states:  # which only a loaded state has
            self.dataset_rngs.is_strict = states["is_strict"]
            self.dataset_rngs.check_next_batch()
        Generators().set(states)  # last, as looking for an RNG may make one, with a drawn seed


this_worker = cache(WorkerState)  # A worker has no children that could inherit it.


def loads(data: bytes) -> RngStates:
    """The states that `WorkerState.dumps` has noted. Their names are part of the saved format."""
    file = io.BytesIO(data)
    sizes, torchs_state, gauss, numpys_rest, seed, own, is_partial = pickle.load(file)
    torchs, pythons, twister = map(file.read, sizes)
    return {
        "torch": torchs_state or torch_state_from(torchs),
        "python": python_state((pythons, gauss)),
        "numpy": numpy_state_from(twister, numpys_rest) if twister else numpys_rest,
        "seed": seed,
        "dataset": own,
        "is_partial": is_partial,
    }


def quick(rng: Any) -> Any:
    """A stand-in that pickles faster than the RNG, and unpickles as a copy of it."""
    if type(rng) is random.Random:
        return Call(_python_rng, python_memory(rng))
    if type(rng) is np.random.Generator:
        return Call(_generator, type(rng.bit_generator), rng.bit_generator.state)
    if type(rng) is np.random.RandomState and numpy_twister(rng):
        return Call(_numpy_rng, numpy_state(rng))
    return rng


def _python_rng(memory: PythonMemory) -> random.Random:
    set_python_memory(rng := random.Random(0), memory)
    return rng


def _numpy_rng(state: tuple[Any, ...]) -> np.random.RandomState:
    set_numpy_state(rng := np.random.RandomState(0), state)
    return rng


def _generator(kind: type[np.random.BitGenerator], state: Any) -> np.random.Generator:
    (bits := kind(0)).state = state
    return np.random.Generator(bits)
