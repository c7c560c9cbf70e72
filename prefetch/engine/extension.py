"""The interface through which a higher layer changes what a loader does."""

from collections.abc import Sequence
from typing import Any

from prefetch.engine.work import Step
from prefetch.source.setup import WorkerSetup


class Extension(WorkerSetup):
    """Passed to a loader at construction, and pickled with it. This base adds nothing.

    Attributes:
        steps: Work on the device, in order, before the loader's own `Normalize` and `transform`.
    """

    steps: Sequence[Step] = ()

    def paths(self) -> dict[str, str]:
        """Entries that it adds to `stats.paths`, or replaces there."""
        return {}

    def sample_times(self) -> dict[str, float]:
        """The mean seconds that a sample spends in each part of the workers' job."""
        return {}

    def cache_figures(self) -> Any:
        """What `stats.cache` shows, or None without a cache."""
        return None
