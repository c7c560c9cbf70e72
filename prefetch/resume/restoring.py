"""Restores a dataset's RNGs, also those that it makes or seeds only as it loads."""

import pickle
from collections.abc import Callable, Mapping
from contextlib import suppress
from typing import Any, Self

from torch.utils.data import IterableDataset

from prefetch.resume import attributes
from prefetch.resume.attributes import Path
from prefetch.resume.dataset_rngs import FLAGS, DatasetRngs
from prefetch.resume.flags import Flags
from prefetch.source import traits
from prefetch.source.generators import Generators, rng_state
from prefetch.transport.message import Message

Paths = set[Path]


class UnclearSetup(RuntimeError):
    """A state does not tell whether the saved run would have seeded an RNG anew."""

    @classmethod
    def because(cls, reason: str) -> Self:
        return cls(
            f"Cannot resume with the same draws: {reason}. Make and seed the dataset's RNGs in "
            "__init__, worker_init_fn or set_epoch, or pass strict=False to load_state_dict."
        )


class RestoredRngs(DatasetRngs):
    """Sets a dataset's RNGs, and sets them again after a setup that the saved run had done.

    It writes to nothing else of the dataset's.

    Attributes:
        is_mid_epoch: Whether the saved run has loaded a batch of this epoch in this process.
        is_strict: Whether to raise `UnclearSetup`, or to leave the seeding to the dataset.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.is_mid_epoch, self.is_strict = False, True
        self.forget()

    def forget(self) -> None:
        """Drop what is left of an earlier state."""
        self._awaited: dict[Path, Any] = {}  # the states of RNGs that the dataset has yet to make
        self._saved_flags: Flags = {}  # that loading has not changed yet. Empty if all are equal
        self._had_rngs: Paths = set()  # the outermost attributes that have had one since

    def get(self, *, is_quick: bool = False) -> tuple[dict[Path, Any], Flags]:
        """Those of the saved run stand in for what the dataset has yet to set up."""
        rngs, flags = super().get(is_quick=is_quick)
        if self._awaited or self._saved_flags:
            return rngs | self._awaited, flags | self._saved_flags
        return rngs, flags

    def set(self, values: Mapping[Path, Any]) -> None:
        """Set those that exist. Adding one could skip a lazy setup, as in `if self.rng is None`."""
        existing = self._read(values)
        for path, value in values.items():
            if path in existing:
                attributes.assign(self._starts(), path, value)
                self._awaited.pop(path, None)
                self._had_rngs.add(path[:2])
            elif self._can_load_twice and path == FLAGS:
                self._saved_flags = value
            elif self._can_load_twice:
                self._awaited[path] = value

    def set_up(self) -> None:
        """Load two samples if a setup is lacking, or a loop that resets it would go unseen."""
        if not self.is_behind:
            return
        rngs, flags = self._look()
        lacks_one = any(type(flag) is str for _, flag in self._saved_flags.items() - flags.items())
        if self._awaited or (lacks_one and not traits.has_workers(self._loader)):
            rewind = self._rewinder(rngs)
            try:
                self.fetch(self._load_samples, [0, len(self._loader.dataset) - 1])
            except UnclearSetup:
                raise
            except Exception:  # `begin_epoch` then finds that the RNGs were not made.
                pass
            finally:
                rewind()

    def begin_epoch(self) -> None:
        """Await no RNG that the loop has made or reset. Raises if it may have reset one."""
        if self._awaited:
            self._await_none_that_exists()
            present = {path[:2] for path in self._look()[0]}
            for path in [path for path in self._awaited if path[:2] not in present]:
                if path[:2] in self._had_rngs:
                    del self._awaited[path]
                elif self.is_strict:
                    raise UnclearSetup.because(f"the loop may have reset {_name(path)}")

    @property
    def is_behind(self) -> bool:
        """Whether the saved run may have set up more than this one, so that `fetch` is needed."""
        return bool(self._awaited or self._saved_flags)

    def fetch(self, load: Callable[[Any], Any], indices: Any) -> Any:
        """Load a batch. If that sets up what the saved run had, set the RNGs, and load it again.

        A setup that is due in that run too, as for a new epoch, would not happen again. So if the
        batch may have had both kinds, and the draws depend on that, it raises.
        """
        if not self.is_behind:
            return load(indices)
        self._await_none_that_exists()
        rngs, before = self._look()
        if self._saved_flags.items() <= before.items() and not self._awaited:
            self._saved_flags = {}
            return load(indices)
        rewind = self._rewinder(rngs)
        try:
            batch = load(indices)
        except Exception:
            if (doubts := self._doubts_of_repeating(rngs, before)) is None:
                raise
        else:
            if (doubts := self._doubts_of_repeating(rngs, before)) is None:
                return batch
            _discard(batch)
            del batch
        first = self._outcome()
        doubts -= self._positions(load, indices) if doubts else set()
        rewind()
        batch = self.fetch(load, indices)
        differing = [path for path, state in self._outcome().items() if state != first.get(path)]
        for path in sorted(doubts, key=_name):
            if any(not rng or _holds(path[:-1], rng) for rng in differing):
                _discard(batch)
                raise UnclearSetup.because(f"the dataset may seed anew as it sets {_name(path)}")
        return batch

    def _doubts_of_repeating(self, known: Mapping[Path, Any], before: Flags) -> Paths | None:
        """None to keep the batch just loaded. Else the variables whose setup may have been due."""
        rngs, after = self._look()
        changed = _changes(before, after)
        repeated = {path for path in changed if after[path] == self._saved_flags.get(path)}
        repeated |= self._read(self._awaited).keys()
        doubts = (changed - repeated) | (rngs.keys() - known.keys() - self._awaited.keys())
        if self.is_mid_epoch:  # The numbers of an owner that is set up for it are no epoch's.
            numbers = {path for path in doubts if type(after.get(path)) is int}
            doubts -= {path for path in numbers if any(_holds(path[:-1], r) for r in repeated)}
        self._had_rngs |= {path[:2] for path in rngs}
        self._saved_flags = {k: v for k, v in self._saved_flags.items() if k not in changed}
        if repeated and (self.is_strict or not doubts):
            return doubts
        self._await_none_that_exists()
        return None

    def _positions(self, load: Callable[[Any], Any], indices: Any) -> Paths:
        """The flags that change again for the batch's first sample, and so tell of no setup."""
        before = self._look()[1]
        with suppress(Exception):
            _discard(load(indices[:1]))
        return _changes(before, self._look()[1])

    def _rewinder(self, rngs: Mapping[Path, Any]) -> Callable[[], None]:
        """A function that gives these RNGs and the global ones the states that they have now."""
        own, shared = pickle.dumps({**rngs, **self._awaited}), Generators().get()

        def rewind() -> None:
            self.set(pickle.loads(own))
            Generators().set(shared)

        return rewind

    def _outcome(self) -> dict[Path, Any]:
        own = self._look()[0].items()
        return {(): Generators().get()} | {path: pickle.dumps(rng_state(rng)) for path, rng in own}

    def _await_none_that_exists(self) -> None:
        for path in self._read(self._awaited):
            del self._awaited[path]

    def _load_samples(self, indices: list[int]) -> None:
        loader, samples = self._loader, [self._loader.dataset[index] for index in indices]
        loader.collate_fn(samples[0] if loader.batch_sampler is None else samples[:1])

    @property
    def _can_load_twice(self) -> bool:
        """Not a stream, or a dataset that saves a state of its own, as either would move on."""
        dataset = self._loader.dataset
        return not (isinstance(dataset, IterableDataset) or traits.is_stateful(dataset))

    def _look(self) -> tuple[dict[Path, Any], Flags]:
        """The RNGs that exist, and the flags as they are."""
        return super().get(is_quick=True)


def _discard(batch: Any) -> None:
    if type(batch) is Message:
        batch.discard()


def _changes(before: Flags, after: Flags) -> Paths:
    return {path for path, _ in after.items() - before.items()}


def _holds(owner: Path, path: Path) -> bool:
    return path[: len(owner)] == owner


def _name(path: Path) -> str:
    return ".".join(map(str, path))
