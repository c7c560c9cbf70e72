"""Restores a dataset's RNGs, also those that it makes or seeds only as it loads."""

import copy
import os
import threading
from collections.abc import Callable, Iterator, Mapping
from contextlib import suppress
from functools import partial
from typing import Any, Self

from torch.utils.data import IterableDataset

from prefetch.resume import attributes, plain
from prefetch.resume.attributes import Path, holds, name_of
from prefetch.resume.dataset_rngs import FLAGS, DatasetRngs
from prefetch.resume.flags import Flags
from prefetch.resume.reseeding import is_reseeded
from prefetch.source import traits
from prefetch.source.generators import GLOBAL, GLOBAL_RNGS, rng_state, set_rng_state
from prefetch.transport.message import Message

Paths = set[Path]
Load = Callable[[Any], Any]
States = dict[Path, bytes]

_GLOBALS: dict[Path, Any] = {(name,): rng for name, rng in zip(GLOBAL, GLOBAL_RNGS, strict=True)}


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
        is_strict: Whether to raise `UnclearSetup`, or to leave the seeding to the dataset.
    """

    def __init__(self, loader: Any) -> None:
        super().__init__(loader)
        self.is_strict = True
        self.forget()

    def forget(self) -> None:
        """Drop what is left of an earlier state."""
        self._awaited: dict[Path, Any] = {}  # the states of RNGs that the dataset has yet to make
        self._saved_flags: Flags = {}  # that loading has not changed yet. Empty if all are equal
        self._had_rngs: Paths = set()  # the outermost attributes in which an RNG has been seen
        self._setups: Flags = {}  # that loading has made since, as the saved run had
        self._unclear: Paths = set()  # the saved flags that the loop may have reset
        self._moved: dict[Path, Path] = {}  # the RNGs that are kept under another id now
        self._is_first = False  # the next batch is this process's first since the resume
        # If that batch has seeded: its indices, its start, and the flags that it has changed.
        self._suspect: tuple[Any, States, Paths] | None = None

    def check_next_batch(self) -> None:
        """Have `fetch` look for a seeding that no flag shows."""
        self._is_first = self.is_strict and self._can_load_twice

    def get(self, *, is_quick: bool = False) -> tuple[dict[Path, Any], Flags]:
        """Those of the saved run stand in for what the dataset has yet to set up."""
        rngs, flags = super().get(is_quick=is_quick)
        if self._awaited or self._saved_flags:
            return rngs | self._awaited, flags | self._saved_flags
        return rngs, flags

    def set(self, values: Mapping[Path, Any]) -> None:
        """Set those that exist. Adding one could skip a lazy setup, as in `if self.rng is None`."""
        values = {self._moved.get(path, path): value for path, value in values.items()}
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
        """Have the dataset set itself up now as the saved one had, by loading two samples.

        Between epochs the loop may reset the dataset. That shows only if there is a setup to undo.
        """
        if not (self._awaited or self._saved_flags):
            return
        lacking = self._saved_flags.items() - self._look()[1].items()
        lacks_a_setup = any(type(flag) is str for _, flag in lacking)
        if self._awaited or (lacks_a_setup and not traits.has_workers(self._loader)):
            start = self._states()
            try:
                self._fetch(self._load_samples, [0, len(self._loader.dataset) - 1])
            except UnclearSetup:
                raise
            except Exception:  # `begin_epoch` then finds that the RNGs were not made.
                pass
            finally:
                self._set_states(start)

    def begin_epoch(self) -> None:
        """Expect no setup that the loop has made or undone. Raises if it may have reset an RNG."""
        # Only setups that have outlasted the loop's turn show that it resets none.
        if self._saved_flags and (not self._setups or _changes(self._look()[1], self._setups)):
            self._unclear = set(self._saved_flags)
        if self._awaited:
            self._await_none_that_exists()
            present = {path[:2] for path in self._look()[0]}
            for path in [path for path in self._awaited if path[:2] not in present]:
                if path[:2] in self._had_rngs:
                    del self._awaited[path]
                elif self.is_strict:
                    raise UnclearSetup.because(f"the loop may have reset {name_of(path)}")

    @property
    def is_behind(self) -> bool:
        """Whether the saved run may have set up more than this one, so that `fetch` is needed."""
        return bool(self._is_first or self._suspect or self._awaited or self._saved_flags)

    def fetch(self, load: Load, indices: Any) -> Any:
        """Load a batch, with the draws that the saved run would have made."""
        if not self.is_behind:
            return load(indices)
        fetch = self._fetch_and_check if self._is_first or self._suspect else self._fetch
        return fetch(load, list(indices) if isinstance(indices, Iterator) else indices)

    def _fetch_and_check(self, load: Load, indices: Any) -> Any:
        """Raise at the second batch if the first has seeded an RNG once, and no flag shows that.

        To load the first one again at once would disturb each dataset that seeds for every sample.
        """
        suspect, self._suspect, self._is_first = self._suspect, None, False
        start, flags = self._states(), self._look()[1]
        attempt, end = _Attempt(partial(self._fetch, load), indices), self._states()
        changed, has_seeded = _changes(flags, self._look()[1]), _has_seeded(start, end)
        if suspect is None:
            if has_seeded:
                self._suspect = copy.copy(indices), start, changed
        elif not has_seeded and suspect[2] <= changed:  # A flag of each batch, as a count is.
            indices, start, _ = suspect
            self._set_states(start)
            seeds_again = _has_seeded(start, self._outcome_of(load, indices))
            self._set_states(end)
            if not seeds_again:
                attempt.discard()
                raise UnclearSetup.because("the dataset seeded an RNG, and no variable shows when")
        return attempt.result()

    def _fetch(self, load: Load, indices: Any) -> Any:
        """Load a batch. If that sets up what the saved run had, set the RNGs, and load it again.

        A setup that is due in that run too, as for a new epoch, would not happen again. So if the
        batch may have had both kinds, and the draws depend on that, it raises.
        """
        self._await_none_that_exists()
        known, before = self._look()
        if self._saved_flags.items() <= before.items() and not self._awaited:
            self._saved_flags = {}
            return load(indices)
        start, first = self._states(), _Attempt(load, indices)
        self._follow_own_id(known)
        saved, (repeated, doubts) = self._saved_flags, self._sort_changes(known, before)
        has_moved = any(type(saved.get(path)) is int for path in doubts)
        has_moved = has_moved and not self._only_counts(doubts, before, len(_singly(indices)))
        outcome = self._states() if repeated or has_moved else start
        # A further load disturbs what a dataset keeps, such as a count or a buffer of samples.
        if not (repeated or _has_seeded(start, outcome)):
            self._await_none_that_exists()
            return first.result()
        settled, seeding, resumes_one = self._try_singly(load, indices, doubts, saved)
        repeated, doubts = repeated or resumes_one, doubts - settled
        if not repeated or (doubts and not self.is_strict):
            self._set_states(outcome)
            return first.result()
        first.discard()
        self._set_states(start)
        second = _Attempt(partial(self._fetch, load), indices)
        differing = [rng for rng, state in self._states().items() if state != outcome.get(rng)]
        for path in sorted(doubts, key=name_of):
            if path in seeding or any(
                rng in _GLOBALS or holds(path[:-1], rng) for rng in differing
            ):
                second.discard()
                raise UnclearSetup.because(f"the dataset may seed anew as it sets {path[-1]}")
        return second.result()

    def _sort_changes(self, known: Mapping[Path, Any], before: Flags) -> tuple[bool, Paths]:
        """Whether a load has repeated a setup of the saved run, and what else it has changed."""
        saved, (rngs, after) = self._saved_flags, self._look()
        changed = _changes(before, after)
        as_saved = {path for path in changed if after[path] == saved.get(path)}
        self._setups |= {path: saved[path] for path in as_saved if type(saved[path]) is str}
        made = rngs.keys() - known.keys() - self._awaited.keys()
        self._had_rngs |= {path[:2] for path in rngs}
        self._saved_flags = {path: flag for path, flag in saved.items() if path not in changed}
        is_repeated = bool(as_saved or self._read(self._awaited))
        others = changed - (as_saved - self._unclear)
        return is_repeated, others | {(*path[:-1], name_of(path)) for path in made}

    def _follow_own_id(self, known: Mapping[Path, Any]) -> None:
        """Take a new RNG that is kept under this process's id for that of the saved process."""
        for path in self._look()[0].keys() - known.keys() if self._awaited else ():
            earlier = [one for one in self._awaited if one[:-1] == path[:-1]]
            if earlier and path[-1] in (os.getpid(), threading.get_ident()):
                self._moved[earlier[-1]] = path
                self._awaited[path] = self._awaited.pop(earlier[-1])

    def _only_counts(self, doubts: Paths, before: Flags, samples: int) -> bool:
        """Whether these flags have only counted the samples."""
        after = self._look()[1]
        return all(
            type(n := before.get(path)) is int and after[path] == n + samples for path in doubts
        )

    def _try_singly(
        self, load: Load, indices: Any, doubts: Paths, saved: Flags
    ) -> tuple[Paths, Paths, bool]:
        """Load the batch's samples alone, to find the doubts that follow them, as a shard does.

        Returns those that are settled, those at which the dataset seeds, and whether the batch
        begins where the saved run has left one of these. It is then put there.
        """
        if not doubts:
            return set(), set(), False
        samples, unmoved, seeding, resuming = _singly(indices), set(doubts), set(), []
        for sample in samples:
            start, before = self._states(), self._look()[1]
            outcome = self._outcome_of(load, sample)
            moved = unmoved & _changes(before, after := self._look()[1])
            self._set_states(start)
            again = self._outcome_of(load, sample) if moved else outcome
            self._set_states(start)
            # A dataset that seeds from the system differs in a third load too.
            if again != outcome and self._outcome_of(load, sample) == again:
                is_resuming = any(after[path] == saved.get(path) for path in moved)
                resuming += [sample] * is_resuming
                seeding |= moved & self._unclear if is_resuming else moved
            if not (unmoved := unmoved - moved):
                break
        for sample in samples[-1], *resuming:
            self._outcome_of(load, sample)
        return doubts - unmoved - seeding, seeding, bool(resuming)

    def _outcome_of(self, load: Load, indices: Any) -> States:
        _Attempt(load, indices).discard()
        return self._states()

    def _states(self) -> States:
        """Those of the global RNGs and the dataset's, also the awaited ones."""
        rngs = _GLOBALS | self._awaited | self._look()[0]
        return {path: plain.dumps(rng) for path, rng in rngs.items()}

    def _set_states(self, states: States) -> None:
        self.set({path: plain.loads(one) for path, one in states.items() if path not in _GLOBALS})
        for path, rng in _GLOBALS.items():
            set_rng_state(rng, rng_state(plain.loads(states[path])))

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


class _Attempt:
    """One load of a batch, which may have raised."""

    def __init__(self, load: Load, indices: Any) -> None:
        self._batch: Any = None
        self._error: Exception | None = None
        try:
            self._batch = load(indices)
        except Exception as error:
            self._error = error

    def result(self) -> Any:
        if self._error is None:
            return self._batch
        try:
            raise self._error
        finally:
            self._error = None  # or its traceback would hold it in a cycle

    def discard(self) -> None:
        if type(self._batch) is Message:
            self._batch.discard()
        self._batch = self._error = None


def _has_seeded(before: States, after: States) -> bool:
    return any(is_reseeded(before[rng], after[rng]) for rng in before.keys() & after)


def _singly(indices: Any) -> list[Any]:
    """A batch of one for each index. Without batching, the index itself."""
    with suppress(TypeError, LookupError):
        return [indices[place : place + 1] for place in range(len(indices))] or [indices]
    return [indices]


def _changes(before: Flags, after: Flags) -> Paths:
    return {path for path, _ in after.items() - before.items()}
