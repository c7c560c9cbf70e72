"""Tracks a loader's position: the last batch yielded, not the last one read."""

from collections.abc import Callable
from functools import partial
from typing import Any

import torch

from prefetch import dataloader_private
from prefetch.resume import own_state
from prefetch.resume.fingerprints import Fingerprint, FingerprintRecorder
from prefetch.resume.position import Checkpoint, Position
from prefetch.resume.snapshots import Snapshot, Snapshots, serialized
from prefetch.source import traits
from prefetch.source.generators import GLOBAL, new_seed
from prefetch.source.sampling import NEVER
from prefetch.source.workers import Workers


class Progress:
    """Tracks a loader's epoch and position, on the loop's thread. It starts and reads nothing."""

    def __init__(self, loader: Any, *, has_transform: bool, needs_seeds: bool) -> None:
        self.has_transform = has_transform
        self.needs_seeds = needs_seeds  # for a `transform` without `seed=`
        self.transforms_late = False  # since a call that the loop could have told from a due one
        self.loader = loader
        self.snapshots = Snapshots(loader)
        self.is_stateful = traits.is_stateful(loader)
        self.next_epoch = 0
        self.follows_framework = False  # which numbers the epochs
        self.seed: int | None = None  # of `transform`, if one serves all epochs
        self.has_run = False
        self.current: Position | None = None  # None between epochs
        self.unread: Position | None = None  # after `iter()`, until its first `next()`
        self.pending: Checkpoint | None = None  # loaded, and not yet taken up
        self.last_source_state: Any = None
        self.first_batch: Fingerprint | None = None
        self.shuffling_rngs: set[str] = {"torch"} if traits.is_dataloader(loader) else set()
        self._watched_with: list[torch.Generator] | None = None
        self._last_set_epoch: int | None = None
        self._before_first_batch: tuple[Position, set[str], Snapshot] | None = None

    def set_epoch(self, epoch: int) -> None:
        pending, current = self.pending, self.current
        # A sampler may shuffle in `set_epoch`, and the saved one has done so for this epoch.
        is_repeat = pending is not None and pending.has_begun and self.resumes(pending, epoch)
        if not (is_repeat and set(self.sampler_epochs()) <= {epoch}):
            self.set_source_epochs([epoch] * len(self.sampler_epochs()))
        self.next_epoch = self._last_set_epoch = epoch
        if current is not None:
            current.successor = None if current.epoch == epoch else (epoch, current.batches)
            # Else the state keeps the old epoch, which may yet end or which the source is in.
            if current.successor and not (current.is_open or self.is_stateful):
                self.current = None

    def set_source_epochs(self, epochs: list[int | None]) -> None:
        """Call `set_epoch` on each of `traits.epoch_listeners`, with its own entry of `epochs`."""
        for listener, epoch in zip(traits.epoch_listeners(self.loader), epochs, strict=True):
            if epoch is not None:
                listener.set_epoch(epoch)
                self._last_set_epoch = epoch

    def sampler_epochs(self) -> list[int | None]:
        """The epoch that each of `traits.epoch_listeners` is set to, where that is known."""
        # Users and frameworks also call the sampler's `set_epoch` directly.
        epochs = (getattr(owner, "epoch", None) for owner in traits.epoch_listeners(self.loader))
        return [epoch if type(epoch) is int else self._last_set_epoch for epoch in epochs]

    def dataset_epoch(self) -> int | None:
        """The dataset's among those."""
        dataset = getattr(self.loader, "dataset", None)
        pairs = zip(traits.epoch_listeners(self.loader), self.sampler_epochs(), strict=True)
        return next((epoch for owner, epoch in pairs if owner is dataset), None)

    def can_repeat_set_epoch(self) -> bool:
        """Whether the dataset's `set_epoch` changes nothing a second time. One that draws does."""
        if (epoch := self.dataset_epoch()) is None:
            return False
        before = serialized(self.snapshots.take(whole=False))
        self.loader.dataset.set_epoch(epoch)
        return before == serialized(self.snapshots.take(whole=False))

    def resumes(self, saved: Checkpoint, epoch: int) -> bool:
        """Whether the epoch that would begin now is the one that `saved` is in."""
        return (saved.epoch, saved.sampler_epochs) == (epoch, self.sampler_epochs())

    def will_resume(self) -> bool:
        """Whether the next epoch goes on from the middle of a loaded one."""
        saved = self.pending
        return saved is not None and saved.has_begun and self.resumes(saved, self.next_epoch)

    def new_position(self, warm: bool) -> Position:
        if self.seed is None and self.needs_seeds:
            self.seed = self._lasting_seed()
        return Position(self.next_epoch, self.sampler_epochs(), warm)

    def _lasting_seed(self) -> int | None:
        """`transform`'s seed for all epochs, or None if each takes its own, as a shuffle does.

        Where a resume keeps the order of samples whatever torch's RNG does, it keeps the seeds too.
        """
        if self.follows_framework:  # which may resume without a state of ours
            return torch.initial_seed()
        has_own_order = traits.epoch_listeners(self.loader) or traits.own_generators(self.loader)
        return new_seed() if has_own_order or self.is_stateful else None

    def opened(self, position: Position, workers: Workers) -> Callable[[], Any]:
        """Record that `iter()` was called. Returns a getter of the source's last yielded state."""
        self.has_run, self.pending, self.unread = True, None, position
        if self.is_stateful:
            position.record = own_state.StateRecorder(self.loader, workers, self.last_source_state)
            position.source_state = position.record.latest
        elif not (position.has_sampler_proxy or traits.is_in_memory(self.loader)):
            position.record = FingerprintRecorder(position.batches, position.source_state or ())
        if (rngs := self.snapshots.dataset_rngs).is_behind:
            dataloader_private.wrap_fetch(workers.batches, rngs.fetch)
        if workers.rngs is not None:
            if traits.is_indexed(self.loader):
                position.worker_rngs = workers.rngs.by_batch(skipped=position.batches)
            else:
                position.note_worker_states(workers.rngs.by_batch(0)(0))
        return partial(getattr, position, "source_state")

    def begin(self, position: Position, after_iter: Snapshot | None) -> None:
        """Record the first `next()`. `after_iter` is None for a resumed epoch."""
        if self.unread is position:
            self.unread = None
        self.current, self.next_epoch = position, position.epoch + 1
        if position.batches or not position.at_iter or self.is_stateful:
            return
        if not position.log.entries:
            position.at_first_read = self.snapshots.take(whole=False)
        if self.watches_rngs(position):
            by_iter = _consumed(position.at_iter, after_iter) if after_iter else self.shuffling_rngs
            before = self.snapshots.rngs() | position.at_first_read  # a saved one lacks some
            self._before_first_batch = position, by_iter, before

    def watches_rngs(self, position: Position) -> bool:
        """Whether to find out which global RNGs this epoch's start consumes.

        For a DataLoader with a sampler that is needed only once.
        """
        is_known = self._watched_with == traits.own_generators(self.loader)
        return not (self.is_stateful or (position.has_sampler_proxy and is_known))

    def advance(self, position: Position, source_state: Any, rngs_before: Snapshot | None) -> None:
        """Count a batch that is being yielded. `rngs_before` are those that `transform` drew."""
        position.batches += 1
        position.before_transforms = rngs_before or {}, position.before_transforms[0]
        position.earlier_source_states = position.source_state, position.earlier_source_states[0]
        position.source_state = source_state
        self.current = position
        if self._before_first_batch is not None:
            self._note_first_batch(position)
        if position.batches >= position.log.last_draw_due:
            position.log.make_last_draw()

    def finish(self, position: Position) -> None:
        """Record that the source is exhausted."""
        if position.log.last_draw_due != NEVER:
            position.log.make_last_draw()
        if self.is_stateful:
            self.last_source_state = position.source_state = position.record.latest
        if self.current is position:
            self.current = None

    def _note_first_batch(self, position: Position) -> None:
        """Find the global RNGs that the epoch's start consumed. Only those are saved."""
        assert self._before_first_batch is not None
        watched, by_iter, before = self._before_first_batch
        if watched is position:
            self._before_first_batch = None
            self._watched_with = traits.own_generators(self.loader)
            self.shuffling_rngs = by_iter | _consumed(before, self.snapshots.rngs())
            if self.first_batch is None and position.source_state:
                self.first_batch = position.source_state[0][1]


def _consumed(before: Snapshot, after: Snapshot) -> set[str]:
    return {name for name in GLOBAL if before[name] != after[name]}
