"""One pass over the source: the loop that overlaps the next batch with the current step."""

import operator
import os
import sys
from collections.abc import Callable, Generator
from contextlib import suppress
from dataclasses import replace
from typing import Any

from prefetch.engine.issuer import NOTHING, Issuer
from prefetch.engine.reader import Item, Reader, is_exiting
from prefetch.resume.position import Position
from prefetch.resume.progress import Progress
from prefetch.source.generators import Generators

_INTERRUPTED = "it was interrupted. Iterate over the loader again"


class Epoch:
    """Owns one reader and one issuer, and closes them when it ends or is dropped.

    The loop's thread calls it. A batch's way is `_advance`, from top to bottom: the reader reads
    and stages it, the issuer queues its work on the side stream, and the loop's stream waits.
    """

    def __init__(
        self,
        reader: Reader,
        issuer: Issuer,
        progress: Progress,
        position: Position,
        is_one_ahead: bool,
    ) -> None:
        self.reader = reader
        self.is_closed = False
        self.next_index = position.batches  # of the batch that is issued next
        self._issuer = issuer
        self._progress = progress
        self._position = position
        self._ahead: Item | None = None
        self._is_one_ahead = is_one_ahead  # see `Extension`
        self._detached = _detached_calls()
        next(self._detached)
        self._closed_because: str | None = None
        self._process = os.getpid()

    def __next__(self) -> Any:
        if self.is_closed:
            if self._closed_because is None:
                raise StopIteration
            raise RuntimeError(f"This iterator cannot go on: {self._closed_because}.")
        try:
            item = self._advance()
        except BaseException:
            # A batch may be lost halfway, and going on would skip it in silence.
            self.close(_INTERRUPTED)
            raise
        if item.is_end and item.error is not None:  # the reader has stopped, not the source
            self.close(_INTERRUPTED)
        elif item.is_end:
            self._progress.finish(self._position)
            self.close()
        if item.error is not None:
            try:
                raise item.error
            finally:
                item.error = None  # or the traceback would hold this iterator in a cycle
        if item.is_end:
            raise StopIteration
        return item.issued.batch

    def _advance(self) -> Item:
        """Hand batch N to the loop, and issue batch N+1 if it is ready."""
        issuer, reader = self._issuer, self.reader
        side, meter = issuer.side, issuer.meter
        meter.step_ended()
        if side is not None:
            side.limit_run_ahead()
        item, self._ahead = self._ahead or self._issue_late(), None
        while not (item.is_end or item.is_delivered or reader.deliver(item)):
            self.next_index -= 1
            item = self._issue(reader.get())
        if item.is_end or item.is_failed_wait:
            return item
        if item.issued.awaits_transform:  # after `deliver`, in which the sampler may draw
            try:
                item.issued = issuer.finish(item.issued, self.next_index - 1)
            except Exception as error:
                item.issued, item.error = NOTHING, _not_an_end(error)
        if item.issued.may_be_kept or item.issued.rngs_before:
            self._progress.transforms_late = True
        following, before_next = None, {}
        if self._is_one_ahead and item.error is None:
            before_next = self._progress.snapshots.before_a_batch(issuer.device)
            following = self._detached.send((self._take_next,))
            next(self._detached)
        if side is not None:
            meter.mark("late")
            # Before N+1 is issued, so that the step waits for N alone.
            side.hand_over(item.issued.tensors, has_hidden=item.issued.has_hidden)
            meter.mark("in transit")
        if following or (issuer.looks_ahead and item.error is None):
            self._ahead = self._detached.send((self._look_ahead, following))
            next(self._detached)
            if self._ahead is not None and self._ahead.error is not None:
                _clear_calling_frames(self._ahead.error)
            elif self._ahead is not None and not before_next:
                before_next = self._ahead.issued.rngs_before or {}
        meter.step_began(item.error is None)
        # Last, or a state saved after an interrupt of the read above would count this batch.
        self._position.before_next = before_next
        self._progress.advance(self._position, item.source_state, item.issued.rngs_before)
        return item

    def _issue_late(self) -> Item:
        """Read and issue the batch that is due. After a resume, it may have had its draws."""
        if not (states := self._position.before_next):
            return self._issue(self.reader.get())
        generators = Generators(device=self._issuer.device)
        # The states are from before `transform` drew. With timm's loader they are from before its
        # erasing, and a `transform` that is called when due had not run yet.
        transforms_now = not (self._is_one_ahead and self._progress.transforms_late)
        with generators.kept(states):
            generators.set(states)
            return self._issue(self.reader.get(), transforms_now)

    def _issue(self, item: Item, transforms_now: bool = False) -> Item:
        """Queue the item's work on the device. An error there becomes the item's error."""
        staged, item.staged = item.staged, None
        if staged is None:
            self.next_index += not item.is_failed_wait
            return item
        self.next_index += 1
        try:
            item.issued = self._issuer.issue(staged, self.next_index - 1, transforms_now)
        except Exception as error:
            try:  # the error waits for its turn, after the batches before it
                return replace(item, error=_not_an_end(error))
            finally:
                del item, staged, self  # the traceback keeps this frame
        return item

    def _take_next(self) -> Item:
        item = self.reader.get()
        item.is_delivered = item.is_end or self.reader.deliver(item)
        return item

    def _look_ahead(self, ahead: Item | None) -> Item | None:
        """Issue the next item if it is ready."""
        ahead = ahead or self.reader.get_if_ready()
        return ahead and self._issue(ahead, not self._progress.transforms_late)

    def close(self, because: str | None = None) -> None:
        """Stop reading. With `because`, a later `next()` raises an error that gives the reason."""
        if self.is_closed or is_exiting():
            return
        self.is_closed, self._closed_because, self._position.is_open = True, because, False
        if os.getpid() != self._process:  # the reader, workers and stream are the parent's
            return
        self._ahead = None
        self._issuer.meter.close()
        self.reader.close()
        self._issuer.close()

    def __del__(self, is_finalizing: Callable[[], bool] = sys.is_finalizing) -> None:
        if not is_finalizing():  # by then, this module's names may be None
            self.close()


def _detached_calls() -> Generator[Any, Any, None]:
    """Makes the calls that it is sent, on frames that do not lead back to the sender's.

    An error that waits for its turn keeps the frames that it came through, and all their callers.
    Those hold the iterator, which a `break` would then not free. A paused generator has no caller.
    """
    while True:
        yield operator.call(*(yield))


def _clear_calling_frames(error: BaseException) -> None:
    """Drop the variables of our frames between `_detached_calls` and where `error` was caught."""
    while error.__traceback__ is None and error.__cause__ is not None:
        error = error.__cause__
    frame = error.__traceback__ and error.__traceback__.tb_frame
    while frame is not None and frame.f_code is not _detached_calls.__code__:
        with suppress(RuntimeError):  # it is the reader thread's, and still running
            frame.clear()
        frame = frame.f_back


def _not_an_end(error: Exception) -> Exception:
    """Turn a `StopIteration` into an error, so that it cannot end the epoch silently."""
    if not isinstance(error, StopIteration):
        return error
    wrapped = RuntimeError("transform raised StopIteration, which would end the epoch early.")
    wrapped.__cause__ = error
    return wrapped
