"""Carries the RNG states of a DataLoader's persistent workers over to those of a new wrapper.

The plain loader would go on with the workers that it has. A wrapper starts its own, so it takes the
states from the loader's running workers, or from those of the last wrapper that was dropped.
"""

import math
import multiprocessing
import tempfile
import time
import weakref
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from prefetch import torch_private
from prefetch.forking import in_forked_child
from prefetch.source.generators import RngStates
from prefetch.source.worker_state import WorkerState, WorkerStates, loads

PATIENCE_SECONDS = 10.0  # for a dropped wrapper's workers to finish their tasks

# By the `id` of a DataLoader. None if the workers were too slow to tell.
_left: dict[int, WorkerStates | None] = {}
in_forked_child(_left.clear)
_taken: weakref.WeakSet[Any] = weakref.WeakSet()  # iterators whose workers have successors


def leave(loader: Any, iterator: Any) -> None:
    """Keep the states of the iterator's workers for the next wrapper of `loader`."""
    if (states := _ask(iterator, PATIENCE_SECONDS)) != []:
        _left[id(loader)] = states
        weakref.finalize(loader, _left.pop, id(loader), None)


def has_states(loader: Any) -> bool:
    return id(loader) in _left


def states(loader: Any) -> WorkerStates:
    """Those in which the plain loader's workers would begin their next epoch, if it had any."""
    if not has_states(loader):
        own = torch_private.persistent_iterator(loader)
        return (own not in _taken and _ask(own, math.inf)) or []
    if (left := _left[id(loader)]) is None:
        del _left[id(loader)]
        raise RuntimeError(
            "This DataLoader's last wrapper was dropped while its persistent workers were busy, so "
            "their random numbers cannot go on. Wrap it once, outside the loop over the epochs."
        )
    return left


def forget(loader: Any) -> None:
    """Note that new workers have started. Any further ones must not draw the same numbers."""
    _left.pop(id(loader), None)
    if (own := torch_private.persistent_iterator(loader)) is not None:
        _taken.add(own)


def _ask(iterator: Any, patience: float) -> WorkerStates | None:
    """The workers' states after their tasks. Empty if one has ended, None if time is up."""
    workers, deadline = torch_private.worker_processes(iterator), time.monotonic() + patience

    def are_running() -> bool:  # False for a parent's, too
        return bool(workers) and set(workers) <= set(multiprocessing.active_children())

    if not are_running():
        return []
    # By files, as the workers' own queue belongs to whoever reads the batches.
    with tempfile.TemporaryDirectory(prefix="prefetch-") as folder:
        answers = [Path(folder, str(number)) for number in range(len(workers))]
        torch_private.call_in_workers(iterator, [partial(_answer, path) for path in answers])
        while not all(path.exists() for path in answers):
            if not are_running():
                return []
            if time.monotonic() > deadline:
                return None
            time.sleep(0.001)
        return [loads(path.read_bytes()) for path in answers]


def _answer(path: Path) -> None:
    with suppress(FileNotFoundError):  # nobody waits any more
        (draft := path.with_suffix(".part")).write_bytes(WorkerState().dumps())
        draft.rename(path)


def give(iterator: Any, states: WorkerStates) -> None:
    """Have running workers take on these states, after their tasks."""
    torch_private.call_in_workers(iterator, [partial(_take_on, one) for one in states if one])


def _take_on(states: RngStates) -> None:
    WorkerState().set(states)
