"""Converts a loader's `Progress` to a `Checkpoint`, and back."""

import copy
from dataclasses import replace
from typing import Any

from prefetch.resume import compatibility, dataset_order, dataset_rngs, own_state
from prefetch.resume.fingerprints import fingerprint
from prefetch.resume.position import Checkpoint, Position
from prefetch.resume.progress import Progress
from prefetch.resume.snapshots import Snapshot, serialized
from prefetch.source import traits
from prefetch.source.generators import GLOBAL, Generators
from prefetch.source.opening import Source

_SAMPLER_PATIENCE_SECONDS = 1.0  # a sampler on the reader thread may be waiting for the loop


def save(progress: Progress, source: Source, *, without_last: int) -> Checkpoint:
    """The checkpoint after the last batch yielded, or `without_last` (0 to 2) batches earlier."""
    pending, position = progress.pending, _position(progress)
    if pending is not None and pending.has_begun:
        saved = replace(pending, now=pending.now | progress.snapshots.rngs())
        if progress.next_epoch != pending.epoch:
            saved.next_epoch = progress.next_epoch
    elif position is not None:
        saved = _in_an_epoch(progress, position, min(without_last, position.batches))
        if not position.is_open and source.has_moved_on(position):
            later = saved.later_worker_rngs = source.worker_rngs()
            saved.worker_rngs = [a or b for a, b in zip(saved.worker_rngs, later, strict=False)]
    else:
        saved = _between_epochs(progress, pending.warm if pending else source.is_warm)
        saved.worker_rngs = pending.worker_rngs if pending else source.worker_rngs()
    saved.workers_epoch = pending.workers_epoch if pending else source.kept.workers_epoch
    in_workers = (states and states.get("is_partial") for states in saved.worker_rngs)
    saved.lacks_rngs = any(in_workers) or progress.snapshots.dataset_rngs.are_too_many
    return _trimmed(saved, progress)


def source_state(progress: Progress) -> Any:
    """A stateful source's own state, after the last batch yielded."""
    if progress.current is None:
        return copy.deepcopy(progress.loader.state_dict())
    return own_state.as_saved_by(progress.loader, progress.current.source_state)


def _position(progress: Progress) -> Position | None:
    """The position to save, or None between epochs."""
    current, unread = progress.current, progress.unread
    if unread is None or not unread.is_open or (current is not None and current.is_open):
        return current
    unread.epoch = progress.next_epoch
    # Any other stateful source has not been started yet, and answers for itself.
    has_state = not progress.is_stateful or traits.is_torchdata_loader(progress.loader)
    return unread if has_state else None


def _blank(progress: Progress, position: Position, now: Snapshot) -> Checkpoint:
    return Checkpoint(
        compatibility.describe(progress.loader),
        position.epoch,
        progress.seed,
        position.sampler_epochs,
        position.warm,
        now,
        first_batch=progress.first_batch,
        transforms_late=progress.transforms_late,
    )


def _between_epochs(progress: Progress, is_warm: bool) -> Checkpoint:
    loader, position = progress.loader, progress.new_position(is_warm)
    if progress.is_stateful and not own_state.is_unstarted(loader):
        state = progress.pending.source_state if progress.pending else loader.state_dict()
        now = progress.snapshots.beside_own_state()
        return replace(_blank(progress, position, now), source_state=state)
    saved = _blank(progress, position, progress.snapshots.take(whole=True))
    saved.unreadable = progress.snapshots.unreadable() if progress.has_run else []
    saved.source_state = own_state.as_saved_by(loader, {}) if progress.is_stateful else None
    return saved


def _in_an_epoch(progress: Progress, position: Position, without_last: int) -> Checkpoint:
    loader, log = progress.loader, position.log
    is_locked = log.lock.acquire(timeout=_SAMPLER_PATIENCE_SECONDS)
    try:
        if progress.is_stateful:
            now = progress.snapshots.beside_own_state()
        else:
            now = progress.snapshots.take(whole=False, since=position.at_iter)
        drawn = tuple(log.summary()) if position.has_sampler_proxy else None
    finally:
        if is_locked:
            log.lock.release()
    batches = position.batches - without_last
    before_next = (position.before_next, *position.before_transforms)[without_last]
    if without_last == 2:  # `before_next` covers one batch, so rewind for the one after it.
        now |= position.before_transforms[0]
    now |= dataset_rngs.part_of(before_next)  # which only the dataset draws from
    state = (position.source_state, *position.earlier_source_states)[without_last]
    if traits.is_in_memory(loader):
        numbers = sorted({1, batches}) if 0 < batches <= len(loader) else []
        state = tuple((number, fingerprint(loader[number - 1])) for number in numbers)
    has_rest = 0 < batches != compatibility.length_of(loader)
    next_epoch, set_at = position.successor or (None, None)
    return replace(
        _blank(progress, position, now),
        has_begun=True,
        batches=batches,
        epoch_seed=position.epoch_seed,
        worker_rngs=position.worker_states(batches),
        at_iter={} if progress.is_stateful else position.at_iter,
        at_first_read=position.at_first_read,
        before_next={name: state for name, state in before_next.items() if type(name) is str},
        drawn=drawn,
        dataset_order=dataset_order.digests_of(loader.dataset) if drawn and has_rest else {},
        source_state=own_state.as_saved_by(loader, state) if progress.is_stateful else state,
        was_open=position.is_open,
        next_epoch=next_epoch if set_at == position.batches else None,
    )


def _trimmed(saved: Checkpoint, progress: Progress) -> Checkpoint:
    """Drop the attributes that never changed, and the global RNGs that the source does not use."""
    snapshots = [*map(serialized, (saved.now, saved.at_iter, saved.at_first_read))]
    kept = progress.snapshots.worth_saving(*snapshots) | progress.shuffling_rngs
    if traits.has_custom_sampler(loader := progress.loader):  # which may draw at any time
        kept |= set(GLOBAL)
    elif not (traits.has_workers(loader) or traits.is_in_memory(loader)):  # and so may a dataset
        kept |= progress.snapshots.rngs_drawn_from() if progress.has_run else set(GLOBAL)
    if progress.needs_seeds and saved.seed is None:
        kept.add("torch")
    now, at_iter, at_first_read = (
        {key: data for key, data in snapshot.items() if key in kept or str(key).startswith("own")}
        for snapshot in snapshots
    )
    if progress.has_transform and (progress.transforms_late or saved.before_next):
        drawn = Generators().get(["python", "numpy"])
        now |= {name: saved.now.get(name, state) for name, state in drawn.items()}
    orders = saved.initial_orders or progress.snapshots.initial_orders()
    return replace(
        saved, now=now, at_iter=at_iter, at_first_read=at_first_read, initial_orders=orders
    )


def load(progress: Progress, saved: Checkpoint, strict: bool) -> None:
    """Restore the progress and the RNGs. Nothing may be reading from the source.

    An epoch that has begun stays pending, until the next iterator replays it.
    """
    snapshots = progress.snapshots
    snapshots.dataset_rngs.forget()
    snapshots.dataset_rngs.is_strict = strict
    if traits.is_indexed(progress.loader) and (saved.epoch or saved.batches) and not saved.is_old:
        snapshots.dataset_rngs.check_next_batch()
    saved.worker_rngs, saved.later_worker_rngs = (
        [one and one | {"is_strict": strict} for one in states]
        for states in (saved.worker_rngs, saved.later_worker_rngs)
    )
    progress.set_source_epochs(saved.sampler_epochs)
    if saved.warm and not progress.can_repeat_set_epoch():
        saved.workers_epoch = None  # or `warm_up` would draw over what the loop has drawn
    if progress.is_stateful and saved.source_state is not None:
        progress.loader.load_state_dict(copy.deepcopy(saved.source_state))
    whole = saved.at_iter if saved.has_begun else saved.now
    if whole and (not progress.is_stateful or own_state.is_unstarted(progress.loader)):
        whole = snapshots.completed(whole, saved.initial_orders, resets=progress.has_run)
    if saved.has_begun:
        saved.at_iter = whole
    rngs = {key: state for key, state in saved.now.items() if type(key) is str}
    snapshots.restore(rngs | dataset_rngs.part_of(saved.now) if saved.has_begun else whole)
    progress.shuffling_rngs |= rngs.keys() & GLOBAL
    progress.next_epoch, progress.seed = saved.epoch, saved.seed
    progress.transforms_late = saved.transforms_late
    progress.first_batch, progress.last_source_state = saved.first_batch, saved.source_state
    progress.current, progress.unread, progress.pending = None, None, saved
    if saved.next_epoch is not None:
        progress.set_epoch(saved.next_epoch)
    if not saved.has_begun or saved.batches == compatibility.length_of(progress.loader):
        snapshots.dataset_rngs.set_up()
