"""The session: one loader's settings and state, in one process that loads its samples."""

import threading
from collections.abc import Sequence
from dataclasses import dataclass, fields
from typing import Any

from prefetch.vision.cache import Cache
from prefetch.vision.floats.tensor import LazyTensors
from prefetch.vision.options import Fidelity
from prefetch.vision.plan.image import LazyImages
from prefetch.vision.pool import Pool
from prefetch.vision.profiling import Profiler
from prefetch.vision.read.access import FileAccess
from prefetch.vision.report import Report
from prefetch.vision.timing import StepTimer


@dataclass(eq=False)
class Session:
    """The fields are its settings. A copy, or a worker's unpickled one, has only those.

    Attributes:
        strict: Only normalization moves, and an obstacle to that is an error.
        threads: How many may run its plans, the loading one included.
        skip_unreadable: How many files may fail to read or decode.
        unreadable_list: The file in which all workers list those.
        overlaps: Whether a batch is returned while the pool is still computing its images.
        address: Of the loader's `Totals`.
        times_steps: Whether some batches are timed, for `stats.sample_times`.
        has_images: Whether the loader is known to load any.
        spare_indices: The sampler's, for an unreadable sample that no other at hand can replace.
        report: What has not been sent to the loader's `Totals` yet.
        has_gained: Set by a batch in which the patches may save more than they cost.
        in_use: Held while a batch is loaded in the loader's own process.
    """

    fidelity: Fidelity = "exact"
    cache: Cache | None = None
    strict: bool = False
    threads: int = 1
    skip_unreadable: int = 0
    unreadable_list: str = ""
    overlaps: bool = False
    address: str = ""
    times_steps: bool = True
    has_images: bool = False
    spare_indices: Sequence[Any] = ()

    def __post_init__(self) -> None:
        self.report = Report()
        self.pool = Pool(self.threads - 1, "prefetch-images")
        self.files = FileAccess(self.cache, self.pool, is_draft=self.fidelity == "draft")
        self.tensors = LazyTensors()
        self.images = LazyImages(self)
        self.timer, self.profiler = StepTimer(), Profiler()
        self.in_use = threading.Lock()
        self.is_fetching = self.has_gained = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, tuple(getattr(self, field.name) for field in fields(self))

    def begin_epoch(self) -> None:
        """Forget what the last epoch's samples had in common, as the dataset may have changed."""
        self.files.begin_epoch()
        self.tensors.begin_epoch()

    def stop_timing(self, samples: int) -> None:
        """Report a batch's times, if it was timed. Those of a profiled one would mislead."""
        if self.profiler.stop(self.report):
            self.report.stopwatch = None
        elif self.report.stopwatch is not None:
            self.report.stop_timing(samples)
            self.profiler.observe(self.report.seconds, samples)

    def end_batch(self) -> None:
        """Compute what is still lazy, once a batch has been loaded or has failed."""
        self.timer.stop()
        self.profiler.stop(self.report)
        if self.images.images or any(path != "normalization" for path, _, _ in self.report.paths):
            self.has_gained = True
        try:
            self.tensors.end_batch()
        finally:
            self.images.end_batch()

    def has_met_images(self) -> bool:
        if not self.has_images:
            paths = {path for path, _, _ in self.report.paths} - {"read_ahead", "normalization"}
            self.has_images = bool(self.images.images or self.tensors.alive or paths)
        return self.has_images

    def close(self) -> None:
        """Stop its threads. It starts new ones if it loads again."""
        self.files.close()
        self.pool.stop()
