"""A proxy for a private DataLoader's sampler, which records its indices and can replay them."""

import copy
import marshal
import sys
import threading
import zlib
from collections import deque
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import is_dataclass
from itertools import chain, islice
from typing import Any, NamedTuple

import numpy as np
import torch

from prefetch.source import traits

NEVER = sys.maxsize


class Filler:
    """An entry for which a worker loads nothing. It passes the turn to the next worker."""


class SamplerProgress(NamedTuple):
    """How far a sampler has been read. An entry is the indices of one batch."""

    entries: int = 0
    digest: int | None = None  # None: not recorded
    is_exhausted: bool = False
    has_postponed: bool = False


class SamplerLog:
    """Counts and hashes one epoch's entries. The thread that reads writes it, under `lock`.

    Torch's RandomSampler ends with one more draw, which it throws away. Reading ahead would make
    it too early. So the loop's thread calls `make_last_draw` once it has got `last_draw_due`
    batches, which is when the plain loader makes it.
    """

    def __init__(self) -> None:
        self.lock = threading.Lock()
        self.entries = self.digest = 0
        self.is_exhausted = False
        self.last_draw_due = NEVER
        self._indices: Iterator[Any] = iter(())

    def postpone(self, indices: Iterator[Any], due: int) -> None:
        self._indices, self.last_draw_due = indices, due

    def make_last_draw(self) -> None:
        indices, self._indices, self.last_draw_due = self._indices, iter(()), NEVER
        next(indices, None)

    def summary(self) -> SamplerProgress:
        return SamplerProgress(
            self.entries, self.digest, self.is_exhausted, self.last_draw_due != NEVER
        )


class RecordingIterator:
    """Iterates over the sampler for one epoch, and records each entry in `log`."""

    def __init__(self) -> None:
        self.log = SamplerLog()
        self._entries: Iterator[Any] = iter(())
        self._ahead: deque[Any] = deque()  # recorded already
        self.last: Any = None

    def start(self, sampler: Any, lead: int) -> Iterator[Any]:
        """Call `iter()` on the sampler, which the DataLoader reads `lead` entries ahead."""
        self._entries = iter(_with_last_draw_postponed(sampler, self.log, lead))
        return self

    def __iter__(self) -> Iterator[Any]:
        return self

    def __next__(self) -> Any:
        self.last = self._ahead.popleft() if self._ahead else self._draw()
        return self.last

    def repeat(self) -> None:
        """Yield the last entry once more."""
        self._ahead.appendleft(self.last)

    def _draw(self) -> Any:
        log = self.log
        with log.lock:
            try:
                entry = next(self._entries)
            except StopIteration:
                log.is_exhausted = True
                raise
            except Exception:
                log.entries += 1  # the loop gets it in place of a batch
                raise
            try:  # version 2 is the same in every process, whatever the objects' identities
                data = marshal.dumps(entry if type(entry) is list else _as_plain(entry), 2)
            except ValueError:
                data = marshal.dumps(_as_plain(entry), 2)
            log.entries += 1
            log.digest = zlib.crc32(data, log.digest)
        return entry


class EmptyIterator(RecordingIterator):
    """Yields no indices, for an epoch that only starts the workers."""

    def start(self, sampler: Any, lead: int) -> Iterator[Any]:
        return iter(())


class ReplayingIterator(RecordingIterator):
    """Replays the sampler as far as `saved`, calls `then`, and omits the first `skip` entries.

    The replay happens at the first `next()`, so that the sampler draws at the moments that it did.
    It yields `fillers` first. Without `is_read`, the DataLoader gets an empty epoch.
    """

    def __init__(
        self,
        saved: SamplerProgress,
        skip: int,
        fillers: int,
        then: Callable[[], None],
        is_read: bool,
    ) -> None:
        super().__init__()
        self._ahead.extend([Filler] * fillers)
        self._is_read = is_read
        self.has_caught_up = False
        self.matches = True
        self._saved, self._skip, self._then = saved, skip, then

    def __next__(self) -> Any:
        if not self.has_caught_up:
            self.catch_up()
        if not self._is_read:
            raise StopIteration
        return super().__next__()

    def has_more(self) -> bool:
        return any(True for _ in self._entries)

    def catch_up(self) -> None:
        self.has_caught_up = True
        saved, log = self._saved, self.log
        for number in range(saved.entries + saved.is_exhausted):
            try:
                entry = self._draw()
            except StopIteration:
                break
            except Exception:
                if number >= self._skip:
                    raise
            else:
                if number >= self._skip:
                    self._ahead.append(copy.copy(entry))  # a sampler may refill one list
        is_recorded = saved.digest is not None
        self.matches = not is_recorded or (log.entries, log.digest) == saved[:2]
        if is_recorded and not saved.has_postponed:
            log.make_last_draw()
        self._then()
        del self._then  # It refers to the loader, which holds persistent workers and so this.


class SamplerProxy:
    """The private copy's sampler. Set `next_iterator` before each `iter(loader)`."""

    def __init__(self, sampler: Any, lead: int) -> None:
        self.next_iterator: RecordingIterator = EmptyIterator()
        self._sampler, self._lead = sampler, lead

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        return self.next_iterator.start(self._sampler, self._lead)


class _LastDrawPostponed:
    """Wraps a RandomSampler, and leaves its discarded last draw to `log.make_last_draw`."""

    def __init__(self, sampler: Any, log: SamplerLog, lead: int) -> None:
        self._sampler, self._log, self._lead = sampler, log, lead

    def __len__(self) -> int:
        return len(self._sampler)

    def __iter__(self) -> Iterator[Any]:
        indices = iter(self._sampler)
        return chain(islice(indices, len(self)), self._postpone(indices))

    def _postpone(self, indices: Iterator[Any]) -> Iterator[Any]:
        self._log.postpone(indices, due=self._log.entries + 1 - self._lead)
        yield from ()


def _with_last_draw_postponed(sampler: Any, log: SamplerLog, lead: int) -> Any:
    if not traits.is_known_sampler(sampler):
        return sampler
    if traits.ends_with_a_draw(sampler):
        return _LastDrawPostponed(sampler, log, lead)
    for name in ("sampler", "batch_sampler"):
        inner = getattr(sampler, name, None)
        if inner is not None and (new := _with_last_draw_postponed(inner, log, lead)) is not inner:
            sampler = copy.copy(sampler)
            setattr(sampler, name, new)
    return sampler


def _as_plain(value: Any, depth: int = 4) -> Any:
    """The entry as lists and scalars, which can be hashed. Anything else becomes None."""
    if type(value) in (int, float, str, bytes) or value is None:
        return value
    with suppress(Exception):
        if depth and isinstance(value, torch.Tensor | np.ndarray | np.generic):
            return _as_plain(value.tolist(), depth - 1)
    if isinstance(value, slice | range):
        value = value.start, value.stop, value.step
    elif isinstance(value, dict):
        value = list(value.values())
    elif is_dataclass(value):
        value = list(getattr(value, "__dict__", {}).values())
    if depth and isinstance(value, list | tuple):
        return [_as_plain(part, depth - 1) for part in value]
    return None
