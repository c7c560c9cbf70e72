"""Helpers for several devices, built on `torch.distributed`."""

import io
import os
import pickle
from collections.abc import Sequence
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from prefetch.device import (
    DeviceLike,
    device_module,
    has_streams,
    rank_and_world_size,
    resolve_device,
    selected,
)
from prefetch.transfer.upload import scatter

__all__ = ["all_gather_object", "broadcast_object", "parallelize", "scatter"]


def parallelize(
    model: nn.Module, device: DeviceLike | Sequence[DeviceLike] = None, **options: Any
) -> nn.Module:
    """Put `model` on the device and wrap it for the way that the program was started.

    Under torchrun or in a process group that is `DistributedDataParallel`, with several devices
    `DataParallel`, and otherwise nothing. `options` go to the wrapper, if there is one.
    """
    named = device if isinstance(device, Sequence) and not isinstance(device, str) else [device]
    devices = [resolve_device(one) for one in named]
    if not devices:
        raise ValueError("device=[] names no device. Name one, or pass None for the best there is.")
    is_distributed = dist.is_available() and (dist.is_initialized() or _is_launched())
    if len(devices) == 1:
        return _distribute(model, devices[0], options) if is_distributed else model.to(devices[0])
    if is_distributed:
        raise ValueError("Under torchrun each process has one device. Leave device= out.")
    if len(set(devices)) < len(devices) or {one.type for one in devices} != {devices[0].type}:
        raise ValueError(f"device={device!r} must name different accelerators of one kind.")
    return nn.DataParallel(model.to(devices[0]), [one.index for one in devices], **options)


def _is_launched() -> bool:
    return all(name in os.environ for name in ("RANK", "WORLD_SIZE", "MASTER_ADDR"))


def _distribute(model: nn.Module, device: torch.device, options: dict[str, Any]) -> nn.Module:
    if has_streams(device):
        device_module(device).set_device(device.index)  # collectives use the current device
        options = {"device_ids": [device.index]} | options
    if not dist.is_initialized():
        dist.init_process_group(dist.get_default_backend_for_device(device))
    return nn.parallel.DistributedDataParallel(model.to(device), **options)


def all_gather_object(obj: Any) -> list[Any]:
    """Every rank's `obj`, in order. Tensors of another rank's device arrive on this rank's."""
    rank, world_size = rank_and_world_size()
    if world_size == 1:
        return [obj]
    gathered: list[Any] = [None] * world_size
    with _own_device():
        dist.all_gather_object(gathered, _dumps(obj))
    return [obj if index == rank else pickle.loads(data) for index, data in enumerate(gathered)]


def broadcast_object(obj: Any, src: int = 0) -> Any:
    """Rank `src`'s `obj`, on every rank. Tensors of its device arrive on this rank's."""
    rank, world_size = rank_and_world_size()
    if not 0 <= src < world_size:
        raise ValueError(f"src={src} is not a rank. Pass one from 0 to {world_size - 1}.")
    if world_size == 1:
        return obj
    payload = [_dumps(obj) if rank == src else b""]
    with _own_device():
        dist.broadcast_object_list(payload, src=src)
    return obj if rank == src else pickle.loads(payload[0])


def _own_device() -> AbstractContextManager[Any]:
    """Select this rank's device. Torch sends objects through the current one, 0 by default."""
    if "gloo" in dist.get_backend():
        return nullcontext()
    device = resolve_device(getattr(dist.group.WORLD, "bound_device_id", None))
    return selected(device) if has_streams(device) else nullcontext()


def _dumps(obj: Any) -> bytes:
    file = io.BytesIO()
    _Pickler(file, pickle.HIGHEST_PROTOCOL).dump(obj)
    return file.getvalue()


class _Pickler(pickle.Pickler):
    """Loads storages on the receiver's device. Plain pickle opens a context on the sender's."""

    def reducer_override(self, obj: Any) -> Any:
        if not torch.is_storage(obj):
            return NotImplemented
        # One at a time, since torch.save refuses views of one storage that differ in dtype.
        file = io.BytesIO()
        torch.save(obj, file)
        return _load_storage, (file.getvalue(),)


def _load_storage(data: bytes) -> Any:
    return torch.load(io.BytesIO(data), map_location=_relocate, weights_only=False)


def _relocate(storage: Any, location: str) -> Any:
    own = resolve_device(torch.device(location).type)
    return torch.serialization.default_restore_location(storage, str(own))
