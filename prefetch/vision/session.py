"""The session: one loader's settings and state, in one process that loads its samples."""

import threading
from dataclasses import dataclass, fields
from typing import Any

from prefetch.vision.cache import Cache
from prefetch.vision.floats.tensor import TensorRecording
from prefetch.vision.options import Fidelity
from prefetch.vision.plan.image import ImageRecording
from prefetch.vision.read.history import History
from prefetch.vision.report import Report


@dataclass(eq=False)
class Session:
    """The fields are its settings. A copy, or a worker's unpickled one, has only those.

    Attributes:
        strict: Only normalization moves, and an obstacle to that is an error.
        threads: How many may run its plans, the loading one included.
        skip_unreadable: How many files may fail to read or decode.
        unreadable_list: The file in which all workers list those.
        overlaps: Whether a batch is returned while the pool is still computing its images.
        report: What has not been sent to the loader's `Totals` yet.
        in_use: Held while a batch is loaded in the loader's own process.
    """

    fidelity: Fidelity = "exact"
    cache: Cache | None = None
    strict: bool = False
    threads: int = 1
    skip_unreadable: int = 0
    unreadable_list: str = ""
    overlaps: bool = False

    def __post_init__(self) -> None:
        self.report = Report()
        self.files = History()
        self.images = ImageRecording(self)
        self.tensors = TensorRecording()
        self.in_use = threading.Lock()
        self.is_fetching = False

    def __reduce__(self) -> tuple[Any, ...]:
        return Session, tuple(getattr(self, field.name) for field in fields(self))

    def close(self) -> None:
        """Stop its threads. It starts new ones if it loads again."""
        self.files.close()
        self.images.jobs.close()
