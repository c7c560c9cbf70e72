"""What `iter(loader)` returns, and how its epoch starts."""

import weakref
from collections.abc import Callable
from functools import partial
from time import perf_counter
from typing import Any, Self

import torch

from prefetch.device import device_module, has_streams
from prefetch.engine.engine import Engine
from prefetch.engine.epoch import Epoch
from prefetch.engine.issuer import Issuer
from prefetch.engine.reader import Reader, ThreadReader
from prefetch.engine.speculation import SpeculativeReader
from prefetch.resume.position import Checkpoint, Position
from prefetch.resume.resumption import Resumption, warm_up
from prefetch.resume.snapshots import Snapshot, serialized
from prefetch.source import copying, traits
from prefetch.source.feeds import WorkerFeed
from prefetch.source.generators import DEVICE, GLOBAL, Generators
from prefetch.source.sampling import RecordingIterator
from prefetch.source.worker_state import WorkerStates
from prefetch.source.workers import Workers
from prefetch.stats.meter import DeviceMeter, Meter
from prefetch.transfer.staging import Stager


class LoaderIterator:
    """Starts one epoch of a loader, and yields its batches. It is for one thread at a time.

    An epoch starts in two steps, at the moments when the plain loader does the same things:

    1. `open`, in `iter()`, starts the source. This object then owns the workers.
    2. `start`, in the first `next()`, builds the `Epoch`, which takes them over.

    A framework may leave out `open`, and `start` then does both. It may also pass `before_start`,
    which the first `next()` calls first.
    """

    def __init__(
        self,
        engine: Engine,
        length: Callable[[], int],
        before_start: Callable[[], None] | None = None,
    ) -> None:
        self._length, self._before_start = length, before_start
        self._epoch: Epoch | None = None
        self._engine = engine
        # What `open` leaves for `start`.
        self._opened: tuple[Workers, Position] | None = None
        self._to_resume: Checkpoint | None = None
        self._seconds_in_iter = 0.0
        # What `_reopen_source` needs to undo it.
        self._after_iter: Snapshot | None = None  # None for a resumed epoch
        self._sampler_epochs: list[int | None] = []
        self._torchdata_state: Any = None
        self._is_resumed = False

    def open(self) -> Self:
        """Start the source. That consumes the same RNG values as plain `iter()`."""
        engine, began = self._engine, perf_counter()
        if traits.is_one_shot(engine.source.loader):  # an earlier epoch may still be reading it
            return self
        if engine.progress.will_resume():
            # Left to `start`, since frameworks make iterators that they never read.
            self._to_resume = engine.progress.pending
        else:
            engine.prepare_to_open()
            self._open_source()
        self._seconds_in_iter = perf_counter() - began
        return self

    def start(self, *, skipped: int = 0) -> Self:
        """Start reading. `transform` is seeded as if `skipped` batches had come before."""
        engine = self._engine
        if engine.one_shot_epoch is not None and not engine.one_shot_epoch.is_closed:
            self._epoch = engine.one_shot_epoch
            return self
        meter = DeviceMeter(engine.device) if has_streams(engine.device) else Meter()
        meter.add_to_startup(self._seconds_in_iter)
        is_set_anew = self._sampler_epochs != engine.progress.sampler_epochs()
        if self._opened is None:
            engine.prepare_to_open()
            self._open_source()
        elif self._after_iter is not None and is_set_anew:
            self._reopen_source()
        self._epoch = self._build_epoch(meter)
        self._epoch.next_index += skipped
        return self

    def __iter__(self) -> Self:
        return self

    def __next__(self) -> Any:
        if self._epoch is None:
            if self._before_start is not None:
                self._before_start()
            self.start()
        return next(self._epoch)  # type: ignore[arg-type]

    def __len__(self) -> int:
        return self._length()

    def __bool__(self) -> bool:
        return True

    @property
    def is_unread(self) -> bool:
        """Whether it has opened the source, and has yet to read from it."""
        return self._opened is not None

    def release_source(self) -> None:
        """Let go of workers that have not been read from. `start` would open the source anew."""
        if self._opened is not None:
            position, self._opened = self._opened[1], None
            position.is_open = False

    def __del__(self) -> None:
        self.release_source()
        if self._to_resume is not None:
            self._to_resume.was_open = False  # if dropped unread, do not exhaust the sampler

    def _open_source(self, worker_rngs: WorkerStates = ()) -> None:
        """Call `iter()` on the source: where a loaded state left it, or for a new epoch."""
        engine = self._engine
        source, progress = engine.source, engine.progress
        if (saved := progress.pending) is not None:
            source.forget_workers()  # which have drawn what the saved run's had not
            source.kept.workers_epoch, self._is_resumed = saved.workers_epoch, True
        if saved is not None and progress.will_resume():
            with Generators(device=engine.device).kept([DEVICE]):  # A replay may draw there.
                workers, position = Resumption(source, progress, saved).resume()
            self._after_iter = None
        else:
            if saved is not None and saved.has_begun:
                Resumption(source, progress, saved).leave()
                worker_rngs = saved.later_worker_rngs
            elif saved is not None and saved.warm:
                warm_up(source, progress)
                worker_rngs = saved.worker_rngs
            progress.snapshots.dataset_rngs.begin_epoch()
            workers, position = self._open_new_epoch(worker_rngs)
        if not position.warm:
            source.kept.workers_epoch = progress.dataset_epoch()
        get_state = progress.opened(position, workers)
        if source.bookmark is not None:
            source.bookmark.get_state = get_state
        self._opened, source.kept.last_position = (workers, position), weakref.ref(position)
        engine.unread_iterators.add(self)

    def _open_new_epoch(self, worker_rngs: WorkerStates) -> tuple[Workers, Position]:
        """Open the source at an epoch's beginning, and record what a checkpoint needs of that."""
        source, progress = self._engine.source, self._engine.progress
        position, indices = progress.new_position(source.is_warm), RecordingIterator()
        position.at_iter = progress.snapshots.take(whole=not progress.is_stateful)
        position.log = indices.log
        if position.warm and not (source.runs_a_copy or progress.is_stateful):
            position.note_worker_states(worker_rngs or source.worker_rngs())
        self._torchdata_state = copying.loaded_state(source.loader)  # which `iter()` consumes
        workers = source.open(indices, worker_rngs, is_resumed=self._is_resumed)
        if indices.log.last_draw_due <= 0:
            indices.log.make_last_draw()
        position.has_sampler_proxy = workers.sampler_proxy is not None
        self._sampler_epochs, self._after_iter = progress.sampler_epochs(), {}
        if self._sampler_epochs:  # so `set_epoch` may yet come, and `_reopen_source` with it
            self._after_iter = progress.snapshots.take(whole=False)
        elif progress.watches_rngs(position):
            self._after_iter = progress.snapshots.rngs()
        return workers, position

    def _reopen_source(self) -> None:
        """Undo `open` and repeat it, as if a `set_epoch` that came after it had come before."""
        assert self._opened is not None and self._after_iter is not None
        source, snapshots = self._engine.source, self._engine.progress.snapshots
        position = self._opened[1]
        after, now = serialized(self._after_iter), serialized(snapshots.take(whole=False))
        self.release_source()
        if not position.warm:
            source.stop_workers()
        if self._torchdata_state is not None:
            copying.set_loaded_state(source.loader, self._torchdata_state)
        untouched = [key for key in now if key in GLOBAL or now[key] == after.get(key)]
        snapshots.restore({k: position.at_iter[k] for k in untouched if k in position.at_iter})
        try:
            self._open_source(position.worker_states(0))
        finally:
            drawn_since = [name for name in GLOBAL if now[name] != after[name]]
            snapshots.restore({name: now[name] for name in drawn_since})

    def _build_epoch(self, meter: Meter) -> Epoch:
        """Join the opened source to a batch's stages: reader, stager and issuer."""
        assert self._opened is not None
        (workers, position), self._opened = self._opened, None
        engine, progress = self._engine, self._engine.progress
        position.epoch = progress.next_epoch
        transform = None
        if engine.transform is not None:
            transform = engine.transform.for_epoch(progress, position)
        progress.begin(position, self._after_iter)

        stager = _make_stager(engine, workers)
        issuer = Issuer(stager, engine.steps, transform, meter, engine.depth)
        reader, why_no_thread = _make_reader(engine, workers, stager, meter, position)
        epoch = Epoch(reader, issuer, progress, position, _is_one_ahead(engine, workers))

        engine.add_epoch(epoch)
        source = engine.source
        engine.fast_paths.update(
            source.loader, why_no_thread, source.why_not_shared, workers.shared
        )
        engine.stats.begin(position.epoch, meter)
        return epoch


def _make_stager(engine: Engine, workers: Workers) -> Stager:
    refills = traits.may_refill(workers.loader)
    is_fresh = workers.shared is not None or traits.stacks_anew(workers.loader)
    return Stager(
        engine.device,
        engine.fields,
        allocate=engine.pinned.take,
        reuse=engine.pinned.reuse,
        must_copy=refills or (engine.transform is not None and not is_fresh),
        may_be_pinned=not refills and getattr(workers.loader, "pin_memory", True),
        shared=workers.shared,
        keeps_layout=workers.keeps_layout,
    )


def _is_one_ahead(engine: Engine, workers: Workers) -> bool:
    return workers.extension.is_one_ahead and engine.depth > 0


def _why_no_thread(engine: Engine, workers: Workers) -> str | None:
    loader, name = engine.source.loader, type(engine.source.loader).__name__
    if engine.depth == 0:
        return "depth=0"
    if traits.may_restart(loader):
        return f"what is read ahead of a {name} would be lost, as its __iter__ may restart it"
    if engine.background is False:
        return "background=False"
    if engine.background or isinstance(workers.feed, WorkerFeed):
        return None
    if traits.is_stock(loader) and not traits.has_workers(loader):
        return "without workers, the dataset shares the loop's random generators"
    return f"a {name} may be tied to its thread, or share state with the loop"


def _make_reader(
    engine: Engine, workers: Workers, stager: Stager, meter: Meter, position: Position
) -> tuple[Reader, str | None]:
    """The reader, and the reason if it has no thread."""
    loader, device = engine.source.loader, engine.device
    parts = workers, stager, meter, position.record
    if (reason := _why_no_thread(engine, workers)) is None:
        stream = device_module(device).current_stream(device) if has_streams(device) else None
        set_up = partial(_select_stream, device, stream)
        return ThreadReader(*parts, depth=min(engine.depth, workers.feed.lead), set_up=set_up), None
    # Unasked, the user's code runs early only if it can run again. Any other might keep a position,
    # draw, or read what the step is about to change.
    looks_ahead = engine.depth > 0 and has_streams(device) and not _is_one_ahead(engine, workers)
    if looks_ahead and workers.sampler_proxy is not None and traits.can_repeat_a_read(loader):
        indices = workers.sampler_proxy.next_iterator
        return SpeculativeReader(*parts, sharing=engine.sharing, indices=indices), reason
    runs_no_code = traits.is_in_memory(loader) or isinstance(workers.feed, WorkerFeed)
    return Reader(*parts, reads_ahead=runs_no_code), reason


def _select_stream(device: torch.device, stream: Any) -> None:
    """Give the reader thread the loop's device and stream, for a source that uses them."""
    if stream is not None:
        module = device_module(device)
        module.set_device(device.index)  # first, or the thread opens a context on device 0
        module.set_stream(stream)
