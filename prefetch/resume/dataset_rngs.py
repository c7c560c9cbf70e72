"""Reads and restores the RNGs that a dataset or a `collate_fn` keeps itself."""

import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import partial
from typing import Any

from torch.utils.data import IterableDataset

from prefetch.resume import attributes
from prefetch.resume.attempts import Attempts, flags_beside
from prefetch.resume.attributes import Path
from prefetch.resume.rng_search import MOST_RNGS, RngSearch
from prefetch.source import traits
from prefetch.source.generators import is_rng
from prefetch.transport.message import Message

# These are in the saved format.
_ROOTS = "dataset", "collate_fn", "modules"  # at which a path starts
_FLAGS = ("dataset", "__flags__")


class DatasetRngs:
    """Gets and sets the RNGs of the `dataset` and `collate_fn` that `loader` has.

    A stream's `epoch` counts as one, as it may seed the shuffle. A dataset may also make or seed
    an RNG while it loads, and note that in a flag beside it. So the flags are saved too. They are
    only compared and never restored, as one may describe data that this process lacks.

    Attributes:
        are_too_many: Whether `get` has left some out.
    """

    def __init__(self, loader: Any) -> None:
        self._loader = loader
        self.are_too_many = False
        self._search: RngSearch | None = None
        self.forget()

    def forget(self) -> None:
        """Drop what is left of an earlier state."""
        self._awaited: dict[Path, Any] = {}  # the states of RNGs that the dataset has yet to make
        self._saved_flags: dict[Path, Any] | None = None  # until the next batch, if ours differ
        self._restored: set[Path] = set()  # the outermost attributes that have had an RNG set

    def get(self, *, is_quick: bool = False) -> dict[Path, Any]:
        """The RNGs themselves. A quick call reuses the last search, unless one may be new."""
        rngs = self._rngs(is_quick=is_quick)
        if rngs and self._can_load_twice:
            saved = self._saved_flags
            rngs[_FLAGS] = flags_beside(self._starts(), rngs) if saved is None else saved
        return rngs

    def set(self, values: Mapping[Path, Any]) -> None:
        """Set those that exist. Adding one could skip a lazy setup, as in `if self.rng is None`."""
        existing, starts = self._read(values), self._starts()
        for path, value in values.items():
            if path in existing:
                attributes.assign(starts, path, value)
                self._awaited.pop(path, None)
                self._restored.add(path[:2])
            elif path == _FLAGS:
                self._saved_flags = None if value == flags_beside(starts, values) else value
            elif self._can_load_twice:
                self._awaited[path] = value

    def make_awaited(self) -> None:
        """Load a sample to make the missing RNGs, or a loop that resets one would go unseen."""
        if self._awaited:
            attempts = self._attempts()
            for _ in range(2):  # The second time tries out what the first has taken back.
                with suppress(Exception):  # `begin_epoch` then finds that they were not made.
                    self._repeat(self._load_a_sample, attempts)
                self.set(attempts.take_back())

    def begin_epoch(self) -> list[str]:
        """Await no RNG that the loop has reset. Returns the names of those that it may have."""
        if not self._awaited:
            return []
        self._drop_those_that_the_loop_made()
        present = {path[:2] for path in self._rngs() if path not in self._awaited}
        reset = self._restored - present
        self._awaited = {path: rng for path, rng in self._awaited.items() if path[:2] not in reset}
        return [".".join(map(str, path)) for path in self._awaited if path[:2] not in present]

    @property
    def is_behind(self) -> bool:
        """Whether the saved run may have set up more than this one, so that `fetch` is needed."""
        return bool(self._awaited) or self._saved_flags is not None

    def fetch(self, load: Callable[[Any], Any], indices: Any) -> Any:
        """Load a batch. If that sets up what the saved run had, set the RNGs, and load again."""
        if not self.is_behind:
            return load(indices)
        self._drop_those_that_the_loop_made()
        attempts, self._saved_flags = self._attempts(), None
        return self._repeat(partial(load, indices), attempts)

    def _drop_those_that_the_loop_made(self) -> None:
        for path in self._read(self._awaited):
            del self._awaited[path]

    def _attempts(self) -> Attempts:
        rngs = self._rngs(is_quick=True)
        assert self._search is not None
        return Attempts(self._starts(), rngs, self._saved_flags or {}, self._search.places)

    def _repeat(self, load: Callable[[], Any], attempts: Attempts) -> Any:
        while True:
            try:
                batch = load()
            except Exception:
                if self._is_final(attempts):
                    raise
            else:
                if self._is_final(attempts):
                    return batch
                if type(batch) is Message:
                    batch.discard()
                del batch
            self.set(attempts.take_back())

    def _is_final(self, attempts: Attempts) -> bool:
        return attempts.has_caught_up(self._rngs(is_quick=True)) and not self._read(self._awaited)

    def _load_a_sample(self) -> None:
        sample = (loader := self._loader).dataset[0]
        loader.collate_fn(sample if loader.batch_sampler is None else [sample])

    @property
    def _can_load_twice(self) -> bool:
        """Not a stream, or a dataset that saves a state of its own, as either would move on."""
        dataset = self._loader.dataset
        return not (isinstance(dataset, IterableDataset) or traits.is_stateful(dataset))

    def _rngs(self, *, is_quick: bool = False) -> dict[Path, Any]:
        search = self._search
        if not is_quick or search is None or search.is_outdated():
            search = RngSearch(self._starts())
        self._search = search if is_quick else None
        self.are_too_many = len(search.paths) > MOST_RNGS
        return self._awaited | (self._read(search.paths[:MOST_RNGS]) if search.paths else {})

    def _read(self, paths: Iterable[Path]) -> dict[Path, Any]:
        values, starts = {}, self._starts()
        for path in paths:
            with suppress(LookupError, AttributeError, ValueError):
                value = attributes.look_up(starts, path)
                if is_rng(value) or (path[-1] == "epoch" and type(value) is int):
                    values[path] = value
        return values

    def _starts(self) -> dict[str, Any]:
        owners = self._loader.dataset, self._loader.collate_fn, sys.modules
        return dict(zip(_ROOTS, owners, strict=True))


def part_of(snapshot: Mapping[Any, Any]) -> dict[Path, Any]:
    """The entries of a snapshot that are a dataset's."""
    return {key: data for key, data in snapshot.items() if type(key) is tuple and key[0] in _ROOTS}
