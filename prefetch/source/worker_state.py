"""What decides a worker's next draws: its global RNGs, its seed, and its dataset's own RNGs."""

import pickle
from collections.abc import Sequence
from itertools import islice
from typing import Any, cast

import torch
from torch.utils.data import get_worker_info

from prefetch.resume import dataset_rngs
from prefetch.source.generators import (
    Generators,
    RngStates,
    numpy_state,
    python_memory,
    python_state,
    torch_state,
)

# One for each worker. None if it is still as the DataLoader has seeded it.
WorkerStates = Sequence[RngStates | None]


class WorkerState:
    """Gets and sets the state of the worker that it is made in, with up to `most_rngs` own RNGs."""

    def __init__(self, most_rngs: int | None = None) -> None:
        self._worker = cast(Any, get_worker_info())
        self._paths = list(islice(dataset_rngs.find(self._worker.dataset), most_rngs))

    def dumps(self) -> bytes:
        own = dataset_rngs.read(self._worker.dataset, self._paths)
        states = {"torch": torch_state(torch.default_generator), "numpy": numpy_state()}
        return pickle.dumps(
            states | {"python memory": python_memory(), "seed": self._worker.seed, "dataset": own}
        )

    def set(self, states: RngStates) -> None:
        Generators().set(states)
        object.__setattr__(self._worker, "seed", states.get("seed", self._worker.seed))  # frozen
        dataset_rngs.restore(self._worker.dataset, states.get("dataset", {}))


def loads(data: bytes) -> RngStates:
    """The result of `WorkerState.dumps`, in the form that checkpoints have."""
    states: RngStates = pickle.loads(data)
    if "python memory" in states:
        states["python"] = python_state(states.pop("python memory"))
    return states
