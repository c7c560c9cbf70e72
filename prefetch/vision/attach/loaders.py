"""Loaders of other libraries that have a DataLoader inside: timm's and webdataset's."""

import copy
import importlib
import weakref
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from functools import partial
from typing import Any

import torch
from torch import Tensor
from torch.utils.data import DataLoader

from prefetch.device import device_module, has_streams
from prefetch.extension import Extension
from prefetch.normalize.lookup import Lookup
from prefetch.source import forkserver
from prefetch.source.copying import successor_of
from prefetch.torch_private import write_count
from prefetch.transport.stacking import stack
from prefetch.vision.floats.collate import unpack_images


def faster_timm_collate(collate: Callable[[Any], Any]) -> Callable[[Any], Any]:
    is_timms = collate is importlib.import_module("timm.data.loader").fast_collate
    return _FastCollate(collate) if is_timms else collate


@dataclass
class _FastCollate:
    """Copies each image as it lies in memory, and into the shared buffer. timm's reorders it."""

    __wrapped__: Callable[[Any], Any]

    def __call__(self, samples: Any) -> Any:
        images = [sample[0] for sample in samples]
        if not all(_is_like(image, images[0]) for image in images):
            return self.__wrapped__(samples)
        nothing = torch.empty(0, dtype=torch.uint8, device="cpu")
        _, targets = self.__wrapped__([(nothing, sample[1]) for sample in samples])
        return stack(images, keep_layout=True), targets


def _is_like(image: Any, first: Any) -> bool:
    return type(image) is Tensor and image.dtype is torch.uint8 and image.shape == first.shape


class TimmStep:
    """Normalizes to the values that timm's loader gives, then runs its own random erasing."""

    def __init__(self, *, channels_last: bool) -> None:
        self.lookup = Lookup()
        self._channels_last = channels_last
        self._table: tuple[Any, ...] = (None,)  # its key, its values, and what the key's ids name

    def __call__(self, loader: Any, images: Tensor) -> Tensor:
        mean, std = loader.mean, loader.std
        is_per_channel = images.ndim == 4 and mean.shape == std.shape == (1, images.shape[1], 1, 1)
        if is_per_channel and images.dtype is torch.uint8:
            images = self.lookup(images, self._table_of(loader), channels_last=self._channels_last)
        else:
            images = _normalize_as_timm(loader, images)
            if self._channels_last and images.ndim == 4:
                images = images.contiguous(memory_format=torch.channels_last)
        erase = loader.random_erasing
        if erase is None:
            return images
        if erase.device != images.device:
            erase = copy.copy(erase)
            erase.device = images.device
        return erase(images)

    def forget_table(self) -> None:
        """Make it anew, as a write through `.data` leaves no trace that a batch could check."""
        self._table = (None,)

    def _table_of(self, loader: Any) -> Tensor:
        """timm's normalization as a table. It is remade when the loader's settings change."""
        statistics = loader.mean, loader.std
        key = [(id(t), t.is_inference() or write_count(t)) for t in statistics], loader.img_dtype
        if key != self._table[0]:
            device = loader.mean.device  # where timm computes
            if has_streams(device):
                device_module(device).synchronize(device)  # another stream may be writing them
            levels = torch.arange(256, dtype=torch.uint8, device="cpu")
            levels = levels.repeat(1, loader.mean.numel(), 1, 1).to(device)
            self._table = key, _normalize_as_timm(loader, levels)[0, :, 0].cpu(), statistics
        return self._table[1]


def _normalize_as_timm(loader: Any, images: Tensor) -> Tensor:
    """Normalize as timm does, where both the subtraction and the division round to `img_dtype`."""
    floats = images.to(loader.img_dtype, copy=True, memory_format=torch.contiguous_format)
    return floats.sub_(loader.mean.to(images.device)).div_(loader.std.to(images.device))


class WebPipeline:
    """Iterates a private copy of a `WebLoader`, with its DataLoader optimized.

    Attributes:
        has_stages: If not, the engine runs the DataLoader itself, with shared buffers.
    """

    def __init__(self, pipeline: Any, extension: Extension) -> None:
        self._pipeline: Any = weakref.proxy(pipeline)  # whose DataLoader may hold this object
        self._extension: Any = weakref.proxy(extension)  # which holds this object
        self.has_stages = _has_stages(pipeline)

    def check_stages(self) -> bool:
        if _has_stages(self._pipeline) and not self.has_stages:
            raise RuntimeError(
                "The WebLoader was given a stage or an epoch length after prefetch.optimize took "
                "it. Finish building it first, then call optimize."
            )
        return self.has_stages

    @property
    def stages(self) -> list[Any]:
        return list(self._pipeline.pipeline[1:])

    def __len__(self) -> int:
        return len(self._pipeline)

    def __iter__(self) -> Iterator[Any]:
        user_loader, *stages = self._pipeline.pipeline
        if (loader := self._extension.private_loader) is None:
            loader = self._copy_of(user_loader)
        private = copy.copy(self._pipeline)
        private.pipeline = [partial(_start, loader), partial(map, unpack_images), *stages]
        return iter(private)

    def _copy_of(self, user_loader: DataLoader[Any]) -> DataLoader[Any]:
        with successor_of(user_loader) as loader:
            vars(loader).update(self._extension.changes(loader))
        self._extension.private_loader = loader if loader.persistent_workers else None
        return loader


def _start(loader: DataLoader[Any]) -> Iterator[Any]:
    with forkserver.preloading():
        return iter(loader)


def _has_stages(pipeline: Any) -> bool:
    return len(pipeline.pipeline) > 1 or pipeline.repetitions != 1
