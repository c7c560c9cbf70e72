"""Which fast paths a loader is on, and why it is not on the others."""

from typing import Any, Protocol

import torch
from torch.utils.data import DataLoader

from prefetch.device import has_streams
from prefetch.normalize import Normalize
from prefetch.transport.buffers import SharedBuffers


class Reporter(Protocol):
    """What a loader's extension tells the statistics."""

    def paths(self) -> dict[str, str]: ...

    def sample_times(self) -> dict[str, float]: ...

    def cache_figures(self) -> Any: ...


class FastPaths:
    """Holds no loader or worker, so statistics that are kept do not keep those alive."""

    def __init__(
        self, device: torch.device, normalize: Normalize | None, extension: Reporter
    ) -> None:
        self.extension = extension
        self.device = device
        self.workers: int | None = None  # None: not a DataLoader
        self._normalize = normalize
        self._why_no_thread: str | None = "not started"
        self._why_not_shared: str | None = "not started"
        self._shared: Any = None

    def update(
        self,
        loader: Any,
        why_no_thread: str | None,
        why_not_shared: str | None,
        shared: SharedBuffers | None,
    ) -> None:
        self.workers = loader.num_workers if isinstance(loader, DataLoader) else None
        self._why_no_thread, self._why_not_shared = why_no_thread, why_not_shared
        self._shared = shared and shared.arena.status

    def as_dict(self) -> dict[str, str]:
        no_streams = None if has_streams(self.device) else f"{self.device.type} has none"
        normalization = "off: no mean, std, dtype or layout is given"
        if self._normalize is not None:
            normalization = f"on: {self._normalize.path or 'not started'}"
        return {
            "side_stream": _state(no_streams),
            "reader_thread": _state(self._why_no_thread),
            "shared_buffers": str(self._shared) if self._shared else _state(self._why_not_shared),
            "normalization": normalization,
        } | self.extension.paths()


def _state(why_not: str | None) -> str:
    return "on" if why_not is None else f"off: {why_not}"
