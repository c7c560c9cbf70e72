"""The seam on the source's side: what to set up in each worker."""

from collections.abc import Iterator
from typing import Any

from torch.utils.data import DataLoader


class WorkerSetup:
    """Changes how a loader is run, and never the user's object. This base changes nothing."""

    def unwrap(self, loader: Any) -> Any:
        """The loader to read in place of the user's. Called once, at construction."""
        return loader

    def changes(self, loader: DataLoader[Any]) -> dict[str, Any]:
        """Attributes to replace, such as `collate_fn`, on the private copy of a DataLoader.

        Called with each new copy, which is each time that workers start, and only where
        `traits.can_copy` holds.
        """
        return {}

    def set_attribute(self, loader: Any, name: str, value: Any) -> None:
        """Assign to the user's loader. A setup that unwraps it must follow the write, or raise."""
        setattr(loader, name, value)

    def start(self, loader: Any) -> Iterator[Any]:
        """Start an epoch of the loader that `unwrap` has returned, or of its private copy."""
        return iter(loader)

    def close(self) -> None:
        """Stop the threads that `read` has started. A later one may start new ones."""

    def read(self, batches: Iterator[Any]) -> Any:
        """The next batch. Called on the thread that reads, where a loader without workers loads."""
        return next(batches)
