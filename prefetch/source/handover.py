"""Carries the random state of a DataLoader's running workers over to a wrapper's new ones."""

import multiprocessing
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from prefetch import torch_private
from prefetch.source.generators import RngStates
from prefetch.source.worker_state import WorkerState, WorkerStates


def ask(iterator: Any) -> WorkerStates:
    """The states of its workers after their tasks. Empty if it has none, or one has ended."""
    workers = torch_private.worker_processes(iterator)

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
            time.sleep(0.001)
        return [pickle.loads(path.read_bytes()) for path in answers]


def start_idle(loader: DataLoader[Any]) -> None:
    """Have a private loader's first epoch only start its workers, and read no stream."""
    loader.worker_init_fn = partial(_init_idle, loader.worker_init_fn)


def give(iterator: Any, states: WorkerStates) -> None:
    """Have its workers take on these states, after their tasks."""
    torch_private.call_in_workers(iterator, [partial(_take_on, one) for one in states])


def _answer(path: Path) -> None:
    with suppress(FileNotFoundError):  # The wait was interrupted.
        (draft := path.with_suffix(".part")).write_bytes(WorkerState().dumps())
        draft.rename(path)


def _init_idle(init_fn: Callable[[int], None] | None, worker: int) -> None:
    if init_fn is not None:
        init_fn(worker)
    torch_private.idle_in_first_epoch()


def _take_on(states: RngStates | None) -> None:
    if states is not None:
        WorkerState().set(states)
