"""Puts another sample in the place of one whose file cannot be read or decoded."""

import errno
import io
import os
import sys
import traceback
from collections import deque
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import chain, islice
from typing import TYPE_CHECKING, Any

import numpy as np
from torch import Tensor
from torch.utils import data

from prefetch.source.traits import is_in_memory
from prefetch.vision.cache.origin import FilePath
from prefetch.vision.context import current

if TYPE_CHECKING:
    from prefetch.vision.session import Session


Function = Callable[..., Any]

_NOT_THE_FILES_FAULT = errno.EMFILE, errno.ENFILE, errno.ENOMEM
_MAX_TRIES = 100  # beyond the allowance, as many samples may need one and the same file


class Unreadable:
    """The files that have failed in one process, and what the readers tell of the current sample.

    Attributes:
        last_opened: The path that bytes in memory most likely come from.
        earlier_indices: The latest that have loaded.
    """

    def __init__(self) -> None:
        self.earlier_indices: deque[Any] = deque(maxlen=8)
        self._skipped: set[str] = set()
        self.begin_sample()

    def begin_sample(self) -> None:
        self.last_opened: Any = None
        self._raised: list[tuple[BaseException, str]] = []
        self._gave_none: str | None = None

    def note_error(self, error: BaseException, name: str) -> None:
        """Note that a reader has raised `error` for a file. `name` is empty for bytes in memory."""
        is_shortage = isinstance(error, OSError) and error.errno in _NOT_THE_FILES_FAULT
        if not is_shortage and not isinstance(error, MemoryError):
            self._raised.append((error, name))

    def note_none(self, name: str) -> None:
        """Note that OpenCV has returned None for a file, which makes a later line fail."""
        self._gave_none = name

    def name_of_bytes(self, size: int | None) -> str:
        with suppress(OSError, TypeError):
            if os.path.getsize(self.last_opened) == size:
                return os.fsdecode(self.last_opened)
        return ""

    def blame(self, error: Exception) -> str | None:
        """The name of the file that `error` is due to. None if it has another cause."""
        for raised, its_file in reversed(self._raised):
            if raised is error:
                return its_file
        if (name := self._gave_none) is None:
            return None
        text, opencv_error = str(error), sys.modules["cv2"].error
        line = traceback.extract_tb(error.__traceback__)[-1].line or ""
        is_about_none = (
            (isinstance(error, TypeError | AttributeError | ValueError) and "NoneType" in text)
            or (isinstance(error, opencv_error) and "empty()" in text)
            or (isinstance(error, TypeError) and "must be numpy array" in text)  # Albumentations
            or (isinstance(error, AssertionError) and "is not None" in line)
            or (name and name in text)
        )
        return name if is_about_none else None

    def skip(self, name: str, error: Exception, session: "Session") -> bool:
        """Count a file against the allowance that all workers share. False if that is used up."""
        if name not in self._skipped:
            count = max(len(self._skipped) + 1, _count_up_to(name, session.unreadable_list))
            if count > session.skip_unreadable:
                return False
            self._skipped.add(name)
        session.report.unreadable[name] = f"{type(error).__name__}: {error}".strip()
        return True


def blame_file(error: BaseException, file: object, *, is_unreadable: bool = True) -> None:
    """Say which file, or path, an error is about. Its type and arguments stay the reader's own."""
    path = file if isinstance(file, FilePath) else getattr(file, "name", None)
    name = os.fsdecode(path) if isinstance(path, FilePath) else ""
    if is_unreadable and current().skip_unreadable:
        unreadable = current().files.unreadable
        if type(file) is io.BytesIO and not file.closed:
            unreadable.note_error(error, unreadable.name_of_bytes(len(file.getvalue())))
        else:
            unreadable.note_error(error, name)
    note = f"While reading {name}"
    if name and name not in str(error) and note not in getattr(error, "__notes__", ()):
        error.add_note(note)


def spare_indices(loader: Any, allowance: int) -> Sequence[Any]:
    """Some indices that the loader's sampler may yield, as far as that is known without a draw."""
    batches, sampler = getattr(loader, "batch_sampler", None), getattr(loader, "sampler", None)
    if not allowance:
        return ()
    if type(batches) is data.BatchSampler:
        sampler = batches.sampler
    elif batches is not None:
        sampler = chain.from_iterable(batches) if is_in_memory(batches) else ()
        return list(islice(sampler, allowance + _MAX_TRIES))
    return list(islice(_indices_of(sampler), allowance + _MAX_TRIES))


def _indices_of(sampler: Any) -> Iterable[Any]:
    kind = type(sampler)
    if kind in (data.SequentialSampler, data.RandomSampler):
        return range(len(sampler.data_source))
    if kind is data.DistributedSampler:
        length = len(sampler.dataset)
        return (
            range(length) if sampler.shuffle else range(sampler.rank, length, sampler.num_replicas)
        )
    if kind is data.WeightedRandomSampler:
        return map(int, sampler.weights.nonzero().numpy().flat)
    if kind is data.SubsetRandomSampler:
        return sampler.indices
    return sampler if is_in_memory(sampler) or kind in (np.ndarray, Tensor) else ()


def _count_up_to(name: str, path: str) -> int:
    """Append `name` to the list that all workers share, and give its place among the distinct."""
    entry = os.fsencode(name)
    try:
        with open(os.open(path, os.O_RDWR | os.O_CREAT | os.O_APPEND, 0o600), "r+b", 0) as file:
            if entry not in file.readall().split(b"\0"):
                file.write(entry + b"\0")
            file.seek(0)
            return list(dict.fromkeys(file.readall().split(b"\0"))).index(entry) + 1
    except (OSError, ValueError):  # With a full disk, each worker keeps to the limit by itself.
        return 0


class SubstitutingDataset:
    """Wraps a map-style dataset for one batch, and loads another sample for an unreadable one."""

    def __init__(self, dataset: Any, state: Unreadable, session: "Session") -> None:
        self._dataset, self._state, self._session = dataset, state, session
        self._failed: set[int] = set()  # positions in the batch

    def __getitem__(self, index: Any) -> Any:
        return self._load([index], 0, lambda each: self._dataset[each])[1]

    def __getitems__(self, indices: Any) -> Any:
        listed = list(indices)
        positions = range(len(listed))
        if not (load := getattr(self._dataset, "__getitems__", None)):
            return [self._load(listed, p, lambda each: self._dataset[each])[1] for p in positions]
        chosen, given = listed, iter(listed) if isinstance(indices, Iterator) else indices
        # A later try can fail too, if a sample also reads files at random, as a mosaic does.
        for _ in range(_MAX_TRIES):
            self._state.begin_sample()
            try:
                samples = load(given)
            except Exception as error:
                if (name := self._state.blame(error)) is None:
                    raise
                if name:
                    self._skip(name, error)
            else:
                self._state.earlier_indices.extend(chosen)
                return samples
            # Only loading them one by one tells which samples fail.
            chosen = given = [self._load(listed, p, lambda i: load([i]))[0] for p in positions]
        return load(given)

    def _load(self, indices: list[Any], position: int, load: Function) -> tuple[Any, Any]:
        """The first of the candidates for a place in the batch that loads, and its sample."""
        state = self._state
        for place, candidate in self._candidates(indices, position):
            state.begin_sample()
            try:
                sample = load(candidate)
            except Exception as error:
                if (name := state.blame(error)) is None:
                    raise
                self._skip(name or f"the image of sample {candidate}", failure := error)
                self._failed.add(place)
            else:
                state.earlier_indices.append(candidate)
                return candidate, sample
        failure.add_note("skip_unreadable found no readable sample to take this one's place.")
        raise failure

    def _skip(self, name: str, error: Exception) -> None:
        if not self._state.skip(name, error, self._session):
            error.add_note(
                f"{name} is unreadable, and skip_unreadable={self._session.skip_unreadable} is "
                "used up. Repair or remove the files, or allow more."
            )
            raise error

    def _candidates(self, indices: list[Any], position: int) -> Iterator[tuple[int, Any]]:
        """Yield the indices to try, each after its position in the batch, or -1.

        All are the sampler's, as it may keep to a training split.
        """
        yield position, indices[position]
        others = *range(position + 1, len(indices)), *range(position)
        yield from ((other, indices[other]) for other in others if other not in self._failed)
        yield from ((-1, earlier) for earlier in tuple(self._state.earlier_indices))
        yield from ((-1, spare) for spare in self._session.spare_indices)
