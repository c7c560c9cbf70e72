"""Where a loader is in an epoch, and what a checkpoint holds."""

from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from prefetch.resume.fingerprints import Fingerprint
from prefetch.resume.snapshots import Snapshot
from prefetch.source.sampling import SamplerLog, SamplerProgress
from prefetch.source.worker_state import WorkerStates


@dataclass(eq=False, slots=True, weakref_slot=True)
class Position:
    """Progress within one epoch. The reading thread writes `log`, and the loop's all else."""

    epoch: int
    sampler_epochs: list[int | None]  # what each of `traits.epoch_listeners` was set to
    warm: bool  # the epoch reuses persistent workers
    batches: int = 0  # yielded, with the errors that stood for one
    epoch_seed: int | None = None  # of `transform`
    worker_rngs: Callable[[int], WorkerStates] | None = None  # to go on after so many batches
    at_iter: Snapshot = field(default_factory=dict)
    at_first_read: Snapshot = field(default_factory=dict)  # unless `iter()` has read the sampler
    before_next: Snapshot = field(default_factory=dict)  # if the next batch has made its draws
    source_state: Any = None  # a stateful source's own, or a stream's `Fingerprints`
    earlier_source_states: tuple[Any, Any] = (None, None)  # one and two batches ago
    before_transforms: tuple[Snapshot, Snapshot] = ({}, {})  # RNGs before its last two calls
    log: SamplerLog = field(default_factory=SamplerLog)
    has_sampler_proxy: bool = False  # `log` is being written
    is_open: bool = True  # its iterator is alive
    successor: tuple[int, int] | None = None  # `set_epoch` named another epoch, at this batch
    record: Any = None  # makes `source_state`, on the thread that reads

    def note_worker_states(self, states: WorkerStates) -> None:
        """Keep those of the epoch's start, from which a stream is read again."""
        self.worker_rngs = lambda batches: states

    def worker_states(self, batches: int) -> WorkerStates:
        return self.worker_rngs(batches) if self.worker_rngs else []


@dataclass(eq=False)
class Checkpoint:
    """The contents of a state. The fields are those of the saved format."""

    loader: dict[str, Any]  # its description
    epoch: int
    seed: int | None  # of `transform`, if one serves all epochs
    sampler_epochs: list[int | None]
    warm: bool
    now: Snapshot  # later shuffles come from this
    initial_orders: Snapshot = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    source_state: Any = None
    first_batch: Fingerprint | None = None
    worker_rngs: WorkerStates = ()
    workers_epoch: int | None = None  # see `Kept`
    transforms_late: bool = False
    lacks_rngs: bool = False  # as the dataset has too many
    is_old: bool = False  # From before version 3, it loads with a warning where it always has.
    # The rest is for an epoch that has begun.
    has_begun: bool = False
    batches: int = 0
    epoch_seed: int | None = None
    at_iter: Snapshot = field(default_factory=dict)
    at_first_read: Snapshot = field(default_factory=dict)
    before_next: Snapshot = field(default_factory=dict)
    drawn: tuple[Any, ...] | None = None  # the fields of `SamplerProgress`
    dataset_order: dict[Any, dict[int, int]] = field(default_factory=dict)  # see `digests_of`
    was_open: bool = False
    next_epoch: int | None = None
    later_worker_rngs: WorkerStates = ()  # if others have read from the workers since it was left

    @property
    def sampler_progress(self) -> SamplerProgress:
        return SamplerProgress(*self.drawn) if self.drawn else SamplerProgress(self.batches)
