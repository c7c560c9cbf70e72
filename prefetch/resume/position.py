"""Where a loader is in an epoch, and what a checkpoint holds."""

from dataclasses import dataclass, field
from typing import Any

from prefetch.resume.fingerprints import Fingerprint
from prefetch.resume.snapshots import Snapshot
from prefetch.source.sampling import SamplerLog, SamplerProgress


@dataclass(eq=False, slots=True)
class Position:
    """Progress within one epoch. The reading thread writes `log`, and the loop's all else."""

    epoch: int
    seed: int  # of `transform`
    sampler_epochs: list[int | None]  # what each of `traits.epoch_listeners` was set to
    warm: bool  # the epoch reuses persistent workers
    batches: int = 0  # yielded, with the errors that stood for one
    at_iter: Snapshot = field(default_factory=dict)
    at_first_read: Snapshot = field(default_factory=dict)  # unless `iter()` has read the sampler
    source_state: Any = None  # a stateful source's own, or a stream's `Fingerprints`
    earlier_source_states: tuple[Any, Any] = (None, None)  # one and two batches ago
    log: SamplerLog = field(default_factory=SamplerLog)
    has_sampler_proxy: bool = False  # `log` is being written
    is_open: bool = True  # its iterator is alive
    successor: tuple[int, int] | None = None  # `set_epoch` named another epoch, at this batch
    record: Any = None  # makes `source_state`, on the thread that reads


@dataclass(eq=False)
class Checkpoint:
    """The contents of a state. The fields are those of the saved format."""

    loader: dict[str, Any]  # its description
    epoch: int
    seed: int
    sampler_epochs: list[int | None]
    warm: bool
    now: Snapshot  # later shuffles come from this
    initial_orders: Snapshot = field(default_factory=dict)
    unreadable: list[str] = field(default_factory=list)
    source_state: Any = None
    first_batch: Fingerprint | None = None
    # The rest is for an epoch that has begun.
    has_begun: bool = False
    batches: int = 0
    at_iter: Snapshot = field(default_factory=dict)
    at_first_read: Snapshot = field(default_factory=dict)
    drawn: tuple[Any, ...] | None = None  # the fields of `SamplerProgress`
    was_open: bool = False
    next_epoch: int | None = None

    @property
    def sampler_progress(self) -> SamplerProgress:
        return SamplerProgress(*self.drawn) if self.drawn else SamplerProgress(self.batches)
