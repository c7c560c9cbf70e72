"""The workers' states after each batch, which a resumed run needs for its random augmentation."""

import math
import pickle
from collections.abc import Callable
from functools import partial
from itertools import chain, cycle, repeat
from typing import Any, ClassVar

import numpy as np
import torch
from torch.utils.data import DataLoader

from prefetch import dataloader_private, torch_private
from prefetch.resume.dataset_rngs import DatasetRngs
from prefetch.source import handover
from prefetch.source.generators import RngStates
from prefetch.source.sampling import Filler
from prefetch.source.worker_state import WorkerStates, loads, quick, this_worker

# A slot has room for the global RNGs, the dataset's own, and some that it may yet make.
_GLOBALS_BYTES, _SPARE_BYTES = 12 << 10, 64 << 10
_SERIAL, _TAG, _DATA = range(3)  # the words of a slot. The serial is 0 until it is first written
_TASK_BITS = 40  # a tag is an epoch's number, and below it a count of tasks in that epoch


class WorkerRngs:
    """The `worker_init_fn` that has each worker note its RNGs after each task, in shared memory.

    Workers run ahead of the loop, so each has a ring of slots. The parent looks there only to save,
    so a batch costs it nothing.
    """

    def __init__(self, loader: DataLoader[Any]) -> None:
        self._user_init_fn = loader.worker_init_fn
        self._epoch = 0
        self._saved: WorkerStates = [None] * loader.num_workers
        # Its tasks ahead, the last one yielded, two before that, and a spare.
        slots = (loader.prefetch_factor or 0) + 4
        rngs, flags = DatasetRngs(loader).get()
        own = flags, [(path, quick(rng)) for path, rng in rngs.items()]
        room = _GLOBALS_BYTES + len(pickle.dumps(own)) + _SPARE_BYTES
        shape = loader.num_workers, slots, room // 8
        self._table = torch_private.shared_bytes(8 * math.prod(shape)).view(torch.int64).view(shape)
        self._table.numpy()[:, :, _SERIAL] = 0

    def __call__(self, worker: int) -> None:
        try:
            if self._user_init_fn is not None:
                self._user_init_fn(worker)
        finally:  # A persistent worker outlives that function's error.
            recorder = _Recorder.current = _Recorder(self._table.numpy()[worker])
            handover.at_next_move(dataloader_private.wrap_workers_fetch(recorder.fetch))
            recorder.begin_epoch(self._epoch, self._saved[worker])

    def begin_epoch(self, running: Any, saved: WorkerStates) -> None:
        """Call before each `iter()`. Those of the iterator `running`, or new ones, get `saved`."""
        self._epoch += 1
        self._saved = [one for _, one in zip(self._saved, chain(saved, repeat(None)), strict=False)]
        calls = [partial(_begin_epoch, self._epoch, states) for states in self._saved]
        dataloader_private.call_in_workers(running, calls)

    def by_batch(self, skipped: int) -> Callable[[int], WorkerStates]:
        """A getter of the states after a recent batch of this epoch, by its number.

        Batches go to the workers in turn. The first `skipped` ones were loaded before a resume.
        """
        start, saved = self._epoch << _TASK_BITS, self._saved

        def states_after(batches: int) -> WorkerStates:
            counts = tasks_by_worker(skipped, batches, len(saved))
            return [
                self._noted(worker, start + count) if count or not states else states
                for worker, (count, states) in enumerate(zip(counts, saved, strict=True))
            ]

        return states_after

    def latest(self) -> WorkerStates:
        end = ((self._epoch + 1) << _TASK_BITS) - 1
        return [self._noted(worker, end) for worker in range(len(self._table))]

    def unshare(self) -> None:
        """Keep the states, and give up the shared memory and its descriptor."""
        self._table = torch.from_numpy(self._table.numpy().copy())

    def _noted(self, worker: int, tag: int) -> RngStates | None:
        """The last states that a worker has noted up to this tag."""
        slots = self._table.numpy()[worker]
        serials = slots[:, _SERIAL].copy()
        serials[slots[:, _TAG] > tag] = 0
        return loads(slots[serials.argmax(), _DATA:].tobytes()) if serials.any() else None


def tasks_by_worker(start: int, stop: int, workers: int) -> list[int]:
    """How many of an epoch's batches from `start` to `stop` each worker loads."""
    return [len(range(start + (one - start) % workers, stop, workers)) for one in range(workers)]


def _begin_epoch(epoch: int, states: RngStates | None) -> None:
    _Recorder.current.begin_epoch(epoch, states)


class _Recorder:
    """One worker's side of `WorkerRngs`."""

    current: ClassVar["_Recorder"]

    def __init__(self, ring: np.ndarray[Any, Any]) -> None:
        self._worker = this_worker()
        self._slots = cycle([(slot.data, slot[_DATA:].data.cast("B")) for slot in ring])
        self._room = ring[0, _DATA:].nbytes
        self._tag = self._serial = self._replays = 0
        self._has_loaded = False
        self._saved: RngStates = {}

    def begin_epoch(self, epoch: int, states: RngStates | None) -> None:
        """Take on `states`. If they name a number of `replays`, do so after that many tasks."""
        self._saved = states or {}
        self._tag, self._replays = epoch << _TASK_BITS, self._saved.get("replays", 0)
        self._worker.set(self._saved)
        self._note()

    def fetch(self, load: Callable[[Any], Any], indices: Any) -> Any:
        if indices is Filler:
            return None
        rngs = self._worker.dataset_rngs
        try:
            return rngs.fetch(load, indices) if rngs.is_behind else load(indices)
        finally:
            if not self._has_loaded:
                self._has_loaded = True
                self._worker.search_anew()
            if self._replays:
                self._replays -= 1
                self._worker.set(self._saved)
            else:
                self._tag += 1
                self._note()

    def _note(self) -> None:
        self._serial += 1
        (words, room), data = next(self._slots), self._worker.dumps(self._room)
        words[_SERIAL] = 0
        room[: len(data)] = data
        words[_TAG], words[_SERIAL] = self._tag, self._serial
