"""The interface through which a higher layer changes what a loader does."""

from collections.abc import Mapping, Sequence
from typing import Any

from prefetch.engine.work import Step
from prefetch.source.setup import WorkerSetup


class Extension(WorkerSetup):
    """Passed to a loader at construction. This base adds nothing.

    Attributes:
        steps: Work on the device, in order, before the loader's own `Normalize` and `transform`.
        function, arguments: The public function that makes such a loader, and its arguments beyond
            the loader's own options. A pickle holds these in place of the extension.
    """

    steps: Sequence[Step] = ()
    function: str = "PrefetchLoader"
    arguments: Mapping[str, Any] = {}

    def paths(self) -> dict[str, str]:
        """Entries that it adds to `stats.paths`, or replaces there."""
        return {}

    def sample_times(self) -> dict[str, float]:
        """The mean seconds that a sample spends in each part of the workers' job."""
        return {}

    def cache_figures(self) -> Any:
        """What `stats.cache` shows, or None without a cache."""
        return None

    def unreadable_files(self) -> list[str]:
        """The files for which other samples have been loaded."""
        return []
