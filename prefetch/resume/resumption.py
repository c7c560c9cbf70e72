"""Starting the source where a checkpoint left it, and checking that it is the same place."""

import warnings
from functools import partial
from typing import Any

from prefetch import dataloader_private
from prefetch.resume import compatibility, dataset_order, dataset_rngs, fingerprints
from prefetch.resume.position import Checkpoint, Position
from prefetch.resume.progress import Progress
from prefetch.resume.snapshots import Snapshot
from prefetch.source import traits
from prefetch.source.feeds import stands_for_a_batch
from prefetch.source.generators import GLOBAL
from prefetch.source.opening import Source
from prefetch.source.sampling import RecordingIterator, ReplayingIterator
from prefetch.source.worker_rngs import tasks_by_worker
from prefetch.source.worker_state import WorkerStates
from prefetch.source.workers import Workers


def warm_up(source: Source, progress: Progress) -> None:
    """Start persistent workers that the plain loader already has, and leave the RNGs unchanged."""
    if source.needs_warm_up:
        before = progress.snapshots.take(whole=not source.can_skip)
        now, then = progress.dataset_epoch(), source.kept.workers_epoch
        # The saved run's workers have kept the epoch at which they started.
        if is_behind := None not in (now, then) and now != then:
            source.loader.dataset.set_epoch(then)
        source.warm_up()
        if is_behind:
            source.loader.dataset.set_epoch(now)
        progress.snapshots.restore(before)


class Resumption:
    """Restarts the source from a checkpoint saved within an epoch. The loop's thread calls it."""

    def __init__(self, source: Source, progress: Progress, saved: Checkpoint) -> None:
        self._source, self._progress, self._saved = source, progress, saved
        self._snapshots = progress.snapshots
        self._shared_rngs = progress.snapshots.rngs()  # the loop may have drawn since the load
        self._datasets_rngs = dataset_rngs.part_of(progress.snapshots.take(whole=False))
        self._now = saved.now | self._shared_rngs | self._datasets_rngs

    def resume(self) -> tuple[Workers, Position]:
        """Start the source after the saved batch."""
        saved, strict = self._saved, self._snapshots.dataset_rngs.is_strict
        position = Position(saved.epoch, saved.sampler_epochs, saved.warm, saved.batches)
        position.epoch_seed, position.before_next = saved.epoch_seed, saved.before_next
        position.at_iter, position.at_first_read = saved.at_iter, saved.at_first_read
        if self._progress.is_stateful:
            return self._open_from_own_state(), position
        for path, state in self._datasets_rngs.items():
            if state == saved.at_iter.get(path):  # The loop has seeded it, as for each epoch.
                self._now[path] = saved.now.get(path, state)
        try:
            if self._source.can_skip:
                workers, indices = self._replay_sampler(skip=saved.batches)
                position.log, position.has_sampler_proxy = indices.log, True
                problem = "" if indices.matches else self._describe_other_indices()
                problem = problem or self._describe_other_order()
            else:
                workers, problem, is_error = self._replay_stream()
                strict &= is_error
                position.source_state = saved.source_state
                position.note_worker_states(saved.worker_rngs)
            if problem:
                self._refuse(problem, strict)
        except BaseException:
            self._source.stop_workers()
            self._snapshots.restore(self._shared_rngs | self._datasets_rngs)
            raise
        return workers, position

    def leave(self) -> None:
        """Skip the rest of the saved epoch, leaving samplers and RNGs as the saved run would."""
        source, progress, saved = self._source, self._progress, self._saved
        if saved.next_epoch is None and 0 < saved.batches < (
            compatibility.length_of(source.loader) or 0
        ):
            warnings.warn(
                f"The loaded state is at batch {saved.batches} of epoch {saved.epoch}, but "
                "set_epoch has since chosen another epoch, which starts from its beginning. "
                "To finish the saved epoch, resume the loop at that one.",
                stacklevel=5,
            )
        if progress.is_stateful:
            self._open_from_own_state()  # uses up the state that it was given
            return
        told, loader = progress.sampler_epochs(), source.loader
        carries_over = traits.has_custom_sampler(loader) or traits.own_generators(loader)
        keeps_workers = bool(saved.worker_rngs) and source.is_persistent
        if saved.drawn and source.can_skip and (carries_over or keeps_workers):
            progress.set_source_epochs(saved.sampler_epochs)
            self._end_sampler(keeps_workers)
        elif keeps_workers:  # for the effect on their RNGs of what they have read
            progress.set_source_epochs(saved.sampler_epochs)
            _read(self._open_as_saved(RecordingIterator()), saved.batches, set())
            self._snapshots.restore(self._now)
        else:
            self._snapshots.restore(self._now)
        progress.set_source_epochs(told)
        warm_up(source, progress)

    def _end_sampler(self, keeps_workers: bool) -> None:
        """Replay the saved epoch's sampler, for its effect on later epochs.

        Workers that are kept load what they had been given already, for its effect on their RNGs.
        """
        saved = self._saved
        skip = saved.batches if keeps_workers else saved.sampler_progress.entries
        indices = self._replay_sampler(skip, is_read=keeps_workers)[1]
        # A loop that saved at the last batch went on to ask for another, which ends the sampler.
        if saved.was_open and indices.log.entries == saved.batches:
            if indices.has_more():
                self._snapshots.restore(self._now)
            else:
                indices.log.make_last_draw()

    def _open_from_own_state(self) -> Workers:
        """Open a source that has been given its own state, which lacks the dataset's RNGs."""
        before = self._snapshots.beside_own_state()
        workers = self._source.open(RecordingIterator(), self._worker_states())
        self._snapshots.restore(before)  # as it has drawn a seed that it does not use
        return workers

    def _worker_states(self) -> WorkerStates:
        """The saved ones, with the number of batches that torchdata has each worker load again."""
        saved, states, source = self._saved, self._saved.worker_rngs, self._source
        is_indexed = traits.is_indexed(source.loader)
        if not (states and self._progress.is_stateful and is_indexed and source.runs_a_copy):
            return states
        first = saved.batches - dataloader_private.torchdatas_replays(saved.source_state)
        replays = tasks_by_worker(first, saved.batches, len(states))
        return [one and one | {"replays": n} for one, n in zip(states, replays, strict=True)]

    def _open_as_saved(self, indices: RecordingIterator) -> Workers:
        """Open the source with the RNGs and sampler attributes of the saved epoch's start."""
        if self._saved.warm:
            warm_up(self._source, self._progress)
        self._snapshots.restore(self._saved.at_iter)
        return self._source.open(indices, self._worker_states())

    def _replay_sampler(self, skip: int, is_read: bool = True) -> tuple[Workers, ReplayingIterator]:
        """Open the source, with its sampler replayed and its first `skip` batches left out."""
        saved = self._saved
        # Without a record of how far the sampler was drawn, its RNGs stay where they get to.
        now = self._now if saved.drawn else {name: self._now[name] for name in GLOBAL}
        # So that each batch goes to the worker that would have loaded it.
        fillers = skip % max(self._source.loader.num_workers, 1) if is_read else 0
        restore = partial(self._snapshots.restore, now)
        indices = ReplayingIterator(saved.sampler_progress, skip, fillers, restore, is_read)
        workers = self._open_as_saved(indices)
        if not indices.has_caught_up:
            self._snapshots.restore(saved.at_first_read)
            indices.catch_up()
        for _ in range(fillers):
            next(workers.batches)
        return workers, indices

    def _replay_stream(self) -> tuple[Workers, str, bool]:
        """Read and drop the delivered batches.

        Also returns how they differ from the saved ones, and whether that is an error.
        """
        saved, snapshots = self._saved, self._snapshots
        expected = saved.source_state or ()
        workers = self._open_as_saved(RecordingIterator())
        snapshots.restore(saved.at_first_read)
        before = snapshots.take(whole=False)
        replayed = _read(workers, saved.batches, {number for number, _ in expected})
        snapshots.restore(self._rng_states_to_restore(before, snapshots.take(whole=False)))
        verdict = fingerprints.compare(expected, replayed, saved.first_batch)
        name = type(self._source.loader).__name__
        remedy = "seed its shuffle by set_epoch, or give it state_dict and load_state_dict"
        problems = {
            "same": "",
            "other": f"read again, the {name} gave other batches than in the saved run. Build it "
            f"as it was, and {remedy}",
            "unsure": f"the order cannot be confirmed, as the {name} gave other values when read "
            f"again. If it only augments, seed that or add an id to its samples. Else {remedy}",
        }
        return workers, problems[verdict], verdict == "other" or not saved.is_old

    def _rng_states_to_restore(self, before: Snapshot, after: Snapshot) -> Snapshot:
        """The RNG states to put back after a replay.

        A `generator=` that the stream drew from is left out. Its saved state includes the batches
        that were read ahead, so the state after the replay is the right one.
        """
        return {
            name: state
            for name, state in self._shared_rngs.items()
            if name in GLOBAL or before.get(name) == after.get(name)
        }

    def _describe_other_indices(self) -> str:
        samplers = traits.samplers(self._source.loader)
        custom = [sampler for sampler in samplers if not traits.is_stock_sampler(sampler)]
        name = type((custom or samplers)[0]).__name__
        hidden = "".join(f" ({path} cannot be saved)" for path in self._snapshots.unreadable())
        return (
            f"the {name} drew other indices than in the saved run{hidden}. Build it as it was, "
            "with an RNG of its own and its state in plain attributes, or give it state_dict and "
            "load_state_dict"
        )

    def _describe_other_order(self) -> str:
        name = dataset_order.reordered(self._source.loader.dataset, self._saved.dataset_order)
        remedy = "Sort its listing, and seed each split or shuffle of it, as by the epoch"
        return f"{name} is in another order than in the saved run. {remedy}" if name else ""

    def _refuse(self, problem: str, strict: bool) -> None:
        where = f"after batch {self._saved.batches} of epoch {self._saved.epoch}"
        if strict:
            raise RuntimeError(
                f"Cannot resume {where}: {problem}. To go on regardless, perhaps with some "
                "samples repeated and others lost, pass strict=False to load_state_dict."
            )
        warnings.warn(f"The resume {where} is not exact: {problem}.", stacklevel=6)


def _read(workers: Workers, count: int, numbers: set[int]) -> dict[int, Any]:
    """Read `count` batches, and return the fingerprints of those with these `numbers`."""
    failure, found = None, {}
    for number in range(1, count + 1):
        try:
            batch = workers.feed.read()
        except StopIteration:
            raise RuntimeError(
                f"Cannot resume after batch {count}: the source ended after {number - 1}. "
                "Resume with the data that the state was saved with."
            ) from failure
        except Exception as error:
            if not stands_for_a_batch(error):
                raise
            failure = error  # the first run has had this error, and counted it
        else:
            if number in numbers:
                found[number] = fingerprints.fingerprint(batch)
        workers.feed.deliver()
    return found
