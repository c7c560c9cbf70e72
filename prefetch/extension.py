"""The one interface through which a higher layer, which is `optimize`, changes a loader."""

from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.stats.figures import CacheFigures
from prefetch.transfer.staging import Staged

# Work on a batch's tensors, which are on the device, with the side stream current. It puts its
# results in the place of their inputs in the list, and is responsible for their memory layout.
Step = Callable[[list[Tensor], Staged], None]


class Unfinished(NamedTuple):
    """A batch that other threads are still filling. It may not be read before `finish` returns."""

    batch: Any
    finish: Callable[[], None]


class Extension:
    """Changes how a loader runs, but never the user's object. This base class changes nothing.

    Attributes:
        steps: Work on the device, in order, before the loader's own `Normalize` and `transform`.
        speeds_up_images: Whether it is `optimize`'s, so that nobody need advise that.
        keeps_arrays: Whether NumPy's arrays stay arrays, unless an option asks for work on them.
        is_one_ahead: Whether the user's loader works on batch N+1 before it yields N. To keep the
            order of the random draws, the engine then waits for N+1 too.
        private_loader: A DataLoader with persistent workers that it runs itself, until `close`.
        function, arguments: The public function that makes such a loader, and its arguments beyond
            the loader's own options. A pickle holds these in place of the extension.
    """

    steps: Sequence[Step] = ()
    speeds_up_images = keeps_arrays = is_one_ahead = False
    private_loader: DataLoader[Any] | None = None
    function: str = "PrefetchLoader"
    arguments: Mapping[str, Any] = {}

    @property
    def is_identity(self) -> bool:
        """Whether it changes nothing."""
        return type(self) is Extension

    # Loading, in the order of the calls.

    def unwrap(self, loader: Any) -> Any:
        """The loader to read in place of the user's. Called at each construction."""
        return loader

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Attributes to replace, such as `collate_fn`, on the private copy of a DataLoader.

        Called with each new copy, which is each time that workers start, and only where
        `traits.can_copy` holds.
        """
        return {}

    def start(self, loader: Any) -> Iterator[Any]:
        """Start an epoch of the loader that `unwrap` has returned, or of its private copy."""
        return iter(loader)

    def read(self, batches: Iterator[Any]) -> Any:
        """The next batch, which may be `Unfinished`. Called on the thread that reads."""
        return next(batches)

    def close(self) -> None:
        """Stop the threads that `read` has started. A later read may start new ones."""

    # Statistics, which any thread may ask for.

    def paths(self) -> dict[str, str]:
        """Entries to add to `stats.paths`, or to replace there."""
        return {}

    @property
    def sends_uint8(self) -> bool:
        """Whether it moves images as uint8, and makes their floats on the device."""
        return False

    def advise(self, device: torch.device) -> str | None:
        """How to make a sample cheaper to load, if it knows."""
        return None

    def sample_times(self) -> dict[str, float]:
        """The mean seconds that a sample spends in each stage of loading."""
        return {}

    def costliest_functions(self) -> dict[str, float]:
        """Those in the dataset's own code, with their shares of its time."""
        return {}

    def cache_figures(self) -> CacheFigures | None:
        """What `stats.cache` shows, or None without a cache."""
        return None

    def unreadable_files(self) -> list[str]:
        """The files that were skipped, and replaced by other samples."""
        return []
