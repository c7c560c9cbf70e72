"""The workers' states after each batch, which a resumed run needs for its random augmentation."""

import math
import pickle
from collections.abc import Callable
from itertools import islice
from typing import Any

import numpy as np
import torch
from torch.utils.data import DataLoader

from prefetch import torch_private
from prefetch.resume import dataset_rngs
from prefetch.source.sampling import Filler
from prefetch.source.worker_state import WorkerState, WorkerStates

# A slot has a tag, the global RNGs, and room for each of the dataset's own.
_GLOBALS_BYTES, _RNG_BYTES = 12 << 10, 6 << 10
_SPARE_RNGS = 4  # that a worker may make, beyond those that the parent's dataset has
_TASK_BITS = 40  # a tag is an epoch's number, and below it a count of tasks in that epoch


class WorkerRngs:
    """The `worker_init_fn` that has each worker note its RNGs after each task, in shared memory.

    Workers run ahead of the loop, so each has a ring of slots, and a last slot for the states that
    it must take on. The parent looks there only to save, so a batch costs it nothing.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._user_init_fn = loader.worker_init_fn
        self._epoch = 0  # the parent and each worker count for themselves
        # Its tasks ahead, the last one yielded, two before that, a spare, and the last slot.
        slots = (loader.prefetch_factor or 0) + 5
        self._most_rngs = len(dataset_rngs.find(loader.dataset)) + _SPARE_RNGS
        shape = loader.num_workers, slots, (_GLOBALS_BYTES + self._most_rngs * _RNG_BYTES) // 8
        self._table = torch_private.shared_bytes(8 * math.prod(shape)).view(torch.int64).view(shape)
        self._table.numpy()[:, :, 0] = 0

    def __call__(self, worker: int) -> None:
        if self._user_init_fn is not None:
            self._user_init_fn(worker)
        recorder = _Recorder(self._table.numpy()[worker], self._most_rngs)
        torch_private.wrap_workers_fetch(recorder.begin_epoch, recorder.fetch)

    def begin_epoch(self, saved: WorkerStates) -> None:
        """Call before each `iter()`. The workers take on the `saved` states as they begin."""
        self._epoch += 1
        for slots, states in zip(self._table.numpy(), saved, strict=False):
            if states is not None:
                own = dict(islice(states.get("dataset", {}).items(), self._most_rngs))
                data = pickle.dumps(states | {"dataset": own})
                _write(slots[-1], self._epoch << _TASK_BITS, data)

    def by_batch(self, skipped: int) -> Callable[[int], WorkerStates]:
        """A getter of the states after a recent batch of this epoch, by its number.

        Batches go to the workers in turn. `Filler`s stand for the `skipped` ones of the last round.
        """
        start, workers = self._epoch << _TASK_BITS, len(self._table)

        def states_after(batches: int) -> WorkerStates:
            tasks = max(batches - skipped + skipped % workers, 0)
            counts = (len(range(worker, tasks, workers)) for worker in range(workers))
            return self._states_at([start + count for count in counts])

        return states_after

    def latest(self) -> WorkerStates:
        return self._states_at([((self._epoch + 1) << _TASK_BITS) - 1] * len(self._table))

    def unshare(self) -> None:
        """Keep the states, and give up the shared memory and its descriptor."""
        self._table = torch.from_numpy(self._table.numpy().copy())

    def _states_at(self, tags: list[int]) -> WorkerStates:
        """For each worker, the last states that it has noted up to its tag."""
        found = []
        for slots, tag in zip(self._table.numpy(), tags, strict=True):
            noted = slots[:, 0].copy()
            noted[noted > tag] = 0
            found.append(pickle.loads(slots[noted.argmax(), 1:].tobytes()) if noted.any() else None)
        return found


class _Recorder:
    """One worker's side of `WorkerRngs`."""

    def __init__(self, slots: np.ndarray[Any, Any], most_rngs: int) -> None:
        *self._ring, self._saved = slots
        self._state = WorkerState(most_rngs)
        self._epoch = self._tag = self._written = 0

    def begin_epoch(self) -> None:
        self._epoch += 1
        self._tag = self._epoch << _TASK_BITS
        if self._saved[0] == self._tag:
            self._state.set(pickle.loads(self._saved[1:].tobytes()))

    def fetch(self, load: Callable[[Any], Any], indices: Any) -> Any:
        try:
            return None if indices is Filler else load(indices)
        finally:
            self._tag += 1
            self._written += 1
            _write(self._ring[self._written % len(self._ring)], self._tag, self._state.dumps())


def _write(slot: np.ndarray[Any, Any], tag: int, data: bytes) -> None:
    slot.data.cast("B")[8 : 8 + len(data)] = data
    slot[0] = tag
