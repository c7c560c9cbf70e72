"""Reading ahead of the loop, while the source moves on only as far as it would without us."""

import os
import sys
from collections.abc import Callable
from typing import Any

from prefetch.dataloader_private import WorkerTasks


class Feed:
    """Reads one epoch of a started loader.

    Attributes:
        lead: How many batches may have been read and not yet delivered.
    """

    lead = sys.maxsize

    def __init__(self, next_batch: Callable[[], Any]) -> None:
        self._next_batch = next_batch

    def read(self) -> Any:
        """The next batch. This may run ahead of the loop, and on another thread."""
        return self._next_batch()

    def deliver(self) -> bool:
        """Note that the loop gets the oldest batch that was read. False if it must not get it."""
        return True

    def drain(self) -> None:
        """Wait until the source has done what an abandoned epoch has asked of it."""

    def close(self) -> None:
        """Note that nothing more is read."""


class WorkerFeed(Feed):
    """Gives a DataLoader's workers their next task when the loop gets a batch, not at the read.

    So the sampler runs on the loop's thread, at the moments when it does without us, and a `break`
    leaves it and the workers where it would.
    """

    def __init__(self, next_batch: Callable[[], Any], tasks: WorkerTasks) -> None:
        super().__init__(next_batch)
        self.lead = tasks.lead
        self._tasks = tasks
        self._process = os.getpid()

    def read(self) -> Any:
        return self._tasks.read(self._next_batch)

    def deliver(self) -> bool:
        if os.getpid() == self._process:  # A forked child must leave its parent's workers alone.
            self._tasks.send()
        return True

    def drain(self) -> None:
        self._tasks.drain()


def is_timeout(error: BaseException) -> bool:
    return type(error) is RuntimeError and str(error).startswith("DataLoader timed out after")


def stands_for_a_batch(error: BaseException) -> bool:
    """Whether the error takes the place of a batch. A timeout or a dead worker does not."""
    is_death = type(error) is RuntimeError and str(error).startswith("DataLoader worker (pid")
    return not (is_death or is_timeout(error))
