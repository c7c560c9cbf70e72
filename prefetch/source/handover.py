"""Reaches persistent workers that are running, and moves them from one DataLoader to another.

They then load as if that one had started them. All else stays as it is in them: their RNGs, and
their dataset with whatever it has counted or cached.
"""

import io
import pickle
import tempfile
import time
from collections.abc import Callable
from contextlib import suppress
from functools import partial
from multiprocessing.reduction import ForkingPickler
from pathlib import Path
from typing import Any

from torch.utils.data import DataLoader

from prefetch import dataloader_private
from prefetch.source import traits
from prefetch.source.generators import RngStates
from prefetch.source.worker_state import WorkerStates, loads, this_worker

_undo: list[Callable[[], object]] = []  # in a worker


def at_next_move(undo: Callable[[], object]) -> None:
    """Have this worker undo what a `worker_init_fn` of ours has done, should it be moved."""
    _undo.append(undo)


def match(private: DataLoader[Any], running: Any) -> None:
    """Give a private copy the settings with which these workers have started."""
    settings = dataloader_private.settings_of(running)
    settings["collate_fn"] = traits.users_collate(settings["collate_fn"])
    vars(private).update(settings, worker_init_fn=None)  # which they have run


def move(running: Any, loader: DataLoader[Any], *, is_private: bool, previous: object) -> None:
    """Make the next `iter(loader)` reuse these workers. Nothing may be reading from them.

    `previous` is kept until then, as the batches that they still owe may lie in its buffers.
    """
    users = traits.users_collate(dataloader_private.settings_of(running)["collate_fn"])
    setup = (loader.worker_init_fn, loader.collate_fn) if is_private else (None, users)
    workers = dataloader_private.running_workers(running)
    # One pickle for each, as it holds descriptors that can be taken only once.
    calls = [partial(_set_up, _dumps(setup, users)) for _ in workers]
    dataloader_private.call_in_workers(running, calls)
    dataloader_private.move_iterator(running, loader, setup[1], previous)


def ask(running: Any) -> WorkerStates:
    """The states of its workers after their tasks. Empty if it has none, or one has ended."""
    workers = dataloader_private.running_workers(running)
    # By files, as the workers' own queue belongs to whoever reads the batches.
    with tempfile.TemporaryDirectory(prefix="prefetch-") as folder:
        answers = [Path(folder, str(number)) for number in range(len(workers))]
        dataloader_private.call_in_workers(running, [partial(_answer, path) for path in answers])
        while not all(path.exists() for path in answers):
            if not dataloader_private.running_workers(running):
                return []
            time.sleep(0.001)
        return [loads(path.read_bytes()) for path in answers]


def give(running: Any, states: WorkerStates) -> None:
    """Have its workers take on these states, after their tasks."""
    dataloader_private.call_in_workers(running, [partial(_take_on, one or {}) for one in states])


def _dumps(setup: object, users_collate: object) -> bytes:
    """A pickle without the user's `collate_fn`, which may have none, and which a worker has."""

    class Pickler(ForkingPickler):
        def persistent_id(self, value: Any) -> str | None:
            return "collate_fn" if value is users_collate else None

    Pickler(file := io.BytesIO()).dump(setup)
    return file.getvalue()


def _set_up(data: bytes) -> None:
    while _undo:
        _undo.pop()()
    init_fn, collate_fn = _Unpickler(io.BytesIO(data)).load()
    at_next_move(dataloader_private.replace_workers_collate(collate_fn))
    if init_fn is not None:
        init_fn(this_worker().info.id)


class _Unpickler(pickle.Unpickler):
    def persistent_load(self, name: Any) -> Any:
        return this_worker().collate_fn


def _take_on(states: RngStates) -> None:
    this_worker().set(states)


def _answer(path: Path) -> None:
    with suppress(FileNotFoundError):  # The wait was interrupted.
        (draft := path.with_suffix(".part")).write_bytes(this_worker().dumps())
        draft.rename(path)
