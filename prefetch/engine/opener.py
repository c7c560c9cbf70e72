"""What `iter(loader)` does: it starts the source, which draws what it draws without us."""

import weakref
from dataclasses import dataclass, field
from typing import Any

from prefetch.engine.checkpoint.generators import GLOBAL
from prefetch.engine.checkpoint.position import Checkpoint, Position
from prefetch.engine.checkpoint.progress import Progress
from prefetch.engine.checkpoint.snapshots import Snapshot
from prefetch.engine.resuming import Resumption, warm_up
from prefetch.source import copying
from prefetch.source.opening import Source
from prefetch.source.sampling import Draws
from prefetch.source.workers import Workers


@dataclass(eq=False)
class Opened:
    """An epoch between `iter()` and its first `next()`. It owns the workers until then."""

    workers: Workers | None
    position: Position
    after_iter: Snapshot | None = None  # None for a resumed epoch
    epochs_told: list[int | None] = field(default_factory=list)
    loaded_state: Any = None  # that torchdata has used up

    def cancel(self) -> None:
        if self.workers is not None:
            self.workers, self.position.is_open = None, False

    __del__ = cancel


class Postponed:
    """An iterator that resumes at its first `next()`, as frameworks leave some unread."""

    def __init__(self, saved: Checkpoint) -> None:
        self._saved = saved

    def __del__(self) -> None:
        self._saved.was_open = False  # if it was never read, this loop does not ask for the end


class Opener:
    """Starts the source for each epoch, afresh or from a checkpoint. The loop's thread calls it."""

    def __init__(self, source: Source, progress: Progress) -> None:
        self._source, self._progress = source, progress
        self._unread: weakref.WeakSet[Opened] = weakref.WeakSet()
        self.is_strict = True

    def postpone_resume(self) -> Postponed | None:
        saved = self._progress.pending
        return Postponed(saved) if saved is not None and self._would_resume() else None

    def _would_resume(self) -> bool:
        saved, progress = self._progress.pending, self._progress
        return bool(saved and saved.has_begun and progress.resumes(saved, progress.next_epoch))

    def open(self) -> Opened:
        source, progress, saved = self._source, self._progress, self._progress.pending
        if saved is not None and saved.has_begun:
            resumption = Resumption(source, progress, saved)
            if self._would_resume():
                return self._register(Opened(*resumption.go_on(self.is_strict)))
            resumption.leave()
        elif saved.warm if saved else source.is_warm:
            warm_up(source, progress)
        position, draws = progress.new_position(source.is_warm), Draws()
        position.at_iter = progress.snapshots.take(whole=not progress.is_stateful)
        position.log = draws.log
        loaded_state = copying.loaded_state(source.loader)
        workers = source.open(draws)
        if draws.log.last_draw_due <= 0:
            draws.log.make_last_draw()
        position.is_tapped = workers.tap is not None
        after: Snapshot = {}
        if told := progress.epochs_told():  # a late `set_epoch` would have `reopen` undo this
            after = progress.snapshots.take(whole=False)
        elif progress.watches_rngs(position):
            after = progress.snapshots.rngs()
        return self._register(Opened(workers, position, after, told, loaded_state))

    def is_outdated(self, opened: Opened) -> bool:
        return opened.after_iter is not None and opened.epochs_told != self._progress.epochs_told()

    def reopen(self, opened: Opened) -> Opened:
        """`set_epoch` came after `iter()`. Start again, as if it had come before."""
        snapshots, position = self._progress.snapshots, opened.position
        now, after = snapshots.take(whole=False), opened.after_iter or {}
        opened.cancel()
        if not position.warm:
            self._source.stop_workers()
        if opened.loaded_state is not None:
            copying.set_loaded_state(self._source.loader, opened.loaded_state)
        untouched = [key for key in now if key in GLOBAL or now[key] == after.get(key)]
        snapshots.restore({k: position.at_iter[k] for k in untouched if k in position.at_iter})
        try:
            return self.open()
        finally:
            drawn_since = [name for name in GLOBAL if now[name] != after[name]]
            snapshots.restore({name: now[name] for name in drawn_since})

    def cancel_unread(self) -> None:
        for opened in list(self._unread):
            opened.cancel()

    def _register(self, opened: Opened) -> Opened:
        assert opened.workers is not None
        get_state = self._progress.opened(opened.position, opened.workers)
        if self._source.bookmark is not None:
            self._source.bookmark.get_state = get_state
        self._unread.add(opened)
        return opened
