"""Which fast paths a loader is on, and why it is not on the others."""

import weakref
from contextlib import suppress
from dataclasses import replace
from typing import Any

import torch

from prefetch.device import has_streams
from prefetch.extension import Extension
from prefetch.normalize import Normalize
from prefetch.source import prospects, traits
from prefetch.stats.figures import CacheFigures
from prefetch.transport.arena import Status
from prefetch.transport.buffers import SharedBuffers

_COUNTS = "hits", "misses", "packed"


class FastPaths:
    """What the statistics know of a loader. The loop's thread updates it as an epoch starts.

    It holds no loader or worker, so statistics that are kept do not keep those alive.
    """

    is_persistent = is_indexed = has_transform = False
    depth: int | None = None
    _cache_before: CacheFigures | None = None
    _loader: "weakref.ref[Any] | None" = None

    def __init__(
        self, device: torch.device, normalize: Normalize | None, extension: Extension
    ) -> None:
        self.extension = extension
        self.device = device
        self.workers: int | None = None  # None: not a DataLoader
        self._normalize = normalize
        self._why_no_thread: str | None = "not started"
        self._why_not_shared: str | None = "not started"
        self._shared: Status | None = None
        self._cache_before = extension.cache_figures()  # an earlier wrapper's, of the same workers

    def update(
        self,
        loader: Any,
        why_no_thread: str | None,
        why_not_shared: str | None,
        shared: SharedBuffers | None,
    ) -> None:
        inner = traits.data_loader_in(loader)
        self.workers = None if inner is None else inner.num_workers
        self.is_persistent, self.is_indexed = traits.is_persistent(inner), traits.is_indexed(inner)
        with suppress(TypeError):  # a list has no weak references
            self._loader = weakref.ref(loader)
        self._why_no_thread, self._why_not_shared = why_no_thread, why_not_shared
        self._shared = None if shared is None else shared.arena.status

    @property
    def normalizes(self) -> bool:
        """Whether the device casts, lays out or normalizes the images."""
        return self._normalize is not None or self.extension.sends_uint8

    @property
    def has_thread(self) -> bool:
        return self._why_no_thread is None

    @property
    def could_be_optimized(self) -> bool:
        """Whether `optimize` is not in use, and has something to offer this loader."""
        loader = self._loader and self._loader()
        is_optimized = self.extension.speeds_up_images
        return not is_optimized and loader is not None and prospects.could_help(loader)

    def cache_figures(self) -> CacheFigures | None:
        now, before = self.extension.cache_figures(), self._cache_before
        if now is None or before is None:
            return now
        counts = {name: getattr(now, name) - getattr(before, name) for name in _COUNTS}
        return replace(now, **counts)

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
